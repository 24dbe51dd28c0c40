"""The (box, class) pairs of one image that compete in suppression, and their overlaps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph, scoped
from onnxpost.graphs.core.value import Value, quotient, remainder
from onnxpost.graphs.geometry import Gaussians, Sides, gaussians, overlap, rotated_overlap, sides
from onnxpost.spec.conventions import THRESHOLD_RANGES
from onnxpost.spec.options import Options

_LAST_ID = np.iinfo(np.int32).max  # OpenVINO computes integers in 32 bits


@dataclass(frozen=True)
class NmsParams:
    """The options, with each threshold as a float32 scalar: a constant or an input."""

    options: Options
    score: Value
    iou: Value
    sigma: Value
    # Maps boxes [n, 4 or 5] to those that the model would report, on which `min_size` is measured.
    to_output: Callable[[Value], Value] = lambda boxes: boxes
    # The corners [4] of the frame on the canvas. A box with no area within them is no candidate.
    region: Value | None = None

    @classmethod
    def of(cls, graph: Graph, options: Options, **inputs: Value) -> NmsParams:
        """An input is clamped to the range of its option, and NaN leaves the option's value."""
        thresholds = {}
        for name, (low, high) in THRESHOLD_RANGES.items():
            thresholds[name] = graph.constant(stored := getattr(options, name)).tagged(name)
            if (fed := inputs.get(name)) is not None:
                with graph.scope("thresholds"):
                    is_number = (fed > low) | (fed < high)
                    thresholds[name] = ops.where(is_number, ops.clip(fed, low, high), stored)
        return cls(options, thresholds["score"], thresholds["iou"], thresholds["sigma"])

    def threshold(self, num_classes: int, labels: Value | None = None) -> Value:
        """The score threshold of each of `labels`, or of each class. A scalar if all share one."""
        if not (scores := dict(self.options.class_score)):
            return self.score
        own = self.score.like([scores.get(label, -1) for label in range(num_classes)])
        each = ops.where(own.tagged("class_score") < 0, self.score, own)
        return each if labels is None else each[labels]

    def lowest(self, num_classes: int) -> Value:
        """The lowest threshold of any class."""
        each = self.threshold(num_classes)
        return ops.reduce_min(each, 0) if each.rank else each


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
        return remainder(self.ids, self.num_classes)

    @property
    def entries(self) -> list[Value]:
        """What a Loop or an If must hand on."""
        return [self.ids, self.scores]

    def __getitem__(self, positions: Value) -> Self:
        ids, scores = (ops.take_along(x, positions, -1) for x in self.entries)
        return replace(self, ids=ids, scores=scores)

    def where(self, condition: Value) -> Candidates:
        return self[ops.nonzero(condition)]

    def if_more_than(self, count: int, step: Callable[[], Candidates]) -> Candidates:
        """`step()` if there are more than `count`, else these. TopK cannot take none."""
        more = self.graph.pack([self.scores.size()]) > count
        ids, scores = self.graph.branch(more, lambda: step().entries, lambda: self.entries)
        return replace(self, ids=ids, scores=scores)

    def capped(self, count: int) -> Candidates:
        """The best `count` at most, by id."""
        return self.if_more_than(count, lambda: self[ops.best_positions(self.scores, count)])

    @scoped("rank")
    def ranked(self, count: int) -> Candidates:
        """The best `count` at most, best first. These may be in any order, and may be none."""
        # TopK needs an entry. This one comes last in both sorts, and is cut off again.
        ids, scores = ops.concat([self.ids, [_LAST_ID]]), ops.concat([self.scores, [0]])
        ids, by_id = ops.top_k(ids, ids.size(), largest=False)
        best = ops.best_first(ops.take_along(scores, by_id), count)
        scores, order = (x[: self.ids.size()] for x in best)
        return replace(self, ids=ops.take_along(ids, order), scores=scores)


@scoped("select")
def select(
    boxes: Value, scores: Value, params: NmsParams, levels: Sequence[Value] = ()
) -> Candidates:
    """The pairs that score above their threshold, by ascending id: boxes [n, 4], scores [n, C].

    `levels` says which rows lie on each level of the pyramid, for a cap that counts by level.
    """
    num_classes = scores.shape[1]
    assert num_classes is not None
    scores, labels, passes = passing(usable_scores(boxes, scores, params), params)
    ids = ops.nonzero(passes)
    scores = ops.take_along(scores.reshape(-1), ids)
    if labels.rank > 1:
        ids = ids * num_classes + ops.take_along(labels.reshape(-1), ids)
    return _cap(Candidates(boxes, ids, scores, num_classes), params.options, levels)


def passing(scores: Value, params: NmsParams) -> tuple[Value, Value, Value]:
    """The scores [..., W] that compete among `scores` [..., C], their labels, and which pass.

    With `multi_label` those are all C, with labels [C]. Otherwise W is 1: each anchor's best.
    """
    graph, options, num_classes = scores.graph, params.options, scores.shape[-1]
    assert num_classes is not None
    labels = ops.arange(graph, num_classes)
    if not options.multi_label and num_classes > 1:
        scores = graph.op("ThresholdedRelu", scores, alpha=0.0).named("nan_to_zero")
        scores, labels = ops.reduce_max(scores, -1, True), ops.argmax(scores, -1, True)
    passes = scores > params.threshold(num_classes, labels)
    if options.classes is not None:
        passes = passes & _class_mask(graph, options, num_classes)[labels]
    return scores, labels, passes


def narrow(found: Candidates, params: NmsParams) -> Candidates:
    """The candidates of the classes that are reported, and no more than the cap."""
    options = params.options
    if options.classes is not None:
        found = found.where(_class_mask(found.graph, options, found.num_classes)[found.labels])
    return _cap(found, options, ())


def _cap(found: Candidates, options: Options, levels: Sequence[Value]) -> Candidates:
    if (most := options.top_k) is None:
        return found
    if options.top_k_per == "class":
        return found.if_more_than(most, lambda: _best_of_each(found, found.labels, most))
    if options.top_k_per == "level" and len(levels) > 1:
        level = ops.argmax(ops.concat([on[:, None] for on in levels], 1).astype(np.float32), 1)
        return found.if_more_than(most, lambda: _best_of_each(found, level[found.rows], most))
    return found.capped(most)


def _class_mask(graph: Graph, options: Options, num_classes: int) -> Value:
    """[C]: true for the classes that are reported."""
    wanted = np.isin(np.arange(num_classes), options.classes or ())
    return graph.constant(wanted, np.bool_).tagged("classes")


def _best_of_each(found: Candidates, groups: Value, most: int) -> Candidates:
    _, order = ops.stable_top_k(found.scores, found.scores.size())
    order = order[ops.group_order(groups[order])]
    # In this order, a candidate is beyond the cap if the one `most` before it is of its group.
    earlier = ops.concat([ops.full(found.graph, [most], -1, np.int64), groups[order][:-most]])
    return found[ops.sort(order[ops.nonzero(earlier < groups[order])])]


def usable_scores(boxes: Value, scores: Value, params: NmsParams) -> Value:
    """`scores` [n, C], with NaN or 0 where a score or a box is not finite, or is dropped.

    Infinity times 0 is NaN, and NaN is above no threshold.
    """
    zero_or_nan = ops.reduce_sum(boxes - boxes, 1, keepdims=True)
    scores = (scores + scores * zero_or_nan).named("finite_scores")
    if params.region is not None:
        start, end = ops.split(boxes[:, :4], [2, 2])
        sides = ops.minimum(end, params.region[2:]) - ops.maximum(start, params.region[:2])
        scores = scores * (ops.reduce_min(sides, 1, True) > 0).astype(np.float32).named("in_frame")
    if params.options.min_size:
        scores = scores * large_enough(boxes, params).astype(np.float32)[:, None]
    return scores


@scoped("min_size")
def large_enough(boxes: Value, params: NmsParams) -> Value:
    """[n]: whether both sides of a box, as the model would report it, reach `min_size`."""
    reported, options = params.to_output(boxes), params.options
    sides = reported[:, 2:4] - reported[:, :2] + int(options.plus_one)
    return ops.reduce_min(sides, 1) >= boxes.like(options.min_size).tagged("min_size")


class PairwiseIou:
    """Candidates as a table [..., m, F] of what their overlaps are computed from."""

    def __init__(self, boxes: Value, labels: Value, params: NmsParams, num_classes: int) -> None:
        self.rotated = boxes.shape[-1] == 5
        self.per_class = not params.options.agnostic and num_classes > 1
        columns = (gaussians if self.rotated else sides)(boxes, params.options.plus_one)
        self._columns = [*columns, labels.astype(np.float32)[..., None]]
        self._width, self.table = len(self._columns), ops.concat(self._columns, -1)

    def all_pairs(self) -> Value:
        """[B, m, m]: the IoU of each candidate with each."""
        return self._overlaps(self._columns, [*map(ops.swap_last_axes, self._columns)])

    def between(self, rows: Value, columns: Value | list[Value]) -> Value:
        """[..., p, m], from some of the table [..., p, F] and some of it for `as_columns`."""
        own = ops.split(rows, [1] * self._width)
        others = self.as_columns(columns) if isinstance(columns, Value) else columns
        return self._overlaps(own, others)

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
