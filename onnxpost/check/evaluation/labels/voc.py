"""Pascal VOC: an XML file for each image."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from onnxpost.check.evaluation.labels.dataset import (
    Dataset,
    LabelledObject,
    check_pixels,
    check_size,
)
from onnxpost.check.evaluation.labels.folders import ImageFolder
from onnxpost.errors import OnnxpostError


def read_voc(source: Path, files: Sequence[Path], folder: ImageFolder) -> Dataset:
    named: dict[Path, list[tuple[str, LabelledObject]]] = {}
    stated: dict[Path, tuple[Path, tuple[float, float]]] = {}
    for file in files:
        root = _parse(file)
        # Renaming an image and its label file leaves the <filename> inside stale.
        name = file.relative_to(source).as_posix()
        if not folder.find(name):
            name = _text(root, "filename") or name
        if path := folder.claim(name, str(file.relative_to(source))):
            named[path] = _objects(file, root)
            height, width = (_number(file, root, f"size/{side}", 0) for side in ("height", "width"))
            stated[path] = file, (height, width)
    names = sorted({name for objects in named.values() for name, _ in objects})
    categories = {name: category for category, name in enumerate(names)}
    images, notes = folder.with_objects(
        source,
        {
            path: [replace(each, category=categories[name]) for name, each in objects]
            for path, objects in named.items()
        },
    )
    for image in images:
        if image.path in stated:
            check_size(*stated[image.path], image)
    check_pixels(source, images, "xmin, ymin, xmax and ymax")
    return Dataset(source, "Pascal VOC", images, dict(enumerate(names)), notes)


def _parse(file: Path) -> Element:
    try:
        root = ElementTree.fromstring(file.read_bytes())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise OnnxpostError(
            f"{file} is not valid XML: {error}. Correct it, and save it as UTF-8"
        ) from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without a namespace
    if root.tag != "annotation":
        raise OnnxpostError(
            f"{file} starts with <{root.tag}>, and Pascal VOC with <annotation>: export the labels "
            "as Pascal VOC, or move the file away"
        )
    return root


def _objects(file: Path, root: Element) -> list[tuple[str, LabelledObject]]:
    # Labelling tools count pixels from 0. The challenge counts from 1 and includes both ends, which
    # moves only the minimum. Roboflow adds 1 to all four numbers.
    database = _text(root, "source/database")
    end = int("roboflow" in database.lower())
    start = int(end or "VOC" in database)
    objects = []
    for index, element in enumerate(root.iter("object"), 1):
        where = f"{file}: object {index}"
        if not (name := _text(element, "name")):
            raise OnnxpostError(f"{where} has no <name>: give it its class")
        left, top, right, bottom = (
            _number(where, element, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")
        )
        if right < left or bottom < top:
            raise OnnxpostError(f"{where} has a maximum below its minimum: swap them")
        difficult = _text(element, "difficult").lower() in ("1", "true")
        box = left - start, top - start, right - left + start - end, bottom - top + start - end
        objects.append((name, LabelledObject(0, box, crowd=difficult)))
    return objects


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _number(where: object, element: Element, path: str, default: float | None = None) -> float:
    text = _text(element, path)
    if not text and default is not None:
        return default
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    found = f"has {text!r:.40} for" if text else "has no"
    raise OnnxpostError(f"{where} {found} <{path}>: give a number of pixels, such as 12.5")
