"""Where the cells of feature maps lie in a tensor, however it has been reshaped and concatenated.

`dims` is a string of the dims B, H and W. For example, YOLOv8's output [1, 84, 8400] is three
segments along axis 2, one for each level. In each, axis 1 has no dims and axis 2 has the dims "HW".
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxpost.rewrite.fusing.tensor_info import Length, Lengths, NotFusableError, fixed

# An array of `expressions.Column`: which of a cell's values stands at each position.
Columns = NDArray[Any]


@dataclass(frozen=True)
class Grid:
    """The cells of one level of the pyramid: the lengths B, H and W."""

    lengths: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, shape: Lengths) -> Grid:
        """The grid of a feature map [B, C, H, W]."""
        return cls(tuple(map(tuple, shape[[0, 2, 3]].tolist())))

    def length(self, dims: str) -> Length:
        """The product of these lengths."""
        return np.array(self.lengths)[["BHW".index(dim) for dim in dims]].prod(0)

    def varying(self, dims: str) -> str:
        """These dims without those whose length is always 1, which have no position in a tensor."""
        return "".join(dim for dim in dims if (self.length(dim) > 1).any())


class Axis(NamedTuple):
    """One axis as the product of outer columns, the cells along `dims`, and `inner` columns."""

    dims: str = ""
    inner: int = 1


@dataclass(frozen=True, eq=False)
class Segment:
    """The part of a tensor that belongs to one level, with the same columns for every cell.

    `columns` is that part for a single cell, so NumPy can apply the detector's reshaping to it.
    """

    grid: Grid
    axes: tuple[Axis, ...]
    columns: Columns

    @classmethod
    def of_map(cls, grid: Grid, channels: Columns) -> Segment:
        axes = tuple(Axis(grid.varying(dims)) for dims in ("B", "", "H", "W"))
        return cls(grid, axes, channels.reshape(1, -1, 1, 1))

    @property
    def shape(self) -> Lengths:
        cells = np.array([self.grid.length(axis.dims) for axis in self.axes])
        return cells * np.array(self.columns.shape)[:, None]

    @property
    def is_map(self) -> bool:
        """Whether it is [B, C, H, W]."""
        usual = Segment.of_map(self.grid, self.columns)
        return self.axes == usual.axes and self.columns.shape == usual.columns.shape

    def with_columns(self, columns: Columns) -> Segment:
        return replace(self, columns=columns)

    def transposed(self, order: Sequence[int]) -> Segment:
        return Segment(self.grid, tuple(self.axes[i] for i in order), self.columns.transpose(order))

    def reshaped(self, shape: Lengths) -> Segment:
        """Each of B, H and W keeps its stride in memory, and must fall within one new axis."""
        strides, new_strides = {}, _strides(shape)
        for axis, stride in zip(self.axes, _strides(self.shape), strict=True):
            for at, dim in enumerate(axis.dims):
                strides[dim] = stride * axis.inner * self.grid.length(axis.dims[at + 1 :])
        axes, counts = [], []
        for length, stride in zip(shape, new_strides, strict=True):
            dims = "".join(
                dim
                for dim, own in strides.items()
                if not (own % stride).any()
                and not (stride * length % (own * self.grid.length(dim))).any()
            )
            last = strides[dims[-1]] if dims else stride
            if dims and (strides[dims[0]] != last * self.grid.length(dims[1:])).any():
                raise NotFusableError("it interleaves cells and channels")
            axes.append(Axis(dims, fixed(last // stride)))
            counts.append(length // self.grid.length(dims))
        if "".join(axis.dims for axis in axes) != "".join(strides):
            raise NotFusableError("it cuts across the cells")
        return Segment(self.grid, tuple(axes), self.columns.reshape([*map(fixed, counts)]))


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
        return self.concat_axis, *(
            (segment.grid, segment.axes, *(segment.columns.shape[axis] for axis in crossing))
            for segment in self.segments
        )

    def crosses_cells(self, axis: int) -> bool:
        return axis == self.concat_axis or any(segment.axes[axis].dims for segment in self.segments)

    def within_cells(self, axis: int) -> int:
        """`axis`, made positive, which must hold nothing but a cell's own numbers."""
        if self.crosses_cells(axis % self.rank):
            raise NotFusableError("it works across cells")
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
        raise NotFusableError("it reshapes the axis along which the levels are joined")


def _strides(shape: Lengths) -> list[Length]:
    return [shape[axis + 1 :].prod(0) for axis in range(len(shape))]
