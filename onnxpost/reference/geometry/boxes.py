"""Box formats, and the R-CNN deltas between a box and its anchor. Boxes are [..., 4]."""

from collections.abc import Sequence

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.spec.conventions import DELTA_CLAMP, BoxFormat, check_box_formats


def convert_boxes(
    boxes: Array, source: BoxFormat, target: BoxFormat, plus_one: bool = False
) -> Array:
    """`graphs.convert_boxes` in NumPy: `boxes` [..., 4] from the format `source` to `target`.

    >>> reference.convert_boxes(np.array([5, 5, 10, 4]), "cxcywh", "xyxy").tolist()
    [0.0, 3.0, 10.0, 7.0]
    """
    check_box_formats(source, target)
    (first, second), extra = _halves(boxes), int(plus_one)
    if source == target:
        return np.concatenate([first, second], -1)
    start, end = {
        "xyxy": (first, second),
        "xywh": (first, first + (second - extra)),
        "cxcywh": (first - (second - extra) / 2, first + (second - extra) / 2),
    }[source]
    size = end - start + extra
    halves = {"xyxy": (start, end), "xywh": (start, size), "cxcywh": ((start + end) / 2, size)}
    return np.concatenate(halves[target], -1)


def encode_boxes(
    boxes: Array, anchors: Array, weights: Sequence[float] = (1, 1, 1, 1), plus_one: bool = False
) -> Array:
    """`graphs.encode_boxes` in NumPy: the deltas that take corner `anchors` to corner `boxes`.

    >>> reference.encode_boxes(np.array([5, 0, 15, 10]), np.array([0, 0, 10, 10])).tolist()
    [0.5, 0.0, 0.0, 0.0]
    """
    centre, size = _centres_and_sizes(boxes, plus_one)
    origin, unit = _centres_and_sizes(anchors, plus_one)
    deltas = np.concatenate([(centre - origin) / unit, np.log(size / unit)], -1)
    return deltas * np.array(weights, np.float32)


def decode_boxes(
    deltas: Array,
    anchors: Array,
    weights: Sequence[float] = (1, 1, 1, 1),
    clamp: float | None = DELTA_CLAMP,
    plus_one: bool = False,
) -> Array:
    """`graphs.decode_boxes` in NumPy: corner boxes from `deltas` and corner `anchors`.

    >>> reference.decode_boxes(np.array([0.5, 0, 0, 0]), np.array([0, 0, 10, 10])).tolist()
    [5.0, 0.0, 15.0, 10.0]
    """
    shift, growth = _halves(deltas / np.array(weights, np.float32))
    origin, unit = _centres_and_sizes(anchors, plus_one)
    centre, size = origin + shift * unit, np.exp(growth.clip(-np.inf, clamp)) * unit
    return np.concatenate([centre - size / 2, centre + size / 2 - int(plus_one)], -1)


def _centres_and_sizes(corners: Array, plus_one: bool) -> tuple[Array, Array]:
    start, end = _halves(corners)
    size = end - start + int(plus_one)
    return start + size / 2, size


def _halves(boxes: Array) -> tuple[Array, Array]:
    boxes = np.asarray(boxes, np.float32)
    return boxes[..., :2], boxes[..., 2:]
