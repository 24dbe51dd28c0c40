"""The post-processing in shapes that no data changes, with no cap that the user did not set."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.decode.coders import Rows
from onnxpost.graphs.decode.rows import HeadOutputs
from onnxpost.graphs.suppression.candidates import NmsParams
from onnxpost.graphs.suppression.greedy import exceeds_iou, log_weights, weights
from onnxpost.graphs.suppression.slots import Slots, above, padded, slots_of
from onnxpost.graphs.suppression.soft import first_attempt, matrix_scores
from onnxpost.spec.conflicts import MOST_PAIRED_CANDIDATES

# While no image has more anchors that can pass, only so many of each level are decoded.
_FEW_ANCHORS = 256

Detections = dict[str, Value]
# Detections, and whether some may be missing. None says that none can be.
Attempt = tuple[Detections, Value | None]


def detect_static(outputs: HeadOutputs, params: NmsParams) -> Detections:
    """Padded detections, equal to those of the default graph.

    Hard NMS and Soft-NMS make up to three attempts, each only if the last fell short: among the
    few anchors that pass the prefilter, among the best of all candidates, and among all of them.
    """
    graph, options, anchors = outputs.graph, params.options, sum(outputs.counts)
    # Without a grid there may be no anchor at all, and padding needs a row to start from.
    blanks = int(isinstance(anchors, Value) and outputs.head.priors is None)

    def among(rows: Rows, count: Size, only_best: bool, batch: Size = outputs.batch) -> Attempt:
        """`rows` has `count` anchors of each image."""
        levels = outputs.levels_of(rows) if options.top_k_per == "level" else ()
        found = _cap(slots_of(rows, (batch, count), params), params, levels)
        with graph.scope(options.nms.replace("-", "_")):
            kept, short = _suppress(found, params, only_best)
        return padded(kept, rows, options.max_det), short

    def among_all(only_best: bool) -> Attempt:
        return among(outputs.gather_all(blanks), anchors + blanks, only_best)

    # The other kinds make one attempt, so that they need no Loop: many accelerators have none.
    if options.nms_kind.algorithm != "greedy":
        return among_all(False)[0]
    if isinstance(outputs.batch, Value):  # a further attempt needs results of a known shape
        rows, count = outputs.gather_all(blanks), anchors + blanks

        def one_image(image: Size) -> Detections:
            # In OpenCV the number of a trip has two axes.
            own = (ops.arange(graph, count) + image * count).reshape(-1)
            attempt = partial(among, rows[own], count, batch=1)
            found, _ = _again_if_short(*attempt(True), attempt, False)
            return {name: x.squeeze(0) for name, x in found.items()}

        return ops.for_each_image(graph, outputs.batch, one_image)
    if blanks or (isinstance(anchors, int) and anchors <= _FEW_ANCHORS):
        return _again_if_short(*among_all(True), among_all, False)[0]
    lowest = params.lowest(outputs.head.width("classes"))
    passed = [each.astype(np.float32) for each in outputs.prefilter(lowest)]
    crowded = ops.reduce_max(ops.reduce_sum(ops.concat(passed, 1), 1), 0) > _FEW_ANCHORS
    with graph.scope("gather"):
        few = [ops.sort(ops.top_k(own, _FEW_ANCHORS)[1]) for own in passed]
    found, short = among(*outputs.gather_each(few), only_best=True)
    second = _again_if_short(found, crowded if short is None else crowded | short, among_all, True)
    return _again_if_short(*second, among_all, False)[0]


def _again_if_short(
    found: Detections, needed: Value | None, attempt: Callable[[bool], Attempt], only_best: bool
) -> Attempt:
    """`attempt(only_best)` if it is `needed`, else what was `found`.

    This is a Loop of one trip or none, since an If makes OpenCV 5.1 use the same memory for two
    tensors from its second run on. So would a Loop of no trips, unless it starts from
    constants that differ from all others, and whose contents nothing reads.
    """
    if needed is None:
        return found, None
    graph, complete, unique = needed.graph, list[bool](), 100 if only_best else 200

    def trip(*_: Value) -> list[Value]:
        detections, short = attempt(only_best)
        complete.append(short is None)
        flag = needed if short is None else short
        return [~needed, flag.astype(np.int32)[None], *detections.values()]

    unread = [
        ops.full(graph, [*map(like.size, range(like.rank))], unique + index, like.dtype)
        for index, like in enumerate((needed.astype(np.int32)[None], *found.values()))
    ]
    short, *results = graph.loop(trip, unread, 1, needed)
    pairs = zip(found.items(), results, strict=True)
    found = {name: ops.where(needed, new, old).shaped(*old.shape) for (name, old), new in pairs}
    return found, None if complete[0] else needed & (short.squeeze(0) > 0)


@scoped("select")
def _cap(found: Slots, params: NmsParams, levels: Sequence[Value]) -> Slots:
    """The candidates within `top_k`, by ascending id. `levels` [B * n] say where each row lies."""
    options, classes = params.options, found.num_classes
    if (most := options.top_k) is None:
        return found
    shape = found.boxes.size(0), found.boxes.size(1), -1
    scores = found.scores.reshape(shape)
    if options.top_k_per == "class":
        is_own = found.labels.reshape(shape).equals(np.arange(classes)).astype(np.float32)
        table = ops.swap_last_axes(scores * is_own)
        rows = ops.best_positions(table, most)
        ids = (rows * classes + np.arange(classes)[:, None]).reshape(0, -1)
        found = replace(found, ids=ids, scores=ops.take_along(table, rows, 2).reshape(0, -1))
    elif options.top_k_per == "level" and len(levels) > 1:
        each = [_best_on(found, scores, on, most) for on in levels]
        ids, scores = ops.concat([s.ids for s in each], 1), ops.concat([s.scores for s in each], 1)
        found = replace(found, ids=ids, scores=scores)
    else:
        return found.capped(most)
    return found[ops.argsort(found.ids)]


def _best_on(found: Slots, scores: Value, level: Value, most: int) -> Slots:
    """The best pairs of one level [B * n], which lie in its best rows of `scores` [B, n, W]."""
    on = level.reshape(scores.size(0), -1).astype(np.float32)
    rows = ops.best_positions(ops.reduce_max(scores, 2) * on, most)
    width = scores.size(2)
    pairs = found[(rows[..., None] * width + ops.arange(on.graph, width)).reshape(0, -1)]
    return replace(pairs, scores=pairs.scores * ops.take_rows(on, pairs.rows)).capped(most)


def _suppress(found: Slots, params: NmsParams, only_best: bool) -> tuple[Slots, Value | None]:
    """Each image's detections, best first.

    With `only_best`, hard NMS and Soft-NMS may leave out all but the best candidates, as the top-k
    prefilter does. The second result then says whether any detection may be missing.
    """
    options = params.options
    if options.nms_kind.algorithm == "none":
        found = found.capped(options.max_det)
        return found[ops.stable_top_k(found.scores, options.max_det)[1]], None
    if options.nms_kind.algorithm == "matrix":
        groups = found.num_classes if options.top_k_per == "class" else 1
        if (most := (options.top_k or 0) * groups) > MOST_PAIRED_CANDIDATES:
            raise OnnxpostError(
                f"--static Matrix NMS compares at most {MOST_PAIRED_CANDIDATES:,} candidates, and "
                f"--top-k {options.top_k} per {options.top_k_per} allows {most:,}: lower --top-k"
            )
        return replace(found, scores=matrix_scores(found, params)).ranked(options.max_det), None
    most, length = first_attempt(params), found.scores.shape[1]
    if not only_best or (length is not None and length <= 2 * most):
        return _pick_in_turn(found, params, found.thresholds(params)), None
    scores, positions = ops.top_k(found.scores, most)
    floor, best = ops.reduce_min(scores, 1, keepdims=True), found[ops.sort(positions)]
    best = replace(best, scores=above(best.scores, floor))
    kept = _pick_in_turn(best, params, ops.maximum(best.thresholds(params), floor))
    left_out = ops.where(kept.scores[:, -1:] > 0, 0, floor).reshape(-1)
    return kept, ops.reduce_max(left_out, 0) > 0


def _pick_in_turn(found: Slots, params: NmsParams, thresholds: Value) -> Slots:
    """A Loop whose rounds settle only each image's best box, until none is left."""
    graph, options, batch = found.graph, params.options, found.scores.size(0)
    pairwise = found.pairwise(params)
    columns = pairwise.as_columns(ops.swap_last_axes(pairwise.table))
    table = pairwise.table.reshape(-1, pairwise.table.size(2))
    first_rows = (ops.arange(graph, batch) * found.scores.size(1))[:, None, None]
    zeros, first_slots = (ops.full(graph, [batch, 1, 1], 0, t) for t in (np.float32, np.int64))
    thresholds = thresholds[:, None] if thresholds.rank else thresholds

    def trip(slot: Value, scores: Value, picks: Value, final: Value) -> list[Value]:
        # The older WebGPU build would confuse ArgMax nodes whose axes differ only in length.
        # Down a column, OpenVINO too takes the first of equal scores.
        (score, best), slots = ops.top_k(scores.reshape(0, -1, 1), 1, axis=1), first_slots + slot
        picks = ops.put_along(picks, slots, best, 2)
        final = ops.put_along(final, slots, score, 2)
        overlaps = pairwise.between(table[(best + first_rows).squeeze(2)], columns)
        scores = ops.put_along(scores, best, zeros, 2)
        if options.nms_kind.is_hard:
            scores = scores * (1 - exceeds_iou(overlaps, params))
        else:
            scores = above(scores * weights(log_weights(overlaps, params), params), thresholds)
        return [graph.op("ReduceMax", scores, keepdims=0) > 0, scores, picks, final]

    empty = (ops.full(graph, [batch, 1, options.max_det], 0, t) for t in (np.int64, np.float32))
    carried = [found.scores[:, None], *empty]
    _, picks, final = graph.loop(trip, carried, options.max_det, graph.constant(True, np.bool_))
    return replace(found[picks.squeeze(1)], scores=final.squeeze(1))
