"""Labels as users have them: a data.yaml, COCO JSON, or a folder of YOLO or Pascal VOC files."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from onnxpost.check.evaluation.labels.coco import read_coco
from onnxpost.check.evaluation.labels.data_yaml import label_files, split_images
from onnxpost.check.evaluation.labels.dataset import Dataset, LabelledImage, LabelledObject
from onnxpost.check.evaluation.labels.folders import ImageFolder
from onnxpost.check.evaluation.labels.splits import take_split
from onnxpost.check.evaluation.labels.voc import read_voc
from onnxpost.check.evaluation.labels.yolo import holds_labels, read_yolo
from onnxpost.errors import OnnxpostError
from onnxpost.spec.names import YAML_SUFFIXES
from onnxpost.utils.files import PathLike, reading, visible_files
from onnxpost.utils.images import find_images

__all__ = ["Dataset", "LabelFiles", "LabelledImage", "LabelledObject"]

_LABEL_SUFFIXES = (".xml", ".txt", ".json")
_FORMATS = "a data.yaml, a COCO JSON file, or a folder of YOLO .txt or Pascal VOC .xml files"


class LabelFiles:
    """Finds the images of a data set and their label files. A folder with both is given once.

    With `skip_missing`, labels whose image is not there are left out instead of refused.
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
        source, root = Path(labels), Path(images or labels)
        self._source, self._is_yaml = source, source.suffix.lower() in YAML_SUFFIXES
        self._notes: list[str] = []
        with reading(source):
            source.stat()  # a missing file is reported as that, whatever its suffix
            files = visible_files(source, _LABEL_SUFFIXES) if source.is_dir() else []
            if self._is_yaml and root == source:
                paths = split_images(source, split or "val")
                root = Path(os.path.commonpath([p.absolute().parent for p in paths or [source]]))
            elif not root.is_dir():
                raise OnnxpostError(f"{root} is not a folder: give the images with --images")
            elif self._is_yaml or source.is_dir():
                paths, files, self._notes = take_split(
                    root, find_images(root), source, files, split
                )
            elif split:
                raise OnnxpostError(f"{source} lists its own images: leave out --split")
            else:
                paths = find_images(root)
            self._files, self.folder = files, ImageFolder(root, paths, skip_missing)

    def inputs(self) -> list[Path]:
        """The files that no output may replace. JSON beside YOLO or VOC files is no input."""
        if self._is_yaml:
            return [self._source, *self.folder.paths, *self._file_of_image.values()]
        xml, text, json = map(self._with_suffix, _LABEL_SUFFIXES)
        with reading(self._source):
            is_coco = not xml and not any(map(holds_labels, text))
        return [self._source, *self.folder.paths, *xml, *text, *(json if is_coco else ())]

    @cached_property
    def _file_of_image(self) -> dict[Path, Path]:
        return label_files(self.folder.paths)

    def _with_suffix(self, suffix: str) -> list[Path]:
        return [file for file in self._files if file.suffix.lower() == suffix]

    def read(self, keypoints: tuple[int, int] | None = None) -> Dataset:
        """`keypoints`, how many and of how many numbers, tells YOLO's keypoints from polygons."""
        self.folder.forget_claims()
        with reading(self._source):
            dataset = self._read(self._source, self.folder, keypoints)
        if all(each.crowd for each in dataset.objects()):
            raise OnnxpostError(
                f"{self._source} labels no object in the images of {self.folder.root}. Check that "
                "the two belong together, and that not every object is marked as a crowd"
            )
        return replace(dataset, notes=self._notes + dataset.notes)

    def _read(
        self, source: Path, folder: ImageFolder, keypoints: tuple[int, int] | None
    ) -> Dataset:
        if self._is_yaml:
            return read_yolo(source, self._file_of_image, folder, keypoints)
        if not source.is_dir():
            if source.suffix.lower() in (".txt", ".xml", ".csv", ".zip"):
                raise OnnxpostError(f"{source} is one {source.suffix} file: give {_FORMATS}")
            return read_coco(source, folder)
        xml, text, json = map(self._with_suffix, _LABEL_SUFFIXES)
        yolo = next(filter(holds_labels, text), None)
        if xml and yolo:
            raise OnnxpostError(
                f"{source} holds both Pascal VOC labels ({xml[0]}) and YOLO labels ({yolo}): give "
                "a folder with one kind"
            )
        if xml:
            return read_voc(source, xml, folder)
        if json and not yolo:
            if len(json) > 1:
                raise OnnxpostError(
                    f"{source} holds {len(json)} JSON files: name the one with the COCO labels, "
                    f"such as {json[0]}"
                )
            return read_coco(json[0], folder)
        if not text:
            raise OnnxpostError(f"{source} holds no labels: give {_FORMATS}")
        found = {}
        for file in text:
            name = file.relative_to(source).as_posix()
            if (folder.find(name) or holds_labels(file)) and (path := folder.claim(name, name)):
                found[path] = file
        return read_yolo(source, found, folder, keypoints)
