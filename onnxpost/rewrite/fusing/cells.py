"""Evaluating expressions sparsely: at selected cells of one image."""

from __future__ import annotations

import numpy as np

from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size, quotient
from onnxpost.rewrite.fusing.expressions import Convolution, DenseChannels, DenseTensor
from onnxpost.rewrite.fusing.index_map import Grid
from onnxpost.rewrite.fusing.maps import Maps
from onnxpost.rewrite.fusing.targets import Target, conv_as_matmul


class SelectedCells(Target):
    """Evaluates to rows [n, K], one for each of `cells`: distinct indices y * width + x."""

    def __init__(self, maps: Maps, grid: Grid, image: Size, cells: Value) -> None:
        super().__init__(maps, grid)
        self._image, self._cells = image, cells
        self._dilations: dict[int, SelectedCells] = {}

    def look_up(self, expr: DenseTensor | DenseChannels) -> Value:
        table, plane = self.maps.tables[expr], expr.dims.replace("B", "")
        if not expr.dims and self.grid.varying("BHW"):
            return table  # one row, which broadcasts
        index = self._cells
        if len(plane) < len(self.grid.varying("HW")):
            along = {"": index * 0, "H": quotient(index, self.width), "W": index % self.width}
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
