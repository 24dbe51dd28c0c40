"""Exports for one image often drop the batch axis, so a batch would be mixed into another axis."""

from collections.abc import Sequence

from onnxpost.graphs import Value, ops
from onnxpost.rewrite.resizing.axes import (
    BATCH,
    Axis,
    Concatenated,
    Dims,
    NotResizableError,
    length,
)


def with_batch_axis(value: Value, axes: Sequence[Axis], dims: Dims) -> tuple[Value, list[Axis]]:
    """`value` with the images, which lie somewhere in its `axes`, on a new first axis."""
    for at, axis in enumerate(axes):
        match axis:
            case (Concatenated(levels),) if all(BATCH in level for level in levels):
                parts, kept, end = [], [], length((0,), dims)
                for level in levels:
                    start, end = end, end + length(level, dims)
                    part = value[(*[slice(None)] * at, slice(start, end))]
                    parts.append(
                        with_batch_axis(part, [*axes[:at], level, *axes[at + 1 :]], dims)[0]
                    )
                    kept.append(_without_batch(level))
                joined = (Concatenated(tuple(kept)),)
                return ops.concat(parts, at + 1), [(BATCH,), *axes[:at], joined, *axes[at + 1 :]]
    factors = [factor for axis in axes for factor in axis]
    if factors.count(BATCH) != 1:
        raise NotResizableError("it mixes the images of a batch")
    before = length(tuple(factors[: factors.index(BATCH)]), dims)
    result: list[Axis] = [(BATCH,), *map(_without_batch, axes)]
    images_first = value.reshape(before, dims["B"], -1).transpose(1, 0, 2)
    return images_first.reshape(*(length(axis, dims) for axis in result)), result


def _without_batch(axis: Axis) -> Axis:
    return tuple(factor for factor in axis if factor != BATCH)
