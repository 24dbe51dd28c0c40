"""Constants with a value for each cell: grids of centres, strides, anchor sizes and priors.

Within one level, each of them is linear in the cell's row and column, so it can be continued.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import Graph, Value, ops
from onnxpost.rewrite.axes import Axis, CannotRewrite, Concatenated, Dims, Side, length, spans

# Of the largest value. Grids in int8 and float16 models are rounded by less.
_TOLERANCE = 0.01


def continued(
    graph: Graph,
    values: NDArray[Any],
    axes: Sequence[Axis],
    exported: Mapping[str, int],
    dims: Dims,
) -> Value:
    """`values`, whose axes had their `exported` lengths, for an input with these `dims`."""
    slack = _TOLERANCE * np.abs(values.astype(float)).max()

    def build(part: NDArray[Any], own: Sequence[Axis]) -> Value:
        apart: list[Axis] = [(factor,) for axis in own for factor in axis]
        part = part.reshape([length(axis, exported) for axis in apart])
        for at, (factor,) in enumerate(apart):
            if isinstance(factor, Concatenated):
                levels = [
                    build(part[(*[slice(None)] * at, span)], [*apart[:at], axis, *apart[at + 1 :]])
                    for axis, span in zip(factor.axes, spans(factor.axes, exported), strict=True)
                ]
                return ops.concat(levels, at).reshape(*(length(axis, dims) for axis in own))
        grid = _one_level(graph, part, sum(own, ()), slack, exported, dims)
        return grid.reshape(*(length(axis, dims) for axis in own))

    if values.dtype.kind in "iu" and values.dtype.itemsize == 1 and np.ptp(values):
        raise CannotRewrite("its grid is stored in 8 bits, which a larger one would not fit")
    return build(values.astype(float), axes).astype(values.dtype)


def _one_level(
    graph: Graph,
    values: NDArray[Any],
    factors: Axis,
    slack: float,
    exported: Mapping[str, int],
    dims: Dims,
) -> Value:
    """The value at the first cell, plus what each side adds along its own axis."""
    rank = values.ndim
    sides = {at: factor for at, factor in enumerate(factors) if not isinstance(factor, int)}

    def edge(axis: int | None) -> NDArray[Any]:
        return values[tuple(slice(1 if at in sides and at != axis else None) for at in range(rank))]

    grid, fitted = graph.constant(edge(None)), edge(None)
    for at, side in sides.items():
        steps, count = edge(at) - edge(None), values.shape[at]
        if isinstance(side, Side) and side.dim != "B" and count == 1:
            raise CannotRewrite("a level of one cell does not show how its grid continues")
        if not steps.any():
            continue
        if not isinstance(side, Side):
            raise CannotRewrite("its constant has a value of its own for each row")
        shape = [-1 if axis == at else 1 for axis in range(rank)]
        old = np.arange(count).reshape(shape)
        centred = old - old.mean()
        slope = (steps * centred).sum(at, keepdims=True) / (centred**2).sum()
        fitted = fitted + slope * old
        # The stored values are kept as far as they go, with whatever rounding they have.
        new = ops.arange(graph, length((side,), dims))
        stored = ops.minimum(new, count - 1)
        beyond = (new - stored).astype(np.float32) + _drift(new, side, slope, exported, dims)
        grid = grid + (graph.constant(steps).take(stored, at) + beyond.reshape(*shape) * slope)
    if not np.abs(fitted - values).max() <= slack:
        raise CannotRewrite(
            "its constant is no regular grid; it may be a position embedding, made for one size"
        )
    return ops.broadcast_to(grid, *(length((factor,), dims) for factor in factors))


def _drift(
    cells: Value, side: Side, slope: NDArray[Any], exported: Mapping[str, int], dims: Dims
) -> Value | float:
    """How far, in cells, the centres move if the grid spreads them evenly over the image.

    SSD does so. It differs from steps of one stride only where the stride does not divide the side.
    """
    pixels, count = exported[side.dim], length((side,), exported)
    extent = np.abs(slope).max() * count
    if pixels % side.stride == 0 or not np.isclose(extent, [1, pixels], 1e-3).any():
        return 0
    new_pixels, new_count = (
        cells.graph.pack([size]).astype(np.float32)
        for size in (dims[side.dim] * count, length((side,), dims) * pixels)
    )
    return (cells.astype(np.float32) + 0.5) * (new_pixels / new_count - 1)
