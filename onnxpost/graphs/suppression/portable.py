"""The post-processing without control flow, for NPUs and for converters to other formats.

The best `top_k` candidates compete, in a fixed number of rounds. `complete` says for each image
whether that gave the result of the default graph.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.decode.coders import class_scores
from onnxpost.graphs.decode.rows import HeadOutputs
from onnxpost.graphs.decode.tables import DenseTable
from onnxpost.graphs.suppression.candidates import NmsParams
from onnxpost.graphs.suppression.greedy import decayed, exceeds_iou, log_weights, reach, unbeaten
from onnxpost.graphs.suppression.slots import Slots, above, padded, slots_of
from onnxpost.graphs.suppression.soft import matrix_scores
from onnxpost.spec.head import FACTORS, Head, Tensor
from onnxpost.spec.options import COMPLETE_OUTPUT

_ABOVE_ANY_SCORE = 60_000  # and within float16


def detect_portable(outputs: HeadOutputs, params: NmsParams) -> dict[str, Value]:
    """Padded detections, and `complete` [B]."""
    graph, head, options = outputs.graph, outputs.head, params.options
    batch, count = outputs.batch, sum(outputs.counts)
    if not (isinstance(batch, int) and isinstance(count, int) and count and options.top_k):
        raise OnnxpostError(
            "--portable needs --top-k, and a fixed number of images and of anchors: export the "
            "detector with fixed shapes, or use --static"
        )
    # The best score that a cap leaves out, as [B, 1] for each cap. A score decays only by better
    # ones, so all detections above it are those of the default graph.
    left_out = []
    by_score_alone = not (options.classes or options.class_score or options.min_size)
    if by_score_alone and head.has("classes") and head.activation != "softmax":
        # Then only the best anchors of each level need to be decoded.
        with graph.scope("best_anchors"):
            scores = (_best_scores(head, level, params) for level in outputs.dense_levels)
            best = [_best(each, options.top_k) for each in scores]
        left_out += [other for _, other in best]
        rows, count = outputs.gather_each([positions for positions, _ in best])
    else:
        rows = outputs.gather_all()
    found = slots_of(rows, (batch, count), params)
    if (found.scores.shape[1] or 0) > options.top_k or not left_out:
        with graph.scope("select"):
            positions, best_other = _best(found.scores, options.top_k)
            found, left_out = found[positions], [*left_out, best_other]
    with graph.scope(options.nms.replace("-", "_")):
        kept, unsettled = _suppress(found, params)
    detections = padded(kept, rows, options.max_det)
    with graph.scope(COMPLETE_OUTPUT):
        floors, last = ops.concat(left_out, 1), detections["scores"][:, -1:]
        doubts = ops.concat([floors * (floors >= last).astype(np.float32), *unsettled], 1)
        return detections | {COMPLETE_OUTPUT: (~(ops.reduce_max(doubts, 1) > 0)).astype(np.int32)}


def _best(scores: Value, count: int) -> tuple[Value, Value]:
    """Where the best `count` of `scores` [B, m] are, and the next best score [B, 1], or 0."""
    graph, (batch, length) = scores.graph, map(scores.size, (0, 1))
    if isinstance(length, int) and length <= count:
        every = ops.broadcast_to(ops.arange(graph, length), batch, length)
        return every, ops.full(graph, [batch, 1], 0)
    best, positions = ops.top_k(scores, count + 1)
    return positions[:, :count], best[:, count:]


def _best_scores(
    head: Head, level: Sequence[tuple[Tensor, DenseTable]], params: NmsParams
) -> Value:
    """[B, N]: each anchor's best score, or 0 if that does not pass."""
    columns = {}
    for tensor, table in level:
        for column, span in head.spans(tensor).items():
            if column == "classes":
                span = slice(span.start + head.foreground.start, span.start + head.foreground.stop)
            if column in ("classes", *FACTORS):
                columns[column] = table.maximum(span)
    best = class_scores(head.replace(num_classes=1, background="none"), columns)
    # NaN may hide a score, so its anchor is taken. With zeros for the rest, TopK is much quicker.
    return above(ops.where(abs(best) < math.inf, best, _ABOVE_ANY_SCORE), params.score)


def _suppress(found: Slots, params: NmsParams) -> tuple[Slots, list[Value]]:
    """The detections, best first, and values [B, m] that are above 0 for unsettled boxes."""
    kind, most = params.options.nms_kind, params.options.max_det
    if kind.algorithm == "matrix":
        found = replace(found, scores=matrix_scores(found, params))
    if kind.algorithm != "greedy":
        return found.ranked(most), []
    overlaps = found.pairwise(params).all_pairs()
    final, unsettled = (_hard_rounds if kind.is_hard else _soft_rounds)(found, overlaps, params)
    # Hard NMS leaves the order as it was.
    order = found.is_better if kind.is_hard else None
    return replace(found, scores=final).ranked(most, order), [unsettled]


def _soft_rounds(found: Slots, overlaps: Value, params: NmsParams) -> tuple[Value, Value]:
    """The final scores, and those of the boxes that are still live."""
    is_earlier, thresholds = found.is_earlier.astype(np.float32), found.thresholds(params)
    logs, interacts = log_weights(overlaps, params), (overlaps > reach(params)).astype(np.float32)
    live, final = found.scores, found.scores.like(0)
    for _ in range(params.options.nms_kind.rounds):
        settled = unbeaten(live, live, interacts, is_earlier)
        final = final + live * settled
        live = above(decayed(live * (1 - settled), settled, logs, params), thresholds)
    return final, live


def _hard_rounds(found: Slots, overlaps: Value, params: NmsParams) -> tuple[Value, Value]:
    """The final scores, and 1 for the boxes that the last round changed.

    With weights of 0 the order of the boxes never changes, so the rule is one product a round: a
    box is kept unless a better kept one overlaps it (Cluster-NMS, Zheng et al., 2020).
    """
    suppresses = exceeds_iou(overlaps, params) * found.is_better
    before = is_kept = passes = (found.scores > 0).astype(np.float32)[..., None]
    for _ in range(params.options.nms_kind.rounds):
        before, is_kept = is_kept, ops.relu(passes - suppresses @ is_kept)
    return found.scores * is_kept.squeeze(2), abs(is_kept - before).squeeze(2)
