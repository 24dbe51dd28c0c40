"""Softmax and weighted sums within each cell, such as the expectation over a side's bins."""

import numpy as np
from numpy.typing import NDArray

from onnxpost.rewrite.fusing.expressions import Grouped
from onnxpost.rewrite.fusing.index_map import Columns, IndexMap
from onnxpost.rewrite.fusing.node_view import NodeView
from onnxpost.rewrite.fusing.tensor_info import NotFusableError, fixed


def along(view: NodeView, axis: int, matrix: NDArray[np.float32] | None) -> IndexMap:
    """The first input with one axis taken through a matrix or, for None, a softmax."""
    axis = view.source.within_cells(axis)

    def apply(columns: Columns) -> Columns:
        moved = np.moveaxis(columns, axis, -1)
        groups = moved.reshape(-1, moved.shape[-1])
        width = groups.size if matrix is None else len(groups) * matrix.shape[1]
        results = Grouped(view.name, width, groups, matrix).columns
        return np.moveaxis(results.reshape(*moved.shape[:-1], -1), -1, axis)

    return view.source.map_columns(apply)


def matmul(view: NodeView) -> list[IndexMap]:
    if (matrix := view.weights(1)).ndim > 2:
        raise NotFusableError("it has a stack of matrices")
    return [along(view, -1, matrix.reshape(len(matrix), -1)).reshaped(view.shape())]


def reduce_sum(view: NodeView) -> list[IndexMap]:
    axes = view.attributes.get("axes") or view.setting(1, [])
    if len(axes) != 1:
        raise NotFusableError("it spans several axes")
    length = fixed(view.source.shape[view.source.within_cells(axes[0])])
    return [along(view, axes[0], np.ones((length, 1), np.float32)).reshaped(view.shape())]


def softmax(view: NodeView) -> list[IndexMap]:
    """Over the bins of a box's side, or over the classes."""
    flattens = view.opset < 13  # then it spans every axis from its own to the last
    axis = view.attributes.get("axis", 1 if flattens else -1) % view.source.rank
    if flattens and (view.shape()[axis + 1 :] != 1).any():
        raise NotFusableError("it spans several axes")
    return [along(view, axis, None)]


RULES = {"MatMul": matmul, "ReduceSum": reduce_sum, "Softmax": softmax}
