"""Bounding the work in a crowd, for the kinds of NMS that decay scores.

A box is decayed only by better ones, so a higher threshold gives a prefix of the same answer. Only
the best candidates are admitted, and more of them if that leaves fewer detections than wanted.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.candidates import Candidates, Rules
from onnxpost.graphs.value import Value

_ADMITTED_PER_DETECTION = 6
_FEWEST_ADMITTED = 512
_GROWTH = 4
_MOST_ATTEMPTS = 16


def admit_best_first(
    found: Candidates, rules: Rules, decay: Callable[[Candidates, Rules], Value]
) -> Candidates:
    """The candidates that stay above the threshold, by id; the best `max_det` are sure to be there.

    `decay` gives each candidate's final score, or 0 if that is not above the rules' threshold.
    """
    graph, wanted = found.graph, rules.options.max_det

    def attempt(_: Value, most: Value, *__: Value) -> list[Value]:
        def best_only() -> list[Value]:
            floor = ops.reduce_min(ops.top_k(found.scores, most)[0], 0).named("floor")
            admitted = found.where(found.scores > floor)
            return [admitted.ids, admitted.scores, floor]

        crowded = found.scores.size() > most
        ids, scores, floor = graph.branch(
            crowded, best_only, lambda: [found.ids, found.scores, rules.score]
        )
        admitted = replace(found, ids=ids, scores=scores)
        final = decay(admitted, replace(rules, score=floor))
        kept = replace(admitted, scores=final).where(final)
        return [crowded & (kept.scores.size() < wanted), most * _GROWTH, kept.ids, kept.scores]

    most = graph.pack([max(_ADMITTED_PER_DETECTION * wanted, _FEWEST_ADMITTED)])
    carried = [most, found.ids, found.scores]
    _, ids, scores = graph.loop(attempt, carried, _MOST_ATTEMPTS, graph.constant(True, np.bool_))
    return replace(found, ids=ids, scores=scores)
