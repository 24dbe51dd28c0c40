"""Where the cells of feature maps lie in a tensor, however it has been reshaped and joined."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxpost.fusing.tensor_info import Length, Lengths, UnprovenError, fixed

# An array of `terms.Column`: which of a cell's numbers stands at each place.
Columns = NDArray[Any]


@dataclass(frozen=True)
class Grid:
    """The cells of one level of the pyramid: the lengths B, H and W."""

    lengths: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, shape: Lengths) -> Grid:
        """That of a map [B, C, H, W]."""
        return cls(tuple(map(tuple, shape[[0, 2, 3]].tolist())))

    def length(self, letters: str) -> Length:
        """The product of these lengths."""
        return np.array(self.lengths)[["BHW".index(letter) for letter in letters]].prod(0)

    def only(self, letters: str) -> str:
        """Without those that are always 1, which have no place of their own in a tensor."""
        return "".join(letter for letter in letters if (self.length(letter) > 1).any())


class Axis(NamedTuple):
    """An axis runs through outer columns, then the cells along `letters`, then `inner` columns."""

    letters: str = ""
    inner: int = 1


@dataclass(frozen=True, eq=False)
class Piece:
    """A tensor in which every cell of one grid has the same numbers at the same places.

    `columns` is that tensor for a single cell, so NumPy can move it as the host moves the whole.
    """

    grid: Grid
    axes: tuple[Axis, ...]
    columns: Columns

    @classmethod
    def of_map(cls, grid: Grid, channels: Columns) -> Piece:
        axes = tuple(Axis(grid.only(letters)) for letters in ("B", "", "H", "W"))
        return cls(grid, axes, channels.reshape(1, -1, 1, 1))

    @property
    def shape(self) -> Lengths:
        cells = np.array([self.grid.length(axis.letters) for axis in self.axes])
        return cells * np.array(self.columns.shape)[:, None]

    @property
    def is_map(self) -> bool:
        """Whether it is [B, C, H, W]."""
        usual = Piece.of_map(self.grid, self.columns)
        return self.axes == usual.axes and self.columns.shape == usual.columns.shape

    def holding(self, columns: Columns) -> Piece:
        return replace(self, columns=columns)

    def transposed(self, order: Sequence[int]) -> Piece:
        return Piece(self.grid, tuple(self.axes[i] for i in order), self.columns.transpose(order))

    def reshaped(self, shape: Lengths) -> Piece:
        """Each letter keeps its stride, and must fall within one of the new axes."""
        strides, new_strides = {}, _strides(shape)
        for axis, stride in zip(self.axes, _strides(self.shape), strict=True):
            for at, letter in enumerate(axis.letters):
                strides[letter] = stride * axis.inner * self.grid.length(axis.letters[at + 1 :])
        axes, counts = [], []
        for length, stride in zip(shape, new_strides, strict=True):
            letters = "".join(
                letter
                for letter, own in strides.items()
                if not (own % stride).any()
                and not (stride * length % (own * self.grid.length(letter))).any()
            )
            last = strides[letters[-1]] if letters else stride
            if letters and (strides[letters[0]] != last * self.grid.length(letters[1:])).any():
                raise UnprovenError("it interleaves cells and channels")
            axes.append(Axis(letters, fixed(last // stride)))
            counts.append(length // self.grid.length(letters))
        if "".join(axis.letters for axis in axes) != "".join(strides):
            raise UnprovenError("it cuts across the cells")
        return Piece(self.grid, tuple(axes), self.columns.reshape([*map(fixed, counts)]))


@dataclass(frozen=True, eq=False)
class IndexMap:
    """A tensor as pieces, one after the other along the axis `joint`."""

    pieces: tuple[Piece, ...]
    joint: int | None = None  # None where there is one piece

    @property
    def rank(self) -> int:
        return len(self.pieces[0].axes)

    @property
    def shape(self) -> Lengths:
        shape = self.pieces[0].shape
        if self.joint is not None:
            shape[self.joint] = sum(piece.shape[self.joint] for piece in self.pieces)
        return shape

    @property
    def cut(self) -> Hashable:
        """Equal for spreads whose cells lie alike, whatever numbers each cell holds."""
        crossing = [axis for axis in range(self.rank) if self.crosses_cells(axis)]
        return self.joint, *(
            (piece.grid, piece.axes, *(piece.columns.shape[axis] for axis in crossing))
            for piece in self.pieces
        )

    def crosses_cells(self, axis: int) -> bool:
        return axis == self.joint or any(piece.axes[axis].letters for piece in self.pieces)

    def within_cells(self, axis: int) -> int:
        """`axis`, made positive, which must hold nothing but a cell's own numbers."""
        if self.crosses_cells(axis % self.rank):
            raise UnprovenError("it works across cells")
        return axis % self.rank

    def each(self, change: Callable[[Columns], Columns]) -> IndexMap:
        """With the columns of each piece changed, on axes that lie within cells."""
        return replace(self, pieces=tuple(p.holding(change(p.columns)) for p in self.pieces))

    def transposed(self, order: Sequence[int]) -> IndexMap:
        joint = None if self.joint is None else list(order).index(self.joint)
        return IndexMap(tuple(piece.transposed(order) for piece in self.pieces), joint)

    def reshaped(self, shape: Lengths) -> IndexMap:
        if self.joint is None:
            return IndexMap((self.pieces[0].reshaped(shape),))
        kept = self.shape[self.joint], _strides(self.shape)[self.joint]
        for joint, found in enumerate(zip(shape, _strides(shape), strict=True)):
            if np.array_equal(found, kept):
                before, after = shape[:joint], shape[joint + 1 :]
                pieces = tuple(
                    piece.reshaped(np.vstack([before, piece.shape[self.joint], after]))
                    for piece in self.pieces
                )
                return IndexMap(pieces, joint)
        raise UnprovenError("it reshapes the axis along which the levels are joined")


def _strides(shape: Lengths) -> list[Length]:
    return [shape[axis + 1 :].prod(0) for axis in range(len(shape))]
