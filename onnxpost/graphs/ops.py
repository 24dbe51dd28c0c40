"""NumPy's vocabulary for Values. Whatever differs between opsets ends here.

Axes are emitted non-negative: some onnxruntime versions misread a negative axis of an empty tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike
from onnx import numpy_helper

from onnxpost.graphs.core.builder import Graph
from onnxpost.graphs.core.value import Operand, Shape, Size, Value


def _unary(op_type: str) -> Callable[[Value], Value]:
    return lambda x: x.graph.op(op_type, x)


def _reduction(op_type: str) -> Callable[..., Value]:
    def reduce(x: Value, axis: int, keepdims: bool = False) -> Value:
        return x.graph.op_on_axes(op_type, x, [axis % x.rank], keepdims=int(keepdims))

    return reduce


exp = _unary("Exp")
log = _unary("Log")
sqrt = _unary("Sqrt")
relu = _unary("Relu")
sigmoid = _unary("Sigmoid")
floor = _unary("Floor")
ceil = _unary("Ceil")
reduce_sum = _reduction("ReduceSum")
reduce_prod = _reduction("ReduceProd")
reduce_max = _reduction("ReduceMax")  # the axis must not be empty
reduce_min = _reduction("ReduceMin")  # the axis must not be empty


def maximum(a: Value, b: Operand) -> Value:
    if a.dtype.kind != "f" and a.graph.opset < 12:
        return where(a > b, a, b)
    return a.graph.op("Max", a, a.like(b))


def minimum(a: Value, b: Operand) -> Value:
    if a.dtype.kind != "f" and a.graph.opset < 12:
        return where(a < b, a, b)
    return a.graph.op("Min", a, a.like(b))


def clip(x: Value, low: Operand, high: Operand) -> Value:
    if x.dtype.kind != "f" or x.like(low).rank or x.like(high).rank:
        return minimum(maximum(x, low), high)
    return x.graph.op("Clip", x, x.like(low), x.like(high))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """Plain numbers take the other side's type, or float32. Neither side may be bool."""
    graph = condition.graph
    dtype = next((side.dtype for side in (a, b) if isinstance(side, Value)), np.float32)
    like = graph.constant(0, dtype).like
    return graph.op("Where", condition, like(a), like(b))


def softmax(x: Value) -> Value:
    """Over the last axis, the only one on which all opsets agree."""
    return x.graph.op("Softmax", x, axis=x.rank - 1)


def argmax(x: Value, axis: int, keepdims: bool = False) -> Value:
    """The first of equal maxima. The axis must not be empty."""
    return x.graph.op("ArgMax", x, axis=axis % x.rank, keepdims=int(keepdims))


def nonzero(x: Value) -> Value:
    """The ascending positions, in the flattened tensor, of what is true."""
    if x.rank != 1:
        x = x.reshape(-1)
    return x.graph.op("NonZero", x, shape=(1, None)).squeeze(0)


def not_empty(x: Value) -> Value:
    return x.graph.op("Size", x, shape=()).astype(np.bool_)


def top_k(x: Value, k: Size, largest: bool = True, axis: int = -1) -> tuple[Value, Value]:
    """The best `k` of an axis, or all if there are fewer, and their positions.

    The axis must not be empty, and `x` must hold no NaN. On the last axis, OpenVINO orders equal
    values in its own way; where that matters, use `stable_top_k` or `best_positions`.
    """
    axis %= x.rank
    k = least(k, x.size(axis))
    shape = (*x.shape[:axis], k if isinstance(k, int) else None, *x.shape[axis + 1 :])
    values, positions = x.graph.op_with_outputs(
        "TopK", [x, x.graph.pack([k])], [shape, shape], axis=axis, largest=int(largest)
    )
    return values, positions


def stable_top_k(x: Value, k: Size) -> tuple[Value, Value]:
    """`top_k` in which equal values come in the order of their positions. It sorts all of `x`."""
    graph, length = x.graph, x.size(-1)
    values, positions = top_k(x, length)
    falls = (values < concat([values[..., :1], values[..., :-1]], -1)).astype(np.int64)
    ranks = graph.op("CumSum", falls, graph.constant(x.rank - 1, np.int64))
    _, order = top_k(ranks * length + positions, k, largest=False)
    return take_along(values, order, -1), take_along(positions, order, -1)


def best_positions(x: Value, k: Size) -> Value:
    """Where the best `k` of the last axis are, ascending. Of equal values, the first are taken."""
    cut, length = reduce_min(top_k(x, k)[0], -1, keepdims=True), x.size(-1)
    earliness = (length - arange(x.graph, length)).astype(np.int32)
    keys = earliness * (x >= cut).astype(np.int32) + earliness[:1] * (x > cut).astype(np.int32)
    return sort(top_k(keys, k)[1])


def sort(x: Value) -> Value:
    """Ascending along the last axis."""
    return top_k(x, x.size(-1), largest=False)[0]


def argsort(x: Value, descending: bool = False) -> Value:
    """Along the last axis. Of equal values, see `top_k`."""
    return top_k(x, x.size(-1), largest=descending)[1]


def group_order(groups: Value) -> Value:
    """`argsort` of int64 `groups` [m] that also keeps equal ones in order in OpenVINO."""
    return argsort(groups * groups.size() + arange(groups.graph, groups.size()))


def least(a: Size, b: Size) -> Size:
    """The smaller of two lengths."""
    if isinstance(a, Value):
        return a if a is b else minimum(a, b)
    return minimum(b, a) if isinstance(b, Value) else min(a, b)


def concat(parts: Sequence[Operand], axis: int = 0) -> Value:
    first = next(part for part in parts if isinstance(part, Value))
    if len(parts) == 1:
        return first
    return first.graph.op("Concat", *map(first.like, parts), axis=axis % first.rank)


def split(x: Value, lengths: Sequence[int], axis: int = -1) -> list[Value]:
    if len(lengths) == 1:
        return [x]
    axis %= x.rank
    shapes = [(*x.shape[:axis], length, *x.shape[axis + 1 :]) for length in lengths]
    if x.graph.opset >= 13:
        return x.graph.op_with_outputs("Split", [x, x.graph.pack(lengths)], shapes, axis=axis)
    return x.graph.op_with_outputs("Split", [x], shapes, axis=axis, split=lengths)


def take_along(x: Value, positions: Value, axis: int = 0) -> Value:
    return x.graph.op("GatherElements", x, positions, axis=axis % x.rank)


def take_rows(x: Value, positions: Value) -> Value:
    """[B, m, F], [B, p] -> [B, p, F]: each image's own rows."""
    first_rows = (arange(x.graph, x.size(0)) * x.size(1))[:, None]
    return x.reshape(-1, x.size(2))[positions + first_rows]


def swap_last_axes(x: Value) -> Value:
    return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2)


def put_along(x: Value, positions: Value, updates: Value, axis: int = 0) -> Value:
    """A copy of `x` with `updates` at `positions`, which must not repeat."""
    return x.graph.op("ScatterElements", x, positions, updates, axis=axis % x.rank)


def broadcast_to(x: Value, *sizes: Size) -> Value:
    return x.graph.op("Expand", x, x.graph.pack(sizes), shape=_static(sizes))


def full(graph: Graph, sizes: Sequence[Size], fill: float, dtype: DTypeLike = np.float32) -> Value:
    value = numpy_helper.from_array(np.array([fill], dtype))
    return graph.op("ConstantOfShape", graph.pack(sizes), value=value, shape=_static(sizes))


def full_like(x: Value, fill: float) -> Value:
    value = numpy_helper.from_array(np.array([fill], x.dtype))
    return x.graph.op("ConstantOfShape", x.graph.op("Shape", x), value=value, shape=x.shape)


def arange(graph: Graph, stop: Size) -> Value:
    """0, 1, ... stop - 1, as int64."""
    end = stop.squeeze(0) if isinstance(stop, Value) else stop
    bounds = [graph.constant(bound, np.int64) for bound in (0, end, 1)]
    return graph.op("Range", *bounds, shape=_static([stop]))


def pad(x: Value, before: Sequence[Size], after: Sequence[Size], fill: float = 0) -> Value:
    """`fill` around `x`, by so many entries on each axis."""
    if x.dtype == np.bool_ and x.graph.opset < 13:
        return pad(x.astype(np.uint8), before, after, fill).astype(np.bool_)
    margins = x.graph.pack([*before, *after])
    return x.graph.op("Pad", x, margins, x.like(fill), shape=(None,) * x.rank)


def resize(planes: Value, height: Size, width: Size) -> Value:
    """[B, C, h, w] to [B, C, height, width]: bilinear between pixel centres."""
    graph, sizes = planes.graph, [planes.size(0), planes.size(1), height, width]
    unused = graph.constant([]) if graph.opset < 13 else None
    inputs = planes, unused, unused, graph.pack(sizes)
    return graph.op("Resize", *inputs, mode="linear", shape=_static(sizes))


def repeat_pixels(planes: Value, times: int) -> Value:
    """[B, C, h, w] to [B, C, h * times, w * times]."""
    graph, shape = planes.graph, (*planes.shape[:2], None, None)
    unused = graph.constant([]) if graph.opset < 13 else None
    inputs = planes, unused, graph.constant([1, 1, times, times])
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.op("Resize", *inputs, shape=shape, **nearest)


def pad_rows(x: Value, rows: int, fill: float = 0, count: Size | None = None) -> Value:
    """`x`, then rows of `fill`, `rows` in all. Tensors of one length can share its `count`."""
    none: list[Size] = [0] * x.rank
    missing = rows - (x.size(0) if count is None else count)
    return pad(x, none, [missing, *none[1:]], fill).shaped(rows, *x.shape[1:])


def _static(sizes: Sequence[Size]) -> Shape:
    return tuple(size if isinstance(size, int) else None for size in sizes)
