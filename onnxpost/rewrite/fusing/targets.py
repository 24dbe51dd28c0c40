"""Evaluating expressions: on rows [n, K], one for each chosen cell, or on maps [B, H, W, K]."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import Graph, Value, ops
from onnxpost.graphs.core.value import Size, quotient
from onnxpost.graphs.decode.tables import DenseTable
from onnxpost.rewrite.axes import Axis, length, unfolded
from onnxpost.rewrite.fusing import expressions
from onnxpost.rewrite.fusing.expressions import Columns, Convolution, DenseTensor, Expression
from onnxpost.rewrite.fusing.plan import Plan
from onnxpost.rewrite.fusing.tensor_info import CellGrid
from onnxpost.rewrite.splicing.build import Received
from onnxpost.spec.recipe import Recipe

_MOST_SLICES = 16


class Maps:
    """The dense tensors as tables with a row a cell. Make it outside the loop over images."""

    def __init__(
        self, graph: Graph, plan: Plan, recipe: Recipe, received: Mapping[str, Received]
    ) -> None:
        self.graph, self._dims = graph, dict[str, Size]()
        self.tables: dict[Expression, Value] = {}  # [cells, width]
        # The inputs of a post-processing are read where they lie, and not through `tables`.
        self.inputs: dict[Expression, DenseTable] = {}
        stored = (expr for expr in plan.exprs if isinstance(expr, DenseTensor))
        for expr in sorted(stored, key=lambda expr: not expr.is_map):
            lengths, dtype = plan.info.shapes[expr.name], plan.info.dtypes[expr.name]
            shape = [None if np.ptp(each) else int(each[0]) for each in lengths]
            tensor = graph.existing(recipe.spliced_name(expr.name), shape, dtype)
            if expr.is_map:  # onnxruntime folds this into the step that leaves its NCHWc format
                by_cell = tensor.transpose(0, 2, 3, 1)
                sides = {side.dim: at for at, axis in enumerate(expr.grid) for side in axis}
                self._dims = {dim: by_cell.size(at) for dim, at in sides.items()} | self._dims
            else:
                by_cell = self._rearranged(tensor, expr)
            # onnxruntime crashes on moving a DequantizeLinear into a subgraph. Flatten stops that.
            self.tables[expr] = graph.op("Flatten", by_cell.reshape(-1, expr.width)).named("cells")
            if expr.is_map and expr.name in received and tensor.dtype.kind == "f":
                self.inputs[expr] = received[expr.name].cells(expr.width)

    def size(self, axis: Axis) -> Size:
        return length(axis, self._dims)

    def _rearranged(self, tensor: Value, expr: DenseTensor) -> Value:
        whole = ops.broadcast_to(tensor, *map(self.size, expr.axes))
        part, factors = unfolded(whole, expr.axes, self._dims)[expr.level]
        cells = [factors.index(side) for axis in expr.grid for side in axis]
        return part.transpose(*cells, *(at for at in range(part.rank) if at not in cells))


class Target(ABC):
    """The cells of one grid at which expressions are evaluated, each of them once."""

    def __init__(self, maps: Maps, grid: CellGrid, image: Size | None = None) -> None:
        self.maps, self.graph, self.grid, self._image = maps, maps.graph, grid, image
        self._values: dict[Expression, Value] = {}

    @abstractmethod
    def look_up(self, expr: Expression) -> Value: ...

    @abstractmethod
    def convolve(self, expr: Convolution) -> Value: ...

    def read(self, columns: Columns) -> Value:
        """The values of these columns, along the last axis."""
        runs: list[tuple[Expression, list[int]]] = []
        for column in columns.flat:
            if not runs or (runs[-1][0], runs[-1][1][-1] + 1) != (column.expr, column.index):
                runs.append((column.expr, []))
            runs[-1][1].append(column.index)
        if len(runs) <= _MOST_SLICES:
            return ops.concat([self._value(t)[..., run[0] : run[-1] + 1] for t, run in runs], -1)
        exprs = expressions.of(columns)
        starts = dict(zip(exprs, np.cumsum([0, *(expr.width for expr in exprs)]), strict=False))
        joined = ops.concat([self._value(expr) for expr in exprs], -1)
        order = [starts[column.expr] + column.index for column in columns.flat]
        # Gather copies one number at a time from a last axis, which is 5x as slow as this.
        columns_first = joined.transpose(-1, *range(joined.rank - 1))
        return columns_first[order].transpose(*range(1, joined.rank), 0)

    def _value(self, expr: Expression) -> Value:
        if expr not in self._values:
            if isinstance(expr, expressions.Pointwise | expressions.Grouped):
                self._values[expr] = expr.applied_to(*map(self.read, expr.inputs))
            elif isinstance(expr, Convolution):
                self._values[expr] = self.convolve(expr)
            else:
                self._values[expr] = self.look_up(expr)
        return self._values[expr]


class AllCells(Target):
    """Evaluates to maps [B, H, W, K]: of one image or, if `image` is None, of the batch."""

    def look_up(self, expr: Expression) -> Value:
        table = self.maps.tables[expr].reshape(*map(self.maps.size, self.grid), expr.width)
        return table if self._image is None else table[self._image : self._image + 1]

    def convolve(self, expr: Convolution) -> Value:
        source = self.read(expr.inputs[0])
        if self._image is None and not (expr.radius or expr.quantisation):
            return _conv_as_matmul(source, expr)  # the prefilter's few channels
        window: dict[str, Any] = {"pads": expr.pads, "dilations": expr.dilations}
        return _conv(source, expr, expr.weights, group=expr.groups, **window)


def _conv(x: Value, expr: Convolution, weights: NDArray[np.float32], **attributes: Any) -> Value:
    """With channels last. onnxruntime cancels the Transposes between two convolutions."""
    x = x.transpose(0, 3, 1, 2)
    if expr.quantisation:
        result = expr.quantisation.convolve(x, weights, expr.bias, **attributes)
    else:
        parameters = x.like(weights).named("weights"), x.like(expr.bias).named("bias")
        result = x.graph.op("Conv", x, *parameters, **attributes)
    return result.transpose(0, 2, 3, 1)


def _conv_as_matmul(patches: Value, expr: Convolution) -> Value:
    """A convolution of patches [n, taps * channels]; its groups become blocks of one matrix."""
    outputs, inputs = expr.width // expr.groups, expr.weights.shape[1]
    matrix = np.zeros((*expr.weights.shape[2:], inputs * expr.groups, expr.width), np.float32)
    for group, block in enumerate(np.split(expr.weights, expr.groups)):
        rows, columns = (slice(group * n, (group + 1) * n) for n in (inputs, outputs))
        matrix[..., rows, columns] = block.transpose(2, 3, 1, 0)
    matrix = matrix.reshape(-1, expr.width)
    if expr.quantisation:  # QLinearMatMul takes no bias, so the patches become a map of one column
        column = patches.reshape(1, -1, 1, len(matrix))
        return _conv(column, expr, matrix.T[..., None, None]).reshape(-1, expr.width)
    return patches @ patches.like(matrix).named("weights") + patches.like(expr.bias).named("bias")


class SelectedCells(Target):
    """Evaluates to rows [n, K], one for each of `cells`: indices y * width + x.

    They must be distinct if a convolution is evaluated.
    """

    def __init__(self, maps: Maps, grid: CellGrid, image: Size, cells: Value) -> None:
        super().__init__(maps, grid)
        self._image: Size = image
        self._cells = cells
        self._height, self._width = maps.size(grid.height), maps.size(grid.width)
        self._dilations: dict[int, SelectedCells] = {}

    def look_up(self, expr: Expression) -> Value:
        if expr in self.maps.inputs:
            return self.maps.inputs[expr].rows(self._image, self._cells)
        return self.maps.tables[expr][self._cells + self._image * self.maps.size(self.grid.plane)]

    def convolve(self, expr: Convolution) -> Value:
        if not expr.radius:
            return _conv_as_matmul(self.read(expr.inputs[0]), expr)
        around, channels = self._dilated(expr.radius), len(expr.inputs[0])
        rows = ops.concat([np.zeros((1, channels)), around.read(expr.inputs[0])])
        patch_rows = self._patch_rows(expr, around._cells)
        if not expr.is_elementwise:
            patches = rows[patch_rows].reshape(-1, channels * expr.weights[0, 0].size)
            return _conv_as_matmul(patches, expr)
        weights = expr.weights.reshape(channels, -1).T
        products = rows[patch_rows.transpose()] * rows.like(weights[:, None]).named("weights")
        bias = rows.like(expr.bias).named("bias")
        return self.graph.op("Sum", *ops.split(products, [1] * len(weights), 0)).squeeze(0) + bias

    def _dilated(self, radius: int) -> SelectedCells:
        """These cells and all that lie at most `radius` cells away from one of them."""
        if radius not in self._dilations:
            plane = indicator(self._cells, self._height * self._width)
            plane = plane.reshape(1, 1, self._height, self._width)
            side = 2 * radius + 1
            grown = self.graph.op("MaxPool", plane, kernel_shape=[side, side], pads=[radius] * 4)
            cells = ops.nonzero(grown > 0)
            self._dilations[radius] = SelectedCells(self.maps, self.grid, self._image, cells)
        return self._dilations[radius]

    def _patch_rows(self, expr: Convolution, known: Value) -> Value:
        """[n, taps]: for each cell and kernel tap, 1 + its row in `known`; 0 in the padding."""
        margin = expr.radius
        pitch = self._width + 2 * margin

        def padded(cells: Value) -> Value:
            return cells + quotient(cells, self._width) * (2 * margin) + (pitch + 1) * margin

        patch_rows = inverse_index(padded(known), (self._height + 2 * margin) * pitch, first=1)
        taps = np.indices(expr.weights.shape[2:]).reshape(2, -1).T
        down, right = (taps * expr.dilations - expr.pads[:2]).T
        return patch_rows[padded(self._cells)[:, None] + (down * pitch + right)]


def indicator(positions: Value, length: Size) -> Value:
    """A vector of `length` zeros, with 1 at `positions`."""
    blank = ops.full(positions.graph, [length], 0)
    return ops.put_along(blank, positions, ops.full(positions.graph, [positions.size()], 1))


def inverse_index(positions: Value, length: Size, first: int = 0) -> Value:
    """A vector of `length` zeros, with `first + i` at `positions[i]`."""
    blank = ops.full(positions.graph, [length], 0, np.int64)
    return ops.put_along(blank, positions, ops.arange(positions.graph, positions.size()) + first)
