"""The post-processing in shapes that no data changes, on the whole batch at once.

Candidates are never taken out of a tensor: those that do not count score 0. Positions and counts
stay integers, so that the graph survives a conversion to float16.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.batch import for_each_image
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.decode.rows import (
    InputSize,
    Rows,
    decode,
    decode_extras,
    gather_all,
    join_rows,
    levels_of,
    prefilter,
)
from onnxpost.graphs.decode.tables import Table
from onnxpost.graphs.geometry.rotated import with_angles
from onnxpost.graphs.suppression.candidates import NmsParams, passing, usable_scores
from onnxpost.graphs.suppression.static_nms import Slots, suppress, where_scored
from onnxpost.spec.head import Head

# While no image has more anchors that can pass, only so many of each level are decoded.
_FEW_ANCHORS = 256

Detections = dict[str, Value]
# Detections, and whether some may be missing. None says that none can be.
Attempt = tuple[Detections, Value | None]


def detect_static(
    head: Head, tables: Sequence[Table], params: NmsParams, size: InputSize
) -> Detections:
    """Padded detections, equal to those of the default graph.

    Hard NMS and Soft-NMS make up to three attempts, each only if the last fell short: among the
    few anchors that pass the prefilter, among the best of all candidates, and among all of them.
    """
    graph, batch, classes = params.score.graph, tables[0].batch, head.width("classes")
    anchors: Size = sum(level[0][1].anchors for level in head.by_level(tables))
    # Without a grid there may be no anchor at all, and padding needs a row to start from.
    blanks = int(isinstance(anchors, Value) and head.priors is None)

    def among(rows: Rows, count: Size, only_best: bool, batch: Size = batch) -> Attempt:
        """`rows` has `count` anchors of each image."""
        boxes, scores = decode(head, rows, size)
        boxes = with_angles(boxes, decode_extras(head, rows, size))
        scores = usable_scores(boxes, scores, params).reshape(batch, count, classes)
        levels = levels_of(head, tables, rows, size) if params.options.top_k_per == "level" else ()
        found = _select(boxes.reshape(batch, count, boxes.size(1)), scores, params, levels)
        kept, short = suppress(found, params, only_best)
        chosen = kept.rows + (ops.arange(graph, batch) * count)[:, None]
        with graph.scope("pad"):
            detections = {
                "boxes": where_scored(kept.scores, boxes[:, :4][chosen]),
                "scores": kept.scores,
                "labels": where_scored(kept.scores, kept.labels.astype(np.int32), -1),
                "count": ops.reduce_sum((kept.scores > 0).astype(np.int32), 1),
                "anchors": where_scored(kept.scores, rows.anchors[chosen], -1),
            }
            for name, extra in decode_extras(head, rows[chosen.reshape(-1)], size).items():
                rest = (extra.size(axis) for axis in range(1, extra.rank))
                extra = extra.reshape(batch, params.options.max_det, *rest)
                detections[name] = where_scored(kept.scores, extra)
        return detections, short

    def all_rows() -> Rows:
        with graph.scope("gather"):
            return gather_all(head, tables, blanks)

    def among_all(only_best: bool) -> Attempt:
        return among(all_rows(), anchors + blanks, only_best)

    # The other kinds make one attempt, so that they need no Loop: many accelerators have none.
    if params.options.nms_kind.algorithm != "greedy":
        return among_all(False)[0]
    if isinstance(batch, Value):  # a further attempt needs results of a known shape
        rows, count = all_rows(), anchors + blanks

        def one_image(image: Size) -> Detections:
            # In OpenCV the number of a trip has two axes.
            own = (ops.arange(graph, count) + image * count).reshape(-1)
            attempt = partial(among, rows[own], count, batch=1)
            return {name: x.squeeze(0) for name, x in _completed(attempt(True), attempt).items()}

        return for_each_image(graph, batch, one_image)
    if blanks or (isinstance(anchors, int) and anchors <= _FEW_ANCHORS):
        return _completed(among_all(True), among_all)
    passed = [each.astype(np.float32) for each in prefilter(head, tables, params.lowest(classes))]
    crowded = ops.reduce_max(ops.reduce_sum(ops.concat(passed, 1), 1), 0) > _FEW_ANCHORS
    found, short = among(*_gather_few(head, tables, passed), only_best=True)
    short = crowded if short is None else crowded | short
    return _completed(_again_if(short, found, lambda: among_all(True), 1), among_all)


def _completed(so_far: Attempt, among_all: Callable[[bool], Attempt]) -> Detections:
    """The detections `so_far` if none is missing, else those among all candidates."""
    found, short = so_far
    return found if short is None else _again_if(short, found, lambda: among_all(False), 2)[0]


def _again_if(
    needed: Value, found: Detections, attempt: Callable[[], Attempt], number: int
) -> Attempt:
    """`attempt()` if it is `needed`, else what was `found`. `number` counts these calls.

    This is a Loop of one trip or none, since an If makes OpenCV 5.1 use the same memory for two
    tensors from its second run on. So would a Loop of no trips, unless it starts from
    constants that differ from all others, and whose contents nothing reads.
    """
    graph, complete = needed.graph, list[bool]()

    def trip(*_: Value) -> list[Value]:
        detections, short = attempt()
        complete.append(short is None)
        flag = needed if short is None else short
        return [~needed, flag.astype(np.int32)[None], *detections.values()]

    unread = [
        ops.full(graph, [*map(like.size, range(like.rank))], 100 * number + index, like.dtype)
        for index, like in enumerate((needed.astype(np.int32)[None], *found.values()))
    ]
    short, *results = graph.loop(trip, unread, 1, needed)
    pairs = zip(found.items(), results, strict=True)
    found = {name: ops.where(needed, new, old).shaped(*old.shape) for (name, old), new in pairs}
    return found, None if complete[0] else needed & (short.squeeze(0) > 0)


def _gather_few(head: Head, tables: Sequence[Table], passed: Sequence[Value]) -> tuple[Rows, Size]:
    """The rows that `passed` [B, N] on each level, among others, and their number in an image."""
    graph, batch = passed[0].graph, tables[0].batch
    anchors: list[Value] = []
    first_anchor: Size = 0
    parts: list[list[Value]] = [[] for _ in head.tensors]
    with graph.scope("gather"):
        for level, own in zip(head.by_level(tables), passed, strict=True):
            local = ops.sort(ops.top_k(own, _FEW_ANCHORS)[1])
            anchors.append(local + first_anchor)
            images = (local * 0 + ops.arange(graph, batch)[:, None]).reshape(-1)
            for part, (tensor, table) in zip(parts, level, strict=True):
                rows = table.rows(0 if own.shape[0] == 1 else images, local.reshape(-1))
                part.append(rows.reshape(batch, -1, head.row_width(tensor)))
            first_anchor = first_anchor + table.anchors
        joined = [
            [ops.concat(part, 1).reshape(-1, head.row_width(tensor))]
            for tensor, part in zip(head.tensors, parts, strict=True)
        ]
        chosen = ops.concat(anchors, 1)
        return join_rows(head, joined, chosen.reshape(-1)), chosen.size(1)


@scoped("select")
def _select(boxes: Value, scores: Value, params: NmsParams, levels: Sequence[Value]) -> Slots:
    """The candidates among boxes [B, n, 4 or 5] and scores [B, n, C], by ascending id."""
    graph, options, (_, _, classes) = scores.graph, params.options, scores.shape
    assert classes is not None
    scores, labels, passes = passing(scores, params)
    scores = ops.where(passes, scores, 0)
    ids = ops.arange(graph, scores.size(1))[:, None] * classes
    ids = ids + (labels if labels.rank > 1 else np.arange(classes)[None])
    ids = ops.broadcast_to(ids, *map(scores.size, range(3)))
    found = Slots(boxes, ids.reshape(0, -1), scores.reshape(0, -1), classes)
    if (most := options.top_k) is None:
        return found
    if options.top_k_per == "class":
        table = scores * labels.equals(np.arange(classes)).astype(np.float32)
        table = ops.swap_last_axes(table)
        rows = ops.best_positions(table, most)
        ids = (rows * classes + np.arange(classes)[:, None]).reshape(0, -1)
        return replace(found, ids=ids, scores=ops.take_along(table, rows, 2).reshape(0, -1)).by_id()
    if options.top_k_per == "level" and len(levels) > 1:
        each = [_best_on(found, scores, on, most) for on in levels]
        ids, scores = ops.concat([s.ids for s in each], 1), ops.concat([s.scores for s in each], 1)
        return replace(found, ids=ids, scores=scores).by_id()
    return found.capped(most)


def _best_on(found: Slots, scores: Value, level: Value, most: int) -> Slots:
    """The best pairs of one level [B * n], which lie in its best rows of `scores` [B, n, W]."""
    on = level.reshape(scores.size(0), -1).astype(np.float32)
    rows = ops.best_positions(ops.reduce_max(scores, 2) * on, most)
    width = scores.size(2)
    pairs = found[(rows[..., None] * width + ops.arange(on.graph, width)).reshape(0, -1)]
    return replace(pairs, scores=pairs.scores * ops.take_along(on, pairs.rows, 1)).capped(most)
