"""The kinds of NMS that decay scores: Soft-NMS on Loop, with a round in each trip, and Matrix NMS.

Rotated boxes get their hard NMS here too. In Matrix NMS (Wang et al., 2020) every score decays at
once. A box's weight is the least exp(-(IoU² - c²) / sigma) over the better boxes, where c is the
largest IoU that the better box itself has with one better still.
"""

from dataclasses import replace

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Value, quotient
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams, PairwiseIou
from onnxpost.graphs.suppression.greedy import decayed, log_weights, reach, unbeaten
from onnxpost.graphs.suppression.hard import native_nms
from onnxpost.graphs.suppression.slots import Slots, above

_CANDIDATES_PER_DETECTION = 6
_FEWEST_CANDIDATES = 512
_GROWTH = 4
_MOST_ATTEMPTS = 16

# A trip compares only so many boxes with the rest, which keeps memory linear.
_MOST_PROPOSALS = 20
# The matrix is computed in bands of this many rows, which keeps memory linear.
_BAND = 64


def first_attempt(params: NmsParams) -> int:
    """How many candidates nearly always hold the best `max_det` detections."""
    return max(_CANDIDATES_PER_DETECTION * params.options.max_det, _FEWEST_CANDIDATES)


def soft_nms(found: Candidates, params: NmsParams) -> Candidates:
    """The candidates that stay above their threshold, by id, with the best `max_det` among them.

    A box is decayed only by better ones, so a higher threshold gives a prefix of the same answer.
    Only the best candidates take part, and more of them if that leaves too few detections.
    """
    graph, wanted = found.graph, params.options.max_det
    name, decay = "soft_nms", _settle
    if params.options.nms_kind.algorithm == "matrix":
        name, decay = "matrix_nms", _decay_in_bands

    def attempt(_: Value, most: Value, *__: Value) -> list[Value]:
        def best_only() -> list[Value]:
            floor = ops.reduce_min(ops.top_k(found.scores, most)[0], 0).named("floor")
            return [*found.where(found.scores > floor).entries, floor]

        def decay_best() -> Candidates:
            thresholds = ops.maximum(params.threshold(best.num_classes, best.labels), floor)
            final = decay(best, params, thresholds)
            return replace(best, scores=final).where(final)

        crowded, zero = found.scores.size() > most, graph.constant(0.0)
        ids, scores, floor = graph.branch(crowded, best_only, lambda: [*found.entries, zero])
        kept = (best := replace(found, ids=ids, scores=scores)).if_more_than(0, decay_best)
        return [crowded & (kept.scores.size() < wanted), most * _GROWTH, *kept.entries]

    carried = [graph.pack([first_attempt(params)]), *found.entries]
    always = graph.constant(True, np.bool_)
    with graph.scope(name):
        _, ids, scores = graph.loop(attempt, carried, _MOST_ATTEMPTS, always)
    return replace(found, ids=ids, scores=scores)


def _settle(found: Candidates, params: NmsParams, thresholds: Value) -> Value:
    """Each candidate's final score, or 0 if that is not above its threshold."""
    graph, boxes = found.graph, found.boxes[found.rows]
    pairwise = PairwiseIou(boxes, found.labels, params, found.num_classes)
    upright = boxes[:, :4]
    if pairwise.per_class:  # move classes apart; rounding can cost a trip, but decides no overlap
        farthest = ops.reduce_max(ops.concat([abs(upright).reshape(-1), [0]]), 0)
        upright = upright + found.labels.astype(np.float32)[:, None] * (farthest * 2)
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


def _weights(squared: Value, compensation: Value, params: NmsParams) -> Value:
    """[..., p], given the IoU² [..., p, m] with better boxes, and each column's own c² [..., m]."""
    penalties = ops.relu(ops.reduce_max(squared - compensation[..., None, :], -1))
    return ops.exp(penalties / -params.sigma).named("weights")


def matrix_scores(found: Slots, params: NmsParams) -> Value:
    """Each slot's final score, or 0, from the whole matrix at once."""
    overlaps = found.pairwise(params).all_pairs()
    squared = overlaps * overlaps * found.is_better
    final = found.scores * _weights(squared, ops.reduce_max(squared, 2), params)
    return above(final, found.thresholds(params))


def _decay_in_bands(found: Candidates, params: NmsParams, thresholds: Value) -> Value:
    graph = found.graph
    _, order = ops.stable_top_k(found.scores, found.scores.size())
    # In order of class, a band needs only the columns from its first row's class on.
    groups = found.labels[order] * (0 if params.options.agnostic else 1)
    ranks, by_group = ops.arange(graph, groups.size()), ops.group_order(groups)
    ranked, groups = found[order[by_group]], groups[by_group]
    pairwise = PairwiseIou(found.boxes[ranked.rows], ranked.labels, params, found.num_classes)

    def band(trip: Value, compensation: Value, weights: Value) -> list[Value]:
        start = (trip * _BAND)[None]
        first = ops.reduce_sum((groups < groups[start]).astype(np.int64), 0, keepdims=True)
        rows, columns = slice(start, start + _BAND), slice(first, start + _BAND)
        overlaps = pairwise.between(pairwise.table[rows], pairwise.table[columns].transpose())
        squared = overlaps * overlaps * (ranks[columns] < ranks[rows][:, None]).astype(np.float32)
        compensation = ops.concat([compensation, ops.reduce_max(squared, 1)])
        own = _weights(squared, compensation[columns], params)
        return [compensation, ops.concat([weights, own])]

    nothing = ranked.scores[:0].shaped(None)
    _, weights = graph.loop(band, [nothing, nothing], quotient(order.size() + _BAND - 1, _BAND))
    final = ops.put_along(found.scores, order[by_group], ranked.scores * weights)
    return ops.where(final > thresholds, final, 0)
