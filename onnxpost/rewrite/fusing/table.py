"""A head's tensors in a fused model: only the prefilter's bound and the candidates' rows exist."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size
from onnxpost.rewrite.fusing import tags
from onnxpost.rewrite.fusing.index_map import IndexMap, Segment
from onnxpost.rewrite.fusing.level import level_rows
from onnxpost.rewrite.fusing.maps import Maps
from onnxpost.rewrite.fusing.monotonic import apply_all, split_increasing
from onnxpost.rewrite.fusing.targets import AllCells


class OutputGroup:
    """Outputs [B, N, C] with the same anchors, by their index. Their rows are computed together."""

    def __init__(self, maps: Maps, index_maps: dict[int, IndexMap], level: int) -> None:
        self.maps, self.index_maps, self._level = maps, index_maps, level
        self._parts = list(
            zip(*(index_map.segments for index_map in index_maps.values()), strict=True)
        )
        segments = [part[0] for part in self._parts]
        counts = [maps.size(segment.grid, "HW") * segment.columns.shape[1] for segment in segments]
        self._starts: list[Size] = [0, *accumulate(counts)]
        self.batch, self.anchors = maps.size(segments[0].grid, "B"), self._starts[-1]
        self._rows: dict[Value, dict[int, Value]] = {}

    def rows(self, image: Size, anchors: Value) -> dict[int, Value]:
        if anchors not in self._rows:
            with anchors.graph.scope(tags.SCOPE):
                self._rows[anchors] = self._compute(image, anchors)
        return self._rows[anchors]

    def _compute(self, image: Size, anchors: Value) -> dict[int, Value]:
        graph = anchors.graph
        anchors = graph.op("Identity", anchors).tagged(tags.ANCHORS.format(self._level))
        level_starts = [
            ops.reduce_sum((anchors < start).astype(np.int64), 0, keepdims=True)
            for start in self._starts[1:-1]
        ]
        spans = (slice(*span) for span in pairwise([None, *level_starts, None]))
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
    """The `Table` of one output of a group."""

    group: OutputGroup
    output: int

    @property
    def batch(self) -> Size:
        return self.group.batch

    @property
    def anchors(self) -> Size:
        return self.group.anchors

    def upper_bound(self, columns: slice, signed: bool) -> Value:
        with self.group.maps.graph.scope(tags.SCOPE):
            segments = self.group.index_maps[self.output].segments
            return ops.concat([self._largest(segment, columns) for segment in segments], 1)

    def rows(self, image: Size, anchors: Value) -> Value:
        return self.group.rows(image, anchors)[self.output]

    def all_rows(self) -> Value:
        raise NotImplementedError("only --static asks for this, and it is refused with --fuse")

    def _largest(self, segment: Segment, span: slice) -> Value:
        logits, steps = split_increasing(segment.columns[0, :, span])
        (stacked, count), inner = logits.shape, segment.axes[1].inner
        best = AllCells(self.group.maps, segment.grid).read(logits.ravel())
        if count > 1:
            best = best.reshape(-1, count)
            # NaN can hide the maximum; the sum brings it to light.
            best = ops.reduce_max(best, 1) + ops.reduce_sum(best, 1) * 0
        if stacked > inner:
            best = best.reshape(self.batch, -1, stacked // inner, inner).transpose(0, 2, 1, 3)
        return apply_all(steps, best.reshape(self.batch, -1))
