"""A tensor as the axes along which its cells lie, and the columns that each cell has in it.

For example, the last axis of YOLOv8's output [1, 84, 8400] concatenates the cells of three levels.
Its columns are [1, 84, 3]: the tensor as it would be if each level had one cell. So NumPy can apply
to them whatever the detector does within cells.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxpost.rewrite.axes import Axis, CannotRewrite, length, merged, reshaped, unfolded, varies
from onnxpost.rewrite.fusing.expressions import Columns, DenseTensor, grid_of
from onnxpost.rewrite.fusing.tensor_info import CellGrid, Lengths, TensorInfo

ONE_CELL = defaultdict[str, int](lambda: 1)


@dataclass(frozen=True, eq=False)
class IndexMap:
    columns: Columns
    cells: dict[int, Axis]  # by their position from the end, which broadcasting keeps

    @classmethod
    def of(cls, columns: Columns, axes: Sequence[Axis]) -> IndexMap:
        shape = [length(axis, ONE_CELL) for axis in axes]
        if np.prod(shape) != columns.size:
            raise CannotRewrite("it cuts across the cells")
        cells = {at: merged(axis) for at, axis in enumerate(axes, -len(axes)) if varies(axis)}
        return cls(columns.reshape(shape), cells)

    @classmethod
    def of_map(cls, channels: Columns, grid: CellGrid) -> IndexMap:
        return cls.of(channels, [grid.batch, (channels.size,), grid.height, grid.width])

    @property
    def rank(self) -> int:
        return self.columns.ndim

    @property
    def axes(self) -> list[Axis]:
        counts = enumerate(self.columns.shape, -self.rank)
        return [self.cells.get(at, merged([count])) for at, count in counts]

    def within_cells(self, axis: int) -> int:
        """`axis`, which must hold nothing but a cell's own numbers."""
        if varies(self.axes[axis]):
            raise CannotRewrite("it works across cells")
        return axis

    def with_columns(self, columns: Columns) -> IndexMap:
        return IndexMap(columns, self.cells)

    def transposed(self, order: Sequence[int]) -> IndexMap:
        return IndexMap.of(self.columns.transpose(order), [self.axes[at] for at in order])

    def reshaped(self, shape: Lengths, info: TensorInfo) -> IndexMap:
        """Each of B, H and W must fall whole within one new axis, in every run."""
        # A side of length 1 could lie anywhere, so go by the run that has the fewest.
        run = (np.array([*info.dims.values()]) > 1).sum(0).argmax()
        dims = {dim: int(lengths[run]) for dim, lengths in info.dims.items()}
        axes = reshaped(self.axes, shape[:, run].tolist(), dims)
        if any((length(axis, info.dims) != shape[at]).any() for at, axis in enumerate(axes)):
            raise CannotRewrite("it cuts across the cells")
        return IndexMap.of(self.columns, axes)

    def of_dense(self, name: str, shape: Lengths) -> Columns:
        """The columns of a dense tensor, such as a grid of anchor points, that has these cells."""
        rank = max(len(shape), -min(self.cells, default=0))
        sizes = enumerate([1] * (rank - len(shape)) + shape[:, 0].tolist(), -rank)
        axes = [self.cells.get(at, (size,)) for at, size in sizes]
        columns = np.empty([length(axis, ONE_CELL) for axis in axes], object)
        places = unfolded(np.arange(columns.size), axes, ONE_CELL)
        own = unfolded(self.columns, self.axes, ONE_CELL)
        for level, ((part, _), (beside, _)) in enumerate(zip(places, own, strict=True)):
            expr = DenseTensor(name, part.size, (), grid_of(beside), axes, level, is_map=False)
            columns.flat[part.ravel()] = expr.columns
        return columns


@dataclass(frozen=True, eq=False)
class Segment:
    """The part of a table [B, N, C] that belongs to one level."""

    columns: Columns  # [anchors of a cell, C]
    grid: CellGrid
    adjacent: int  # how many anchors of one cell follow each other
