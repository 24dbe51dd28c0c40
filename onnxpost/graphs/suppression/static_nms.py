"""Each kind of NMS in fixed shapes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams
from onnxpost.graphs.suppression.matrix import matrix_weights, squared_with_better
from onnxpost.graphs.suppression.pairwise import PairwiseIou
from onnxpost.graphs.suppression.top_k_prefilter import first_attempt
from onnxpost.graphs.suppression.weightings import weights
from onnxpost.spec.options import MOST_STATIC_CANDIDATES


class Slots(Candidates):
    """Candidates of a batch: boxes [B, n, 4 or 5], ids and scores [B, m]. Empty slots score 0."""

    @property
    def pairwise_boxes(self) -> Value:
        """[B, m, 4 or 5], with 0 in empty slots, whose boxes may not be finite."""
        return where_scored(self.scores, ops.take_rows(self.boxes, self.rows))

    def capped(self, count: int) -> Slots:
        return self[ops.best_positions(self.scores, count)]

    def best(self, count: int) -> Slots:
        return self[ops.stable_top_k(self.scores, count)[1]]


def where_scored(scores: Value, values: Value, fill: int = 0) -> Value:
    """`values` [B, k, ...] where scores [B, k] are above 0."""
    return ops.where((scores > 0)[(..., *[None] * (values.rank - 2))], values, fill)


def suppress(found: Slots, params: NmsParams, only_best: bool) -> tuple[Slots, Value | None]:
    """Each image's detections in `max_det` slots, best first.

    With `only_best`, hard NMS and Soft-NMS may leave out all but the best candidates, as the top-k
    prefilter does. The second result then says whether any detection may be missing.
    """
    graph, options, most = found.graph, params.options, params.options.max_det
    with graph.scope(options.nms.replace("-", "_")):
        if options.nms_kind.algorithm == "greedy":
            return _greedy(found, params, only_best)
        if options.nms_kind.algorithm == "matrix":
            found = replace(found, scores=_matrix(found, params))
    with graph.scope("rank"):
        ids, scores = (
            ops.concat([x, ops.full(graph, [x.size(0), most], 0, x.dtype)], 1)
            for x in (found.ids, found.scores)
        )
        kept = replace(found, ids=ids, scores=scores).capped(most).best(most)
        ids, scores = (x.shaped(found.scores.shape[0], most) for x in (kept.ids, kept.scores))
        return replace(kept, ids=ids, scores=scores), None


def _greedy(found: Slots, params: NmsParams, only_best: bool) -> tuple[Slots, Value | None]:
    most, length = first_attempt(params), found.scores.shape[1]
    if not only_best or (length is not None and length <= 2 * most):
        return _pick_in_turn(found, params, params.threshold(found.num_classes, found.labels)), None
    scores, positions = ops.top_k(found.scores, most)
    floor, best = ops.reduce_min(scores, 1, keepdims=True), found[ops.sort(positions)]
    best = replace(best, scores=_above(best.scores, floor))
    thresholds = ops.maximum(params.threshold(found.num_classes, best.labels), floor)
    kept = _pick_in_turn(best, params, thresholds)
    left_out = ops.where(kept.scores[:, -1:] > 0, 0, floor).reshape(-1)
    return kept, ops.reduce_max(left_out, 0) > 0


def _pick_in_turn(found: Slots, params: NmsParams, thresholds: Value) -> Slots:
    """A Loop that picks each image's best box and decays the rest, until none is left."""
    graph, options, batch = found.graph, params.options, found.scores.size(0)
    pairwise = PairwiseIou(found.pairwise_boxes, found.labels, params, found.num_classes)
    columns = pairwise.as_columns(ops.swap_last_axes(pairwise.table))
    table = pairwise.table.reshape(-1, pairwise.table.size(2))
    first_rows = (ops.arange(graph, batch) * found.scores.size(1))[:, None, None]
    zeros, first_slots = (ops.full(graph, [batch, 1, 1], 0, t) for t in (np.float32, np.int64))
    thresholds = thresholds[:, None] if thresholds.rank else thresholds

    def trip(slot: Value, scores: Value, picks: Value, final: Value) -> list[Value]:
        best, slots = ops.argmax(scores, 2, keepdims=True), first_slots + slot
        picks = ops.put_along(picks, slots, best, 2)
        final = ops.put_along(final, slots, ops.take_along(scores, best, 2), 2)
        overlaps = pairwise.overlaps(
            pairwise.as_rows(table[(best + first_rows).squeeze(2)]), columns
        )
        scores = ops.put_along(scores * weights(overlaps, params), best, zeros, 2)
        if not options.nms_kind.is_hard:
            scores = _above(scores, thresholds)
        return [graph.op("ReduceMax", scores, keepdims=0) > 0, scores, picks, final]

    empty = (ops.full(graph, [batch, 1, options.max_det], 0, t) for t in (np.int64, np.float32))
    carried = [found.scores[:, None], *empty]
    _, picks, final = graph.loop(trip, carried, options.max_det, graph.constant(True, np.bool_))
    return replace(found[picks.squeeze(1)], scores=final.squeeze(1))


def _matrix(found: Slots, params: NmsParams) -> Value:
    """Each slot's final score, or 0."""
    options, length = params.options, found.scores.size(1)
    groups = found.num_classes if options.top_k_per == "class" else 1
    if (most := (options.top_k or 0) * groups) > MOST_STATIC_CANDIDATES:
        raise OnnxpostError(
            f"--static Matrix NMS compares at most {MOST_STATIC_CANDIDATES:,} candidates, and "
            f"--top-k {options.top_k} per {options.top_k_per} allows {most:,}: lower --top-k"
        )
    _, order = ops.stable_top_k(found.scores, length)
    ranked = found[order]
    pairwise = PairwiseIou(ranked.pairwise_boxes, ranked.labels, params, found.num_classes)
    overlaps = pairwise.overlaps(
        pairwise.as_rows(pairwise.table), pairwise.as_columns(ops.swap_last_axes(pairwise.table))
    )
    ranks = ops.arange(found.graph, length)
    squared = squared_with_better(overlaps, ranks, ranks)
    decay = matrix_weights(squared, ops.reduce_max(squared, 2), params)
    final = found.scores * ops.take_along(decay, ops.argsort(order), 1)
    return _above(final, params.threshold(found.num_classes, found.labels))


def _above(scores: Value, thresholds: Value) -> Value:
    return scores * (scores > thresholds).astype(np.float32)
