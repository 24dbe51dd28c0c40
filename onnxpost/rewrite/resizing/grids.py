"""Constants with a value for each cell: grids of centres, strides, anchor sizes and priors.

Within one level, each of them is linear in the cell's row and column, so it can be continued.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.graphs import Value, ops
from onnxpost.rewrite.axes import Axis, CannotRewrite, Side, length, levels_along, varies
from onnxpost.rewrite.resizing.tracer import Tracer

# Of the largest value. Grids in int8 and float16 models are rounded by less.
_TOLERANCE = 0.01


def continue_grid(tracer: Tracer, node: onnx.NodeProto, index: int, result: Sequence[Axis]) -> None:
    """Replace an input that is constant, and has a value for each cell of the `result`."""
    values = tracer.tensors[node.input[index]]
    axes = [
        axis if varies(axis) and side == length(axis, tracer.exported) else (side,)
        for side, axis in zip(values.shape[::-1], result[::-1], strict=False)
    ][::-1]
    if node.input[index] in tracer.traced or not any(map(varies, axes)):
        return
    if values.dtype.kind in "iu" and values.dtype.itemsize == 1 and np.ptp(values):
        raise CannotRewrite("its grid is stored in 8 bits, which a larger one would not fit")
    real = values.astype(float)
    grid = _continued(tracer, real, axes, _TOLERANCE * abs(real).max())
    node.input[index] = name = tracer.name_of(grid.astype(values.dtype))
    tracer.tensors[name] = values
    tracer.grids += [name] if np.ptp(real) else []


def _continued(tracer: Tracer, values: NDArray[Any], axes: Sequence[Axis], slack: float) -> Value:
    """`values`, whose axes had their exported lengths, for any input."""
    apart: list[Axis] = [(factor,) for axis in axes for factor in axis]
    values = values.reshape([length(axis, tracer.exported) for axis in apart])
    for at in range(len(apart)):
        if levels := [*levels_along(at, values, apart, tracer.exported)]:
            grid = ops.concat([_continued(tracer, *level, slack) for level in levels], at)
            break
    else:
        grid = _one_level(tracer, values, sum(axes, ()), slack)
    return grid.reshape(*(length(axis, tracer.dims) for axis in axes))


def _one_level(tracer: Tracer, values: NDArray[Any], factors: Axis, slack: float) -> Value:
    """The value at the first cell, plus what each side adds along its own axis."""
    graph, dims, rank = tracer.builder, tracer.dims, values.ndim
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
        beyond = (new - stored).astype(np.float32) + _drift(tracer, new, side, slope)
        grid = grid + (graph.constant(steps).take(stored, at) + beyond.reshape(*shape) * slope)
    if not np.abs(fitted - values).max() <= slack:
        likely = "it may be a position embedding, made for one size"
        raise CannotRewrite(f"its constant is no regular grid; {likely}")
    return ops.broadcast_to(grid, *(length((factor,), dims) for factor in factors))


def _drift(tracer: Tracer, cells: Value, side: Side, slope: NDArray[Any]) -> Value | float:
    """How far, in cells, the centres move if the grid spreads them evenly over the image.

    SSD does so. It differs from steps of one stride only where the stride does not divide the side.
    """
    pixels, count = tracer.exported[side.dim], length((side,), tracer.exported)
    extent = np.abs(slope).max() * count
    if pixels % side.stride == 0 or not np.isclose(extent, [1, pixels], 1e-3).any():
        return 0
    sizes = tracer.dims[side.dim] * count, length((side,), tracer.dims) * pixels
    new_pixels, new_count = (cells.graph.pack([size]).astype(np.float32) for size in sizes)
    return (cells.astype(np.float32) + 0.5) * (new_pixels / new_count - 1)
