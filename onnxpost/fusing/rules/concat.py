"""Concat joins either levels or the numbers of each cell."""

import numpy as np

from onnxpost.fusing.index_map import IndexMap
from onnxpost.fusing.node_view import NodeView
from onnxpost.fusing.tensor_info import UnprovenError


def concat(view: NodeView) -> list[IndexMap]:
    names = view.node.input
    axis, followed = view.attributes["axis"] % len(view.shape()), view.followed(names)
    if len(names) == 1:
        return followed
    grids = {piece.grid for index_map in followed for piece in index_map.pieces}
    if all(index_map.joint in (None, axis) for index_map in followed) and (
        len(grids) > 1 or any(index_map.crosses_cells(axis) for index_map in followed)
    ):
        if len(followed) < len(names):
            raise UnprovenError("one of its inputs comes from no feature map")
        return [
            IndexMap(tuple(piece for index_map in followed for piece in index_map.pieces), axis)
        ]
    parts = view.aligned(names)
    parts[0].within_cells(axis)
    pieces = tuple(
        level[0].holding(np.concatenate([piece.columns for piece in level], axis))
        for level in zip(*(part.pieces for part in parts), strict=True)
    )
    return [IndexMap(pieces, parts[0].joint)]


RULES = {"Concat": concat}
