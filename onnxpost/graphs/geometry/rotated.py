"""The overlap of rotated boxes: ProbIoU (Llerena et al., 2021), which takes a box as a Gaussian."""

from collections.abc import Mapping
from typing import NamedTuple

from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.ops import clip, concat, exp, maximum, relu, split, sqrt, swap_last_axes
from onnxpost.spec.conventions import FARTHEST_ROTATED

_UNITS_IN_A_PAIR = 16
_LEAST_SIZE = 1e-3
_FAR = 1e3  # units, at which a pair no longer overlaps
_LEAST_DETERMINANT = 1e-4  # reached by parallel boxes 10,000 times as long as they are wide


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
    columns = Gaussians(*map(swap_last_axes, gaussians(b, plus_one)))
    return rotated_overlap(gaussians(a, plus_one), columns)


def with_angles(boxes: Value, extras: Mapping[str, Value]) -> Value:
    """Boxes [n, 4] as rotated ones [n, 5] if there are angles among the `extras`."""
    return concat([boxes, extras["angles"][:, None]], 1) if "angles" in extras else boxes


def gaussians(boxes: Value, plus_one: bool) -> Gaussians:
    """[..., 5] -> six of [..., 1]."""
    x1, y1, x2, y2, angle = split(clip(boxes, -FARTHEST_ROTATED, FARTHEST_ROTATED), [1] * 5)
    along, across = (relu(side + int(plus_one)) * 12**-0.5 for side in (x2 - x1, y2 - y1))
    cos, sin = (boxes.graph.op(op_type, angle) for op_type in ("Cos", "Sin"))
    return Gaussians((x1 + x2) * 0.5, (y1 + y2) * 0.5, along, across, cos, sin)


def rotated_overlap(a: Gaussians, b: Gaussians) -> Value:
    """1 minus the Hellinger distance, in sums of squares, which lose nothing for thin boxes."""
    # In units that follow each pair's size, fourth powers of the sides fit float16.
    unit = (a.along + a.across + _LEAST_SIZE + (b.along + b.across)) / _UNITS_IN_A_PAIR
    a, b = (g._replace(along=g.along / unit, across=g.across / unit) for g in (a, b))
    dx, dy = (clip(offset / unit, -_FAR, _FAR) for offset in (a.x - b.x, a.y - b.y))
    cos, sin = a.cos * b.cos + a.sin * b.sin, a.sin * b.cos - a.cos * b.sin
    area_a, area_b = a.along * a.across, b.along * b.across
    if_equal = area_a * 4 * area_b
    determinant = maximum(
        if_equal
        + _square(area_a - area_b)
        + _square((a.along * b.along - a.across * b.across) * sin)
        + _square((a.along * b.across - a.across * b.along) * cos),
        _LEAST_DETERMINANT,
    )

    def distance(g: Gaussians) -> Value:
        ahead, aside = dx * g.cos + dy * g.sin, dy * g.cos - dx * g.sin
        return _square(g.along * aside) + _square(g.across * ahead)

    alike = exp((distance(a) + distance(b)) * -0.25 / determinant) * sqrt(if_equal / determinant)
    return (1 - sqrt(relu(1 - alike))).named("overlap")


def _square(x: Value) -> Value:
    return x * x
