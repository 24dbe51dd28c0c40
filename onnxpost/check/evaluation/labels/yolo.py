"""YOLO: a text file for each image and a line for each object, in fractions of the image.

After the class, a line has a box's centre and size, a box and keypoints, or a polygon.
"""

import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation.labels.dataset import Dataset, LabelledObject
from onnxpost.check.evaluation.labels.folders import ImageFolder
from onnxpost.errors import OnnxpostError
from onnxpost.spec.names import YAML_SUFFIXES, read_names, read_yaml
from onnxpost.utils.files import read_text
from onnxpost.utils.text import counted

_NAME_LISTS = ("classes.txt", "labels.txt", "names.txt")
_FOLDERS_UP = 2  # from DATASET/labels/val or DATASET/val/labels
_FARTHEST = 1.5  # a fraction may stray past the image's edge, but not this far
_BOX = 4
_PEEK = 4096


@dataclass(frozen=True, slots=True)
class _Line:
    where: str
    category: int
    values: NDArray[np.float64]


def holds_labels(file: Path) -> bool:
    """Whether a text file starts as labels do, unlike a read-me or a list of names or images."""
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        words = stream.read(_PEEK).lstrip().partition("\n")[0].split()[: _BOX + 1]
    return len(words) > _BOX and all(word[-1].isdigit() for word in words)


def read_yolo(
    source: Path, files: Mapping[Path, Path], folder: ImageFolder, keypoints: tuple[int, int] | None
) -> Dataset:
    """`files` gives each image's label file. `source` is their folder or a data.yaml."""
    written = {path: _read_lines(file) for path, file in files.items()}
    # Training drops a line that repeats another. Kept, it would be an object that nothing can find.
    lines = {
        path: list({(line.category, line.values.tobytes()): line for line in each}.values())
        for path, each in written.items()
    }
    every_line = [line for each in lines.values() for line in each]
    names_file, classes = (
        _find_names(source, files) if source.is_dir() else (source, read_names(source))
    )
    for line in every_line:
        if classes and line.category not in classes:
            raise OnnxpostError(
                f"{line.where} has class {line.category}, but {names_file} names only "
                f"{min(classes)} to {max(classes)}. Correct one of them"
            )
    shape = _keypoint_shape(every_line, _stated_shape(names_file) or keypoints)
    images, notes = folder.with_objects(
        source,
        {
            path: [_object(line, folder.size_of(path), shape) for line in each]
            for path, each in lines.items()
        },
    )
    if repeated := sum(map(len, written.values())) - len(every_line):
        notes.append(f"Left out {counted(repeated, 'label line')} that repeated another exactly.")
    if names_file and source not in (names_file, names_file.parent):
        notes.append(f"The labels' class names are those of {names_file}.")
    numbers = {number: str(number) for number in sorted({line.category for line in every_line})}
    names = {number: name or str(number) for number, name in classes.items()}
    return Dataset(source, "YOLO", images, names or numbers, notes)


def _read_lines(file: Path) -> list[_Line]:
    lines = []
    for number, text in enumerate(read_text(file).splitlines(), 1):
        if not (words := text.partition("#")[0].split()):
            continue
        where = f"{file}, line {number},"
        try:
            category, *values = numbers = [float(word) for word in words]
        except ValueError:
            numbers = [math.nan]
        if not all(map(math.isfinite, numbers)) or category < 0 or category % 1:
            raise OnnxpostError(
                f"{where} reads {text.strip()!r:.60}: write a class number and then fractions, "
                "with spaces between, such as `0 0.5 0.5 0.2 0.1`"
            )
        lines.append(_Line(where, int(category), np.array(values)))
    return lines


def _find_names(source: Path, files: Mapping[Path, Path]) -> tuple[Path | None, dict[int, str]]:
    """From the nearest folder above the label files that has a file of names."""
    start = Path(os.path.commonpath([file.parent for file in files.values()] or [source]))
    below = [each for each in (start, *start.parents) if source in each.parents]
    for folder in (*below, source, *source.resolve().parents[:_FOLDERS_UP]):
        found = [
            (file, names)
            for file in sorted(folder.glob("[!.]*"))
            if file.is_file() and _lists_names(file) and (names := read_names(file))
        ]
        for file, names in found:
            if names != found[0][1]:
                raise OnnxpostError(
                    f"{found[0][0]} and {file} name the classes differently: put the right names "
                    f"alone in {source}, as classes.txt"
                )
        if found:
            return max(found, key=lambda each: _is_yaml(each[0]))
    return None, {}


def _lists_names(file: Path) -> bool:
    if _is_yaml(file):  # most of those near a data set are about something else
        return b"names" in file.read_bytes()
    return file.name.lower() in _NAME_LISTS or file.suffix.lower() in (".names", ".labels")


def _is_yaml(file: Path) -> bool:
    return file.suffix.lower() in YAML_SUFFIXES


def _stated_shape(file: Path | None) -> tuple[int, int] | None:
    match read_yaml(file).get("kpt_shape") if file and _is_yaml(file) else None:
        case [str(count), "2" | "3" as width] if count.isdecimal():
            return int(count), int(width)
    return None


def _keypoint_shape(
    lines: Sequence[_Line], expected: tuple[int, int] | None
) -> tuple[int, int] | None:
    """How many keypoints of how many numbers follow the box. None if long lines are polygons."""
    long = [line.values for line in lines if len(line.values) > _BOX + 1]
    if not long:
        return None
    lengths = [len(values) for values in long]
    usual = statistics.mode(lengths)
    if expected and usual - _BOX == math.prod(expected):
        return expected
    if len(set(lengths)) > 1:
        return None
    boxes, rest = np.split(np.array(long), [_BOX], 1)
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():
        return rest.shape[1] // 3, 3
    if rest.shape[1] % 2 == 0 and usual != 8:  # four corners are a rotated box
        points = rest.reshape(len(rest), -1, 2)
        inside = (abs(points - boxes[:, None, :2]) <= boxes[:, None, 2:] / 2).all(2)
        if expected and points.shape[1] == expected[0]:
            return expected[0], 2
        if len(long) > 1 and (inside | ~points.any(2)).all() and not _are_polygons(boxes):
            raise OnnxpostError(
                f"{lines[0].where} may be a polygon, or a box with {points.shape[1]} keypoints. "
                f"For keypoints, put `kpt_shape: [{points.shape[1]}, 2]` in the labels' data.yaml"
            )
    return None


def _are_polygons(starts: NDArray[np.float64]) -> bool:
    """Whether the first four numbers of some line, read as a box, would leave the image."""
    return bool((abs(starts[:, :2] - 0.5) + starts[:, 2:] / 2 > 0.51).any())


def _object(line: _Line, size: tuple[int, int], shape: tuple[int, int] | None) -> LabelledObject:
    values, count = line.values, len(line.values)
    keypoints = None
    if shape and count == _BOX + math.prod(shape):
        points = values[_BOX:].reshape(shape)
        # Without a visibility, an unlabelled point is written as 0 0 or as a negative.
        seen = points[:, 2] if shape[1] == 3 else 2 * (points > 0).any(1)
        keypoints = np.column_stack([points[:, :2] * size[::-1], seen]).ravel().tolist()
        values = values[:_BOX]
    elif count != _BOX and (shape or count < _BOX or count % 2):
        hint = ", and no score" if count == _BOX + 1 else ""
        more = f"{shape[0]} keypoints of {shape[1]} numbers" if shape else "or a polygon's x y"
        raise OnnxpostError(
            f"{line.where} has {count + 1} numbers: write the class, then centre x, centre y, "
            f"width and height, {more}{hint}"
        )
    if abs(values).max() > _FARTHEST:
        raise OnnxpostError(
            f"{line.where} has {values[abs(values).argmax()]:g}, but YOLO labels are fractions "
            "from 0 to 1: divide by the image's width and height"
        )
    pairs = values.reshape(-1, 2) * size[::-1]
    if len(values) == _BOX:
        if pairs[1].min() < 0:
            raise OnnxpostError(f"{line.where} has a negative width or height: correct it")
        start, extent, outline = pairs[0] - pairs[1] / 2, pairs[1], None
    else:
        start, extent, outline = pairs.min(0), np.ptp(pairs, 0), [pairs.ravel().tolist()]
    box = (*start.tolist(), *extent.tolist())
    return LabelledObject(line.category, box, outline=outline, keypoints=keypoints)
