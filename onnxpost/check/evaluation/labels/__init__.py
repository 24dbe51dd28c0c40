"""Labels as users have them: a data.yaml, COCO JSON, or a folder of YOLO or Pascal VOC files."""

import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from onnxpost.check.evaluation.labels.coco import read_coco
from onnxpost.check.evaluation.labels.dataset import Collector, Dataset
from onnxpost.check.evaluation.labels.splits import label_files, split_images, take_split
from onnxpost.check.evaluation.labels.voc import read_voc
from onnxpost.check.evaluation.labels.yolo import holds_labels, read_yolo
from onnxpost.errors import OnnxpostError
from onnxpost.spec.names import YAML_SUFFIXES
from onnxpost.utils.files import PathLike, reading, visible_files
from onnxpost.utils.images import find_images

_LABEL_SUFFIXES = (".xml", ".txt", ".json")
_FORMATS = "a data.yaml, a COCO JSON file, or a folder of YOLO .txt or Pascal VOC .xml files"


class LabelFiles:
    """Finds the images of a data set and their label files. A folder with both is given once.

    With `skip_missing`, labels whose image is not there are left out instead of refused.
    `root` holds the images, and `inputs` are the files that no output may replace.
    """

    def __init__(
        self,
        images: PathLike | None,
        labels: PathLike | None,
        split: str | None = None,
        skip_missing: bool = False,
    ) -> None:
        if not (labels := labels or images):
            raise OnnxpostError(f"there are no labels to measure with: give {_FORMATS}")
        source, root, notes = Path(labels), Path(images or labels), list[str]()
        is_yaml = source.suffix.lower() in YAML_SUFFIXES
        with reading(source):
            source.stat()  # a missing file is reported as that, whatever its suffix
            files = visible_files(source, _LABEL_SUFFIXES) if source.is_dir() else []
            if is_yaml and root == source:
                paths = split_images(source, split or "val")
                root = Path(os.path.commonpath([p.absolute().parent for p in paths or [source]]))
            elif not root.is_dir():
                raise OnnxpostError(f"{root} is not a folder: give the images with --images")
            elif is_yaml or source.is_dir():
                paths, files, notes = take_split(root, find_images(root), source, files, split)
            elif split:
                raise OnnxpostError(f"{source} lists its own images: leave out --split")
            else:
                paths = find_images(root)
            if not any(map(os.path.lexists, paths)):
                raise OnnxpostError(f"{root} holds no images: give the right folder with --images")
            # Each label file goes by the name of the image that it is for.
            if is_yaml:
                named = {os.path.relpath(p, root): file for p, file in label_files(paths).items()}
            else:
                named = {os.path.relpath(f, source): f for f in _of_one_kind(source, files)}
        self._source, self._files, self._notes = source, named, notes
        self._collector = partial(Collector, source, root, paths, skip_missing)
        self.root, self.read = root, cache(self._read)
        # JSON beside YOLO or VOC files is no input: it may be what --save wrote.
        self.inputs = [source, *paths, *named.values(), *(f for f in files if f.suffix != ".json")]

    def _read(self, keypoints: tuple[int, int] | None = None) -> Dataset:
        """`keypoints`, how many and of how many numbers, tells YOLO's keypoints from polygons."""
        first = next(iter(self._files.values()), None)
        with reading(self._source):
            if first is None or first.suffix.lower() == ".txt":
                dataset = read_yolo(self._files, self._collector(), keypoints)
            elif first.suffix.lower() == ".xml":
                dataset = read_voc(self._files, self._collector())
            else:
                dataset = read_coco(first, self._collector())
        if all(each.crowd for each in dataset.objects()):
            raise OnnxpostError(
                f"{self._source} labels no object in the images of {self.root}. Check that the two "
                "belong together, and that not every object is marked as a crowd"
            )
        return replace(dataset, notes=self._notes + dataset.notes)


def _of_one_kind(source: Path, files: list[Path]) -> list[Path]:
    """Those that hold the labels, of the `files` in a folder; or else `source` itself."""
    if not source.is_dir():
        if source.suffix.lower() in (".txt", ".xml", ".csv", ".zip"):
            raise OnnxpostError(f"{source} is one {source.suffix} file: give {_FORMATS}")
        return [source]
    xml, text, json = ([f for f in files if f.suffix.lower() == each] for each in _LABEL_SUFFIXES)
    yolo = next(filter(holds_labels, text), None)
    if xml and yolo:
        raise OnnxpostError(
            f"{source} holds both Pascal VOC labels ({xml[0]}) and YOLO labels ({yolo}): give a "
            "folder with one kind"
        )
    if len(json) > 1 and not (xml or yolo):
        raise OnnxpostError(
            f"{source} holds {len(json)} JSON files: name the one with the COCO labels, such as "
            f"{json[0]}"
        )
    if not files:
        raise OnnxpostError(f"{source} holds no labels: give {_FORMATS}")
    return text if yolo else xml or json or text
