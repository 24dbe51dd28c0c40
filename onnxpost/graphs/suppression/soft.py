"""Soft-NMS on Loop, with a round in each trip. Rotated boxes get their hard NMS here too."""

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams
from onnxpost.graphs.suppression.greedy import decayed, log_weights, reach, unbeaten
from onnxpost.graphs.suppression.hard import native_nms
from onnxpost.graphs.suppression.pairwise import PairwiseIou
from onnxpost.graphs.suppression.top_k_prefilter import with_top_k_prefilter

# A trip compares only so many boxes with the rest, which keeps memory linear.
_MOST_PROPOSALS = 20


@scoped("soft_nms")
def soft_nms(found: Candidates, params: NmsParams) -> Candidates:
    return with_top_k_prefilter(found, params, _settle)


def _settle(found: Candidates, params: NmsParams, thresholds: Value) -> Value:
    """Each candidate's final score, or 0 if that is not above its threshold."""
    graph, boxes = found.graph, found.boxes[found.rows]
    pairwise = PairwiseIou(boxes, found.labels, params, found.num_classes)
    upright = _offset_by_class(boxes[:, :4], found.labels) if pairwise.per_class else boxes[:, :4]
    columns = pairwise.table.transpose()
    live = ops.arange(graph, found.scores.size()).named("live")

    def trip(_: Value, live: Value, scores: Value, final: Value) -> list[Value]:
        # Greedy NMS proposes leaders cheaply, the best live box always among them.
        proposed = native_nms(upright[live], scores[None], _MOST_PROPOSALS, reach(params))
        leaders = proposed[:, 2].named("leaders")
        own = ops.take_along(live, leaders)
        others = ops.take_along(columns, ops.broadcast_to(live, columns.size(), live.size()), 1)
        overlaps = pairwise.between(pairwise.table[own], others)
        interacts = (overlaps > reach(params)).astype(np.float32).named("interacts")
        is_earlier = (live < own[:, None]).astype(np.float32)
        own_scores = ops.take_along(scores, leaders)
        settled = unbeaten(own_scores, scores, interacts, is_earlier)
        final = ops.put_along(final, own, own_scores * settled)
        scores = decayed(scores, settled, log_weights(overlaps, params), params)

        # No score exceeds its final one, so this drops the settled along with the faded.
        staying = ops.nonzero(scores > ops.take_along(thresholds + final, live))
        live, scores = ops.take_along(live, staying), ops.take_along(scores, staying)
        return [ops.not_empty(live), live, scores, final]

    # Every trip settles the best live box, so `max_det` trips settle the best `max_det`.
    carried = [live, found.scores, found.scores * 0]
    return graph.loop(trip, carried, params.options.max_det, ops.not_empty(live))[2]


def _offset_by_class(boxes: Value, labels: Value) -> Value:
    """Boxes moved apart by class. Rounding here can cost a trip, but never decides an overlap."""
    farthest = ops.reduce_max(ops.concat([abs(boxes).reshape(-1), [0]]), 0)
    return boxes + labels.astype(np.float32)[:, None] * (farthest * 2)
