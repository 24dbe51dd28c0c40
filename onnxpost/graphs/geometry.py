"""Box formats, R-CNN deltas, and the overlap of upright and of rotated boxes.

Rotated boxes overlap by ProbIoU (Llerena et al., 2021), which takes a box as a Gaussian.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Value
from onnxpost.spec import conventions
from onnxpost.spec.conventions import DELTA_CLAMP, FARTHEST, FARTHEST_ROTATED, BoxFormat

# In these units the area of a box from 0.5 to 11,000 pixels a side fits float16. A power of two
# changes no rounding.
_SCALE = 1 / 64
_UNITS_IN_A_PAIR = 16
_LEAST_SIZE = 1e-3
_FAR = 1e3  # units, at which a pair no longer overlaps
_LEAST_DETERMINANT = 1e-4  # reached by parallel boxes 10,000 times as long as they are wide


@scoped("convert_boxes")
def convert_boxes(
    boxes: Value, source: BoxFormat, target: BoxFormat, plus_one: bool = False
) -> Value:
    """Convert `boxes` [..., 4] from the format `source` to the format `target`.

    The formats are "xyxy" (corners), "xywh" (top left and size) and "cxcywh" (centre and size).
    With `plus_one`, width = x2 - x1 + 1.

    >>> graphs.convert_boxes(Graph().input("boxes", [8, 4]), "cxcywh", "xyxy").shape
    (8, 4)
    """
    conventions.check_box_formats(source, target)
    if source == target:
        return boxes
    first, second = ops.split(boxes, [2, 2])
    extra = int(plus_one)
    size = second - first + extra if source == "xyxy" else second
    half = (size - extra) * 0.5
    start = {"xyxy": first, "xywh": first, "cxcywh": first - half}[source]
    end = first + half if source == "cxcywh" else first + (size - extra)
    pair = {"xyxy": (start, end), "xywh": (start, size), "cxcywh": (start + half, size)}[target]
    return ops.concat(pair, -1)


@scoped("encode_boxes")
def encode_boxes(
    boxes: Value, anchors: Value, weights: Sequence[float] = (1, 1, 1, 1), plus_one: bool = False
) -> Value:
    """The R-CNN deltas (dx, dy, dw, dh) that take `anchors` to `boxes`, times `weights`.

    Both are corners [..., 4], and broadcast. With `plus_one`, width = x2 - x1 + 1.

    >>> graph = Graph()
    >>> graphs.encode_boxes(graph.input("boxes", [8, 4]), graph.input("anchors", [8, 4])).shape
    (8, 4)
    """
    centre, size = _centre_and_size(boxes, plus_one)
    anchor_centre, anchor_size = _centre_and_size(anchors, plus_one)
    deltas = ops.concat([(centre - anchor_centre) / anchor_size, ops.log(size / anchor_size)], -1)
    return deltas * weights


@scoped("decode_boxes")
def decode_boxes(
    deltas: Value,
    anchors: Value,
    weights: Sequence[float] = (1, 1, 1, 1),
    clamp: float | None = DELTA_CLAMP,
    plus_one: bool = False,
) -> Value:
    """Apply R-CNN `deltas` [..., 4] to corner `anchors`, which broadcast, and give corners.

    The deltas are first divided by `weights`, and dw and dh are limited to `clamp`. With
    `plus_one`, width = x2 - x1 + 1.

    >>> graph = Graph()
    >>> graphs.decode_boxes(graph.input("deltas", [2, 8, 4]), graph.input("anchors", [8, 4])).shape
    (2, 8, 4)
    """
    shift, growth = ops.split(deltas / weights, [2, 2])
    if clamp is not None:
        growth = ops.minimum(growth, clamp)
    anchor_centre, anchor_size = _centre_and_size(anchors, plus_one)
    centre = anchor_centre + shift * anchor_size
    half = ops.exp(growth) * anchor_size * 0.5
    return ops.concat([centre - half, centre + half - int(plus_one)], -1)


def _centre_and_size(corners: Value, plus_one: bool) -> tuple[Value, Value]:
    start, end = ops.split(corners, [2, 2])
    size = end - start + int(plus_one)
    return start + size * 0.5, size


class Sides(NamedTuple):
    """Boxes as one tensor a coordinate, the form in which pairs broadcast fastest."""

    x1: Value
    y1: Value
    x2: Value
    y2: Value
    area: Value


@scoped("iou")
def iou(a: Value, b: Value, plus_one: bool = False) -> Value:
    """The IoU of each corner box of `a` [..., N, 4] with each of `b` [..., M, 4]: [..., N, M].

    A box with x2 <= x1 or y2 <= y1 is empty and gives 0. With `plus_one`, width = x2 - x1 + 1.

    >>> graph = Graph()
    >>> graphs.iou(graph.input("a", [5, 4]), graph.input("b", [3, 4])).shape
    (5, 3)
    """
    columns = Sides(*map(ops.swap_last_axes, sides(b, plus_one)))
    return overlap(sides(a, plus_one), columns)


def extents(boxes: Value, plus_one: bool) -> Value:
    """The corners between which overlap is measured: the end exclusive, never before the start."""
    boxes = ops.clip(boxes, -FARTHEST, FARTHEST)
    exclusive = boxes + np.array([0, 0, 1, 1]) if plus_one else boxes
    return ops.maximum(exclusive, boxes[..., [0, 1, 0, 1]])


def sides(boxes: Value, plus_one: bool = False) -> Sides:
    """[..., 4] -> five of [..., 1]."""
    x1, y1, x2, y2 = ops.split(extents(boxes, plus_one) * _SCALE, [1, 1, 1, 1])
    area = (x2 - x1) * (y2 - y1)
    # An empty box intersects nothing, so any area above 0 gives it an IoU of 0 and not NaN.
    return Sides(x1, y1, x2, y2, ops.where(area > 0, area, 1).named("area"))


def overlap(a: Sides, b: Sides) -> Value:
    """The IoU of boxes that broadcast against each other."""
    width = ops.relu(ops.minimum(a.x2, b.x2) - ops.maximum(a.x1, b.x1)).named("width")
    height = ops.relu(ops.minimum(a.y2, b.y2) - ops.maximum(a.y1, b.y1)).named("height")
    intersection = (width * height).named("intersection")
    return (intersection / (a.area + b.area - intersection).named("union")).named("overlap")


class Gaussians(NamedTuple):
    x: Value
    y: Value
    along: Value  # the standard deviation along the width
    across: Value
    cos: Value
    sin: Value


@scoped("rotated_iou")
def rotated_iou(a: Value, b: Value, plus_one: bool = False) -> Value:
    """The ProbIoU of each box of `a` [..., N, 5] with each of `b` [..., M, 5]: [..., N, M].

    A box is its corners before rotation, then the angle in radians about its centre. Empty boxes
    give 0. With `plus_one`, width = x2 - x1 + 1.

    >>> graph = Graph()
    >>> graphs.rotated_iou(graph.input("a", [5, 5]), graph.input("b", [3, 5])).shape
    (5, 3)
    """
    columns = Gaussians(*map(ops.swap_last_axes, gaussians(b, plus_one)))
    return rotated_overlap(gaussians(a, plus_one), columns)


def with_angles(boxes: Value, extras: Mapping[str, Value]) -> Value:
    """Boxes [n, 4] as rotated ones [n, 5] if there are angles among the `extras`."""
    return ops.concat([boxes, extras["angles"][:, None]], 1) if "angles" in extras else boxes


def gaussians(boxes: Value, plus_one: bool) -> Gaussians:
    """[..., 5] -> six of [..., 1]."""
    x1, y1, x2, y2, angle = ops.split(ops.clip(boxes, -FARTHEST_ROTATED, FARTHEST_ROTATED), [1] * 5)
    along, across = (ops.relu(side + int(plus_one)) * 12**-0.5 for side in (x2 - x1, y2 - y1))
    cos, sin = (boxes.graph.op(op_type, angle) for op_type in ("Cos", "Sin"))
    return Gaussians((x1 + x2) * 0.5, (y1 + y2) * 0.5, along, across, cos, sin)


def rotated_overlap(a: Gaussians, b: Gaussians) -> Value:
    """1 minus the Hellinger distance, in sums of squares, which lose nothing for thin boxes."""
    # In units that follow each pair's size, fourth powers of the sides fit float16.
    unit = (a.along + a.across + _LEAST_SIZE + (b.along + b.across)) / _UNITS_IN_A_PAIR
    a, b = (g._replace(along=g.along / unit, across=g.across / unit) for g in (a, b))
    dx, dy = (ops.clip(offset / unit, -_FAR, _FAR) for offset in (a.x - b.x, a.y - b.y))
    cos, sin = a.cos * b.cos + a.sin * b.sin, a.sin * b.cos - a.cos * b.sin
    area_a, area_b = a.along * a.across, b.along * b.across
    if_equal = area_a * 4 * area_b
    determinant = if_equal + _square(area_a - area_b)
    determinant += _square((a.along * b.along - a.across * b.across) * sin)
    determinant += _square((a.along * b.across - a.across * b.along) * cos)
    determinant = ops.maximum(determinant, _LEAST_DETERMINANT)

    def distance(g: Gaussians) -> Value:
        ahead, aside = dx * g.cos + dy * g.sin, dy * g.cos - dx * g.sin
        return _square(g.along * aside) + _square(g.across * ahead)

    near = ops.exp((distance(a) + distance(b)) * -0.25 / determinant)
    alike = near * ops.sqrt(if_equal / determinant)
    return (1 - ops.sqrt(ops.relu(1 - alike))).named("overlap")


def _square(x: Value) -> Value:
    return x * x
