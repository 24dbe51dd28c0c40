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

_ADMITTED_PER_DETECTION = 8
_FEWEST_ADMITTED = 512
_GROWTH = 4
_MOST_ATTEMPTS = 16


def admit_best_first(
    found: Candidates, rules: Rules, decay: Callable[[Value], Value]
) -> Candidates:
    """The candidates that stay above the threshold, by id; the best `max_det` are sure to be there.

    `decay(floor)` gives each candidate's final score, or 0 if that is not above `floor`.
    """
    graph, wanted = found.graph, rules.options.max_det

    def attempt(_: Value, admitted: Value, __: Value) -> list[Value]:
        crowded = found.scores.size() > admitted
        (floor,) = graph.branch(
            crowded,
            lambda: [ops.reduce_min(ops.top_k(found.scores, admitted)[0], 0)],
            lambda: [rules.score],
        )
        final = decay(floor.named("floor"))
        too_few = ops.nonzero(final).size() < wanted
        return [crowded & too_few, admitted * _GROWTH, final]

    admitted = graph.pack([max(_ADMITTED_PER_DETECTION * wanted, _FEWEST_ADMITTED)])
    start = graph.constant(True, np.bool_)
    _, final = graph.loop(attempt, [admitted, found.scores], _MOST_ATTEMPTS, start)
    return replace(found, scores=final).where(final)
