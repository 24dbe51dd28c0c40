"""Gaussian Soft-NMS as it is usually put on Loop, one pick a trip: the baseline for ours.

It shares our prefilter, selection and IoU. It makes `max_det` trips or, with `stop_early`, ends
when no score is left above the threshold.
"""

from dataclasses import replace

from onnxpost.graphs import Value, ops
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams, PairwiseIou
from onnxpost.graphs.suppression.greedy import log_weights


def one_pick_soft_nms(found: Candidates, params: NmsParams, stop_early: bool) -> Candidates:
    pairwise = PairwiseIou(found.boxes[found.rows], found.labels, params, found.num_classes)
    columns = [column.squeeze(0) for column in pairwise.as_columns(pairwise.table.transpose())]

    def trip(_: Value, scores: Value, final: Value) -> list[Value]:
        best = ops.argmax(scores, 0, keepdims=True)
        overlaps = pairwise.between(pairwise.table[best].squeeze(0), columns)
        final = ops.put_along(final, best, final[best] + scores[best])
        scores = ops.put_along(
            scores * ops.exp(log_weights(overlaps, params)), best, scores.like([0])
        )
        go_on = ops.reduce_max(scores, 0) > params.score if stop_early else ops.not_empty(scores)
        return [go_on, scores, final]

    carried = [found.scores, found.scores * 0]
    _, final = found.graph.loop(trip, carried, params.options.max_det, ops.not_empty(found.scores))
    return replace(found, scores=final).where(final > params.score)
