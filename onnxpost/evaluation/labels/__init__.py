"""Labels as users have them: COCO JSON, a folder of YOLO text files, a folder of Pascal VOC XML."""

from pathlib import Path

from onnxpost.errors import OnnxpostError
from onnxpost.evaluation.labels.coco import read_coco
from onnxpost.evaluation.labels.dataset import Dataset, LabelledImage, LabelledObject
from onnxpost.evaluation.labels.folders import ImageFolder
from onnxpost.evaluation.labels.voc import read_voc
from onnxpost.evaluation.labels.yolo import holds_labels, read_yolo
from onnxpost.utils.files import PathLike, reading, visible_files

__all__ = ["Dataset", "LabelledImage", "LabelledObject", "read_labels"]

_FORMATS = "a COCO JSON file, a folder of YOLO .txt files or a folder of Pascal VOC .xml files"


def read_labels(
    images: PathLike,
    labels: PathLike,
    *,
    skip_missing: bool = False,
    keypoints: tuple[int, int] | None = None,
) -> Dataset:
    """The images of a folder with their objects.

    With `skip_missing`, labels whose image is not there are left out instead of refused.
    `keypoints`, how many and of how many numbers, tells YOLO's keypoints from its polygons.
    """
    source = Path(labels)
    with reading(source):
        dataset = _read(ImageFolder(Path(images), skip_missing), source, keypoints)
    if all(each.crowd for each in dataset.objects()):
        raise OnnxpostError(
            f"{source} labels no object in the images of {images}, so there is nothing to "
            "measure. Check that the two belong together"
        )
    return dataset


def _read(folder: ImageFolder, source: Path, keypoints: tuple[int, int] | None) -> Dataset:
    if not source.is_dir():
        source.stat()  # a missing file is reported as that, whatever its suffix
        if source.suffix.lower() in (".txt", ".xml", ".yaml", ".yml", ".csv", ".zip"):
            raise OnnxpostError(f"{source} is one {source.suffix} file: give {_FORMATS}")
        return read_coco(source, folder)
    xml, text, json = (visible_files(source, [suffix]) for suffix in (".xml", ".txt", ".json"))
    yolo = next(filter(holds_labels, text), None)
    if xml and yolo:
        raise OnnxpostError(
            f"{source} holds both Pascal VOC labels ({xml[0]}) and YOLO labels ({yolo}): give a "
            "folder with one kind"
        )
    if xml:
        return read_voc(source, xml, folder)
    if json and not yolo:
        if len(json) > 1:
            raise OnnxpostError(
                f"{source} holds {len(json)} JSON files: name the one with the COCO labels, such "
                f"as {json[0]}"
            )
        return read_coco(json[0], folder)
    if not text:
        raise OnnxpostError(f"{source} holds no labels: give {_FORMATS}")
    return read_yolo(source, text, folder, keypoints)
