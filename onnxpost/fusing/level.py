"""The rows of one level's candidates: from patches if they are few, else from the whole maps."""

import math
from collections.abc import Sequence

import numpy as np

from onnxpost.fusing.cells import Cells, mark, number
from onnxpost.fusing.costs import crowded_share
from onnxpost.fusing.expressions import expressions_in, windows_under
from onnxpost.fusing.index_map import Piece
from onnxpost.fusing.maps import Maps
from onnxpost.fusing.tags import FEW
from onnxpost.fusing.targets import AllCells, Target
from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size, quotient


def level_rows(maps: Maps, pieces: Sequence[Piece], image: Size, anchors: Value) -> list[Value]:
    """[n, C] for each of some pieces [B, N, C] that have the same anchors."""
    graph, first = maps.graph, pieces[0]
    grid, stacked, inner = first.grid, first.columns.shape[1], first.axes[1].inner
    size = maps.size(grid, "HW")
    exprs = expressions_in(*(piece.columns for piece in pieces))

    def read(target: Target, positions: Value | None = None) -> list[Value]:
        """A cell is computed once for all of its anchors; `positions` then choose among them."""
        rows = [target.read(piece.columns.ravel()) for piece in pieces]
        if positions is None:
            return rows
        widths = [piece.columns.shape[2] for piece in pieces]
        return [
            each.reshape(-1, width)[positions] for each, width in zip(rows, widths, strict=True)
        ]

    def cell_by_cell() -> Value:
        """The anchors, were those of a cell side by side."""
        if stacked == inner:
            return anchors
        order = ops.arange(graph, size * stacked).reshape(size, stacked // inner, inner)
        return order.transpose(1, 0, 2).reshape(-1)[anchors]

    def by_patches() -> list[Value]:
        if stacked == 1:
            return read(Cells(maps, grid, image, anchors))
        positions = cell_by_cell()
        marked = mark(positions, size * stacked).reshape(size, stacked)
        cells = ops.nonzero(marked @ np.ones((stacked, 1)) > 0)
        positions = (
            number(cells, size)[quotient(positions, stacked)] * stacked + positions % stacked
        )
        return read(Cells(maps, grid, image, cells), positions)

    def nothing() -> list[Value]:
        return [ops.full(graph, [0, piece.columns.shape[2]], 0) for piece in pieces]

    if stacked == 1 and not windows_under(exprs):
        return by_patches()
    # The candidates of one object share cells, but not all of their anchors.
    most = crowded_share(exprs) * math.sqrt(stacked)
    limit = quotient(size * round(100 * most), 100)
    few = (graph.pack([anchors.size()]) < limit + 1).tagged(FEW)
    return graph.branch(
        few,
        lambda: graph.branch(ops.not_empty(anchors), by_patches, nothing),
        lambda: read(AllCells(maps, grid, image), cell_by_cell()),
    )
