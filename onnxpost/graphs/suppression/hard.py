"""Greedy suppression on the native NonMaxSuppression operator."""

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.geometry import extents
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams, passing, usable_scores
from onnxpost.spec.conventions import TINY

# In a table of scores, marks the pairs that are no candidates.
BLANK = -1


@scoped("hard_nms")
def hard_nms(found: Candidates, params: NmsParams) -> Candidates:
    """The candidates that no better kept one overlaps by more than the threshold, in any order."""
    options, classes = params.options, found.num_classes
    if options.agnostic or classes == 1:
        boxes = extents(found.boxes, options.plus_one)[found.rows]
        return found[native_nms(boxes, found.scores[None], options.max_det, params.iou)[:, 2]]
    blank = ops.full(found.graph, [found.boxes.size() * classes], BLANK)
    return _by_class(found.boxes, ops.put_along(blank, found.ids, found.scores), classes, params)


def select_and_suppress(boxes: Value, scores: Value, params: NmsParams) -> Candidates:
    """`hard_nms` of what `select` would give without a cap, in fewer nodes: it lists nothing."""
    classes = scores.shape[1]
    assert classes is not None
    with boxes.graph.scope("select"):
        competing, labels, passes = passing(usable_scores(boxes, scores, params), params)
        table = ops.where(passes, competing, BLANK)
        if labels.rank > 1:
            table = ops.put_along(ops.full_like(scores, BLANK), labels, table, 1)
    with boxes.graph.scope("hard_nms"):
        return _by_class(boxes, table.reshape(-1), classes, params)


def _by_class(boxes: Value, table: Value, classes: int, params: NmsParams) -> Candidates:
    """The operator keeps classes apart by itself, given the score of each id in a `table`."""
    options = params.options
    scores = table.reshape(1, -1, classes).transpose(0, 2, 1) if classes > 1 else table[None, None]
    kept = native_nms(extents(boxes, options.plus_one), scores, options.max_det, params.iou)
    ids = ops.reduce_sum(kept * [0, 1, classes], 1) if classes > 1 else kept[:, 2]
    return Candidates(boxes, ids, ops.take_along(table, ids), classes)


def native_nms(boxes: Value, scores: Value, most: int, iou: Value) -> Value:
    """Rows of (image, group, box), at most `most` a group, in an order that ONNX leaves open.

    `boxes` is [B, n, 4] and `scores` [B, G, n]; either may lack the first axis. A score must be
    above 0 or `BLANK`, since ONNX does not say what becomes of one that equals the threshold.
    """
    graph = boxes.graph
    boxes, scores = (x if x.rank == 3 else x[None] for x in (boxes, scores))
    # OpenVINO suppresses at the threshold too. One step up is within the rounding of any IoU.
    above = ops.minimum(iou * float(1 + np.finfo(np.float32).eps) + TINY, 1)
    limits = graph.constant(most, np.int64), above, graph.constant(0.0)
    return graph.op("NonMaxSuppression", boxes, scores, *limits, shape=(None, 3))
