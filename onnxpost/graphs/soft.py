"""Soft-NMS on Loop, settling many boxes in each trip.

Scores only fall. So a box that beats every live box that it could decay, or be decayed by, has its
final score already, and all such boxes can be taken at once. The result is that of the paper's
one-at-a-time algorithm.
"""

from dataclasses import replace

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.builder import scoped
from onnxpost.graphs.candidates import Candidates, Rules
from onnxpost.graphs.hard import native_nms
from onnxpost.graphs.overlap import Sides, extents, overlap, sides
from onnxpost.graphs.value import Value

# A trip compares about this many pairs at most, which keeps memory linear and in the cache.
_PAIRS_PER_TRIP = 24_000
_FEWEST_PROPOSALS = 4
_ADMITTED_PER_DETECTION = 8
_FEWEST_ADMITTED = 512
_ADMISSION_GROWTH = 4
_MOST_ATTEMPTS = 16


@scoped
def soft_nms(found: Candidates, rules: Rules) -> Candidates:
    """The candidates that stay above the threshold, by id, with their decayed scores.

    Only the best `max_det` of them are sure to be there.
    """
    graph, wanted = found.graph, rules.options.max_det

    # A higher threshold gives a prefix of the same answer. So in a crowd, admit the best
    # candidates only, and more of them if that leaves fewer detections than wanted.
    def attempt(_: Value, admitted: Value, __: Value) -> list[Value]:
        crowded = found.scores.size() > admitted
        (floor,) = graph.branch(
            crowded,
            lambda: [ops.reduce_min(ops.top_k(found.scores, admitted)[0], 0)],
            lambda: [rules.score],
        )
        final = _settle(found, rules, floor.named("floor"))
        too_few = ops.nonzero(final > 0).size() < wanted
        return [crowded & too_few, admitted * _ADMISSION_GROWTH, final]

    admitted = graph.pack([max(_ADMITTED_PER_DETECTION * wanted, _FEWEST_ADMITTED)])
    start = graph.constant(True, np.bool_)
    _, final = graph.loop(attempt, [admitted, found.scores], _MOST_ATTEMPTS, start)
    return replace(found, scores=final).where(final > 0)


def _settle(found: Candidates, rules: Rules, floor: Value) -> Value:
    """Each candidate's final score, or 0 if that is not above `floor`."""
    graph, options = found.graph, rules.options
    linear = options.nms == "soft-linear"
    reach = rules.iou if linear else graph.constant(0.0)  # boxes interact above this IoU
    boxes = extents(found.boxes, options.plus_one)[found.rows]
    labels = found.labels.astype(np.float32)[:, None]
    table = ops.concat([*sides(boxes), labels], 1)
    per_class = not options.agnostic and found.num_classes > 1
    proposal_boxes = _spread_classes(boxes, labels) if per_class else boxes
    live = ops.nonzero(found.scores > floor).named("live")
    most_proposals = _PAIRS_PER_TRIP // (live.size() + 1) + _FEWEST_PROPOSALS

    def trip(_: Value, live: Value, scores: Value, final: Value) -> list[Value]:
        # Greedy NMS proposes leaders cheaply, the best live box always among them.
        proposed = native_nms(proposal_boxes[live], scores[None], most_proposals, reach)
        leaders = proposed[:, 2].named("leaders")
        rows = table[live]
        *others, other_labels = ops.split(rows.transpose(), [1] * 6, 0)
        *own, own_labels = ops.split(rows[leaders], [1] * 6, 1)
        overlaps = overlap(Sides(*own), Sides(*others))
        if per_class:
            overlaps = overlaps * own_labels.equals(other_labels).astype(np.float32)
        interacts = (overlaps > reach).astype(np.float32).named("interacts")

        # A leader is settled if it is the first best among itself and its rivals.
        own_scores = ops.take_along(scores, leaders)
        rivals = ops.put_along(interacts * scores, leaders[:, None], own_scores[:, None], 1)
        settled = ops.argmax(rivals, 1).equals(leaders).astype(np.float32).named("settled")
        final = ops.put_along(final, ops.take_along(live, leaders), own_scores * settled)
        if linear:
            weights = ops.reduce_prod(1 - (overlaps * interacts)[ops.nonzero(settled)], 0)
        else:
            weights = ops.exp(settled @ (overlaps * overlaps) / -rules.sigma)
        scores = (scores * weights.named("weights")).named("decayed")

        # No score exceeds its final one, so this drops the settled along with the faded.
        staying = ops.nonzero(scores > floor + ops.take_along(final, live))
        live, scores = ops.take_along(live, staying), ops.take_along(scores, staying)
        return [ops.not_empty(live), live, scores, final]

    # Every trip settles the best live box, so `max_det` trips settle the best `max_det`.
    carried = [live, ops.take_along(found.scores, live), found.scores * 0]
    return graph.loop(trip, carried, options.max_det, ops.not_empty(live))[2]


def _spread_classes(boxes: Value, labels: Value) -> Value:
    """Boxes moved apart by class. Rounding here can cost a trip, but never decides an overlap."""
    farthest = ops.reduce_max(ops.concat([abs(boxes).reshape(-1), [0]]), 0)
    return boxes + labels * (farthest * 2)
