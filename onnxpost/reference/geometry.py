"""Box formats, R-CNN deltas, and the overlap of upright and of rotated boxes.

Rotated boxes overlap by ProbIoU (Llerena et al., 2021), which takes a box as a Gaussian.
"""

from collections.abc import Sequence

import numpy as np

from onnxpost.reference.arrays import Array, coordinates
from onnxpost.spec import conventions
from onnxpost.spec.conventions import DELTA_CLAMP, FARTHEST, FARTHEST_ROTATED, TINY, BoxFormat


def convert_boxes(
    boxes: Array, source: BoxFormat, target: BoxFormat, plus_one: bool = False
) -> Array:
    """`graphs.convert_boxes` in NumPy: `boxes` [..., 4] from the format `source` to `target`.

    >>> reference.convert_boxes(np.array([5, 5, 10, 4]), "cxcywh", "xyxy").tolist()
    [0.0, 3.0, 10.0, 7.0]
    """
    conventions.check_box_formats(source, target)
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


def iou(a: Array, b: Array, plus_one: bool = False) -> Array:
    """`graphs.iou` in NumPy: corners `a` [..., N, 4] and `b` [..., M, 4] give [..., N, M].

    >>> reference.iou(np.array([[0, 0, 10, 10]]), np.array([[0, 0, 10, 5]])).tolist()
    [[0.5]]
    """
    ax1, ay1, ax2, ay2 = coordinates(a).clip(-FARTHEST, FARTHEST)[..., :, None]
    bx1, by1, bx2, by2 = coordinates(b).clip(-FARTHEST, FARTHEST)[..., None, :]

    def area(x1: Array, y1: Array, x2: Array, y2: Array) -> Array:
        return np.maximum(x2 + int(plus_one) - x1, 0) * np.maximum(y2 + int(plus_one) - y1, 0)

    left, top = np.maximum(ax1, bx1), np.maximum(ay1, by1)
    shared = area(left, top, np.minimum(ax2, bx2), np.minimum(ay2, by2))
    return shared / np.maximum(area(ax1, ay1, ax2, ay2) + area(bx1, by1, bx2, by2) - shared, TINY)


@np.errstate(all="ignore")
def rotated_iou(a: Array, b: Array, plus_one: bool = False) -> Array:
    """`graphs.rotated_iou` in NumPy: boxes `a` [..., N, 5] and `b` [..., M, 5] give [..., N, M].

    >>> lying, standing = np.array([[0, 0, 40, 10, 0]]), np.array([[0, 0, 40, 10, np.pi / 2]])
    >>> round(reference.rotated_iou(lying, standing).item(), 2)
    0.27
    """
    ax, ay, axx, ayy, axy, a_determinant = _gaussians(a, plus_one)[..., :, None]
    bx, by, bxx, byy, bxy, b_determinant = _gaussians(b, plus_one)[..., None, :]
    dx, dy, xx, yy, xy = ax - bx, ay - by, (axx + bxx) / 2, (ayy + byy) / 2, (axy + bxy) / 2
    determinant = xx * yy - xy**2
    apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant / 8
    unlike = np.log(determinant / np.sqrt(a_determinant * b_determinant)) / 2
    overlap = 1 - np.sqrt((1 - np.exp(-apart - unlike)).clip(0, 1))
    return np.where(a_determinant * b_determinant > 0, overlap, 0).astype(np.float32)


def _gaussians(boxes: Array, plus_one: bool) -> Array:
    """The mean, the covariance and its determinant, of the points of each box."""
    limited = coordinates(boxes).clip(-FARTHEST_ROTATED, FARTHEST_ROTATED)
    x1, y1, x2, y2, angle = limited.astype(float)
    along, across = (np.maximum(side + plus_one, 0) ** 2 / 12 for side in (x2 - x1, y2 - y1))
    cos, sin = np.cos(angle), np.sin(angle)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    xy = (along - across) * cos * sin
    return np.stack([(x1 + x2) / 2, (y1 + y2) / 2, xx, yy, xy, along * across])
