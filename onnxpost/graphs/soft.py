"""Soft-NMS on Loop, settling many boxes in each trip.

Scores only fall. So a box that beats every live box that it could decay, or be decayed by, has its
final score already, and all such boxes can be taken at once. The result is that of the paper's
one-at-a-time algorithm. With weights of 0 it is hard NMS, which is how rotated boxes get theirs.
"""

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.admission import admit_best_first
from onnxpost.graphs.builder import scoped
from onnxpost.graphs.candidates import Candidates, Rules
from onnxpost.graphs.hard import native_nms
from onnxpost.graphs.rivalry import Rivalry, gaussian, weights
from onnxpost.graphs.value import Value

# A trip compares only so many boxes with the rest, which keeps memory linear.
_MOST_PROPOSALS = 20


@scoped
def soft_nms(found: Candidates, rules: Rules) -> Candidates:
    return admit_best_first(found, rules, _settle)


def _settle(found: Candidates, rules: Rules) -> Value:
    """Each candidate's final score, or 0 if that is not above the threshold."""
    graph, is_gaussian = found.graph, rules.options.nms == "soft-gaussian"
    reach = graph.constant(0.0) if is_gaussian else rules.iou  # boxes interact above this IoU
    boxes = found.boxes[found.rows]
    rivalry = Rivalry(boxes, found.labels, rules, found.num_classes)
    upright = _spread_classes(boxes[:, :4], found.labels) if rivalry.per_class else boxes[:, :4]
    traits = rivalry.table.transpose()
    live = ops.arange(graph, found.scores.size()).named("live")

    def trip(_: Value, live: Value, scores: Value, final: Value) -> list[Value]:
        # Greedy NMS proposes leaders cheaply, the best live box always among them.
        proposed = native_nms(upright[live], scores[None], _MOST_PROPOSALS, reach)
        leaders = proposed[:, 2].named("leaders")
        own = ops.take_along(live, leaders)
        others = ops.take_along(traits, ops.broadcast_to(live, traits.size(), live.size()), 1)
        overlaps = rivalry.overlaps(rivalry.as_rows(rivalry.table[own]), rivalry.as_columns(others))
        interacts = (overlaps > reach).astype(np.float32).named("interacts")

        # A leader is settled if it is the first best among itself and its rivals.
        own_scores = ops.take_along(scores, leaders)
        rivals = ops.put_along(interacts * scores, leaders[:, None], own_scores[:, None], 1)
        settled = ops.argmax(rivals, 1).equals(leaders).astype(np.float32).named("settled")
        final = ops.put_along(final, own, own_scores * settled)
        if is_gaussian:
            scores = scores * gaussian(settled @ (overlaps * overlaps), rules)
        else:
            scores = scores * ops.reduce_prod(weights(overlaps, rules)[ops.nonzero(settled)], 0)

        # No score exceeds its final one, so this drops the settled along with the faded.
        staying = ops.nonzero(scores.named("decayed") > rules.score + ops.take_along(final, live))
        live, scores = ops.take_along(live, staying), ops.take_along(scores, staying)
        return [ops.not_empty(live), live, scores, final]

    # Every trip settles the best live box, so `max_det` trips settle the best `max_det`.
    carried = [live, found.scores, found.scores * 0]
    return graph.loop(trip, carried, rules.options.max_det, ops.not_empty(live))[2]


def _spread_classes(boxes: Value, labels: Value) -> Value:
    """Boxes moved apart by class. Rounding here can cost a trip, but never decides an overlap."""
    farthest = ops.reduce_max(ops.concat([abs(boxes).reshape(-1), [0]]), 0)
    return boxes + labels.astype(np.float32)[:, None] * (farthest * 2)
