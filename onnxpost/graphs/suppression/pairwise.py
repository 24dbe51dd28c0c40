"""The pairwise IoU of candidates, upright or rotated, within a class or across classes."""

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.geometry.iou import Sides, extents, overlap, sides
from onnxpost.graphs.geometry.rotated import Gaussians, gaussians, rotated_overlap
from onnxpost.graphs.suppression.candidates import NmsParams


class PairwiseIou:
    """Candidates as a table [..., m, F] of what their overlaps are computed from."""

    def __init__(self, boxes: Value, labels: Value, params: NmsParams, num_classes: int) -> None:
        plus_one = params.options.plus_one
        self.rotated = boxes.shape[-1] == 5
        self.per_class = not params.options.agnostic and num_classes > 1
        columns = gaussians(boxes, plus_one) if self.rotated else sides(extents(boxes, plus_one))
        self._columns = [*columns, labels.astype(np.float32)[..., None]]
        self._width, self.table = len(self._columns), ops.concat(self._columns, -1)

    def all_pairs(self) -> Value:
        """[B, m, m]: the IoU of each candidate with each."""
        return self._overlaps(self._columns, [*map(ops.swap_last_axes, self._columns)])

    def between(self, rows: Value, columns: Value | list[Value]) -> Value:
        """[..., p, m], from some of the table [..., p, F] and some of it for `as_columns`."""
        own = ops.split(rows, [1] * self._width)
        return self._overlaps(
            own, self.as_columns(columns) if isinstance(columns, Value) else columns
        )

    def as_columns(self, transposed: Value) -> list[Value]:
        """Some of the table, transposed to [..., F, m], as F tensors [..., 1, m]."""
        return ops.split(transposed, [1] * self._width, -2)

    def _overlaps(self, rows: list[Value], columns: list[Value]) -> Value:
        """[..., p, m]: the IoU, or 0 where classes keep two candidates apart."""
        (*a, a_labels), (*b, b_labels) = rows, columns
        if self.rotated:
            overlaps = rotated_overlap(Gaussians(*a), Gaussians(*b))
        else:
            overlaps = overlap(Sides(*a), Sides(*b))
        if self.per_class:
            return overlaps * a_labels.equals(b_labels).astype(np.float32)
        return overlaps
