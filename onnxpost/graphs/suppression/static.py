"""The post-processing in shapes that no data changes, on the whole batch at once.

There are always `top_k` candidates; those that fill the number up score 0.
"""

from collections.abc import Callable, Sequence

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value, quotient
from onnxpost.graphs.decode.rows import InputSize, decode, decode_extras, gather_all
from onnxpost.graphs.decode.tables import Table
from onnxpost.graphs.geometry.rotated import with_angles
from onnxpost.graphs.suppression.candidates import NmsParams, class_mask, nan_unless_finite
from onnxpost.graphs.suppression.matrix import matrix_weights, squared_with_better
from onnxpost.graphs.suppression.pairwise import PairwiseIou
from onnxpost.graphs.suppression.weightings import weights
from onnxpost.spec.conventions import FARTHEST
from onnxpost.spec.head import Head


def detect_static(
    head: Head, tables: Sequence[Table], params: NmsParams, size: InputSize
) -> dict[str, Value]:
    graph, batch, classes = params.score.graph, tables[0].batch, head.width("classes")
    anchors = sum(level[0][1].anchors for level in head.by_level(tables))
    # Without a grid there may be no anchor at all, and padding needs a row to start from.
    blanks = int(isinstance(anchors, Value) and head.priors is None)
    with graph.scope("gather"):
        rows, anchors = gather_all(head, tables, blanks), anchors + blanks
    boxes, scores = decode(head, rows, size)
    boxes = with_angles(boxes, decode_extras(head, rows, size))
    first_rows = (ops.arange(graph, batch) * anchors)[:, None]
    ids, scores = _select(nan_unless_finite(boxes, scores).reshape(batch, anchors, classes), params)
    own_boxes = _where_scored(scores, boxes[quotient(ids, classes) + first_rows])
    final = _suppress(PairwiseIou(own_boxes, ids % classes, params, classes), scores, params)

    with graph.scope("pad"):
        most = params.options.max_det
        scores, best = _ranked(ops.concat([final, ops.full(graph, [batch, most], 0)], 1), most)
        scores = scores.shaped(scores.shape[0], most)
        ids = ops.take_along(ids, ops.minimum(best, ids.size(1) - 1).shaped(*scores.shape), 1)
        chosen = quotient(ids, classes) + first_rows
        detections = {
            "boxes": _where_scored(scores, boxes[:, :4][chosen]),
            "scores": scores,
            "labels": _where_scored(scores, (ids % classes).astype(np.int32), -1),
            "count": ops.reduce_sum((scores > 0).astype(np.float32), 1).astype(np.int32),
            "anchors": _where_scored(scores, quotient(ids, classes), -1),
        }
        for name, extra in decode_extras(head, rows[chosen.reshape(-1)], size).items():
            rest = (extra.size(axis) for axis in range(1, extra.rank))
            detections[name] = _where_scored(scores, extra.reshape(batch, most, *rest))
    return detections


def _where_scored(scores: Value, values: Value, fill: int = 0) -> Value:
    """`values` [B, k, ...] where scores [B, k] are above 0."""
    return ops.where((scores > 0)[(..., *[None] * (values.rank - 2))], values, fill)


@scoped("select")
def _select(scores: Value, params: NmsParams) -> tuple[Value, Value]:
    """The ids and scores [B, top_k] of the best pairs in scores [B, N, C], by ascending id."""
    graph, options, (_, _, classes) = scores.graph, params.options, scores.shape
    assert classes is not None and options.top_k is not None
    scores = ops.where(scores > params.score, scores, 0)
    wanted = class_mask(graph, options, classes).astype(np.float32) if options.classes else 1
    if options.multi_label:
        scores = (scores * wanted).reshape(0, -1)
        ids = _best_places(scores, options.top_k)
        return ids, ops.take_along(scores, ids, 1)
    best, labels = ops.reduce_max(scores, 2), ops.argmax(scores, 2)
    if isinstance(wanted, Value):
        best = best * wanted[labels]
    anchors = _best_places(best, options.top_k)
    return anchors * classes + ops.take_along(labels, anchors, 1), ops.take_along(best, anchors, 1)


def _best_places(scores: Value, k: Size) -> Value:
    """Where the best `k` of scores [B, n] are, ascending. Of equal ones the first are taken.

    OpenVINO's TopK has its own order for equal values, so it is left none to choose among.
    """
    cut = ops.reduce_min(ops.top_k(scores, k)[0], 1, keepdims=True)
    places = ops.arange(scores.graph, scores.size(1)).astype(np.float32)
    keys = ops.where(scores > cut, 1, ops.where(scores < cut, -FARTHEST, -places))
    return ops.sort(ops.top_k(keys, k)[1])


def _ranked(scores: Value, k: Size) -> tuple[Value, Value]:
    """The best `k` of scores [B, n] and their places, equal ones in the order of their places."""
    graph, length = scores.graph, scores.size(1)
    values, places = ops.top_k(scores, length)
    falls = values < ops.concat([values[:, :1], values[:, :-1]], 1)
    ranks = graph.op("CumSum", falls.astype(np.float32), graph.constant(1, np.int64))
    _, order = ops.top_k(ranks.astype(np.int64) * length + places, k, largest=False)
    return ops.take_along(values, order, 1), ops.take_along(places, order, 1)


def _suppress(pairwise: PairwiseIou, scores: Value, params: NmsParams) -> Value:
    """Each candidate's final score, or 0."""
    graph, options = scores.graph, params.options
    if options.nms_kind.algorithm == "none":
        return scores
    with graph.scope(options.nms.replace("-", "_")):
        if options.nms_kind.algorithm == "matrix":
            final = scores * _matrix_weights(pairwise, scores, params)
        else:
            trips = min(options.max_det, scores.shape[1] or options.top_k or options.max_det)
            _, final = graph.loop(_pick_one(pairwise, params), [scores, scores * 0], trips)
        return ops.where(final > params.score, final, 0)


def _matrix_weights(pairwise: PairwiseIou, scores: Value, params: NmsParams) -> Value:
    _, order = _ranked(scores, scores.size(1))
    ranked = ops.take_rows(pairwise.table, order)
    overlaps = pairwise.overlaps(
        pairwise.as_rows(ranked), pairwise.as_columns(ops.swap_last_axes(ranked))
    )
    ranks = ops.arange(scores.graph, scores.size(1))
    squared = squared_with_better(overlaps, ranks, ranks)
    ranked_weights = matrix_weights(squared, ops.reduce_max(squared, 2), params)
    return ops.take_along(ranked_weights, ops.argsort(order), 1)


def _pick_one(pairwise: PairwiseIou, params: NmsParams) -> Callable[..., list[Value]]:
    """The Loop body that moves each image's best score [B, m] into the final ones."""
    columns = pairwise.as_columns(ops.swap_last_axes(pairwise.table))
    places = ops.arange(pairwise.table.graph, pairwise.table.size(1))

    def trip(_: Value, scores: Value, final: Value) -> list[Value]:
        best = ops.argmax(scores, 1, keepdims=True)
        picked = scores * places.equals(best).astype(np.float32)
        overlaps = pairwise.overlaps(pairwise.as_rows(ops.take_rows(pairwise.table, best)), columns)
        return [(scores - picked) * weights(overlaps, params).squeeze(1), final + picked]

    return trip
