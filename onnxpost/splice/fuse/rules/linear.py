"""Weighted sums within each cell, such as the expectation over the bins of a box's side."""

import numpy as np
from numpy.typing import NDArray

from onnxpost.splice.fuse.layout import Columns, Spread
from onnxpost.splice.fuse.site import Site
from onnxpost.splice.fuse.survey import UnprovenError, fixed
from onnxpost.splice.fuse.terms import Grouped


def along(site: Site, axis: int, matrix: NDArray[np.float32] | None) -> Spread:
    """The first input with one axis taken through a matrix or, for None, a softmax."""
    axis = site.source.within_cells(axis)

    def apply(columns: Columns) -> Columns:
        moved = np.moveaxis(columns, axis, -1)
        groups = moved.reshape(-1, moved.shape[-1])
        width = groups.size if matrix is None else len(groups) * matrix.shape[1]
        results = Grouped(site.name, width, groups, matrix).columns
        return np.moveaxis(results.reshape(*moved.shape[:-1], -1), -1, axis)

    return site.source.each(apply)


def matmul(site: Site) -> list[Spread]:
    if (matrix := site.weights(1)).ndim > 2:
        raise UnprovenError("it has a stack of matrices")
    return [along(site, -1, matrix.reshape(len(matrix), -1)).reshaped(site.shape())]


def reduce_sum(site: Site) -> list[Spread]:
    axes = site.attributes.get("axes") or site.setting(1, [])
    if len(axes) != 1:
        raise UnprovenError("it spans several axes")
    length = fixed(site.source.shape[site.source.within_cells(axes[0])])
    return [along(site, axes[0], np.ones((length, 1), np.float32)).reshaped(site.shape())]


RULES = {"MatMul": matmul, "ReduceSum": reduce_sum}
