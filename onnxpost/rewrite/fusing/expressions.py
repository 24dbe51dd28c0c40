"""What the detector computes for one cell, as an expression that can be evaluated at any cells.

The leaves are dense tensors. A column is one of the values that an expression has for each cell.
Expressions hold the real values that 8-bit tensors stand for. Each quantised convolution still runs
on integers, so it rounds exactly as the detector's does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import Value, ops
from onnxpost.rewrite.axes import Axis
from onnxpost.rewrite.fusing.tensor_info import CellGrid

Columns = NDArray[Any]  # of `Column`: which of a cell's values stands at each position
_RISING = {"Sigmoid", "Relu", "Exp", "Sqrt", "Tanh", "Softplus", "Clip", "Add", "Sub"}
_SCALING = {"Mul", "Div"}


class Quantiser(NamedTuple):
    """real = (stored - zero) * scale, where stored is uint8.

    An int8 tensor has the same real values with a zero point 128 higher. onnxruntime has fast
    kernels on x86-64 only for unsigned activations.
    """

    scale: NDArray[np.float32]
    zero: NDArray[np.uint8]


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
        steps = scales * self.source.scale
        stored = np.rint(weights / scales[:, None, None, None]) + zero
        kernels = graph.constant(stored, zero.dtype).named("weights")
        sums = graph.constant(np.rint(bias / steps), np.int32).named("bias")
        source = [graph.constant(each, each.dtype) for each in self.source]
        result = [graph.constant(each, each.dtype) for each in self.result]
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
    operands: Sequence[NDArray[Any] | None]  # columns, or constants

    @property
    def columns(self) -> Columns:
        return np.array([Column(self, index) for index in range(self.width)])

    @property
    def inputs(self) -> list[Columns]:
        return [each for each in self.operands if each is not None and each.dtype == object]

    @property
    def radius(self) -> int:
        """How many cells away it looks."""
        return 0

    def among(self, columns: Columns) -> NDArray[np.bool_]:
        """Which of these columns are its own."""
        return np.reshape([column.expr is self for column in columns.flat], columns.shape)


@dataclass(frozen=True, eq=False)
class DenseTensor(Expression):
    """A tensor that the detector still computes for every cell.

    It is a map [B, C, H, W], or else one `level` of a tensor that is broadcast to these `axes`.
    """

    grid: CellGrid
    axes: Sequence[Axis] = ()
    level: int = 0
    is_map: bool = True


@dataclass(frozen=True, eq=False)
class Pointwise(Expression):
    """An elementwise operator. A constant operand has a value for each column, or is a scalar."""

    op_type: str
    attributes: dict[str, Any]

    @property
    def rises(self) -> bool:
        """Whether it is one increasing function of its first operand, for all columns."""
        others = [each for each in self.operands[1:] if each is not None]
        if any(each.ndim for each in others):
            return False
        return self.op_type in _RISING or (self.op_type in _SCALING and float(others[0]) > 0)

    def applied_to(self, *inputs: Value) -> Value:
        graph, given = inputs[0].graph, iter(inputs)
        operands = [
            x if x is None else next(given) if x.dtype == object else graph.constant(x, x.dtype)
            for x in self.operands
        ]
        return graph.op(self.op_type, *operands, **self.attributes)


@dataclass(frozen=True, eq=False)
class Grouped(Expression):
    """Each row of its operand times a matrix or, where there is none, through a softmax."""

    matrix: NDArray[np.float32] | None

    def applied_to(self, rows: Value) -> Value:
        groups = rows.reshape(-1, self.inputs[0].shape[1])
        result = ops.softmax(groups) if self.matrix is None else groups @ self.matrix
        return result.reshape(-1, *map(rows.size, range(1, rows.rank - 1)), self.width)


@dataclass(frozen=True, eq=False)
class Convolution(Expression):
    """A convolution with stride 1 whose zero padding keeps the size of the map."""

    weights: NDArray[np.float32]
    bias: NDArray[np.float32]
    pads: list[int]  # top, left, bottom, right
    dilations: list[int]
    quantisation: Quantisation | None

    @property
    def radius(self) -> int:
        return max(self.pads)

    @property
    def groups(self) -> int:
        return len(self.inputs[0]) // self.weights.shape[1]

    @property
    def is_elementwise(self) -> bool:
        """Whether it is depthwise and in float, so that its patches need no matrix."""
        return self.groups == len(self.inputs[0]) == self.width and not self.quantisation

    def only(self, which: list[int]) -> Convolution:
        """The same with these output channels alone."""
        whole, weights, bias = self.quantisation, self.weights[which], self.bias[which]
        part = whole and replace(whole, weight_scales=whole.weight_scales[which])
        return replace(self, width=len(which), weights=weights, bias=bias, quantisation=part)


def of(*arrays: Columns) -> list[Expression]:
    """The expressions to which these columns belong."""
    return list(dict.fromkeys(column.expr for columns in arrays for column in columns.flat))


def under(
    exprs: Iterable[Expression], stop: Callable[[Expression], object] = lambda _: False
) -> list[Expression]:
    """These expressions and all that they read, looking no further than where `stop` holds."""
    found, pending = dict[Expression, None](), list(exprs)
    while pending:
        if (expr := pending.pop()) not in found:
            found[expr] = None
            pending += [] if stop(expr) else of(*expr.inputs)
    return list(found)


def grid_of(columns: Columns) -> CellGrid:
    """The level to which the first of these columns belongs."""
    expr = columns.flat[0].expr
    return expr.grid if isinstance(expr, DenseTensor) else grid_of(expr.inputs[0])


def split_increasing(columns: Columns) -> tuple[Columns, list[Pointwise]]:
    """Split `columns` into their source and the increasing functions applied to it, in order.

    The largest score is that of the largest logit, so the prefilter can skip the activation.
    """
    match of(columns):
        case [Pointwise(rises=True) as step]:
            indices = np.vectorize(lambda column: column.index)(columns)
            source, earlier = split_increasing(step.inputs[0][indices])
            return source, [*earlier, step]
    return columns.copy(), []


def partly_read(columns: Columns) -> dict[Convolution, list[int]]:
    """The convolutions of which `columns` hold only some channels, and those channels."""
    plain = (expr for expr in of(columns) if isinstance(expr, Convolution) and expr.groups == 1)
    channels = {expr: [column.index for column in columns[expr.among(columns)]] for expr in plain}
    return {expr: own for expr, own in channels.items() if len(own) < expr.width}
