"""Reading a detector's output as a table of anchors, touching as little of it as possible."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Size, Value, quotient
from onnxpost.spec.conventions import TINY
from onnxpost.spec.head import Axes, Head, Tensor


class Table(Protocol):
    """A row for each of N anchors in each of B images."""

    batch: Size
    anchors: Size

    def upper_bound(self, columns: slice, signed: bool) -> Value:
        """[B, N]: at least the largest of these columns, or NaN. Unless `signed`, none is < 0.

        The bound of a single column is that column itself.
        """

    def rows(self, image: Size, anchors: Value) -> Value:
        """[n, width]: the rows of one image at ascending `anchors`; or an image for each anchor."""


class DenseTable:
    """A table over a tensor that exists whole. It is never transposed or copied.

    An 8-bit tensor comes with a `quantisation`, its scale and its zero point. Its columns are then
    compared as integers, and only the results and the chosen rows are converted.
    """

    def __init__(
        self, tensor: Value, axes: Axes, width: int, quantisation: Sequence[Value] = ()
    ) -> None:
        self.graph, self._quantisation = tensor.graph, quantisation
        self._tensor = tensor if quantisation else tensor.astype(np.float32)
        self._axes, self._width = axes, width
        self._columns_last = "C" not in axes[:-1]
        self.batch: Size = tensor.size(0) if "B" in axes else 1
        lengths = [tensor.size(axis) for axis, letter in enumerate(axes) if letter not in "BC"]
        # Maps may stack several anchors of a cell along the channels.
        self._stacked = (tensor.shape[axes.index("C")] or width) // width if "C" in axes else 1
        self._cells: Size = math.prod(lengths)
        self.anchors: Size = self._cells * self._stacked

    @classmethod
    def of(cls, head: Head, tensor: Tensor, value: Value) -> "DenseTable":
        """The table of one of a head's tensors. Classes that priors share are repeated for each."""
        if head.shared_classes:
            value = value.take(head.unshared(tensor), tensor.axes.index("C"))
        return cls(value, tensor.axes, head.row_width(tensor))

    def upper_bound(self, columns: slice, signed: bool) -> Value:
        count, table = columns.stop - columns.start, self._table()
        if count == 1 and self._columns_last:
            return self._real(self._column(columns.start))
        mask = np.zeros(self._width, np.float32)
        mask[columns] = 1
        if count == 1:
            bound = self._real(table[:, columns])
        elif self._quantisation:
            bound = self._real(self._largest_integer(table, columns))
        elif self._columns_last and (signed or count == self._width):
            # NaN can hide the maximum; the sum brings it to light.
            part = table[:, :, columns]
            bound = ops.reduce_max(part, 2) + ops.reduce_sum(part, 2) * 0
        elif signed:
            # No logit exceeds the log of the sum of exps, which is 7x as fast as that maximum.
            bound = ops.log(mask[None] @ ops.exp(table) + TINY)
        else:
            # A sum of probabilities is never below their maximum, and MatMul is 5x as fast.
            sums = table @ mask[:, None] if self._columns_last else mask[None] @ table
            return abs(sums.reshape(self.batch, self.anchors))
        return bound.reshape(self.batch, self.anchors)

    def maximum(self, columns: slice) -> Value:
        """[B, N]: the largest of these columns, or NaN if one of them is not finite."""
        if self._columns_last or columns.stop - columns.start == 1:
            return self.upper_bound(columns, signed=True)
        # Reducing groups of columns first makes the Slice small, which copies what it takes.
        table, group = self._table(), math.gcd(columns.start, columns.stop, self._width)
        best = ops.reduce_max(table.reshape(0, -1, group, self._cells), 2) if group > 1 else table
        best = ops.reduce_max(best[:, columns.start // group : columns.stop // group], 1, True)
        means = np.full((1, self._width), 1 / self._width) @ table
        return (best + means * 0).reshape(self.batch, self.anchors)

    def rows(self, image: Size, anchors: Value) -> Value:
        return self._real(self._stored_rows(image, anchors))

    def _real(self, x: Value) -> Value:
        return x.graph.op("DequantizeLinear", x, *self._quantisation) if self._quantisation else x

    def _largest_integer(self, table: Value, columns: slice) -> Value:
        if self._columns_last:
            return self.graph.op_on_axes("ReduceMax", table[:, :, columns], [2], keepdims=0)
        # onnxruntime cancels the Transposes, and pools with vector instructions. That is 20x as
        # fast as its ReduceMax over this axis.
        planes = self._tensor.reshape(table.size(0), self._width, 1, self._cells)[:, columns]
        window = [columns.stop - columns.start, 1]
        pooled = self.graph.op("MaxPool", planes.transpose(0, 3, 1, 2), kernel_shape=window)
        return pooled.transpose(0, 2, 3, 1)

    def _stored_rows(self, image: Size, anchors: Value) -> Value:
        if self._axes == "BNC" and self._stacked == 1 and isinstance(image, Value):
            # The tables of a level share these places, and need no lengths.
            places = anchors[:, None] * [0, 1] + image.reshape(-1, 1) * [1, 0]
            return image.graph.op("GatherND", self._tensor, places, shape=(None, self._width))
        if self._columns_last:
            return self._tensor.reshape(-1, self._width)[anchors + image * self.anchors]
        if self._stacked == 1 and isinstance(image, int) and self._tensor.shape[0] == 1:
            places = anchors.graph.op("Expand", anchors, anchors.graph.pack([self._width, 1]))
            return ops.take_along(self._tensor.reshape(self._width, -1), places, 1).transpose()
        if self._stacked > 1:
            anchors = anchors + quotient(anchors, self._cells) * (self._cells * (self._width - 1))
        starts = anchors + image * self.anchors * self._width
        places = starts[:, None] + np.arange(self._width)[None] * self._cells
        return ops.take_along(self._tensor.reshape(-1), places.reshape(-1)).reshape(-1, self._width)

    def all_rows(self, columns: slice) -> Value:
        """[B, N, n]: these columns of every row."""
        if self._columns_last:
            return self._table()[..., columns]
        rows = self._table()[:, columns].transpose(0, 2, 1)
        return rows.reshape(self.batch, self.anchors, columns.stop - columns.start)

    def _column(self, index: int) -> Value:
        """[B, N]: one column, where columns come last."""
        flat = self._tensor.reshape(self.batch, -1)
        one_image = isinstance(self.batch, int) and self.batch == 1
        if self._width == 1 or isinstance(self.anchors, Value) or not one_image:
            return flat[:, index :: self._width]
        places = ops.arange(flat.graph, self.anchors)[None] * self._width + index
        return ops.take_along(flat, places.astype(np.int32), 1)  # faster than a Slice with a step

    def _table(self) -> Value:
        """[B, N, width] where columns come last, else [B * anchors of a cell, width, cells]."""
        if self._axes in ("BNC", "BCN") and self._stacked == 1:
            return self._tensor
        if self._columns_last:
            return self._tensor.reshape(self.batch, self.anchors, self._width)
        return self._tensor.reshape(self.batch * self._stacked, self._width, self._cells)
