"""Where the cells of feature maps lie along a tensor's axes. Resizing and fusing both trace this.

An axis is a product of factors, outermost first, which are numbers or follow a batch, a height or
a width. For example, the 8,400 anchors of YOLOv8 are one factor that concatenates the axes
(H/8, W/8), (H/16, W/16) and (H/32, W/32).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import S, Size, quotient

# The lengths that Sides follow, such as "B", "H" and "W": ints, or Values for a dynamic model.
Dims = Mapping[str, Size]


class CannotRewrite(Exception):
    """A node cannot follow the input's shape, or run on single cells. The message says why."""


@dataclass(frozen=True)
class Side:
    """(dims[dim] + offset) // stride, or one of so many equal `parts` of that."""

    dim: str
    stride: int = 1
    offset: int = 0
    parts: int = 1


@dataclass(frozen=True)
class Concatenated:
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class AtMost:
    """What TopK leaves of an axis."""

    k: int
    axis: Axis


Factor = int | Side | Concatenated | AtMost
Axis = tuple[Factor, ...]
Part = tuple[Any, list[Axis]]  # of an array or a Value, with its axes
BATCH = Side("B")


def varies(axis: Axis) -> bool:
    return not all(isinstance(factor, int) for factor in axis)


def multiple(axis: Axis) -> int:
    """The product of an axis's plain numbers."""
    return math.prod(factor for factor in axis if isinstance(factor, int))


def length(axis: Axis, dims: Mapping[str, S]) -> S:
    """The length of an axis for an input with these `dims`."""
    product: Any = 1
    for factor in axis:
        match factor:
            case Side(dim, stride, offset):
                product = product * quotient(dims[dim] + offset, stride)
            case Concatenated(axes):
                product = product * sum(length(each, dims) for each in axes)
            case AtMost(k, source):
                product = product * ops.least(length(source, dims), k)
            case int():
                product = product * factor
    return quotient(product, math.prod(f.parts for f in axis if isinstance(f, Side)))


def spans(axes: Sequence[Axis], dims: Dims) -> list[slice]:
    """Where each of these axes lies once they are concatenated."""
    bounds = accumulate((length(axis, dims) for axis in axes), initial=0)
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def levels_along(at: int, tensor: Any, axes: Sequence[Axis], dims: Dims) -> Iterator[Part]:
    """If this axis concatenates levels, the part that each one has in an array or a Value."""
    match axes[at]:
        case (Concatenated(levels),):
            for level, span in zip(levels, spans(levels, dims), strict=True):
                yield tensor[(*[slice(None)] * at, span)], [*axes[:at], level, *axes[at + 1 :]]


def unfolded(tensor: Any, axes: Sequence[Axis], dims: Dims) -> list[tuple[Any, Axis]]:
    """Each level's part of an array or a Value, with an axis for each factor; and those factors."""
    apart = [(factor,) for axis in axes for factor in axis]
    tensor = tensor.reshape([length(axis, dims) for axis in apart])
    for at, (factor,) in enumerate(apart):
        if isinstance(factor, Concatenated):
            levels = levels_along(at, tensor, apart, dims)
            return [each for level in levels for each in unfolded(*level, dims)]
    return [(tensor, sum(apart, ()))]


def with_batch_axis(value: Value, axes: Sequence[Axis], dims: Dims) -> tuple[Value, list[Axis]]:
    """`value` with the images, which lie somewhere in its `axes`, on a new first axis.

    Exports for one image often drop the batch axis, so a batch would be mixed into another axis.
    """
    result: list[Axis] = [(BATCH,), *map(_without_batch, axes)]
    for at, axis in enumerate(axes):
        match axis:
            case (Concatenated(levels),) if all(BATCH in level for level in levels):
                each = levels_along(at, value, axes, dims)
                parts = [with_batch_axis(*level, dims)[0] for level in each]
                result[at + 1] = (Concatenated(tuple(map(_without_batch, levels))),)
                return ops.concat(parts, at + 1), result
    if (factors := sum(axes, ())).count(BATCH) != 1:
        raise CannotRewrite("it mixes the images of a batch")
    before = length(factors[: factors.index(BATCH)], dims)
    images_first = value.reshape(before, dims["B"], -1).transpose(1, 0, 2)
    return images_first.reshape(*(length(axis, dims) for axis in result)), result


def _without_batch(axis: Axis) -> Axis:
    return tuple(factor for factor in axis if factor != BATCH)


def rescaled(axis: Axis, scale: Fraction, result: int, exported: Mapping[str, int]) -> Axis:
    """A side of a feature map after padding, cropping and scaling that made it `result` long."""
    if scale == 1 and length(axis, exported) == result:
        return axis
    match [factor for factor in axis if not isinstance(factor, int)]:
        case [Side() as side]:
            times = scale * multiple(axis)
            if (stride := side.stride * side.parts / times).denominator == 1:
                cells = Fraction(exported[side.dim], int(stride))
                # Where the stride does not divide the side, the result shows which way it rounds.
                up = result >= math.ceil(cells)
                extra = result - (math.ceil(cells) if up else math.floor(cells))
                return (Side(side.dim, int(stride), int(extra * stride + up * (stride - 1))),)
    raise CannotRewrite("it slides over something that is no side of a feature map")


def reshaped(axes: Sequence[Axis], shape: Sequence[int], exported: Mapping[str, int]) -> list[Axis]:
    """The same factors, in the same order, grouped into axes that had these lengths."""
    pending, result = [*merged([factor for axis in axes for factor in axis])], list[Axis]()
    for at, wanted in enumerate(shape):
        axis: list[Factor] = []
        while pending and _exact(axis, exported) < wanted:
            axis.append(pending.pop(0))
        # A batch of one goes with the next axis, unless that is the last and holds the columns.
        before_columns = len(shape[at:]) == 2 and shape[-1] > 1
        takes_one = (before_columns or not axis) and (at > 0 or pending[:1] == [BATCH])
        if takes_one and pending and _exact(pending[:1], exported) == 1:
            axis.append(pending.pop(0))
        if (surplus := _exact(axis, exported) / wanted) != 1:
            outer = _exact(axis[-1:], exported) / surplus
            # Of the two parts of a side, that of the shorter axis is a count of groups or of the
            # pixels in a block, which stays as it is.
            parts = _split(axis.pop(), outer, surplus, outer_is_fixed=wanted < shape[at + 1])
            axis.append(parts[0])
            pending.insert(0, parts[1])
        result.append(tuple(axis))
    if pending:
        result[-1:] = [(*axis, *pending) for axis in result[-1:]]
    return result


def _split(
    factor: Factor, outer: Fraction, inner: Fraction, outer_is_fixed: bool
) -> tuple[Factor, Factor]:
    match factor:
        case int() if outer.denominator == inner.denominator == 1:
            return int(outer), int(inner)
        case Side() if outer_is_fixed and outer.denominator == 1:
            return int(outer), replace(factor, parts=factor.parts * int(outer))
        case Side() if not outer_is_fixed and inner.denominator == 1:
            return replace(factor, parts=factor.parts * int(inner)), int(inner)
        case Concatenated(axes) if inner.denominator == 1:
            # Each level was flattened together with its columns.
            ends = [(axis[:-1], multiple(axis[-1:]) / inner) for axis in map(merged, axes)]
            if all(count.denominator == 1 for _, count in ends):
                return Concatenated(tuple(merged([*a, int(n)]) for a, n in ends)), int(inner)
    raise CannotRewrite("it cuts across the cells of a feature map")


def merged(factors: Sequence[Factor]) -> Axis:
    """With each run of plain numbers multiplied out, and without ones."""
    result: list[Factor] = []
    for factor in factors:
        if result and isinstance(factor, int) and isinstance(last := result[-1], int):
            result[-1] = last * factor
        else:
            result.append(factor)
    return tuple(factor for factor in result if factor != 1)


def _exact(factors: Sequence[Factor], exported: Mapping[str, int]) -> Fraction:
    """`length` without rounding: a part of a side need not be whole until it is multiplied."""
    parts = math.prod(factor.parts for factor in factors if isinstance(factor, Side))
    return Fraction(length((*factors, parts), exported), parts)
