"""A head's tensor that is never computed whole: only its bound, and its rows at the candidates."""

from itertools import accumulate, pairwise

import numpy as np

from onnxpost.graphs import Value, ops
from onnxpost.graphs.value import Size
from onnxpost.splice.fuse import marks
from onnxpost.splice.fuse.cells import Cells
from onnxpost.splice.fuse.layout import Piece, Spread
from onnxpost.splice.fuse.maps import Maps
from onnxpost.splice.fuse.monotonic import peel, reapply
from onnxpost.splice.fuse.places import AllCells


class FusedTable:
    """A `Table` over a spread [B, N, C]."""

    def __init__(self, maps: Maps, spread: Spread, level: int, output: int) -> None:
        self._level, self._output = level, output
        self._maps, self._pieces, self.graph = maps, spread.pieces, maps.graph
        counts = [maps.size(p.grid, "HW") * p.columns.shape[1] for p in self._pieces]
        self._starts: list[Size] = [0, *accumulate(counts)]
        self.batch = maps.size(self._pieces[0].grid, "B")
        self.anchors = self._starts[-1]

    def upper_bound(self, columns: slice, signed: bool) -> Value:
        with self.graph.scope(marks.SCOPE):
            bounds = [self._bound(piece, columns) for piece in self._pieces]
            return ops.concat([bound.reshape(self.batch, -1) for bound in bounds], 1)

    def rows(self, image: Size, anchors: Value) -> Value:
        parts = []
        with self.graph.scope(marks.SCOPE):
            anchors = self.graph.op("Identity", anchors).named(marks.ANCHORS.format(self._level))
            for piece, (start, end) in zip(self._pieces, pairwise(self._starts), strict=True):
                own = anchors
                if len(self._pieces) > 1:
                    own = anchors[ops.nonzero((anchors > start - 1) & (anchors < end))] - start
                parts.append(self._rows(piece, image, own))
            rows = self.graph.op("Identity", ops.concat(parts))
            return rows.named(marks.ROWS.format(self._output))

    def all_rows(self) -> Value:
        raise NotImplementedError("only --static asks for this, and it is refused with --fuse")

    def _bound(self, piece: Piece, span: slice) -> Value:
        logits, steps = peel(piece.columns[0, :, span])
        stacked, count = logits.shape
        best = AllCells(self._maps, piece.grid).read(logits.ravel())
        if count > 1:
            best = best.reshape(-1, count)
            # NaN can hide the maximum; the sum brings it to light.
            best = ops.reduce_max(best, 1) + ops.reduce_sum(best, 1) * 0
        batch, height, width = (self._maps.size(piece.grid, letter) for letter in "BHW")
        inner = piece.axes[1].inner
        best = best.reshape(batch, height, width, stacked // inner, inner).transpose(0, 3, 1, 2, 4)
        return reapply(steps, best)

    def _rows(self, piece: Piece, image: Size, anchors: Value) -> Value:
        _, stacked, width = piece.columns.shape
        if stacked == 1:
            return Cells(self._maps, piece.grid, image, anchors).read(piece.columns.ravel())
        # A cell is computed once for all of its anchors.
        inner, size = piece.axes[1].inner, self._maps.size(piece.grid, "HW")
        blank = ops.full(self.graph, [size * stacked], 0)
        marked = ops.put_along(blank, anchors, ops.full(self.graph, [anchors.size()], 1))
        marked = marked.reshape(-1, size, inner).transpose(0, 2, 1).reshape(stacked, size)
        cells = ops.nonzero(np.ones((1, stacked)) @ marked > 0)
        slots = ops.full(self.graph, [size], 0, np.int64)
        slots = ops.put_along(slots, cells, ops.arange(self.graph, cells.size()))
        rows = Cells(self._maps, piece.grid, image, cells).read(piece.columns.ravel())
        within = anchors // (size * inner) * inner + anchors % inner
        return rows.reshape(-1, width)[slots[anchors // inner % size] * stacked + within]
