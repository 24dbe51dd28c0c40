"""YOLO: a text file for each image and a line for each object, in fractions of the image.

After the class, a line has a box's centre and size, a box and keypoints, or a polygon.
"""

import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnxpost.check.evaluation.labels.dataset import Collector, Dataset, LabelledObject
from onnxpost.errors import OnnxpostError
from onnxpost.spec.names import YAML_SUFFIXES, read_names, read_yaml
from onnxpost.utils.files import read_text
from onnxpost.utils.text import counted

Shape = tuple[int, int] | None  # how many keypoints of how many numbers

_NAME_LISTS = ("classes.txt", "labels.txt", "names.txt")
_FOLDERS_UP = 2  # from DATASET/labels/val or DATASET/val/labels
_FARTHEST = 1.5  # a fraction may stray past the image's edge, but not this far
_BOX = 4
_PEEK = 4096


class _Line(NamedTuple):
    category: int
    values: tuple[float, ...]
    where: str


def holds_labels(file: Path) -> bool:
    """Whether a text file starts as labels do, unlike a read-me or a list of names or images."""
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        words = stream.read(_PEEK).lstrip().partition("\n")[0].split()[: _BOX + 1]
    return len(words) > _BOX and all(word[-1].isdigit() for word in words)


def read_yolo(files: Mapping[str, Path], collector: Collector, keypoints: Shape) -> Dataset:
    source, folders, lines, repeated = collector.source, set(), [], 0
    for name, file in files.items():
        paths = collector.find(name)
        if (paths or holds_labels(file)) and (image := collector.claim(name, paths)):
            written = list(_read_lines(file))
            # Training drops a line that repeats another. Kept, it is an object that nothing finds.
            distinct = {(line.category, line.values): line for line in written}.values()
            repeated += len(written) - len(distinct)
            lines += [(image, line) for line in distinct]
            folders.add(file.parent)
    names_file = _find_names(source, folders) if source.is_dir() else source
    names = read_names(names_file) if names_file else {}
    shape = _keypoint_shape([line for _, line in lines], _stated_shape(names_file) or keypoints)
    for image, line in lines:
        if names and line.category not in names:
            raise OnnxpostError(
                f"{line.where} has class {line.category}, but {names_file} names only "
                f"{min(names)} to {max(names)}. Correct one of them"
            )
        image.objects.append(_object(line, image.size, shape))
    notes = []
    if repeated:
        notes.append(f"Left out {counted(repeated, 'label line')} that repeated another exactly.")
    if names_file and source not in (names_file, names_file.parent):
        notes.append(f"The labels' class names are those of {names_file}.")
    numbers = names or sorted({line.category for _, line in lines})
    return collector.dataset("YOLO", {n: names.get(n) or str(n) for n in numbers}, notes)


def _read_lines(file: Path) -> Iterator[_Line]:
    for number, text in enumerate(read_text(file).splitlines(), 1):
        try:
            numbers = [float(word) for word in text.partition("#")[0].split()]
        except ValueError:
            numbers = [math.nan]
        if not numbers:
            continue
        where = f"{file}, line {number},"
        if not all(map(math.isfinite, numbers)) or numbers[0] < 0 or numbers[0] % 1:
            raise OnnxpostError(
                f"{where} reads {text.strip()!r:.60}: write a class number and then fractions, "
                "with spaces between, such as `0 0.5 0.5 0.2 0.1`"
            )
        yield _Line(int(numbers[0]), tuple(numbers[1:]), where)


def _find_names(source: Path, folders: set[Path]) -> Path | None:
    """The nearest file of names above the `folders` of the label files."""
    start = Path(os.path.commonpath([*folders] or [source]))
    below = [each for each in (start, *start.parents) if source in each.parents]
    for folder in (*below, source, *source.resolve().parents[:_FOLDERS_UP]):
        files = [file for file in filter(_lists_names, folder.glob("[!.]*")) if read_names(file)]
        files.sort(key=lambda file: (file.suffix.lower() not in YAML_SUFFIXES, file))
        for other in files[1:]:
            if read_names(other) != read_names(files[0]):
                raise OnnxpostError(
                    f"{files[0]} and {other} name the classes differently: put the right names "
                    f"alone in {source}, as classes.txt"
                )
        if files:
            return files[0]
    return None


def _lists_names(file: Path) -> bool:
    if (suffix := file.suffix.lower()) in YAML_SUFFIXES:  # most near a data set are about others
        return file.is_file() and b"names" in file.read_bytes()
    return (file.name.lower() in _NAME_LISTS or suffix in (".names", ".labels")) and file.is_file()


def _stated_shape(file: Path | None) -> Shape:
    match file and file.suffix.lower() in YAML_SUFFIXES and read_yaml(file).get("kpt_shape"):
        case [str(count), "2" | "3" as width] if count.isdecimal():
            return int(count), int(width)
    return None


def _keypoint_shape(lines: Sequence[_Line], expected: Shape) -> Shape:
    """That of the keypoints that follow the box. None if long lines are polygons."""
    long = [line.values for line in lines if len(line.values) > _BOX + 1]
    lengths = [len(values) - _BOX for values in long]
    if long and expected and statistics.mode(lengths) == math.prod(expected):
        return expected
    if len(set(lengths)) != 1:
        return None
    (centres, sizes, rest), length = np.split(np.array(long), [2, _BOX], 1), lengths[0]
    if length % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():
        return length // 3, 3
    if length % 2 or length == _BOX:  # four corners are a rotated box
        return None
    if expected and length == 2 * expected[0]:
        return expected[0], 2
    points = rest.reshape(len(rest), -1, 2)
    inside = (abs(points - centres[:, None]) <= sizes[:, None] / 2).all(2) | ~points.any(2)
    if len(long) > 1 and inside.all() and (abs(centres - 0.5) + sizes / 2 <= 0.51).all():
        raise OnnxpostError(
            f"{lines[0].where} may be a polygon, or a box with {length // 2} keypoints. For "
            f"keypoints, put `kpt_shape: [{length // 2}, 2]` in the labels' data.yaml"
        )
    return None


def _object(line: _Line, size: tuple[int, int], shape: Shape) -> LabelledObject:
    values, count, keypoints = np.array(line.values), len(line.values), []
    if shape and count == _BOX + math.prod(shape):
        values, points = values[:_BOX], values[_BOX:].reshape(shape)
        # Without a visibility, an unlabelled point is written as 0 0 or as a negative.
        seen = points[:, 2] if shape[1] == 3 else 2 * (points > 0).any(1)
        keypoints = np.column_stack([points[:, :2] * size[::-1], seen]).ravel().tolist()
    elif count != _BOX and (shape or count < _BOX or count % 2):
        hint = ", and no score" if count == _BOX + 1 else ""
        more = f"{shape[0]} keypoints of {shape[1]} numbers" if shape else "or a polygon's x y"
        raise OnnxpostError(
            f"{line.where} has {count + 1} numbers: write the class, then centre x, centre y, "
            f"width and height, {more}{hint}"
        )
    if abs(farthest := max(values, key=abs)) > _FARTHEST:
        raise OnnxpostError(
            f"{line.where} has {farthest:g}, but YOLO labels are fractions from 0 to 1: divide by "
            "the image's width and height"
        )
    pairs = values.reshape(-1, 2) * size[::-1]
    if len(values) > _BOX:
        start, extent, outline = pairs.min(0), np.ptp(pairs, 0), [pairs.ravel().tolist()]
    elif pairs[1].min() < 0:
        raise OnnxpostError(f"{line.where} has a negative width or height: correct it")
    else:
        start, extent, outline = pairs[0] - pairs[1] / 2, pairs[1], None
    box = (*start.tolist(), *extent.tolist())
    return LabelledObject(line.category, box, outline=outline, keypoints=keypoints)
