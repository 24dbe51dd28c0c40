"""Box formats, and the R-CNN deltas between a box and its anchor. Boxes are [..., 4]."""

from collections.abc import Sequence

import numpy as np

from onnxpost.reference.arrays import Array, coordinates
from onnxpost.spec.conventions import DELTA_CLAMP, BoxFormat, check_box_formats


def convert_boxes(
    boxes: Array, source: BoxFormat, target: BoxFormat, plus_one: bool = False
) -> Array:
    """`graphs.convert_boxes` in NumPy: `boxes` [..., 4] from the format `source` to `target`.

    >>> reference.convert_boxes(np.array([5, 5, 10, 4]), "cxcywh", "xyxy").tolist()
    [0.0, 3.0, 10.0, 7.0]
    """
    check_box_formats(source, target)
    a, b, c, d = coordinates(boxes)
    extra = int(plus_one)
    if source == target:
        return np.stack([a, b, c, d], -1)
    if source == "xyxy":
        x1, y1, x2, y2 = a, b, c, d
    elif source == "xywh":
        x1, y1, x2, y2 = a, b, a + (c - extra), b + (d - extra)
    else:
        half_width, half_height = (c - extra) / 2, (d - extra) / 2
        x1, y1, x2, y2 = a - half_width, b - half_height, a + half_width, b + half_height
    width, height = x2 - x1 + extra, y2 - y1 + extra
    formats = {
        "xyxy": [x1, y1, x2, y2],
        "xywh": [x1, y1, width, height],
        "cxcywh": [(x1 + x2) / 2, (y1 + y2) / 2, width, height],
    }
    return np.stack(formats[target], -1)


def encode_boxes(
    boxes: Array, anchors: Array, weights: Sequence[float] = (1, 1, 1, 1), plus_one: bool = False
) -> Array:
    """`graphs.encode_boxes` in NumPy: the deltas that take corner `anchors` to corner `boxes`.

    >>> reference.encode_boxes(np.array([5, 0, 15, 10]), np.array([0, 0, 10, 10])).tolist()
    [0.5, 0.0, 0.0, 0.0]
    """
    x, y, w, h = _centres_and_sizes(boxes, plus_one)
    ax, ay, aw, ah = _centres_and_sizes(anchors, plus_one)
    deltas = np.stack([(x - ax) / aw, (y - ay) / ah, np.log(w / aw), np.log(h / ah)], -1)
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
    dx, dy, dw, dh = coordinates(deltas / np.array(weights, np.float32))
    if clamp is not None:
        dw, dh = np.minimum(dw, clamp), np.minimum(dh, clamp)
    ax, ay, aw, ah = _centres_and_sizes(anchors, plus_one)
    x, y, w, h = ax + dx * aw, ay + dy * ah, np.exp(dw) * aw, np.exp(dh) * ah
    extra = int(plus_one)
    return np.stack([x - w / 2, y - h / 2, x + w / 2 - extra, y + h / 2 - extra], -1)


def _centres_and_sizes(corners: Array, plus_one: bool) -> tuple[Array, Array, Array, Array]:
    x1, y1, x2, y2 = coordinates(corners)
    width, height = x2 - x1 + int(plus_one), y2 - y1 + int(plus_one)
    return x1 + width / 2, y1 + height / 2, width, height
