"""Candidates in tensors of fixed shapes, for the whole batch at once.

A candidate is never taken out of a tensor: one that does not count scores 0. Positions and counts
stay integers, so that the graph survives a conversion to float16.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.decode.coders import Rows
from onnxpost.graphs.suppression import candidates
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams, PairwiseIou

_LAST_RANK = 60_000  # for empty slots; it fits float16


@dataclass(frozen=True)
class Slots(Candidates):
    """Boxes [B, n, 4 or 5], ids and scores [B, m]. Empty slots score 0."""

    anchors: Value  # [B, n]: that of each box, which may be in any order

    def __getitem__(self, positions: Value) -> Slots:
        ids, scores = (ops.take_rows(x, positions) for x in self.entries)
        return replace(self, ids=ids, scores=scores)

    def capped(self, count: int) -> Slots:
        return self[ops.best_positions(self.scores, count)]

    def thresholds(self, params: NmsParams) -> Value:
        return params.threshold(self.num_classes, self.labels)

    def pairwise(self, params: NmsParams) -> PairwiseIou:
        """Empty slots get boxes of 0, since their own may not be finite."""
        boxes = where_scored(self.scores, ops.take_rows(self.boxes, self.rows))
        return PairwiseIou(boxes, self.labels, params, self.num_classes)

    @property
    def is_earlier(self) -> Value:
        """[B, m, m]: true where the column has a lower anchor than the row, or a lower class."""
        anchors = ops.take_rows(self.anchors, self.rows)
        ids = (anchors * self.num_classes + self.labels).astype(np.int32)
        return ids[:, None] < ids[..., None]

    @property
    def is_better(self) -> Value:
        """[B, m, m]: 1 where the column comes before the row in the order of detections."""
        own, other = self.scores[..., None], self.scores[:, None]
        return ((other > own) | (self.is_earlier & (other >= own))).astype(np.float32)

    @scoped("rank")
    def ranked(self, count: int, is_better: Value | None = None) -> Slots:
        """The best `count` at most, best first. `is_better` may be that of the same order.

        Runtimes differ in how TopK orders equal values, so it is given ranks, which all differ.
        """
        is_better = self.is_better if is_better is None else is_better
        is_kept = (self.scores > 0).astype(np.float32)
        ranks = (is_better @ is_kept[..., None]).squeeze(2)
        return self[ops.top_k((is_kept - 1) * _LAST_RANK - ranks, count)[1]]


def above(scores: Value, thresholds: Value) -> Value:
    """The scores, with 0 for those that are not above their threshold."""
    return scores * (scores > thresholds).astype(np.float32)


def where_scored(scores: Value, values: Value, fill: int = 0) -> Value:
    """`values` [B, k, ...] where scores [B, k] are above 0."""
    return ops.where((scores > 0)[(..., *[None] * (values.rank - 2))], values, fill)


def slots_of(rows: Rows, shape: tuple[Size, Size], params: NmsParams) -> Slots:
    """A slot for each pair that competes, row by row. `shape` counts the images and their rows."""
    graph, classes, (boxes, scores) = params.score.graph, rows.head.width("classes"), rows.decode()
    with graph.scope("select"):
        scores = candidates.usable_scores(boxes, scores, params).reshape(*shape, classes)
        scores, labels, passes = candidates.passing(scores, params)
        firsts = ops.arange(graph, shape[1])[:, None] * classes
        ids = firsts + (labels if labels.rank > 1 else np.arange(classes)[None])
        ids = ops.broadcast_to(ids, *shape, scores.size(2)).reshape(0, -1)
        scores = ops.where(passes, scores, 0).reshape(0, -1)
        boxes = boxes.reshape(*shape, boxes.size(1))
        return Slots(boxes, ids, scores, classes, rows.anchors.reshape(shape))


@scoped("pad")
def padded(kept: Slots, rows: Rows, most: int) -> dict[str, Value]:
    """The detections in `most` slots, from the `rows` that `slots_of` was given."""
    ids, scores = (ops.pad_rows(x, most, axis=1) for x in kept.entries)
    kept = replace(kept, ids=ids, scores=scores)
    chosen = rows[ops.flat_positions(kept.rows, kept.boxes.size(1)).reshape(-1)]
    detections = {
        "boxes": where_scored(scores, ops.take_rows(kept.boxes, kept.rows)[..., :4]),
        "scores": scores,
        "labels": where_scored(scores, kept.labels.astype(np.int32), -1),
        "count": ops.reduce_sum((scores > 0).astype(np.int32), 1),
        "anchors": where_scored(scores, ops.take_rows(kept.anchors, kept.rows), -1),
    }
    for name, extra in chosen.extras().items():
        extra = extra.reshape(scores.size(0), most, *map(extra.size, range(1, extra.rank)))
        detections[name] = where_scored(scores, extra)
    return detections
