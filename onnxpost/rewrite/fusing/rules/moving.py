"""Operators that only move numbers: reshaping, transposing, joining and taking some."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from onnxpost.model.operators import ALIASING
from onnxpost.rewrite.fusing.index_map import IndexMap
from onnxpost.rewrite.fusing.node_view import NodeView
from onnxpost.rewrite.fusing.tensor_info import NotFusableError, fixed


def reshape(view: NodeView) -> list[IndexMap]:
    """Every number keeps its place in memory."""
    return [view.source.reshaped(view.shape())]


def transpose(view: NodeView) -> list[IndexMap]:
    return [view.source.transposed(view.attributes.get("perm", range(view.source.rank)[::-1]))]


def concat(view: NodeView) -> list[IndexMap]:
    """Joins either levels or the numbers of each cell."""
    names = view.node.input
    axis, followed = view.attributes["axis"] % len(view.shape()), view.followed(names)
    if len(names) == 1:
        return followed
    grids = {segment.grid for index_map in followed for segment in index_map.segments}
    joins_levels = len(grids) > 1 or any(each.crosses_cells(axis) for each in followed)
    if joins_levels and all(each.concat_axis in (None, axis) for each in followed):
        if len(followed) < len(names):
            raise NotFusableError("one of its inputs comes from no feature map")
        return [IndexMap(tuple(segment for each in followed for segment in each.segments), axis)]
    parts = view.aligned(names)
    parts[0].within_cells(axis)
    segments = tuple(
        level[0].with_columns(np.concatenate([segment.columns for segment in level], axis))
        for level in zip(*(part.segments for part in parts), strict=True)
    )
    return [IndexMap(segments, parts[0].concat_axis)]


def slice_(view: NodeView) -> list[IndexMap]:
    index_map, starts, ends = view.source, view.setting(1), view.setting(2)
    axes, steps = view.setting(3, range(len(starts))), view.setting(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:
            raise NotFusableError("it steps backwards")
        takes_all = start == 0 and step == 1 and end >= 2**31 - 1
        if (view.shape()[axis] != index_map.shape[axis]).any():
            length = fixed(index_map.shape[index_map.within_cells(axis)])
            index_map = _take(index_map, axis, range(length)[start:end:step])
        elif not takes_all and index_map.crosses_cells(axis % index_map.rank):
            raise NotFusableError("it could cut cells from a larger input")
    return [index_map]


def split(view: NodeView) -> list[IndexMap]:
    axis = view.source.within_cells(view.attributes.get("axis", 0))
    ends = accumulate(fixed(view.shape(output)[axis]) for output in range(len(view.node.output)))
    return [_take(view.source, axis, range(*span)) for span in pairwise([0, *ends])]


def gather(view: NodeView) -> list[IndexMap]:
    taken = _take(view.source, view.attributes.get("axis", 0), view.setting(1))
    return [taken.reshaped(view.shape())]


def _take(index_map: IndexMap, axis: int, indices: Sequence[int]) -> IndexMap:
    axis = index_map.within_cells(axis)
    return index_map.map_columns(lambda columns: columns.take(np.ravel(indices), axis))


# Only float32 tensors are followed, so a Cast between two of them does nothing.
RULES = dict.fromkeys([*ALIASING, "Cast"], reshape)
RULES |= {"Transpose": transpose, "Concat": concat}
RULES |= {"Slice": slice_, "Split": split, "Gather": gather}
