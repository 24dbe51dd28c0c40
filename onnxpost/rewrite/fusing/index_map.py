"""A tensor as its `axes` for each level, and the columns that every cell has along them.

For example, YOLOv8's output [1, 84, 8400] is three segments along axis 2, one for each level. Each
has the axes (), (84,) and (H, W), where H and W are the sides of that level's map.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.rewrite.axes import Axis, CannotRewrite, Side, dims_of, merged, multiple, reshaped
from onnxpost.rewrite.fusing.tensor_info import Length, Lengths

# An array of `expressions.Column`: which of a cell's values stands at each position.
Columns = NDArray[Any]


@dataclass(frozen=True)
class CellGrid:
    """The cells of one level of the pyramid: the lengths B, H and W."""

    lengths: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, shape: Lengths) -> CellGrid:
        """The grid of a feature map [B, C, H, W]."""
        return cls(tuple(map(tuple, shape[[0, 2, 3]].tolist())))

    def length(self, dims: str) -> Length:
        """The product of these lengths."""
        return np.array(self.lengths)[["BHW".index(dim) for dim in dims]].prod(0)

    def shape(self, axes: Sequence[Axis]) -> Lengths:
        return np.array([self.length(dims_of(axis)) * multiple(axis) for axis in axes])

    def varying(self, dims: str) -> str:
        """These dims without those whose length is always 1, which have no position in a tensor."""
        return "".join(dim for dim in dims if (self.length(dim) > 1).any())

    def map_axes(self, channels: int) -> tuple[Axis, ...]:
        """Those of a feature map [B, C, H, W]."""
        batch, height, width = (tuple(map(Side, self.varying(dim))) for dim in "BHW")
        return batch, merged([channels]), height, width


@dataclass(frozen=True, eq=False)
class Segment:
    """The part of a tensor that belongs to one level, with the same columns for every cell.

    `columns` is that part for a single cell, so NumPy can apply the detector's reshaping to it.
    """

    grid: CellGrid
    axes: tuple[Axis, ...]
    columns: Columns

    @classmethod
    def of_map(cls, grid: CellGrid, channels: Columns) -> Segment:
        return cls(grid, grid.map_axes(channels.size), channels.reshape(1, -1, 1, 1))

    @property
    def shape(self) -> Lengths:
        return self.grid.shape(self.axes)

    @property
    def is_map(self) -> bool:
        """Whether it is [B, C, H, W]."""
        return self.axes == self.grid.map_axes(self.columns.size)

    @property
    def adjacent_anchors(self) -> int:
        """How many anchors of one cell follow each other, in a segment [B, N, C]."""
        return multiple(self.axes[1][-1:]) if dims_of(self.axes[1]) else 1

    def with_columns(self, columns: Columns) -> Segment:
        """With other columns, whose number may differ on the axes that lie within cells."""
        counts = zip(self.axes, columns.shape, strict=True)
        axes = tuple(axis if dims_of(axis) else merged([count]) for axis, count in counts)
        return Segment(self.grid, axes, columns)

    def transposed(self, order: Sequence[int]) -> Segment:
        return Segment(self.grid, tuple(self.axes[i] for i in order), self.columns.transpose(order))

    def reshaped(self, shape: Lengths) -> Segment:
        """Each of B, H and W must fall whole within one new axis, in every run."""
        run = int(self.grid.length("BHW").argmax())
        dims = {dim: int(self.grid.length(dim)[run]) for dim in "BHW"}
        axes = tuple(map(merged, reshaped(self.axes, shape[:, run].tolist(), dims)))
        for axis in axes:
            sides = [at for at, factor in enumerate(axis) if isinstance(factor, Side)]
            if (np.diff(sides) > 1).any():
                raise CannotRewrite("it interleaves cells and channels")
        if not np.array_equal(self.grid.shape(axes), shape):
            raise CannotRewrite("it cuts across the cells")
        return Segment(self.grid, axes, self.columns.reshape([*map(multiple, axes)]))


@dataclass(frozen=True, eq=False)
class IndexMap:
    """A tensor as segments that are concatenated along `concat_axis`."""

    segments: tuple[Segment, ...]
    concat_axis: int | None = None  # None where there is one segment

    @property
    def rank(self) -> int:
        return len(self.segments[0].axes)

    @property
    def shape(self) -> Lengths:
        shape = self.segments[0].shape
        if self.concat_axis is not None:
            shape[self.concat_axis] = sum(
                segment.shape[self.concat_axis] for segment in self.segments
            )
        return shape

    @property
    def cell_order(self) -> Hashable:
        """Equal for two tensors whose cells lie at the same positions, whatever their columns."""
        crossing = [axis for axis in range(self.rank) if self.crosses_cells(axis)]
        return (
            self.rank,
            self.concat_axis,
            *(
                (segment.grid, *((axis, segment.axes[axis]) for axis in crossing))
                for segment in self.segments
            ),
        )

    def crosses_cells(self, axis: int) -> bool:
        return axis == self.concat_axis or any(dims_of(each.axes[axis]) for each in self.segments)

    def within_cells(self, axis: int) -> int:
        """`axis`, made positive, which must hold nothing but a cell's own numbers."""
        if self.crosses_cells(axis % self.rank):
            raise CannotRewrite("it works across cells")
        return axis % self.rank

    def map_columns(self, change: Callable[[Columns], Columns]) -> IndexMap:
        """With the columns of each segment changed, on axes that lie within cells."""
        return replace(
            self, segments=tuple(p.with_columns(change(p.columns)) for p in self.segments)
        )

    def transposed(self, order: Sequence[int]) -> IndexMap:
        concat_axis = None if self.concat_axis is None else list(order).index(self.concat_axis)
        return IndexMap(tuple(segment.transposed(order) for segment in self.segments), concat_axis)

    def reshaped(self, shape: Lengths) -> IndexMap:
        if self.concat_axis is None:
            return IndexMap((self.segments[0].reshaped(shape),))
        kept = self.shape[self.concat_axis], _strides(self.shape)[self.concat_axis]
        for concat_axis, found in enumerate(zip(shape, _strides(shape), strict=True)):
            if np.array_equal(found, kept):
                before, after = shape[:concat_axis], shape[concat_axis + 1 :]
                segments = tuple(
                    segment.reshaped(np.vstack([before, segment.shape[self.concat_axis], after]))
                    for segment in self.segments
                )
                return IndexMap(segments, concat_axis)
        raise CannotRewrite("it reshapes the axis along which the levels are joined")


def _strides(shape: Lengths) -> list[Length]:
    return [shape[axis + 1 :].prod(0) for axis in range(len(shape))]
