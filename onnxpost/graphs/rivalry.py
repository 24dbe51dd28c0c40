"""How much candidates overlap, and what that does to a score. Every kind of NMS shares it."""

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.candidates import Rules
from onnxpost.graphs.overlap import Sides, extents, overlap, sides
from onnxpost.graphs.rotated import Gaussians, gaussians, rotated_overlap
from onnxpost.graphs.value import Value


class Rivalry:
    """Candidates as a table [..., m, F] of what their overlaps are computed from."""

    def __init__(self, boxes: Value, labels: Value, rules: Rules, num_classes: int) -> None:
        plus_one = rules.options.plus_one
        self.rotated = boxes.shape[-1] == 5
        self.per_class = not rules.options.agnostic and num_classes > 1
        traits = gaussians(boxes, plus_one) if self.rotated else sides(extents(boxes, plus_one))
        self._width = len(traits) + 1
        self.table = ops.concat([*traits, labels.astype(np.float32)[..., None]], -1)

    def as_rows(self, table: Value) -> list[Value]:
        """Some of the table, [..., p, F], as F tensors [..., p, 1]."""
        return ops.split(table, [1] * self._width)

    def as_columns(self, transposed: Value) -> list[Value]:
        """Some of the table, transposed to [..., F, m], as F tensors [..., 1, m]."""
        return ops.split(transposed, [1] * self._width, -2)

    def overlaps(self, rows: list[Value], columns: list[Value]) -> Value:
        """[..., p, m]: the IoU, or 0 where classes keep two candidates apart."""
        (*a, a_labels), (*b, b_labels) = rows, columns
        if self.rotated:
            overlaps = rotated_overlap(Gaussians(*a), Gaussians(*b))
        else:
            overlaps = overlap(Sides(*a), Sides(*b))
        if self.per_class:
            return overlaps * a_labels.equals(b_labels).astype(np.float32)
        return overlaps


def weights(overlaps: Value, rules: Rules) -> Value:
    """What a score is multiplied by when a better box overlaps it so much."""
    if rules.options.nms == "soft-gaussian":
        return gaussian(overlaps * overlaps, rules)
    above = (overlaps > rules.iou).astype(np.float32)
    return (1 - (above if rules.options.nms == "hard" else above * overlaps)).named("weights")


def gaussian(squared_overlaps: Value, rules: Rules) -> Value:
    return ops.exp(squared_overlaps / -rules.sigma).named("weights")
