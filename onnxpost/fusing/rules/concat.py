"""Concat joins either levels or the numbers of each cell."""

import numpy as np

from onnxpost.fusing.index_map import IndexMap
from onnxpost.fusing.node_view import NodeView
from onnxpost.fusing.tensor_info import NotFusableError


def concat(view: NodeView) -> list[IndexMap]:
    names = view.node.input
    axis, followed = view.attributes["axis"] % len(view.shape()), view.followed(names)
    if len(names) == 1:
        return followed
    grids = {segment.grid for index_map in followed for segment in index_map.segments}
    if all(index_map.concat_axis in (None, axis) for index_map in followed) and (
        len(grids) > 1 or any(index_map.crosses_cells(axis) for index_map in followed)
    ):
        if len(followed) < len(names):
            raise NotFusableError("one of its inputs comes from no feature map")
        return [
            IndexMap(
                tuple(segment for index_map in followed for segment in index_map.segments), axis
            )
        ]
    parts = view.aligned(names)
    parts[0].within_cells(axis)
    segments = tuple(
        level[0].with_columns(np.concatenate([segment.columns for segment in level], axis))
        for level in zip(*(part.segments for part in parts), strict=True)
    )
    return [IndexMap(segments, parts[0].concat_axis)]


RULES = {"Concat": concat}
