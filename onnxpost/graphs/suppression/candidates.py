"""The (box, class) pairs of one image that compete in suppression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph, scoped
from onnxpost.graphs.core.value import Value, quotient

if TYPE_CHECKING:
    from onnxpost.spec.options import Options


@dataclass(frozen=True)
class NmsParams:
    """The options, with each threshold as a float32 scalar: a constant or an input."""

    options: Options
    score: Value
    iou: Value
    sigma: Value

    @classmethod
    def of(cls, graph: Graph, options: Options, **inputs: Value) -> NmsParams:
        constants = {
            name: graph.constant(getattr(options, name)).tagged(name)
            for name in ("score", "iou", "sigma")
        }
        return cls(options, **(constants | inputs))


@dataclass(frozen=True)
class Candidates:
    """A pair is known by its id, row * num_classes + class. Ascending ids settle equal scores."""

    boxes: Value  # [n, 4], a row for each anchor; [n, 5] with the angles of rotated boxes
    ids: Value  # [m]
    scores: Value  # [m]
    num_classes: int

    @property
    def graph(self) -> Graph:
        return self.boxes.graph

    @property
    def rows(self) -> Value:
        return quotient(self.ids, self.num_classes)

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


@scoped("select")
def select(
    boxes: Value, scores: Value, params: NmsParams, levels: Sequence[Value] = ()
) -> Candidates:
    """The pairs that score above the threshold, by ascending id: boxes [n, 4], scores [n, C].

    `levels` says which rows lie on each level of the pyramid, for a cap that counts by level.
    """
    graph, options, num_classes = boxes.graph, params.options, scores.shape[1]
    assert num_classes is not None
    scores = nan_unless_finite(boxes, scores)
    if options.multi_label or num_classes == 1:
        scores = scores.reshape(-1)
        ids = ops.nonzero(scores > params.score)
        found = Candidates(boxes, ids, ops.take_along(scores, ids), num_classes)
    else:
        scores = graph.op("ThresholdedRelu", scores, alpha=0.0).named("nan_to_zero")
        best = ops.reduce_max(scores, 1)
        rows = ops.nonzero(best > params.score)
        ids = rows * num_classes + ops.take_along(ops.argmax(scores, 1), rows)
        found = Candidates(boxes, ids, ops.take_along(best, rows), num_classes)
    return narrow(found, params, levels)


def narrow(found: Candidates, params: NmsParams, levels: Sequence[Value] = ()) -> Candidates:
    """The candidates of the classes that are reported, and no more than the cap."""
    options = params.options
    if options.classes is not None:
        found = found.where(class_mask(found.graph, options, found.num_classes)[found.labels])
    if options.top_k is None:
        return found
    if options.top_k_per == "class":
        return _best_of_each(found, found.labels, options.top_k)
    if options.top_k_per == "level" and len(levels) > 1:
        level = ops.argmax(ops.concat([on[:, None] for on in levels], 1).astype(np.float32), 1)
        return _best_of_each(found, level[found.rows], options.top_k)
    return found[ops.sort(ops.top_k(found.scores, options.top_k)[1])]


def class_mask(graph: Graph, options: Options, num_classes: int) -> Value:
    """[C]: true for the classes that are reported."""
    wanted = np.isin(np.arange(num_classes), options.classes or ())
    return graph.constant(wanted, np.bool_).tagged("classes")


def _best_of_each(found: Candidates, groups: Value, most: int) -> Candidates:
    graph, count = found.graph, found.scores.size()

    def capped() -> list[Value]:
        order = ops.argsort(found.scores, descending=True)
        order = order[ops.group_order(groups[order])]
        # In this order, a candidate is beyond the cap if the one `most` before it is of its group.
        earlier = ops.concat([ops.full(graph, [most], -1, np.int64), groups[order][:-most]])
        return [ops.sort(order[ops.nonzero(earlier < groups[order])])]

    (kept,) = graph.branch(graph.pack([count]) > most, capped, lambda: [ops.arange(graph, count)])
    return found[kept]


def nan_unless_finite(boxes: Value, scores: Value) -> Value:
    """Infinity times 0 is NaN, and NaN is above no threshold."""
    zero_or_nan = ops.reduce_sum(boxes - boxes, 1, keepdims=True)
    return (scores + scores * zero_or_nan).named("finite_scores")
