"""The rows of one level's candidates: from patches if they are few, else by dense convolutions."""

import math
from collections.abc import Sequence

import numpy as np

from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size, quotient
from onnxpost.rewrite.fusing.cells import SelectedCells, indicator, inverse_index
from onnxpost.rewrite.fusing.costs import break_even_share
from onnxpost.rewrite.fusing.expressions import (
    Convolution,
    expressions_in,
    expressions_under,
    spatial_convolutions,
)
from onnxpost.rewrite.fusing.index_map import Segment
from onnxpost.rewrite.fusing.maps import Maps
from onnxpost.rewrite.fusing.tags import FEW
from onnxpost.rewrite.fusing.targets import AllCells, Target


def level_rows(maps: Maps, segments: Sequence[Segment], image: Size, anchors: Value) -> list[Value]:
    """The rows [n, C] at `anchors` of each segment [B, N, C]. The segments share their anchors."""
    graph, first = maps.graph, segments[0]
    grid, stacked, inner = first.grid, first.columns.shape[1], first.axes[1].inner
    size = maps.size(grid, "HW")
    exprs = expressions_in(*(segment.columns for segment in segments))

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
        marked = indicator(positions, size * stacked).reshape(size, stacked)
        cells = ops.nonzero(marked @ np.ones((stacked, 1)) > 0)
        positions = (
            inverse_index(cells, size)[quotient(positions, stacked)] * stacked + positions % stacked
        )
        return read(SelectedCells(maps, grid, image, cells), positions)

    def nothing() -> list[Value]:
        return [ops.full(graph, [0, segment.columns.shape[2]], 0) for segment in segments]

    # QLinearConv takes no empty map.
    in_8_bits = any(isinstance(e, Convolution) and e.quantisation for e in expressions_under(exprs))
    if stacked == 1 and not spatial_convolutions(exprs) and not in_8_bits:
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
