"""Evaluating an expression on rows [n, K], one for each cell, or on a feature map [B, K, H, W]."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import Graph, Value, ops
from onnxpost.graphs.core.value import Size, quotient, remainder
from onnxpost.graphs.decode.tables import DenseTable
from onnxpost.rewrite.axes import Side, dims_of, multiple
from onnxpost.rewrite.fusing.expressions import (
    Convolution,
    DenseChannels,
    DenseTensor,
    Expression,
    Grouped,
    Pointwise,
    expressions_in,
)
from onnxpost.rewrite.fusing.index_map import CellGrid, Columns
from onnxpost.rewrite.fusing.tensor_info import TensorInfo
from onnxpost.rewrite.splicing.received import Received

_MOST_SLICES = 16


class Maps:
    """The dense tensors as tables with a row a cell. Make it outside the loop over images."""

    def __init__(
        self,
        graph: Graph,
        info: TensorInfo,
        exprs: Sequence[Expression],
        rename: Callable[[str], str],
        received: Mapping[str, Received],
    ) -> None:
        self.graph, self._info, self._rename = graph, info, rename
        self._sizes: dict[CellGrid, dict[str, Size]] = {}
        self.tables: dict[DenseTensor | DenseChannels, Value] = {}  # [cells, width]
        stored = [expr for expr in exprs if isinstance(expr, DenseTensor)]
        for expr in sorted(stored, key=lambda expr: not expr.is_map):
            table = self._from_map(expr) if expr.is_map else self._rearranged(expr)
            self.add(expr, table)
        # The inputs of a post-processing are read where they lie, and not through `tables`.
        self.inputs: dict[Expression, DenseTable] = {
            expr: received[expr.name].cells(expr.width)
            for expr in stored
            if expr.is_map and expr.name in received and received[expr.name].dtype.kind == "f"
        }

    def add(self, expr: DenseTensor | DenseChannels, values: Value) -> None:
        """Store an expression's values, which are ordered cell by cell."""
        # onnxruntime crashes on moving a DequantizeLinear into a subgraph. Flatten stops that move.
        table = self.graph.op("Flatten", values.reshape(-1, expr.width))
        self.tables[expr] = table.named("cells")

    def size(self, grid: CellGrid, dims: str) -> Size:
        """The product of these lengths of a grid."""
        return math.prod(self._sizes[grid][dim] for dim in dims)

    def _tensor(self, name: str) -> Value:
        shape = [None if len({*each}) > 1 else each[0] for each in self._info.shapes[name].tolist()]
        return self.graph.existing(self._rename(name), shape, self._info.dtypes[name])

    def _from_map(self, expr: DenseTensor) -> Value:
        # onnxruntime folds this into the step that leaves its NCHWc format.
        table = self._tensor(expr.name).transpose(0, 2, 3, 1)
        self._sizes.setdefault(expr.grid, {dim: table.size(i) for i, dim in enumerate("BHW")})
        return table

    def _rearranged(self, expr: DenseTensor) -> Value:
        tensor = self._tensor(expr.name)
        if (at := expr.concat_axis) is not None:
            *earlier, length = (
                self.size(grid, dims_of(axis)) * multiple(axis)
                for grid, axis in (*expr.before, (expr.grid, expr.axes[at]))
            )
            start = sum(earlier)
            axis_in_tensor = at - (len(expr.axes) - tensor.rank)  # it may have been broadcast
            tensor = tensor[(*[slice(None)] * axis_in_tensor, slice(start, start + length))]
        if not expr.dims:
            return tensor
        factors = [factor for axis in expr.axes for factor in axis]
        sizes = [f if isinstance(f, int) else self.size(expr.grid, dims_of((f,))) for f in factors]
        cells = [factors.index(Side(dim)) for dim in "BHW" if dim in expr.dims]
        numbers = [at for at, factor in enumerate(factors) if isinstance(factor, int)]
        return tensor.reshape(*sizes).transpose(*cells, *numbers)


class Evaluator(ABC):
    """Evaluates each expression once."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._values: dict[Expression, Value] = {}

    @abstractmethod
    def leaf(self, expr: Expression) -> Value:
        """The value of an expression that depends on where its cells are."""

    def value(self, expr: Expression) -> Value:
        if expr not in self._values:
            self._values[expr] = self._evaluate(expr)
        return self._values[expr]

    def _evaluate(self, expr: Expression) -> Value:
        if isinstance(expr, Pointwise):
            values = (None if each is None else self.operand(each) for each in expr.operands)
            return self.graph.op(expr.op_type, *values, **expr.attributes)
        if isinstance(expr, Grouped):
            groups = self.read(expr.groups.ravel()).reshape(-1, expr.groups.shape[1])
            result = ops.softmax(groups) if expr.matrix is None else groups @ expr.matrix
            return result.reshape(-1, expr.width)
        return self.leaf(expr)

    def operand(self, operand: NDArray[Any]) -> Value:
        if operand.dtype == object:
            return self.read(operand)
        return self.graph.constant(operand, operand.dtype)

    def read(self, columns: Columns) -> Value:
        """The values of a flat array of `columns`, concatenated along axis 1."""
        runs: list[tuple[Expression, list[int]]] = []
        for column in columns:
            if not runs or (runs[-1][0], runs[-1][1][-1] + 1) != (column.expr, column.index):
                runs.append((column.expr, []))
            runs[-1][1].append(column.index)
        if len(runs) <= _MOST_SLICES:
            return ops.concat([self.value(t)[:, run[0] : run[-1] + 1] for t, run in runs], 1)
        exprs = expressions_in(columns)
        starts = dict(zip(exprs, np.cumsum([0, *(expr.width for expr in exprs)]), strict=False))
        joined = ops.concat([self.value(expr) for expr in exprs], 1)
        order = [starts[column.expr] + column.index for column in columns]
        # Gather copies one number at a time from a last axis, which is 5x as slow as this.
        return joined.transpose()[order].transpose() if joined.rank == 2 else joined[:, order]


class Target(Evaluator):
    """The cells of one grid at which expressions are evaluated."""

    def __init__(self, maps: Maps, grid: CellGrid) -> None:
        super().__init__(maps.graph)
        self.maps, self.grid = maps, grid
        self.height, self.width = maps.size(grid, "H"), maps.size(grid, "W")

    @abstractmethod
    def look_up(self, expr: DenseTensor | DenseChannels) -> Value: ...

    @abstractmethod
    def convolve(self, expr: Convolution) -> Value: ...

    def leaf(self, expr: Expression) -> Value:
        if isinstance(expr, DenseTensor | DenseChannels):
            return self.look_up(expr)
        assert isinstance(expr, Convolution)
        return self.convolve(expr)


class AllCells(Target):
    """Evaluates to a row for every cell: of one image or, if `image` is None, of the batch."""

    def __init__(self, maps: Maps, grid: CellGrid, image: Size | None = None) -> None:
        super().__init__(maps, grid)
        self._map = FeatureMap(maps, grid, image)

    def look_up(self, expr: DenseTensor | DenseChannels) -> Value:
        table = self._map.unfolded(expr)
        own = self.grid.varying("BHW" if self._map.image is None else "HW")
        if expr.dims and not set(own) <= set(expr.dims):
            sizes = [self.maps.size(self.grid, each) if each in own else 1 for each in "BHW"]
            table = ops.broadcast_to(table, *sizes, expr.width)
        return table.reshape(-1, expr.width)

    def convolve(self, expr: Convolution) -> Value:
        if not expr.radius and self._map.image is None:  # the prefilter's few channels
            return conv_as_matmul(self.read(expr.channels), expr)
        return self._map.value(expr).transpose(0, 2, 3, 1).reshape(-1, expr.width)


class FeatureMap(Target):
    """Evaluates to a feature map, so that convolutions run as Conv nodes."""

    def __init__(self, maps: Maps, grid: CellGrid, image: Size | None) -> None:
        super().__init__(maps, grid)
        self.image = image

    def unfolded(self, expr: DenseTensor | DenseChannels) -> Value:
        """[B, H, W, width], with a length of 1 where the expression does not vary."""
        sizes = [self.maps.size(self.grid, each) if each in expr.dims else 1 for each in "BHW"]
        table = self.maps.tables[expr].reshape(*sizes, expr.width)
        if self.image is None or "B" not in expr.dims:
            return table
        return table[self.image : self.image + 1]

    def look_up(self, expr: DenseTensor | DenseChannels) -> Value:
        return self.unfolded(expr).transpose(0, 3, 1, 2)

    def operand(self, operand: NDArray[Any]) -> Value:
        each_channel = operand.ndim and operand.dtype != object
        return super().operand(operand[:, None, None] if each_channel else operand)

    def convolve(self, expr: Convolution) -> Value:
        window: dict[str, Any] = {
            "pads": expr.pads,
            "dilations": expr.dilations,
            "group": expr.groups,
        }
        source = self.read(expr.channels)
        if expr.quantisation:
            return expr.quantisation.convolve(source, expr.weights, expr.bias, **window)
        weights = self.graph.constant(expr.weights).named("weights")
        bias = self.graph.constant(expr.bias).named("bias")
        return self.graph.op("Conv", source, weights, bias, **window)


def conv_as_matmul(patches: Value, expr: Convolution) -> Value:
    """A convolution of patches [n, taps * channels]; its groups become blocks of one matrix."""
    outputs, inputs = expr.width // expr.groups, expr.weights.shape[1]
    matrix = np.zeros((*expr.weights.shape[2:], len(expr.channels), expr.width), np.float32)
    for group, block in enumerate(np.split(expr.weights, expr.groups)):
        rows, columns = (slice(group * n, (group + 1) * n) for n in (inputs, outputs))
        matrix[..., rows, columns] = block.transpose(2, 3, 1, 0)
    matrix = matrix.reshape(-1, expr.width)
    if expr.quantisation:  # QLinearMatMul takes no bias, so the patches become a map of one column
        column = patches.reshape(1, -1, 1, len(matrix)).transpose(0, 3, 1, 2)
        result = expr.quantisation.convolve(column, matrix.T[..., None, None], expr.bias)
        return result.transpose(0, 2, 3, 1).reshape(-1, expr.width)
    weights = patches.like(matrix).named("weights")
    return patches @ weights + patches.like(expr.bias).named("bias")


class SelectedCells(Target):
    """Evaluates to rows [n, K], one for each of `cells`: indices y * width + x.

    They must be distinct if a convolution is evaluated.
    """

    def __init__(self, maps: Maps, grid: CellGrid, image: Size, cells: Value) -> None:
        super().__init__(maps, grid)
        self._image, self._cells = image, cells
        self._dilations: dict[int, SelectedCells] = {}

    def look_up(self, expr: DenseTensor | DenseChannels) -> Value:
        if expr in self.maps.inputs:
            return self.maps.inputs[expr].rows(self._image, self._cells)
        table, plane = self.maps.tables[expr], expr.dims.replace("B", "")
        if not expr.dims and self.grid.varying("BHW"):
            return table  # one row, which broadcasts
        index = self._cells
        if len(plane) < len(self.grid.varying("HW")):
            along = {
                "": index * 0,
                "H": quotient(index, self.width),
                "W": remainder(index, self.width),
            }
            index = along[plane]
        if "B" in expr.dims:
            index = index + self._image * self.maps.size(self.grid, plane)
        return table[index]

    def convolve(self, expr: Convolution) -> Value:
        if not expr.radius:
            return conv_as_matmul(self.read(expr.channels), expr)
        around, channels = self._dilated(expr.radius), len(expr.channels)
        rows = ops.concat([np.zeros((1, channels)), around.read(expr.channels)])
        patch_rows = self._patch_rows(expr, around._cells)
        if expr.quantisation or not expr.is_depthwise:
            return conv_as_matmul(
                rows[patch_rows].reshape(-1, channels * expr.weights[0, 0].size), expr
            )
        weights = expr.weights.reshape(channels, -1).T
        products = rows[patch_rows.transpose()] * rows.like(weights[:, None]).named("weights")
        bias = rows.like(expr.bias).named("bias")
        return self.graph.op("Sum", *ops.split(products, [1] * len(weights), 0)).squeeze(0) + bias

    def _dilated(self, radius: int) -> SelectedCells:
        """These cells and all that lie at most `radius` cells away from one of them."""
        if radius not in self._dilations:
            plane = indicator(self._cells, self.height * self.width)
            plane = plane.reshape(1, 1, self.height, self.width)
            side = 2 * radius + 1
            grown = self.graph.op("MaxPool", plane, kernel_shape=[side, side], pads=[radius] * 4)
            self._dilations[radius] = SelectedCells(
                self.maps, self.grid, self._image, ops.nonzero(grown > 0)
            )
        return self._dilations[radius]

    def _patch_rows(self, expr: Convolution, known: Value) -> Value:
        """[n, taps]: for each cell and kernel tap, 1 + its row in `known`; 0 in the padding."""
        margin = expr.radius
        pitch = self.width + 2 * margin

        def padded(cells: Value) -> Value:
            return cells + quotient(cells, self.width) * (2 * margin) + (pitch + 1) * margin

        patch_rows = inverse_index(padded(known), (self.height + 2 * margin) * pitch, first=1)
        taps = np.indices(expr.weights.shape[2:]).reshape(2, -1).T
        down, right = (taps * expr.dilations - expr.pads[:2]).T
        return patch_rows[padded(self._cells)[:, None] + (down * pitch + right)]


def indicator(positions: Value, length: Size) -> Value:
    """A vector of `length` zeros, with 1 at `positions`."""
    graph = positions.graph
    return ops.put_along(
        ops.full(graph, [length], 0), positions, ops.full(graph, [positions.size()], 1)
    )


def inverse_index(positions: Value, length: Size, first: int = 0) -> Value:
    """A vector of `length` zeros, with `first + i` at `positions[i]`."""
    graph = positions.graph
    blank = ops.full(graph, [length], 0, np.int64)
    return ops.put_along(blank, positions, ops.arange(graph, positions.size()) + first)
