"""What the detector computes for one cell, as an expression that can be evaluated at any cells.

The leaves are dense tensors. A column is one of the values that an expression has for each cell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import Value, ops
from onnxpost.rewrite.fusing.index_map import Axis, Columns, Grid
from onnxpost.rewrite.fusing.quantisation import Quantisation, Quantiser

if TYPE_CHECKING:
    from onnxpost.rewrite.fusing.targets import Target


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

    def at(self, target: Target) -> Value:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class DenseTensor(Expression):
    """A tensor that the detector still computes for every cell, or one level's segment of it.

    `axes` and `counts` are the segment's axes and its columns along each. `before` lists the
    segments that precede it along `concat_axis`, each as its grid, dims and number of columns.
    """

    grid: Grid
    axes: tuple[Axis, ...]
    counts: tuple[int, ...]
    concat_axis: int | None = None
    before: tuple[tuple[Grid, str, int], ...] = ()
    is_map: bool = False  # whether the tensor is [B, C, H, W]

    @property
    def dims(self) -> str:
        return "".join(axis.dims for axis in self.axes)

    def at(self, target: Target) -> Value:
        return target.look_up(self)


@dataclass(frozen=True, eq=False)
class DenseChannels(Expression):
    """Channels that the prefilter computes for every cell, so that candidates only look them up."""

    source: Columns
    grid: Grid

    @property
    def dims(self) -> str:
        return self.grid.varying("BHW")

    @property
    def inputs(self) -> Sequence[Columns]:
        return (self.source,)

    def at(self, target: Target) -> Value:
        return target.look_up(self)


@dataclass(frozen=True, eq=False)
class Pointwise(Expression):
    """An elementwise operator. An operand is columns, a constant for each column, or a scalar."""

    op_type: str
    attributes: dict[str, Any]
    operands: tuple[NDArray[Any] | None, ...]

    @property
    def inputs(self) -> Sequence[Columns]:
        return [each for each in self.operands if each is not None and each.dtype == object]

    def at(self, target: Target) -> Value:
        values = (None if each is None else target.operand(each) for each in self.operands)
        return target.graph.op(self.op_type, *values, **self.attributes)


@dataclass(frozen=True, eq=False)
class Grouped(Expression):
    """Each row of `groups` times a matrix or, where there is none, through a softmax."""

    groups: Columns
    matrix: NDArray[np.float32] | None = None

    @property
    def inputs(self) -> Sequence[Columns]:
        return (self.groups,)

    def at(self, target: Target) -> Value:
        groups = target.read(self.groups.ravel()).reshape(-1, self.groups.shape[1])
        result = ops.softmax(groups) if self.matrix is None else groups @ self.matrix
        return result.reshape(-1, self.width)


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

    def at(self, target: Target) -> Value:
        return target.convolve(self)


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
