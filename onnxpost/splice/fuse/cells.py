"""Evaluating terms at chosen cells of one image, and convolutions around them."""

from __future__ import annotations

from collections import Counter

import numpy as np

from onnxpost.graphs import Value, ops
from onnxpost.graphs.value import Size
from onnxpost.splice.fuse.layout import Grid
from onnxpost.splice.fuse.maps import Maps
from onnxpost.splice.fuse.marks import FEW
from onnxpost.splice.fuse.places import Band, Place, weigh
from onnxpost.splice.fuse.terms import Convolution, Everywhere, Stored, Term, terms_in

# What a cell costs, in multiplications of a dense convolution, as measured in onnxruntime.
_MATMUL_COST = 1.15
_GATHER_COST = 24  # for each number in a patch
_LAYER_COST = 40  # for each number that a layer puts out, in either form


class Cells(Place):
    """The cells within `reach` of the `chosen` ones, which ascend, as rows.

    `around` holds the places of each reach, once the choice for patches has been made.
    """

    def __init__(
        self,
        maps: Maps,
        grid: Grid,
        image: Size,
        chosen: Value,
        reach: int = 0,
        around: dict[int, Cells] | None = None,
    ) -> None:
        super().__init__(maps, grid)
        self._image, self._chosen, self._reach, self._around = image, chosen, reach, around
        self.cells = self._within(reach)

    def look_up(self, term: Stored | Everywhere) -> Value:
        table = self.maps.tables[term]
        if not term.letters:
            return table if self.grid.only("BHW") else table[self.cells]
        index = self.cells
        if (plane := term.letters.replace("B", "")) != self.grid.only("HW"):
            row, column = index // self.width, index % self.width
            index = {"": index * 0, "H": row, "W": column}.get("".join(sorted(plane)), index)
        return table[
            index + self._image * self.maps.size(self.grid, plane) if "B" in term.letters else index
        ]

    def convolve(self, term: Convolution) -> Value:
        if not term.reach:
            return weigh(self.read(term.channels), term)
        if self._around is not None:
            return self._by_patches(term, self._around)
        sparse, dense, reach = _costs(term)
        first, last = self._rows(reach)
        work = sum(self._count(self._within(each)) * cost for each, cost in sparse.items())
        few = (work < (last - first) * self.width * dense).named(FEW)

        def by_patches() -> list[Value]:
            return [Cells(self.maps, self.grid, self._image, self.cells, 0, {}).value(term)]

        def by_rows() -> list[Value]:
            band = Band(self.maps, self.grid, self._image, slice(first, last)).value(term)
            table = band.transpose(0, 2, 3, 1).reshape(-1, term.width)
            return [table[self.cells - first * self.width]]

        return self.graph.branch(few, by_patches, by_rows)[0]

    def _count(self, cells: Value) -> Value:
        return self.graph.pack([cells.size()])

    def _within(self, reach: int) -> Value:
        if not reach:
            return self._chosen
        blank = ops.full(self.graph, [self.height * self.width], 0)
        marked = ops.put_along(blank, self._chosen, ops.full(self.graph, [self._chosen.size()], 1))
        plane = marked.reshape(1, 1, self.height, self.width)
        grown = self.graph.op("MaxPool", plane, kernel_shape=[2 * reach + 1] * 2, pads=[reach] * 4)
        return ops.nonzero(grown > 0)

    def _rows(self, reach: int) -> tuple[Value, Value]:
        """The first row that the cells depend on, and the one past the last; never none."""
        rows = self.cells // self.width
        first, last = ops.concat([rows, [0]])[:1], ops.concat([[0], rows])[-1:]
        return ops.maximum(first - reach, 0), ops.minimum(last + (reach + 1), self.height)

    def _by_patches(self, term: Convolution, around: dict[int, Cells]) -> Value:
        reach = self._reach + term.reach
        if reach not in around:
            around[reach] = Cells(self.maps, self.grid, self._image, self._chosen, reach, around)
        channels = len(term.channels)
        rows = ops.concat([np.zeros((1, channels)), around[reach].read(term.channels)])
        slots = self._slots(term, around[reach].cells)
        if not _is_depthwise(term):
            return weigh(rows[slots].reshape(-1, channels * term.weights[0, 0].size), term)
        weights = term.weights.reshape(channels, -1).T
        products = rows[slots.transpose()] * rows.like(weights[:, None]).named("weights")
        total = products.graph.op("Sum", *ops.split(products, [1] * len(weights), 0))
        return total.squeeze(0) + rows.like(term.bias).named("bias")

    def _slots(self, term: Convolution, known: Value) -> Value:
        """[n, taps]: where each tap's cell stands among `known`, from 1; 0 beyond the border."""
        margin = term.reach
        pitch = self.width + 2 * margin

        def padded(cells: Value) -> Value:
            return cells + cells // self.width * (2 * margin) + (pitch + 1) * margin

        blank = ops.full(self.graph, [(self.height + 2 * margin) * pitch], 0, np.int64)
        slots = ops.put_along(blank, padded(known), ops.arange(self.graph, known.size()) + 1)
        taps = np.indices(term.weights.shape[2:]).reshape(2, -1).T
        down, right = (taps * term.dilations - term.pads[:2]).T
        return slots[padded(self.cells)[:, None] + (down * pitch + right)]


def _is_depthwise(term: Convolution) -> bool:
    return term.groups == len(term.channels) == term.width


def _costs(last: Convolution) -> tuple[dict[int, int], int, int]:
    """The cost of a cell at each reach by patches, that of a cell in the dense form, the reach."""
    visited: dict[tuple[Term, int], None] = {}
    pending: list[tuple[Term, int]] = [(last, 0)]
    sparse, dense = Counter[int](), dict[Term, int]()
    while pending:
        term, reach = entry = pending.pop()
        if entry in visited or isinstance(term, Everywhere):
            continue
        visited[entry] = None
        if isinstance(term, Convolution):
            patch = len(term.channels) * term.weights[0, 0].size
            products = 0 if _is_depthwise(term) else patch * term.width
            gathered = patch * (3 if _is_depthwise(term) else term.reach > 0)
            layer = term.width * _LAYER_COST
            sparse[reach] += int(products * _MATMUL_COST) + gathered * _GATHER_COST + layer
            dense[term] = term.weights.size + layer
            reach += term.reach
        pending += [(each, reach) for each in terms_in(*term.inputs)]
    return dict(sparse), sum(dense.values()), max(reach for _, reach in visited)
