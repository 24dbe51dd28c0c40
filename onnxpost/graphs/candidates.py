"""The (box, class) pairs of one image that compete in suppression."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.builder import Graph, scoped
from onnxpost.graphs.value import Value

if TYPE_CHECKING:
    from onnxpost.options import Options


@dataclass(frozen=True)
class Rules:
    """The options, with each threshold as a float32 scalar: a constant or an input."""

    options: Options
    score: Value
    iou: Value
    sigma: Value

    @classmethod
    def of(cls, graph: Graph, options: Options, **inputs: Value) -> Rules:
        constants = {
            name: graph.constant(getattr(options, name)).named(name)
            for name in ("score", "iou", "sigma")
        }
        return cls(options, **(constants | inputs))


@dataclass(frozen=True)
class Candidates:
    """A pair is known by its id, row * num_classes + class. Ascending ids settle equal scores."""

    boxes: Value  # [n, 4], a row for each anchor
    ids: Value  # [m]
    scores: Value  # [m]
    num_classes: int

    @property
    def graph(self) -> Graph:
        return self.boxes.graph

    @property
    def rows(self) -> Value:
        return self.ids // self.num_classes

    @property
    def labels(self) -> Value:
        return self.ids % self.num_classes

    def __getitem__(self, positions: Value) -> Candidates:
        ids, scores = (ops.take_along(values, positions) for values in (self.ids, self.scores))
        return replace(self, ids=ids, scores=scores)

    def where(self, condition: Value) -> Candidates:
        return self[ops.nonzero(condition)]

    def best(self, count: int) -> Candidates:
        """At most `count`, best first."""
        scores, positions = ops.top_k(self.scores, count)
        return replace(self[positions], scores=scores)


@scoped
def select(boxes: Value, scores: Value, rules: Rules) -> Candidates:
    """The pairs that score above the threshold, by ascending id: boxes [n, 4], scores [n, C]."""
    graph, options, num_classes = boxes.graph, rules.options, scores.shape[1]
    assert num_classes is not None
    scores = _nan_unless_finite(boxes, scores)
    if options.multi_label or num_classes == 1:
        scores = scores.reshape(-1)
        ids = ops.nonzero(scores > rules.score)
        found = Candidates(boxes, ids, ops.take_along(scores, ids), num_classes)
    else:
        scores = graph.op("ThresholdedRelu", scores, alpha=0.0).named("nan_to_zero")
        best = ops.reduce_max(scores, 1)
        rows = ops.nonzero(best > rules.score)
        ids = rows * num_classes + ops.take_along(ops.argmax(scores, 1), rows)
        found = Candidates(boxes, ids, ops.take_along(best, rows), num_classes)
    if options.classes is not None:
        wanted = graph.constant(np.isin(np.arange(num_classes), options.classes), np.bool_)
        found = found.where(wanted.named("classes")[found.labels])
    if options.top_k is not None:
        found = found[ops.sort(ops.top_k(found.scores, options.top_k)[1])]
    return found


def _nan_unless_finite(boxes: Value, scores: Value) -> Value:
    """Infinity times 0 is NaN, and NaN is above no threshold."""
    zero_or_nan = ops.reduce_sum(boxes - boxes, 1, keepdims=True)
    return (scores + scores * zero_or_nan).named("finite_scores")
