"""A head's tensors in a fused model: only the prefilter's bound and the candidates' rows exist."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size, quotient, remainder
from onnxpost.rewrite.fusing.costs import break_even_share
from onnxpost.rewrite.fusing.expressions import (
    Convolution,
    apply_all,
    expressions_in,
    expressions_under,
    split_increasing,
)
from onnxpost.rewrite.fusing.index_map import Columns, IndexMap, Segment
from onnxpost.rewrite.fusing.levels import AllLevels, are_alike
from onnxpost.rewrite.fusing.targets import (
    AllCells,
    Maps,
    SelectedCells,
    Target,
    indicator,
    inverse_index,
)

SCOPE = "fuse"
# The tags of the tensors that verification sets or watches. Stored recipes hold these strings.
ANCHORS = "anchors_of_level{}"  # [n]: the candidates of one image
ROWS = "rows_of_output{}"  # [n, width]: what the original's output holds for them
FEW = "few_cells"  # true where patches are cheaper than the dense form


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
            with anchors.graph.scope(SCOPE):
                self._rows[anchors] = self._compute(image, anchors)
        return self._rows[anchors]

    def _compute(self, image: Size, anchors: Value) -> dict[int, Value]:
        graph = anchors.graph
        anchors = graph.op("Identity", anchors).tagged(ANCHORS.format(self._level))
        level_starts = [
            ops.reduce_sum((anchors < start).astype(np.int64), 0, keepdims=True)
            for start in self._starts[1:-1]
        ]
        spans = (slice(*span) for span in pairwise([None, *level_starts, None]))
        local = [anchors[span] - start for span, start in zip(spans, self._starts, strict=False)]
        levels = list(zip(self._parts, local, strict=True))
        segments = [segment for part in self._parts for segment in part]
        if all(each.columns.shape[1] == 1 for each in segments) and _is_cheap(segments):
            cells = [SelectedCells(self.maps, part[0].grid, image, at) for part, at in levels]
            target = AllLevels(cells, anchors)
            columns = ([x.columns.ravel() for x in y.segments] for y in self.index_maps.values())
            rows = [target.read(target.merged(each)) for each in columns]
        else:
            parts = [_level_rows(self.maps, part, image, at) for part, at in levels]
            rows = [ops.concat(each) for each in zip(*parts, strict=True)]
        return {
            output: graph.op("Identity", each).tagged(ROWS.format(output))
            for output, each in zip(self.index_maps, rows, strict=True)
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
        with self.group.maps.graph.scope(SCOPE):
            segments = self.group.index_maps[self.output].segments
            parts = [split_increasing(segment.columns[0, :, columns]) for segment in segments]
            bounds = [
                self._largest(x, logits) for x, (logits, _) in zip(segments, parts, strict=True)
            ]
            first, *others = (steps for _, steps in parts)
            if all(len(each) == len(first) and all(map(are_alike, each, first)) for each in others):
                return apply_all(first, ops.concat(bounds, 1))
            return ops.concat([*map(apply_all, [first, *others], bounds)], 1)

    def rows(self, image: Size, anchors: Value) -> Value:
        return self.group.rows(image, anchors)[self.output]

    def _largest(self, segment: Segment, logits: Columns) -> Value:
        (stacked, count), inner = logits.shape, segment.adjacent_anchors
        if (bounds := self._of_inputs(logits)) is not None:
            runs = [ops.stack(bounds[at : at + inner], 2) for at in range(0, stacked, inner)]
            best = ops.concat(bounds if inner == 1 else runs, 1)
            return best.reshape(self.batch, -1)
        best = AllCells(self.group.maps, segment.grid).read(logits.ravel())
        if count > 1:
            best = best.reshape(-1, count)
            # NaN can hide the maximum; the sum brings it to light.
            best = ops.reduce_max(best, 1) + ops.reduce_sum(best, 1) * 0
        if stacked > inner:
            best = best.reshape(self.batch, -1, stacked // inner, inner).transpose(0, 2, 1, 3)
        return best.reshape(self.batch, -1)

    def _of_inputs(self, logits: Columns) -> list[Value] | None:
        """A bound [B, cells] for each row of `logits`, if each is a run of an input's channels."""
        bounds = []
        for row in logits:
            expr, span = row[0].expr, slice(row[0].index, row[0].index + len(row))
            if expr not in self.group.maps.inputs or [*expr.columns[span]] != [*row]:
                return None
            bounds.append(self.group.maps.inputs[expr].upper_bound(span, signed=True))
        return bounds


def _is_cheap(segments: Sequence[Segment]) -> bool:
    """Whether single cells suit any number of candidates. QLinearConv takes no empty map."""
    exprs = expressions_under(expressions_in(*(segment.columns for segment in segments)))
    return not any(isinstance(e, Convolution) and (e.radius or e.quantisation) for e in exprs)


def _level_rows(
    maps: Maps, segments: Sequence[Segment], image: Size, anchors: Value
) -> list[Value]:
    """The rows [n, C] at `anchors` of each segment [B, N, C]. The segments share their anchors.

    They come from patches if they are few, and else from dense convolutions.
    """
    graph, first = maps.graph, segments[0]
    grid, stacked, inner = first.grid, first.columns.shape[1], first.adjacent_anchors
    size = maps.size(grid, "HW")
    exprs = expressions_in(*(segment.columns for segment in segments))
    convolves = any(isinstance(expr, Convolution) for expr in expressions_under(exprs))

    def read(target: Target, positions: Value | None = None) -> list[Value]:
        """A cell is computed once for all of its anchors; `positions` then choose among them."""
        rows = [target.read(segment.columns.ravel()) for segment in segments]
        if positions is None:
            return rows
        widths = [segment.columns.shape[2] for segment in segments]
        return [
            each.reshape(-1, width)[positions] for each, width in zip(rows, widths, strict=True)
        ]

    def cell_by_cell() -> Value:
        """The positions of `anchors` in an order in which the anchors of a cell are adjacent."""
        if stacked == inner:
            return anchors
        order = ops.arange(graph, size * stacked).reshape(size, stacked // inner, inner)
        return order.transpose(1, 0, 2).reshape(-1)[anchors]

    def by_patches() -> list[Value]:
        if stacked == 1:
            return read(SelectedCells(maps, grid, image, anchors))
        positions = cell_by_cell()
        if not convolves:  # then a cell may be computed again for each of its anchors
            own = ops.arange(graph, anchors.size()) * stacked + remainder(positions, stacked)
            return read(SelectedCells(maps, grid, image, quotient(positions, stacked)), own)
        marked = indicator(positions, size * stacked).reshape(size, stacked)
        cells = ops.nonzero(marked @ np.ones((stacked, 1)) > 0)
        positions = inverse_index(cells, size)[quotient(positions, stacked)] * stacked + remainder(
            positions, stacked
        )
        return read(SelectedCells(maps, grid, image, cells), positions)

    def nothing() -> list[Value]:
        return [ops.full(graph, [0, segment.columns.shape[2]], 0) for segment in segments]

    if not convolves or (stacked == 1 and _is_cheap(segments)):
        return by_patches()
    # The candidates of one object share cells, but not all of their anchors.
    most = break_even_share(exprs) * math.sqrt(stacked)
    limit = quotient(size * round(100 * most), 100)
    few = (graph.pack([anchors.size()]) < limit + 1).tagged(FEW)
    return graph.branch(
        few,
        lambda: graph.branch(ops.not_empty(anchors), by_patches, nothing),
        lambda: read(AllCells(maps, grid, image), cell_by_cell()),
    )
