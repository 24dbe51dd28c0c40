"""A head's tensors that are never computed whole: only a bound, and the rows of the candidates."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from onnxpost.fusing import tags
from onnxpost.fusing.index_map import IndexMap, Piece
from onnxpost.fusing.level import level_rows
from onnxpost.fusing.maps import Maps
from onnxpost.fusing.monotonic import peel, reapply
from onnxpost.fusing.targets import AllCells
from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size


class Bundle:
    """Spreads [B, N, C] that are cut alike and read together, by their place among the outputs."""

    def __init__(self, maps: Maps, index_maps: dict[int, IndexMap], level: int) -> None:
        self.maps, self.index_maps, self._level = maps, index_maps, level
        self._parts = list(
            zip(*(index_map.pieces for index_map in index_maps.values()), strict=True)
        )
        pieces = [part[0] for part in self._parts]
        counts = [maps.size(piece.grid, "HW") * piece.columns.shape[1] for piece in pieces]
        self._starts: list[Size] = [0, *accumulate(counts)]
        self.batch, self.anchors = maps.size(pieces[0].grid, "B"), self._starts[-1]
        self._rows: dict[Value, dict[int, Value]] = {}

    def rows(self, image: Size, anchors: Value) -> dict[int, Value]:
        if anchors not in self._rows:
            with anchors.graph.scope(tags.SCOPE):
                self._rows[anchors] = self._compute(image, anchors)
        return self._rows[anchors]

    def _compute(self, image: Size, anchors: Value) -> dict[int, Value]:
        graph = anchors.graph
        anchors = graph.op("Identity", anchors).tagged(tags.ANCHORS.format(self._level))
        cuts = [
            ops.reduce_sum((anchors < start).astype(np.int64), 0, keepdims=True)
            for start in self._starts[1:-1]
        ]
        spans = (slice(*span) for span in pairwise([None, *cuts, None]))
        parts = [
            level_rows(self.maps, part, image, anchors[span] - start)
            for part, span, start in zip(self._parts, spans, self._starts, strict=False)
        ]
        return {
            output: graph.op("Identity", ops.concat(rows)).tagged(tags.ROWS.format(output))
            for output, rows in zip(self.index_maps, zip(*parts, strict=True), strict=True)
        }


@dataclass(frozen=True)
class FusedTable:
    """A `Table` over one spread of a bundle."""

    bundle: Bundle
    output: int

    @property
    def batch(self) -> Size:
        return self.bundle.batch

    @property
    def anchors(self) -> Size:
        return self.bundle.anchors

    def upper_bound(self, columns: slice, signed: bool) -> Value:
        with self.bundle.maps.graph.scope(tags.SCOPE):
            pieces = self.bundle.index_maps[self.output].pieces
            return ops.concat([self._largest(piece, columns) for piece in pieces], 1)

    def rows(self, image: Size, anchors: Value) -> Value:
        return self.bundle.rows(image, anchors)[self.output]

    def all_rows(self) -> Value:
        raise NotImplementedError("only --static asks for this, and it is refused with --fuse")

    def _largest(self, piece: Piece, span: slice) -> Value:
        logits, steps = peel(piece.columns[0, :, span])
        (stacked, count), inner = logits.shape, piece.axes[1].inner
        best = AllCells(self.bundle.maps, piece.grid).read(logits.ravel())
        if count > 1:
            best = best.reshape(-1, count)
            # NaN can hide the maximum; the sum brings it to light.
            best = ops.reduce_max(best, 1) + ops.reduce_sum(best, 1) * 0
        if stacked > inner:
            best = best.reshape(self.batch, -1, stacked // inner, inner).transpose(0, 2, 1, 3)
        return reapply(steps, best.reshape(self.batch, -1))
