"""Pascal VOC: an XML file for each image."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from onnxpost.check.evaluation.labels.dataset import Collector, Dataset, LabelledObject
from onnxpost.errors import OnnxpostError


def read_voc(files: Mapping[str, Path], collector: Collector) -> Dataset:
    objects = []
    for label, file in files.items():
        root = _parse(file)
        # Renaming an image and its label file leaves the <filename> inside stale.
        paths = collector.find(label) or collector.find(_text(root, "filename"))
        size = [_number(file, root, f"size/{side}", "0") for side in ("height", "width")]
        if image := collector.claim(label, paths, size):
            objects += [(image, name, each) for name, each in _objects(file, root)]
    categories = {name: n for n, name in enumerate(sorted({name for _, name, _ in objects}))}
    for image, name, each in objects:
        image.objects.append(replace(each, category=categories[name]))
    return collector.dataset("Pascal VOC", dict(enumerate(categories)), [])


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


def _objects(file: Path, root: Element) -> Iterator[tuple[str, LabelledObject]]:
    # Labelling tools count pixels from 0. The challenge counts from 1 and includes both ends, which
    # moves only the minimum. Roboflow adds 1 to all four numbers.
    database = _text(root, "source/database")
    end = int("roboflow" in database.lower())
    start = int(end or "VOC" in database)
    for index, element in enumerate(root.iter("object"), 1):
        where = f"{file}: object {index}"
        if not (name := _text(element, "name")):
            raise OnnxpostError(f"{where} has no <name>: give it its class")
        sides = "xmin", "ymin", "xmax", "ymax"
        left, top, right, bottom = (_number(where, element, f"bndbox/{side}") for side in sides)
        if right < left or bottom < top:
            raise OnnxpostError(f"{where} has a maximum below its minimum: swap them")
        box = left - start, top - start, right - left + start - end, bottom - top + start - end
        difficult = _text(element, "difficult").lower() in ("1", "true")
        yield name, LabelledObject(0, box, crowd=difficult)


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _number(where: object, element: Element, path: str, default: str = "") -> float:
    text = _text(element, path) or default
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    found = f"has {text!r:.40} for" if text else "has no"
    raise OnnxpostError(f"{where} {found} <{path}>: give a number of pixels, such as 12.5")
