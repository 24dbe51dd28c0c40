"""Evaluating terms at chosen cells of one image, and convolutions on the patches around them."""

from __future__ import annotations

import numpy as np

from onnxpost.fusing.expressions import Convolution, Everywhere, Stored
from onnxpost.fusing.index_map import Grid
from onnxpost.fusing.maps import Maps
from onnxpost.fusing.targets import Target, weigh
from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size, quotient


class Cells(Target):
    """Some cells, numbered row by row, each once. Values are rows, one for each."""

    def __init__(self, maps: Maps, grid: Grid, image: Size, cells: Value) -> None:
        super().__init__(maps, grid)
        self._image, self._cells = image, cells
        self._wider: dict[int, Cells] = {}

    def look_up(self, expr: Stored | Everywhere) -> Value:
        table, plane = self.maps.tables[expr], expr.letters.replace("B", "")
        if not expr.letters and self.grid.only("BHW"):
            return table  # one row, which broadcasts
        index = self._cells
        if len(plane) < len(self.grid.only("HW")):
            index = {"": index * 0, "H": quotient(index, self.width), "W": index % self.width}[
                plane
            ]
        if "B" in expr.letters:
            index = index + self._image * self.maps.size(self.grid, plane)
        return table[index]

    def convolve(self, expr: Convolution) -> Value:
        if not expr.reach:
            return weigh(self.read(expr.channels), expr)
        around, channels = self._widened(expr.reach), len(expr.channels)
        rows = ops.concat([np.zeros((1, channels)), around.read(expr.channels)])
        slots = self._slots(expr, around._cells)
        if not expr.is_depthwise:
            return weigh(rows[slots].reshape(-1, channels * expr.weights[0, 0].size), expr)
        weights = expr.weights.reshape(channels, -1).T
        products = rows[slots.transpose()] * rows.like(weights[:, None]).named("weights")
        bias = rows.like(expr.bias).named("bias")
        return self.graph.op("Sum", *ops.split(products, [1] * len(weights), 0)).squeeze(0) + bias

    def _widened(self, reach: int) -> Cells:
        """These cells and those at most `reach` away."""
        if reach not in self._wider:
            plane = mark(self._cells, self.height * self.width)
            plane = plane.reshape(1, 1, self.height, self.width)
            side = 2 * reach + 1
            grown = self.graph.op("MaxPool", plane, kernel_shape=[side, side], pads=[reach] * 4)
            self._wider[reach] = Cells(self.maps, self.grid, self._image, ops.nonzero(grown > 0))
        return self._wider[reach]

    def _slots(self, expr: Convolution, known: Value) -> Value:
        """[n, taps]: where each tap's cell stands among `known`, from 1; 0 beyond the border."""
        margin = expr.reach
        pitch = self.width + 2 * margin

        def padded(cells: Value) -> Value:
            return cells + quotient(cells, self.width) * (2 * margin) + (pitch + 1) * margin

        slots = number(padded(known), (self.height + 2 * margin) * pitch, first=1)
        taps = np.indices(expr.weights.shape[2:]).reshape(2, -1).T
        down, right = (taps * expr.dilations - expr.pads[:2]).T
        return slots[padded(self._cells)[:, None] + (down * pitch + right)]


def mark(places: Value, length: Size) -> Value:
    """[length]: 1 at `places`, else 0."""
    graph = places.graph
    return ops.put_along(ops.full(graph, [length], 0), places, ops.full(graph, [places.size()], 1))


def number(places: Value, length: Size, first: int = 0) -> Value:
    """[length]: `first`, `first` + 1, ... at `places`, else 0."""
    graph = places.graph
    blank = ops.full(graph, [length], 0, np.int64)
    return ops.put_along(blank, places, ops.arange(graph, places.size()) + first)
