"""A head's tensors in a fused model: only the prefilter's bound and the candidates' rows exist."""

import math
from itertools import accumulate, pairwise

import numpy as np

from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size, quotient, remainder
from onnxpost.graphs.decode.tables import DenseTable
from onnxpost.rewrite.fusing import expressions
from onnxpost.rewrite.fusing.costs import break_even_share
from onnxpost.rewrite.fusing.expressions import Convolution
from onnxpost.rewrite.fusing.index_map import Segment
from onnxpost.rewrite.fusing.targets import AllCells, Maps, SelectedCells, indicator, inverse_index

SCOPE = "fuse"
# The tags of the tensors that verification sets or watches. Stored recipes hold these strings.
ANCHORS = "anchors_of_level{}"  # [n]: the candidates of one image
ROWS = "rows_of_output{}"  # [n, width]: what the original's output holds for them
FEW = "few_cells"  # true where patches are cheaper than the dense form


class OutputGroup:
    """Outputs [B, N, C] with the same anchors, by their index. Their rows are computed together."""

    def __init__(self, maps: Maps, outputs: dict[int, list[Segment]], level: int) -> None:
        self.maps, self.outputs, self._level = maps, outputs, level
        segments = next(iter(outputs.values()))
        counts = [maps.size(segment.grid.plane) * len(segment.columns) for segment in segments]
        self._starts: list[Size] = [0, *accumulate(counts)]
        self.batch, self.anchors = maps.size(segments[0].grid.batch), self._starts[-1]
        self._rows: dict[Value, dict[int, Value]] = {}

    def rows(self, image: Size, anchors: Value) -> dict[int, Value]:
        if anchors not in self._rows:
            with anchors.graph.scope(SCOPE):
                self._rows[anchors] = self._compute(image, anchors)
        return self._rows[anchors]

    def _compute(self, image: Size, anchors: Value) -> dict[int, Value]:
        graph = anchors.graph
        anchors = graph.op("Identity", anchors).tagged(ANCHORS.format(self._level))
        earlier = ((anchors < start).astype(np.int64) for start in self._starts[1:-1])
        level_starts = [ops.reduce_sum(each, 0, keepdims=True) for each in earlier]
        parts = []
        for level, (first, last) in enumerate(pairwise([None, *level_starts, None])):
            segments = [each[level] for each in self.outputs.values()]
            own = anchors[first:last] - self._starts[level]
            parts.append(_level_rows(self.maps, segments, image, own))
        joined = ((at, ops.concat(rows)) for at, *rows in zip(self.outputs, *parts, strict=True))
        return {at: graph.op("Identity", rows).tagged(ROWS.format(at)) for at, rows in joined}


class FusedTable:
    """The `Table` of one output of a group."""

    def __init__(self, group: OutputGroup, output: int) -> None:
        self._group, self._output = group, output
        self.batch, self.anchors = group.batch, group.anchors

    def upper_bound(self, columns: slice, signed: bool) -> Value:
        with self._group.maps.graph.scope(SCOPE):
            segments = self._group.outputs[self._output]
            return ops.concat([self._largest(segment, columns) for segment in segments], 1)

    def rows(self, image: Size, anchors: Value) -> Value:
        return self._group.rows(image, anchors)[self._output]

    def _largest(self, segment: Segment, columns: slice) -> Value:
        maps = self._group.maps
        logits, steps = expressions.split_increasing(segment.columns[:, columns])
        expr, count, starts = logits[0, 0].expr, logits.shape[1], [row[0].index for row in logits]
        in_order = ([*expr.columns[start : start + count]] for start in starts)
        if expr in maps.inputs and logits.tolist() == [*in_order]:
            table = maps.inputs[expr]
        else:
            for conv, channels in expressions.partly_read(logits).items():
                logits[conv.among(logits)] = conv.only(channels).columns
            table = DenseTable(AllCells(maps, segment.grid).read(logits), "BHWC", logits.size)
            starts = [*range(0, logits.size, count)]
        bounds = [table.upper_bound(slice(start, start + count), signed=True) for start in starts]
        if (n := segment.adjacent) > 1:
            runs = (ops.stack(bounds[at : at + n], 2) for at in range(0, len(bounds), n))
            bounds = [run.reshape(self.batch, -1) for run in runs]
        best = ops.concat(bounds, 1)
        for step in steps:
            best = step.applied_to(best)
        return best


def _level_rows(maps: Maps, segments: list[Segment], image: Size, anchors: Value) -> list[Value]:
    """The rows [n, C] at `anchors` of each segment. The segments share their anchors.

    They come from patches if they are few, and else from dense convolutions.
    """
    graph, grid, adjacent = maps.graph, segments[0].grid, segments[0].adjacent
    size, stacked = maps.size(grid.plane), len(segments[0].columns)
    exprs = expressions.of(*(segment.columns for segment in segments))
    convolutions = [expr for expr in expressions.under(exprs) if isinstance(expr, Convolution)]
    # Each anchor's cell, and its place among the anchors of that cell.
    cells = remainder(quotient(anchors, adjacent), size)
    slots = quotient(anchors, size * adjacent) * adjacent + remainder(anchors, adjacent)

    def read(target: AllCells | SelectedCells, positions: Value) -> list[Value]:
        """A cell is computed once for all of its anchors; `positions` then choose among them."""
        tables = [target.read(each.columns).reshape(-1, each.columns.shape[1]) for each in segments]
        return [table[positions] for table in tables]

    def by_patches() -> list[Value]:
        if stacked == 1:
            target = SelectedCells(maps, grid, image, anchors)
            return [target.read(segment.columns) for segment in segments]
        chosen, places = cells, ops.arange(graph, anchors.size())
        if convolutions:  # otherwise a cell may be computed again for each of its anchors
            marked = indicator(cells * stacked + slots, size * stacked).reshape(size, stacked)
            chosen = ops.nonzero(marked @ np.ones((stacked, 1)) > 0)
            places = inverse_index(chosen, size)[cells]
        return read(SelectedCells(maps, grid, image, chosen), places * stacked + slots)

    def nothing() -> list[Value]:
        return [ops.full(graph, [0, segment.columns.shape[1]], 0) for segment in segments]

    # Single cells then suit any number of candidates. QLinearConv takes no empty map.
    if not any(stacked > 1 or each.radius or each.quantisation for each in convolutions):
        return by_patches()
    # The candidates of one object share cells, but not all of their anchors.
    most = break_even_share(exprs) * math.sqrt(stacked)
    limit = quotient(size * round(100 * most), 100)
    return graph.branch(
        (graph.pack([anchors.size()]) < limit + 1).tagged(FEW),
        lambda: graph.branch(ops.not_empty(anchors), by_patches, nothing),
        lambda: read(AllCells(maps, grid, image), cells * stacked + slots),
    )
