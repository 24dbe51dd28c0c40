"""Gaussian Soft-NMS as it is usually put on Loop, one pick a trip: the baseline for ours.

It shares our screen, selection and IoU. It makes `max_det` trips or, with `stop_early`, ends when
no score is left above the threshold.
"""

from dataclasses import replace

import numpy as np

from onnxpost.graphs import Value, ops
from onnxpost.graphs.candidates import Candidates, Rules
from onnxpost.graphs.overlap import Sides, extents, overlap, sides


def one_pick_soft_nms(found: Candidates, rules: Rules, stop_early: bool) -> Candidates:
    boxes = extents(found.boxes, plus_one=False)[found.rows]
    table = ops.concat([*sides(boxes), found.labels.astype(np.float32)[:, None]], 1).transpose()
    *others, labels = (row.squeeze(0) for row in ops.split(table, [1] * 6, 0))

    def trip(_: Value, scores: Value, final: Value) -> list[Value]:
        best = ops.argmax(scores, 0, keepdims=True)
        *own, label = ops.split(table[:, best].squeeze(1), [1] * 6, 0)
        overlaps = overlap(Sides(*own), Sides(*others)) * labels.equals(label).astype(np.float32)
        final = ops.put_along(final, best, final[best] + scores[best])
        scores = scores * ops.exp(overlaps * overlaps / -rules.sigma)
        scores = ops.put_along(scores, best, scores.like([0]))
        go_on = ops.reduce_max(scores, 0) > rules.score if stop_early else ops.not_empty(scores)
        return [go_on, scores, final]

    carried = [found.scores, found.scores * 0]
    _, final = found.graph.loop(trip, carried, rules.options.max_det, ops.not_empty(found.scores))
    return replace(found, scores=final).where(final > rules.score)
