"""Greedy suppression on the native NonMaxSuppression operator."""

from dataclasses import replace

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Operand, Size, Value
from onnxpost.graphs.geometry.iou import extents
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams, nan_unless_finite


@scoped("hard_nms")
def hard_nms(found: Candidates, params: NmsParams) -> Candidates:
    """The candidates that no better kept one overlaps by more than the threshold, by id."""
    options, classes = params.options, found.num_classes
    boxes = extents(found.boxes, options.plus_one)
    if options.agnostic or classes == 1:
        kept = native_nms(boxes[found.rows], found.scores[None], options.max_det, params.iou)
        return found[ops.sort(kept[:, 2])]
    # The operator keeps classes apart by itself, given a table in which 0 is no candidate.
    blank = ops.full(found.graph, [boxes.size() * classes], 0)
    table = ops.put_along(blank, found.ids, found.scores)
    kept = native_nms(boxes, table.reshape(-1, classes).transpose(), options.max_det, params.iou)
    ids = ops.sort(kept[:, 2] * classes + kept[:, 1])
    return replace(found, ids=ids, scores=ops.take_along(table, ids))


@scoped("one_class_nms")
def one_class_nms(boxes: Value, scores: Value, label: int, params: NmsParams) -> Candidates:
    """Where only `label` has scores [n, C], the operator itself selects, ranks and caps."""
    options, classes = params.options, scores.shape[1]
    assert classes is not None
    own = nan_unless_finite(boxes, scores[:, label : label + 1]).reshape(-1)
    corners = extents(boxes, options.plus_one)
    rows = native_nms(corners, own[None], options.max_det, params.iou, params.score)[:, 2]
    return Candidates(boxes, rows * classes + label, ops.take_along(own, rows), classes)


def native_nms(boxes: Value, scores: Value, most: Size, iou: Value, floor: Operand = 0.0) -> Value:
    """Boxes [n, 4] and scores [G, n] -> rows of (0, group, box), at most `most` a group."""
    graph = boxes.graph
    limits = graph.pack([most]), iou, graph.constant(floor)
    return graph.op("NonMaxSuppression", boxes[None], scores[None], *limits, shape=(None, 3))
