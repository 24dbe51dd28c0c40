"""Reading what a detector's owner found in some photos with their own code."""

import csv
import io
import json
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.heads.tuning import MOST_QUERIES
from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry import convert_boxes
from onnxpost.utils.files import PathLike, files_among, read_text, visible_files
from onnxpost.utils.images import ImageSource, NamedImage, named_images, read_image
from onnxpost.utils.text import some

_HEADER = ("image", "x1", "y1", "x2", "y2", "score", "label")
_FORMATS = (
    f"a CSV file with the header {','.join(_HEADER)}, a COCO results file, the output of "
    "`onnxpost run --json`, or a folder of YOLO text files with scores"
)
# A photo's name, and a detection in it as x1, y1, x2, y2, score, label, or none.
_Row = tuple[str, tuple[Any, ...]]


class KnownBoxes(NamedTuple):
    """What is in one photo. Detections come best first."""

    image: ImageSource
    boxes: Array  # [n, 4], corners in the photo's pixels
    scores: Array | None  # None for labels, which no detector gave
    labels: Sequence[int | str] = ()

    def first(self, count: int) -> "KnownBoxes":
        scores = None if self.scores is None else self.scores[:count]
        return KnownBoxes(self.image, self.boxes[:count], scores, self.labels[:count])

    def clipped(self, pixels: Array) -> "KnownBoxes":
        """With its boxes cut off at the edges of the photo."""
        return self._replace(boxes=self.boxes.clip(0, pixels.shape[1::-1] * 2).astype(np.float32))


class Expected(NamedTuple):
    """The photos that are both given and named in the file."""

    photos: list[KnownBoxes]
    left_out: int  # photos that the file names, and that were not given
    has_category_ids: bool  # labels are COCO's ids, and not the model's class numbers

    def on(self, photos: list[KnownBoxes]) -> "Expected":
        """With only these photos."""
        unused = sum(len(each.boxes) > 0 for each in self.photos) - len(photos)
        return self._replace(photos=photos, left_out=self.left_out + unused)


def read_expected(
    source: PathLike, images: ImageSource | Iterable[ImageSource] | None = None
) -> Expected:
    """The detections in `source`. Without `images`, its own paths must lead to the photos."""
    path, is_coco = Path(source), False
    if is_yolo := os.path.isdir(path):  # noqa: PTH112, since Path.is_dir raises on some names
        rows = [row for file in visible_files(path, {".txt"}) for row in _yolo_rows(file, path)]
    elif (text := read_text(path)).lstrip().startswith(("[", "{")):
        rows, is_coco = _read_json(text, path), text.lstrip().startswith("[")
    else:
        rows = [*_csv_rows(text, path)]
    if not any(detection for _, detection in rows):
        raise OnnxpostError(f"{path} holds no detections: give {_FORMATS}")
    by_name = defaultdict[tuple[str, ...], list[tuple[Any, ...]]](list)
    for name, detection in rows:
        by_name[_parts(name)] += [detection] if detection else []
    given = [*named_images(() if images is None else images)]
    if not given:
        names = dict.fromkeys(name.replace("\\", "/") for name, _ in rows)
        found = (files_among(path.parent / name, name)[:1] for name in names)
        given = [*named_images([each for files in found for each in files])]
    matches = _matched(by_name.keys(), given, path)
    photos = [_known(image.source, by_name[name], is_yolo) for name, image in matches.items()]
    if not any(len(photo.boxes) for photo in photos):
        named = some(dict.fromkeys(name for name, detection in rows if detection))
        raise OnnxpostError(f"{path} has detections in {named}: give those photos too")
    if (most := max(len(photo.boxes) for photo in photos)) > MOST_QUERIES:
        cause = f"{most:,} detections in one photo, over the limit of {MOST_QUERIES:,}"
        raise OnnxpostError(f"{path} has {cause}: raise your score threshold")
    if all(photo.boxes.max(initial=0) <= 2 for photo in photos):
        raise OnnxpostError(f"the boxes in {path} are fractions: give them in the photo's pixels")
    return Expected(photos, len(by_name) - len(photos), is_coco)


def _known(image: ImageSource, rows: Sequence[tuple[Any, ...]], in_fractions: bool) -> KnownBoxes:
    rows = sorted(rows, key=lambda row: -row[4])
    table = np.array([row[:5] for row in rows], np.float32).reshape(-1, 5)
    scale = read_image(image).shape[1::-1] * 2 if in_fractions else 1
    return KnownBoxes(image, table[:, :4] * scale, table[:, 4], [row[5] for row in rows])


def _parts(name: str) -> tuple[str, ...]:
    """From the file's stem upwards. COCO's image 139 is 000000000139.jpg."""
    path = PureWindowsPath(unicodedata.normalize("NFC", name).strip().casefold() or "-")
    stem = re.sub(r"\.[a-z][a-z\d]{1,3}$", "", path.name)
    return stem.lstrip("0") if stem.isdecimal() else stem, *path.parts[-2::-1]


def _matched(
    names: Iterable[tuple[str, ...]], images: Sequence[NamedImage], source: Path
) -> dict[tuple[str, ...], NamedImage]:
    """The photo for each name that has one. Folders only decide between equal file names."""
    by_stem = defaultdict[str, dict[str, NamedImage]](dict)
    for image in images:
        by_stem[_parts(image.title)[0]][os.path.realpath(image.title)] = image
    pairs = [
        (sum(takewhile(bool, map(eq, name, _parts(image.title)))), name, image)
        for name in names
        for image in by_stem[name[0]].values()
    ]
    matches, shared = dict[tuple[str, ...], NamedImage](), dict[object, int]()
    for length, name, image in sorted(pairs, key=lambda pair: -pair[0]):
        taken = shared.get(name, 0), shared.get(image.title, 0)
        if max(taken) == length:
            raise OnnxpostError(
                f"{source} does not tell {image.title} from another photo of that name: write "
                "each photo's path there, or rename one"
            )
        if not any(taken):
            matches[name], shared[name], shared[image.title] = image, length, length
    return matches


def _detection(where: str, box: Sequence[Any], score: Any, label: Any) -> tuple[Any, ...]:
    x1, y1, x2, y2, score = numbers = [*map(float, box), float(score)]
    if not all(math.isfinite(each) and abs(each) < 1e9 for each in numbers):
        raise OnnxpostError(f"{where} has a number that is not finite: correct or remove it")
    if x2 < x1 or y2 < y1:
        raise OnnxpostError(f"{where} has a box that ends before it starts: give its corners")
    if not 0 <= score <= 1:
        raise OnnxpostError(f"{where} has the score {score:g}: give scores from 0 to 1")
    if not (label := str(label).strip()):
        raise OnnxpostError(f"{where} has no label: give the class's number or its name")
    whole = re.fullmatch(r"(\d{1,9})([.,]0*)?", label)
    return *numbers, int(whole[1]) if whole else label


def _csv_rows(text: str, path: Path) -> Iterator[_Row]:
    lines = io.StringIO(text, newline=None).readlines()
    header_words = (re.findall(r"\w+", line.casefold()) for line in lines)
    start = next((at for at, words in enumerate(header_words) if {*_HEADER} <= {*words}), None)
    if start is None:
        raise OnnxpostError(f"{path} has no header that names its columns: give {_FORMATS}")
    reader = csv.reader(lines[start:], delimiter=max(",;\t|", key=lines[start].count))
    try:
        (_, header), *table = [(reader.line_num, [c.strip() for c in cells]) for cells in reader]
    except csv.Error as error:
        raise OnnxpostError(f"line {start + reader.line_num} of {path}: {error}") from None
    names = [name.casefold() for name in header]
    if unclear := [name for name in _HEADER if names.count(name) != 1]:
        raise OnnxpostError(f"the header of {path} must have one column {unclear[0]}: correct it")
    rows = [(at, cells, dict(zip(names, cells, strict=False))) for at, cells in table]
    # No score has thousands, so the scores show which mark is the decimal one.
    marks = ",." if any("," in row.get("score", "") for _, _, row in rows) else ".,"
    for at, cells, row in rows:
        where, (image, *values) = f"line {start + at} of {path}", (row.get(n, "") for n in _HEADER)
        if any(cells[len(names) :]):
            raise OnnxpostError(
                f"{where} has more cells than the header. If its numbers have decimal commas, "
                "separate the cells with semicolons"
            )
        if not any(values):
            yield from [(image, ())] if image else []
        elif not image:
            raise OnnxpostError(f"{where} names no image: give the photo's file name on every line")
        elif cells != header:
            *box, score = (_number(each, marks, where) for each in values[:-1])
            yield image, _detection(where, box, score, values[-1])


def _number(text: str, marks: str, where: str) -> float:
    """`marks` are the decimal one and that for thousands."""
    grouping = rf"(?<=\d)[\s'\u2019{marks[1]}](?=\d{{3}}(\D|$))"
    plain = re.sub(grouping, "", text).replace("\u2212", "-")
    try:
        if marks[1] in plain or (marks[1] in text and text.lstrip("-").startswith("0")):
            raise ValueError
        return float(plain.replace(marks[0], ".").rstrip("%")) / (100 if "%" in text else 1)
    except ValueError:
        raise OnnxpostError(
            f"{where} has {text[:40]!r} where a number should be: write it as 12{marks[0]}5, with "
            "the decimal mark of the scores"
        ) from None


def _read_json(text: str, path: Path) -> list[_Row]:
    try:
        return [*_json_rows(json.loads(text), path)]
    except OnnxpostError:
        raise
    except KeyError as key:
        raise OnnxpostError(f"{path} lacks the key {key}: give {_FORMATS}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise OnnxpostError(f"cannot read {path} ({error}): give {_FORMATS}") from None


def _json_rows(data: Any, path: Path) -> Iterator[_Row]:
    """Of COCO's results, which are a list, or of ours."""
    for at, each in enumerate(data if isinstance(data, list) else data["images"], 1):
        where = f"entry {at} of {path}"
        if isinstance(data, list):
            x, y, width, height = map(float, each["bbox"])
            found = (x, y, x + width, y + height), each["score"], each["category_id"]
            yield str(each.get("file_name", each["image_id"])), _detection(where, *found)
        elif not each.get("error"):
            own = [_detection(where, d["box"], d["score"], d["label"]) for d in each["detections"]]
            yield from ((str(each["image"]), detection) for detection in own or [()])


def _yolo_rows(file: Path, folder: Path) -> Iterator[_Row]:
    name = file.relative_to(folder).as_posix()
    yield name, ()
    for at, line in enumerate(read_text(file).splitlines() if file.stem != "classes" else (), 1):
        where, cells = f"line {at} of {file}", line.split()
        if len(cells) not in (0, 6):
            raise OnnxpostError(
                f"{where} has {len(cells)} values: give class, x, y, width, height and score, as "
                "Ultralytics does with save_conf. Files without scores are for --labels"
            )
        if cells:
            *box, score = (_number(each, ".,", where) for each in cells[1:])
            corners = convert_boxes(np.array(box), "cxcywh", "xyxy").tolist()
            yield name, _detection(where, corners, score, cells[0])
