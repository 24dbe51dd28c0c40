"""What the detector computes for one cell, as an expression that can be evaluated at any cells.

The leaves are dense tensors. A column is one of the values that an expression has for each cell.
Expressions hold the real values that 8-bit tensors stand for. Each quantised convolution still runs
on integers, so it rounds exactly as the detector's does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import Graph, Value
from onnxpost.rewrite.axes import Axis, dims_of
from onnxpost.rewrite.fusing.index_map import CellGrid, Columns

EIGHT_BITS = (np.int8, np.uint8)
_RISING = {"Sigmoid", "Relu", "Exp", "Sqrt", "Tanh", "Softplus", "Clip", "Add", "Sub"}
_RISING_IF_POSITIVE = {"Mul", "Div"}


@dataclass(frozen=True)
class Quantiser:
    """real = (stored - zero) * scale, where stored is uint8.

    An int8 tensor has the same real values with a zero point 128 higher. onnxruntime has fast
    kernels on x86-64 only for unsigned activations.
    """

    scale: float
    zero: int

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [np.array(self.scale, np.float32), np.array(self.zero, np.uint8)]

    def values(self, graph: Graph) -> list[Value]:
        return [graph.constant(array, array.dtype) for array in self.arrays]


@dataclass(frozen=True, eq=False)
class Quantisation:
    """How a convolution's input, weights and output are quantised."""

    source: Quantiser
    result: Quantiser
    weight_scales: NDArray[np.float32]  # one for each output channel
    weight_zero: NDArray[Any]  # a scalar of the weights' type

    def convolve(
        self, x: Value, weights: NDArray[np.float32], bias: NDArray[np.float32], **attributes: Any
    ) -> Value:
        """An 8-bit convolution from a real map to a real map, with real `weights` and `bias`."""
        graph, scales, zero = x.graph, self.weight_scales, self.weight_zero
        steps = scales * np.float32(self.source.scale)
        stored = np.rint(weights / scales[:, None, None, None]) + zero
        kernels = graph.constant(stored, zero.dtype).named("weights")
        sums = graph.constant(np.rint(bias / steps), np.int32).named("bias")
        source, result = self.source.values(graph), self.result.values(graph)
        x = graph.op("QuantizeLinear", x, *source)
        if np.ptp(scales) and graph.opset >= 13:
            # OpenVINO takes the scales of QLinearConv along the wrong axis. onnxruntime turns this
            # form into that operator.
            zeros = graph.constant(np.full(len(scales), zero), zero.dtype)
            inputs = [
                graph.op("DequantizeLinear", x, *source),
                graph.op("DequantizeLinear", kernels, graph.constant(scales), zeros, axis=0),
                graph.op("DequantizeLinear", sums, graph.constant(steps), axis=0),
            ]
            y = graph.op("QuantizeLinear", graph.op("Conv", *inputs, **attributes), *result)
        else:
            scale = graph.constant(scales if np.ptp(scales) else scales[0])
            inputs = [x, *source, kernels, scale, graph.constant(zero, zero.dtype), *result, sums]
            y = graph.op("QLinearConv", *inputs, **attributes)
        return graph.op("DequantizeLinear", y, *result)


@dataclass(frozen=True)
class Column:
    expr: Expression
    index: int


@dataclass(frozen=True, eq=False)
class Expression:
    """`width` numbers for each cell."""

    name: str  # the detector's tensor that they belong to
    width: int

    @property
    def columns(self) -> Columns:
        return np.array([Column(self, index) for index in range(self.width)])

    @property
    def inputs(self) -> Sequence[Columns]:
        return ()


@dataclass(frozen=True, eq=False)
class DenseTensor(Expression):
    """A tensor that the detector still computes for every cell, or one level's segment of it.

    `before` has the grid and the `concat_axis` of each segment that precedes it along that axis.
    """

    grid: CellGrid
    axes: tuple[Axis, ...]
    concat_axis: int | None = None
    before: tuple[tuple[CellGrid, Axis], ...] = ()
    is_map: bool = False  # whether the tensor is [B, C, H, W]

    @property
    def dims(self) -> str:
        return dims_of(*self.axes)


@dataclass(frozen=True, eq=False)
class DenseChannels(Expression):
    """Channels that the prefilter computes for every cell, so that candidates only look them up."""

    source: Columns
    grid: CellGrid

    @property
    def dims(self) -> str:
        return self.grid.varying("BHW")

    @property
    def inputs(self) -> Sequence[Columns]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Pointwise(Expression):
    """An elementwise operator. An operand is columns, a constant for each column, or a scalar."""

    op_type: str
    attributes: dict[str, Any]
    operands: tuple[NDArray[Any] | None, ...]

    @property
    def inputs(self) -> Sequence[Columns]:
        return [each for each in self.operands if each is not None and each.dtype == object]


@dataclass(frozen=True, eq=False)
class Grouped(Expression):
    """Each row of `groups` times a matrix or, where there is none, through a softmax."""

    groups: Columns
    matrix: NDArray[np.float32] | None = None

    @property
    def inputs(self) -> Sequence[Columns]:
        return (self.groups,)


@dataclass(frozen=True, eq=False)
class Convolution(Expression):
    """A convolution with stride 1 whose zero padding keeps the size of the map."""

    channels: Columns
    weights: NDArray[np.float32]
    bias: NDArray[np.float32]
    pads: tuple[int, ...]  # top, left, bottom, right
    dilations: tuple[int, ...]
    quantisation: Quantisation | None = None

    @property
    def inputs(self) -> Sequence[Columns]:
        return (self.channels,)

    @property
    def radius(self) -> int:
        """How many cells away it looks."""
        return max(self.pads)

    @property
    def groups(self) -> int:
        return len(self.channels) // self.weights.shape[1]

    @property
    def is_depthwise(self) -> bool:
        return self.groups == len(self.channels) == self.width

    def rounds_to(self, quantiser: Quantiser) -> bool:
        return self.quantisation is not None and self.quantisation.result == quantiser

    def only(self, which: list[int]) -> Convolution:
        """The same with these output channels alone."""
        part = replace(self, width=len(which), weights=self.weights[which], bias=self.bias[which])
        if whole := self.quantisation:
            part = replace(
                part, quantisation=replace(whole, weight_scales=whole.weight_scales[which])
            )
        return part


def expressions_in(*arrays: Columns) -> list[Expression]:
    return list(dict.fromkeys(column.expr for columns in arrays for column in columns.flat))


def expressions_under(
    exprs: Iterable[Expression], stop: Callable[[Expression], bool] = lambda _: False
) -> list[Expression]:
    """These expressions and all that they read, looking no further than where `stop` holds."""
    found, pending = dict[Expression, None](), list(exprs)
    while pending:
        if (expr := pending.pop()) not in found:
            found[expr] = None
            pending += [] if stop(expr) else expressions_in(*expr.inputs)
    return list(found)


def spatial_convolutions(exprs: Iterable[Expression]) -> list[Convolution]:
    """The last convolutions with a kernel above 1×1 that these expressions depend on."""

    def is_spatial(expr: Expression) -> TypeGuard[Convolution]:
        return isinstance(expr, Convolution) and expr.radius > 0

    return list(filter(is_spatial, expressions_under(exprs, is_spatial)))


def split_increasing(columns: Columns) -> tuple[Columns, list[Pointwise]]:
    """Split `columns` into their source and the increasing functions applied to it, in order.

    The largest score is that of the largest logit, so the prefilter can skip the activation.
    """
    steps: list[Pointwise] = []
    while len(exprs := expressions_in(columns)) == 1 and isinstance(step := exprs[0], Pointwise):
        if not _rises(step):
            break
        columns = step.inputs[0][np.vectorize(lambda column: column.index)(columns)]
        steps.insert(0, step)
    return columns, steps


def apply_all(steps: list[Pointwise], value: Value) -> Value:
    graph = value.graph
    for step in steps:
        others = [None if c is None else graph.constant(c, c.dtype) for c in step.operands[1:]]
        value = graph.op(step.op_type, value, *others, **step.attributes)
    return value


def _rises(step: Pointwise) -> bool:
    others = [each for each in step.operands[1:] if each is not None]
    if any(each.ndim for each in others):
        return False
    return step.op_type in _RISING or (step.op_type in _RISING_IF_POSITIVE and float(others[0]) > 0)
