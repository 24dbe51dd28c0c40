"""Matrix NMS (Wang et al., 2020): every score decays at once, with no picking.

A box's weight is the least exp(-(IoU² - c²) / sigma) over the better boxes, where c is the largest
IoU that the better box itself has with one better still.
"""

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Value, quotient
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams
from onnxpost.graphs.suppression.pairwise import PairwiseIou
from onnxpost.graphs.suppression.slots import Slots, above
from onnxpost.graphs.suppression.top_k_prefilter import with_top_k_prefilter

# The matrix is computed in bands of this many rows, which keeps memory linear.
_BAND = 64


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


@scoped("matrix_nms")
def matrix_nms(found: Candidates, params: NmsParams) -> Candidates:
    return with_top_k_prefilter(found, params, _decay)


def _decay(found: Candidates, params: NmsParams, thresholds: Value) -> Value:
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
    decayed = ops.put_along(found.scores, order[by_group], ranked.scores * weights)
    return ops.where(decayed > thresholds, decayed, 0)
