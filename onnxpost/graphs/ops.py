"""NumPy's vocabulary for Values. Whatever differs between opsets ends here.

Axes are emitted non-negative: some onnxruntime versions misread a negative axis of an empty tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike
from onnx import numpy_helper

from onnxpost.graphs.core.builder import Graph
from onnxpost.graphs.core.value import Operand, Operator, Shape, Size, Value, of_kind

__all__ = [
    *("exp", "log", "sqrt", "relu", "sigmoid", "softmax", "floor", "ceil"),
    *("maximum", "minimum", "clip", "where"),
    *("reduce_sum", "reduce_prod", "reduce_mean", "reduce_max", "reduce_min", "any", "argmax"),
    *("nonzero", "top_k", "sort", "take_along", "put_along"),
    *("concat", "stack", "split", "broadcast_to", "pad", "full", "full_like", "arange"),
]


def _unary(op_type: str) -> Callable[[Value], Value]:
    return lambda x: x.graph.op(op_type, of_kind(x, "f"))


def _reduction(op_type: str, kinds: str = "if") -> Callable[..., Value]:
    def reduce(x: Value, axis: int, keepdims: bool = False) -> Value:
        axes = [of_kind(x, kinds).axis(axis)]
        return x.graph.op_on_axes(op_type, x, axes, keepdims=int(keepdims))

    return reduce


def _extreme(op_type: str, beats: Operator) -> Callable[[Operand, Operand], Value]:
    def choose(a: Operand, b: Operand) -> Value:
        a, b = _alike(a, b)
        if of_kind(a, "if").dtype.kind != "f" and a.graph.opset < 12:
            return where(beats(a, b), a, b)
        return a.graph.op(op_type, a, b)

    return choose


exp = _unary("Exp")
log = _unary("Log")
sqrt = _unary("Sqrt")
relu = _unary("Relu")
sigmoid = _unary("Sigmoid")
floor = _unary("Floor")
ceil = _unary("Ceil")
# On WebGPU, a reduction fails if its tensor is empty.
reduce_sum = _reduction("ReduceSum")
reduce_prod = _reduction("ReduceProd")
reduce_mean = _reduction("ReduceMean", "f")
reduce_max = _reduction("ReduceMax")  # the axis must not be empty
reduce_min = _reduction("ReduceMin")  # the axis must not be empty
maximum = _extreme("Max", Value.__gt__)
minimum = _extreme("Min", Value.__lt__)


def any(x: Value, axis: int, keepdims: bool = False) -> Value:
    return reduce_sum(x.astype(np.bool_).astype(np.float32), axis, keepdims) > 0


def clip(x: Value, low: Operand, high: Operand) -> Value:
    if x.dtype.kind != "f" or x.like(low).rank or x.like(high).rank:
        return minimum(maximum(x, low), high)
    return x.graph.op("Clip", x, x.like(low), x.like(high))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """Plain numbers take the other side's type, or float32."""
    graph = of_kind(condition, "b", "a comparison, as in x > 0").graph
    like = next((side for side in (a, b) if isinstance(side, Value)), graph.constant(0)).like
    parts = [condition, like(a), like(b)]
    if parts[1].dtype == np.bool_:  # for which onnxruntime has no Where
        if not all(isinstance(side, Value | bool) for side in (a, b)):
            raise TypeError("a number and a bool have no common type: convert with astype first")
        return (condition & parts[1]) | (~condition & parts[2])
    result = graph.op("Where", *parts)
    if None in result.shape:
        return result
    # The converter for LiteRT takes no Where that broadcasts.
    return graph.op("Where", *(broadcast_to(x, *cast(list[int], result.shape)) for x in parts))


def softmax(x: Value) -> Value:
    """Over the last axis, the only one on which all opsets agree."""
    return x.graph.op("Softmax", of_kind(x, "f"), axis=x.axis(-1))


def argmax(x: Value, axis: int, keepdims: bool = False) -> Value:
    """The first of equal maxima. The axis must not be empty."""
    x = x.astype(np.float32) if x.dtype == np.bool_ else x
    if x.rank == 1:  # which the older WebGPU build gets wrong
        return argmax(x[None], x.axis(axis) + 1, keepdims).squeeze(0)
    return x.graph.op("ArgMax", x, axis=x.axis(axis), keepdims=int(keepdims))


def nonzero(x: Value) -> Value:
    """The ascending positions, in the flattened tensor, of what is true."""
    if not x.rank or {*x.shape[:-1]} - {1}:
        x = x.reshape(-1)
    positions = x.graph.op("NonZero", x, shape=(x.rank, None))
    return positions.squeeze(0) if x.rank == 1 else positions[x.rank - 1]


def not_empty(x: Value) -> Value:
    return x.graph.op("Size", x, shape=()).astype(np.bool_)


def top_k(x: Value, k: Size, largest: bool = True, axis: int = -1) -> tuple[Value, Value]:
    """The best `k` of an axis, or all if there are fewer, and their positions.

    The axis must not be empty, and `x` must hold no NaN. OpenVINO, MNN and Qualcomm's NPU order
    equal values in their own ways; where that matters, use `stable_top_k` or `best_positions`.
    """
    axis = x.axis(axis)
    k = least(k, x.size(axis))
    shape = (*x.shape[:axis], k if isinstance(k, int) else None, *x.shape[axis + 1 :])
    inputs, order = [of_kind(x, "if"), x.graph.pack([k])], {"axis": axis, "largest": int(largest)}
    values, positions = x.graph.op_with_outputs("TopK", inputs, [shape, shape], **order)
    return values, positions


def best_first(x: Value, k: int) -> tuple[Value, Value]:
    """`top_k` of a vector. Down a column, OpenVINO too keeps a few equal values in order."""
    inputs, shapes = [x[:, None], x.graph.pack([least(k, x.size())])], [(None, 1)] * 2
    values, positions = x.graph.op_with_outputs("TopK", inputs, shapes, axis=0)
    return values.squeeze(1), positions.squeeze(1)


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


def argsort(x: Value) -> Value:
    """Ascending along the last axis. Of equal values, see `top_k`."""
    return top_k(x, x.size(-1), largest=False)[1]


def group_order(groups: Value) -> Value:
    """`argsort` of int64 `groups` [m] that also keeps equal ones in order in OpenVINO."""
    return argsort(groups * groups.size() + arange(groups.graph, groups.size()))


def least(a: Any, b: Any) -> Any:
    """The smaller of two lengths, or of integers that may be Values or arrays."""
    if isinstance(a, Value) or isinstance(b, Value):
        return a if a is b else minimum(a, b)
    return min(a, b) if isinstance(a, int) else np.minimum(a, b)


def most(a: Any, b: Any) -> Any:
    """The larger, likewise."""
    if isinstance(a, Value) or isinstance(b, Value):
        return maximum(a, b)
    return max(a, b) if isinstance(a, int) else np.maximum(a, b)


def concat(parts: Sequence[Operand], axis: int = 0) -> Value:
    first, *others = _alike(*parts)
    axis = first.axis(axis)
    return first.graph.op("Concat", first, *others, axis=axis) if others else first


def stack(parts: Sequence[Operand], axis: int = 0) -> Value:
    values = _alike(*parts)
    before = [slice(None)] * values[0][None].axis(axis)
    return concat([value[(*before, None)] for value in values], axis)


def split(x: Value, lengths: Sequence[int], axis: int = -1) -> list[Value]:
    """Parts of these lengths, which add up to that of the axis."""
    axis = x.axis(axis)
    if x.shape[axis] not in (None, sum(lengths)) or min(lengths, default=-1) < 0:
        raise TypeError(f"axis {axis} of {x} cannot be split into the lengths {list(lengths)}")
    if len(lengths) == 1:
        return [x]
    shapes = [(*x.shape[:axis], length, *x.shape[axis + 1 :]) for length in lengths]
    if x.graph.opset >= 13:
        return x.graph.op_with_outputs("Split", [x, x.graph.pack(lengths)], shapes, axis=axis)
    return x.graph.op_with_outputs("Split", [x], shapes, axis=axis, split=lengths)


def take_along(x: Value, positions: Value, axis: int = 0) -> Value:
    """NumPy's `take_along_axis`. On the other axes, `positions` is as long as `x`."""
    _check_along(x, positions, axis)
    return x.graph.op("GatherElements", x, positions, axis=x.axis(axis))


def take_rows(x: Value, positions: Value) -> Value:
    """[B, m, ...], [B, p] -> [B, p, ...]: each image's own rows."""
    rest = [x.size(axis) for axis in range(2, x.rank)]
    return x.reshape(-1, *rest)[flat_positions(positions, x.size(1))]


def flat_positions(positions: Value, count: Size) -> Value:
    """`positions` [B, p] among each image's `count` rows, as positions among all rows."""
    if positions.shape[0] == 1:
        return positions
    return positions + (arange(positions.graph, positions.size(0)) * count)[:, None]


def swap_last_axes(x: Value) -> Value:
    return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2)


def put_along(x: Value, positions: Value, updates: Value, axis: int = 0) -> Value:
    """A copy of `x` with `updates` at `positions`, which must not repeat."""
    _check_along(x, positions, axis)
    updates = x.like(updates).shaped(*positions.shape)
    return x.graph.op("ScatterElements", x, positions, updates, axis=x.axis(axis))


def broadcast_to(x: Value, *sizes: Size) -> Value:
    shape = _static(sizes)
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.rank > len(shape) or not all(a in (1, b) or None in (a, b) for a, b in pairs):
        raise TypeError(f"{x} cannot be broadcast to {list(shape)}")
    if x.shape == shape and None not in shape:
        return x
    return x.graph.op("Expand", x, x.graph.pack(sizes), shape=shape)


def full(graph: Graph, sizes: Sequence[Size], fill: float, dtype: DTypeLike = np.float32) -> Value:
    value = numpy_helper.from_array(np.array([fill], dtype))
    return graph.op("ConstantOfShape", graph.pack(sizes), value=value, shape=_static(sizes))


def full_like(x: Value, fill: float) -> Value:
    value = numpy_helper.from_array(np.array([x.like(fill).known]))
    return x.graph.op("ConstantOfShape", x.graph.op("Shape", x), value=value, shape=x.shape)


def arange(graph: Graph, stop: Size) -> Value:
    """0, 1, ... stop - 1, as int64."""
    end = stop.squeeze(0) if isinstance(stop, Value) else stop
    bounds = [graph.constant(bound, np.int64) for bound in (0, end, 1)]
    return graph.op("Range", *bounds, shape=_static([stop]))


def pad(x: Value, before: Sequence[Size], after: Sequence[Size], fill: float = 0) -> Value:
    """`fill` around `x`, by so many entries on each axis. On WebGPU, `x` must not be empty."""
    if len(before) != len(after) or (len(before) != x.rank and None not in _static(before)):
        raise TypeError(f"give a margin before and a margin after for each axis of {x}")
    if x.dtype == np.bool_ and x.graph.opset < 13:
        return pad(x.astype(np.uint8), before, after, fill).astype(np.bool_)
    margins = _static([*before, *after])
    shape: Shape = (None,) * x.rank
    if len(before) == x.rank:  # else one Value holds several margins
        sums = zip(x.shape, margins[: x.rank], margins[x.rank :], strict=True)
        shape = tuple(None if None in each else sum(n or 0 for n in each) for each in sums)
    if {*margins} == {0}:
        return x
    return x.graph.op("Pad", x, x.graph.pack([*before, *after]), x.like(fill), shape=shape)


def resize(planes: Value, height: Size, width: Size) -> Value:
    """[B, C, h, w] to [B, C, height, width]: bilinear between pixel centres."""
    graph, sizes = planes.graph, [planes.size(0), planes.size(1), height, width]
    unused = graph.constant([]) if graph.opset < 13 else None
    inputs = planes, unused, unused, graph.pack(sizes)
    return graph.op("Resize", *inputs, mode="linear", shape=_static(sizes))


def repeat_pixels(planes: Value, down: int, across: int) -> Value:
    """[B, C, h, w] to [B, C, h * down, w * across]."""
    if down == across == 1:
        return planes
    graph, times = planes.graph, [1, 1, down, across]
    shape = tuple(n and n * each for n, each in zip(planes.shape, times, strict=True))
    inputs = planes, graph.constant([]) if graph.opset < 13 else None, graph.constant(times)
    rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.op("Resize", *inputs, shape=shape, mode="nearest", **rule)


def pad_rows(x: Value, rows: int, fill: float = 0, axis: int = 0) -> Value:
    """`x`, then rows of `fill`, `rows` in all. Unlike Pad, this takes an empty `x` on WebGPU."""
    if x.shape[axis] == rows:
        return x
    sizes = [rows if at == axis else x.size(at) for at in range(x.rank)]
    longer = concat([x, full(x.graph, sizes, fill, x.dtype)], axis)
    return longer[(*[slice(None)] * axis, slice(rows))].shaped(*_static(sizes))


def _alike(*operands: Operand) -> list[Value]:
    """All as Values of the type of the first that is one."""
    if (first := next((x for x in operands if isinstance(x, Value)), None)) is None:
        raise TypeError("one argument at least must be a Value: use NumPy for plain numbers")
    return [*map(first.like, operands)]


def _check_along(x: Value, positions: Value, axis: int) -> None:
    pairs = [*zip(x.shape, positions.shape, strict=False)]
    others = pairs[: x.axis(axis)] + pairs[x.axis(axis) + 1 :]
    if positions.rank != x.rank or not all(a == b or None in (a, b) for a, b in others):
        raise TypeError(f"{positions} must be as long as {x} but for axis {axis}: use broadcast_to")


def _static(sizes: Sequence[Size]) -> Shape:
    return tuple(size if isinstance(size, int) else None for size in sizes)


def for_each_image(
    graph: Graph, batch: Size, compute: Callable[[Size], dict[str, Value]]
) -> dict[str, Value]:
    """Stack `compute(image)`, whose results have one shape for all images, along a first axis.

    `image` is the int 0 where the batch is one image, else an int64 scalar.
    """
    if isinstance(batch, int) and batch == 1:
        results = compute(0)
        with graph.scope("batch"):
            return {name: value[None] for name, value in results.items()}
    names: list[str] = []

    def trip(image: Value) -> list[Value]:
        results = compute(image.named("image"))
        names.extend(results)
        return list(results.values())

    stacks = graph.loop(trip, [], batch)
    for stack in stacks:  # afterwards, so that the nodes inside keep the names of their stages
        stack.edge.scope += "/batch"
    with graph.scope("batch"):
        return {name: _restated(stack, batch) for name, stack in zip(names, stacks, strict=True)}


def _restated(stack: Value, batch: Size) -> Value:
    """ONNX's reference evaluator joins the trips' results along their own first axis."""
    lengths = [length for length in stack.shape[1:] if length]
    if len(lengths) < stack.rank - 1:
        return stack
    return stack.graph.op("Reshape", stack, stack.graph.pack([batch, *lengths]), shape=stack.shape)
