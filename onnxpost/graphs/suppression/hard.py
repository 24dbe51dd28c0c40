"""Greedy suppression on the native NonMaxSuppression operator."""

from dataclasses import replace

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.geometry.iou import extents
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams
from onnxpost.spec.conventions import TINY

# In a table of scores, marks the pairs that are no candidates.
BLANK = -1


@scoped("hard_nms")
def hard_nms(found: Candidates, params: NmsParams) -> Candidates:
    """The candidates that no better kept one overlaps by more than the threshold, by id."""
    options, classes = params.options, found.num_classes
    boxes = extents(found.boxes, options.plus_one)
    if options.agnostic or classes == 1:
        kept = native_nms(boxes[found.rows], found.scores[None], options.max_det, params.iou)
        return found[ops.sort(kept[:, 2])]
    # The operator keeps classes apart by itself, given a table with a row for each.
    blank = ops.full(found.graph, [boxes.size() * classes], BLANK)
    table = ops.put_along(blank, found.ids, found.scores)
    by_class = table.reshape(1, -1, classes).transpose(0, 2, 1)
    kept = native_nms(boxes, by_class, options.max_det, params.iou)
    ids = ops.sort(ops.reduce_sum(kept * [0, 1, classes], 1))
    return replace(found, ids=ids, scores=ops.take_along(table, ids))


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
