"""Intersection over union."""

from typing import NamedTuple

import numpy as np

from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.ops import clip, maximum, minimum, relu, split, swap_last_axes, where
from onnxpost.spec.conventions import FARTHEST

# In these units the area of a box from 0.5 to 11,000 pixels a side fits float16. A power of two
# changes no rounding.
_SCALE = 1 / 64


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
    columns = Sides(*map(swap_last_axes, sides(extents(b, plus_one))))
    return overlap(sides(extents(a, plus_one)), columns)


def extents(boxes: Value, plus_one: bool) -> Value:
    """The corners between which overlap is measured: the end exclusive, never before the start."""
    boxes = clip(boxes, -FARTHEST, FARTHEST)
    return maximum(boxes + np.array([0, 0, 1, 1]) if plus_one else boxes, boxes[..., [0, 1, 0, 1]])


def sides(extents: Value) -> Sides:
    """[..., 4] -> five of [..., 1]."""
    x1, y1, x2, y2 = split(extents * _SCALE, [1, 1, 1, 1])
    area = (x2 - x1) * (y2 - y1)
    # An empty box intersects nothing, so any area above 0 gives it an IoU of 0 and not NaN.
    return Sides(x1, y1, x2, y2, where(area > 0, area, 1).named("area"))


def overlap(a: Sides, b: Sides) -> Value:
    """The IoU of boxes that broadcast against each other."""
    width = relu(minimum(a.x2, b.x2) - maximum(a.x1, b.x1)).named("width")
    height = relu(minimum(a.y2, b.y2) - maximum(a.y1, b.y1)).named("height")
    intersection = (width * height).named("intersection")
    return (intersection / (a.area + b.area - intersection).named("union")).named("overlap")
