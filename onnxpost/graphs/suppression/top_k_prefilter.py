"""Bounding the work in a crowd, for the kinds of NMS that decay scores.

A box is decayed only by better ones, so a higher threshold gives a prefix of the same answer. Only
the best candidates take part, and more of them if that leaves fewer detections than wanted.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams

_CANDIDATES_PER_DETECTION = 6
_FEWEST_CANDIDATES = 512
_GROWTH = 4
_MOST_ATTEMPTS = 16

# Gives each candidate's final score, or 0 if that is not above its threshold (the last argument).
Decay = Callable[[Candidates, NmsParams, Value], Value]


def first_attempt(params: NmsParams) -> int:
    """How many candidates nearly always hold the best `max_det` detections."""
    return max(_CANDIDATES_PER_DETECTION * params.options.max_det, _FEWEST_CANDIDATES)


def with_top_k_prefilter(found: Candidates, params: NmsParams, decay: Decay) -> Candidates:
    """The candidates that stay above their threshold, by id, with the best `max_det` among them."""
    graph, wanted = found.graph, params.options.max_det

    def attempt(_: Value, most: Value, *__: Value) -> list[Value]:
        def best_only() -> list[Value]:
            floor = ops.reduce_min(ops.top_k(found.scores, most)[0], 0).named("floor")
            return [*found.where(found.scores > floor).entries, floor]

        def decayed() -> Candidates:
            thresholds = ops.maximum(params.threshold(best.num_classes, best.labels), floor)
            final = decay(best, params, thresholds)
            return replace(best, scores=final).where(final)

        crowded, zero = found.scores.size() > most, graph.constant(0.0)
        ids, scores, floor = graph.branch(crowded, best_only, lambda: [*found.entries, zero])
        kept = (best := replace(found, ids=ids, scores=scores)).if_more_than(0, decayed)
        return [crowded & (kept.scores.size() < wanted), most * _GROWTH, *kept.entries]

    carried = [graph.pack([first_attempt(params)]), *found.entries]
    _, ids, scores = graph.loop(attempt, carried, _MOST_ATTEMPTS, graph.constant(True, np.bool_))
    return replace(found, ids=ids, scores=scores)
