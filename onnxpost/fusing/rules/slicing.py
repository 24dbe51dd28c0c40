"""Taking some of each cell's numbers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from onnxpost.fusing.index_map import IndexMap
from onnxpost.fusing.node_view import NodeView
from onnxpost.fusing.tensor_info import NotFusableError, fixed


def slice_(view: NodeView) -> list[IndexMap]:
    index_map, starts, ends = view.source, view.setting(1), view.setting(2)
    axes, steps = view.setting(3, range(len(starts))), view.setting(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:
            raise NotFusableError("it steps backwards")
        if (view.shape()[axis] != index_map.shape[axis]).any():
            length = fixed(index_map.shape[index_map.within_cells(axis)])
            index_map = _take(index_map, axis, range(length)[start:end:step])
        elif index_map.crosses_cells(axis % index_map.rank) and (
            start or step > 1 or end < 2**31 - 1
        ):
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


RULES = {"Slice": slice_, "Split": split, "Gather": gather}
