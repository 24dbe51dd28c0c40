"""Evaluating an expression on rows [n, K], one for each cell, or on a feature map [B, K, H, W]."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size
from onnxpost.rewrite.fusing.expressions import (
    Convolution,
    DenseChannels,
    DenseTensor,
    Expression,
    expressions_in,
)
from onnxpost.rewrite.fusing.index_map import Columns, Grid
from onnxpost.rewrite.fusing.maps import Maps

_MOST_SLICES = 16


class Target(ABC):
    """The cells of one grid at which expressions are evaluated. Each is evaluated once."""

    def __init__(self, maps: Maps, grid: Grid) -> None:
        self.maps, self.grid, self.graph = maps, grid, maps.graph
        self.height, self.width = maps.size(grid, "H"), maps.size(grid, "W")
        self._values: dict[Expression, Value] = {}

    @abstractmethod
    def look_up(self, expr: DenseTensor | DenseChannels) -> Value: ...

    @abstractmethod
    def convolve(self, expr: Convolution) -> Value: ...

    def value(self, expr: Expression) -> Value:
        if expr not in self._values:
            self._values[expr] = expr.at(self)
        return self._values[expr]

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


class AllCells(Target):
    """Evaluates to a row for every cell: of one image or, if `image` is None, of the batch."""

    def __init__(self, maps: Maps, grid: Grid, image: Size | None = None) -> None:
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

    def __init__(self, maps: Maps, grid: Grid, image: Size | None) -> None:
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
