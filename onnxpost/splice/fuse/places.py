"""Where terms are evaluated. Columns lie on axis 1, of rows [n, K] or of a map [B, K, H, W]."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import Value, ops
from onnxpost.graphs.value import Size
from onnxpost.splice.fuse.layout import Columns, Grid
from onnxpost.splice.fuse.maps import Maps
from onnxpost.splice.fuse.terms import Convolution, Everywhere, Stored, Term, terms_in

_MOST_SLICES = 16


class Place(ABC):
    """Some cells of one grid."""

    def __init__(self, maps: Maps, grid: Grid) -> None:
        self.maps, self.grid, self.graph = maps, grid, maps.graph
        self.height, self.width = maps.size(grid, "H"), maps.size(grid, "W")
        self._values: dict[Term, Value] = {}

    @abstractmethod
    def look_up(self, term: Stored | Everywhere) -> Value: ...

    @abstractmethod
    def convolve(self, term: Convolution) -> Value: ...

    def value(self, term: Term) -> Value:
        if term not in self._values:
            self._values[term] = term.at(self)
        return self._values[term]

    def operand(self, operand: NDArray[Any]) -> Value:
        if operand.dtype == object:
            return self.read(operand)
        return self.graph.constant(operand, operand.dtype)

    def read(self, columns: Columns) -> Value:
        """Flat `columns`, side by side."""
        runs: list[tuple[Term, list[int]]] = []
        for column in columns:
            if not runs or (runs[-1][0], runs[-1][1][-1] + 1) != (column.term, column.index):
                runs.append((column.term, []))
            runs[-1][1].append(column.index)
        if len(runs) <= _MOST_SLICES:
            return ops.concat([self.value(t)[:, run[0] : run[-1] + 1] for t, run in runs], 1)
        terms = terms_in(columns)
        starts = dict(zip(terms, np.cumsum([0, *(term.width for term in terms)]), strict=False))
        joined = ops.concat([self.value(term) for term in terms], 1)
        order = [starts[column.term] + column.index for column in columns]
        # Gather copies one number at a time from a last axis, which is 5x as slow as this.
        return joined.transpose()[order].transpose() if joined.rank == 2 else joined[:, order]


class AllCells(Place):
    """Every cell as a row: of one image or, for None, of the batch."""

    def __init__(self, maps: Maps, grid: Grid, image: Size | None = None) -> None:
        super().__init__(maps, grid)
        self._map = WholeMap(maps, grid, image)

    def look_up(self, term: Stored | Everywhere) -> Value:
        table = self._map.unfolded(term)
        own = self.grid.only("BHW" if self._map.image is None else "HW")
        if term.letters and not set(own) <= set(term.letters):
            sizes = [self.maps.size(self.grid, each) if each in own else 1 for each in "BHW"]
            table = ops.broadcast_to(table, *sizes, term.width)
        return table.reshape(-1, term.width)

    def convolve(self, term: Convolution) -> Value:
        if not term.reach and self._map.image is None:  # the screen's few channels
            return weigh(self.read(term.channels), term)
        return self._map.value(term).transpose(0, 2, 3, 1).reshape(-1, term.width)


class WholeMap(Place):
    """The same cells as a map, on which the host's own convolutions run."""

    def __init__(self, maps: Maps, grid: Grid, image: Size | None) -> None:
        super().__init__(maps, grid)
        self.image = image

    def unfolded(self, term: Stored | Everywhere) -> Value:
        """[B, H, W, width], with a length of 1 where the term does not vary."""
        sizes = [self.maps.size(self.grid, each) if each in term.letters else 1 for each in "BHW"]
        table = self.maps.tables[term].reshape(*sizes, term.width)
        if self.image is None or "B" not in term.letters:
            return table
        return table[self.image : self.image + 1]

    def look_up(self, term: Stored | Everywhere) -> Value:
        return self.unfolded(term).transpose(0, 3, 1, 2)

    def operand(self, operand: NDArray[Any]) -> Value:
        each_channel = operand.ndim and operand.dtype != object
        return super().operand(operand[:, None, None] if each_channel else operand)

    def convolve(self, term: Convolution) -> Value:
        weights = self.graph.constant(term.weights).named("weights")
        bias = self.graph.constant(term.bias).named("bias")
        inputs = self.read(term.channels), weights, bias
        return self.graph.op(
            "Conv", *inputs, pads=term.pads, dilations=term.dilations, group=term.groups
        )


def weigh(patches: Value, term: Convolution) -> Value:
    """A convolution of patches [n, taps * channels]; its groups become blocks of one matrix."""
    outputs, inputs = term.width // term.groups, term.weights.shape[1]
    matrix = np.zeros((*term.weights.shape[2:], len(term.channels), term.width), np.float32)
    for group, block in enumerate(np.split(term.weights, term.groups)):
        rows, columns = (slice(group * n, (group + 1) * n) for n in (inputs, outputs))
        matrix[..., rows, columns] = block.transpose(2, 3, 1, 0)
    weights = patches.like(matrix.reshape(-1, term.width)).named("weights")
    return patches @ weights + patches.like(term.bias).named("bias")
