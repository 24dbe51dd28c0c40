"""Spelling out the NMS plugins of TensorRT, MMDeploy and Paddle in standard operators.

The result runs in onnxruntime, so it is read and compared like any other export, together with the
nodes that follow the plugin.
"""

import math
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.prune import prune
from onnxpost.model.structure import attributes_of
from onnxpost.model.tensors import Watcher
from onnxpost.model.view import GraphView
from onnxpost.rewrite.restoring.selection import Unreadable

# What each plugin gives, in order.
_OUTPUTS = {
    "EfficientNMS_TRT": ("count", "boxes", "scores", "labels_or_0"),
    "BatchedNMS_TRT": ("count", "boxes", "scores", "float_labels"),
    "BatchedNMSDynamic_TRT": ("count", "boxes", "scores", "float_labels"),
    "TRTBatchedNMS": ("dets", "labels", "anchors"),
    "TRTBatchedRotatedNMS": ("dets", "labels"),
    "NMSRotated": ("picks",),
    "MultiClassNMS": ("rows", "row_anchors", "row_counts"),
}
_CLASSES_FIRST = ("NMSRotated", "MultiClassNMS")  # their scores are [B, C, N]
_USUAL_ROWS = 1000  # where a plugin has no limit


def expand_plugin(model: onnx.ModelProto, plugin: onnx.NodeProto) -> dict[str, Any]:
    """Replace a node of the model. Returns the options that it states and the new nodes ignore."""
    kind, view = plugin.op_type, GraphView(model.graph, "plugin")
    if kind not in _OUTPUTS:
        raise Unreadable(f"{kind} is none of the plugins that are known, {', '.join(_OUTPUTS)}")
    # The makers spell the same attributes in several ways.
    numbers = {name.lower(): np.ravel(x)[0].item() for name, x in attributes_of(plugin).items()}
    stated = {name.replace("_", "").removesuffix("id"): numbers[name] for name in numbers}
    if stated.get("nmseta", 1) < 1:
        raise Unreadable("its IoU threshold falls with each box that it keeps")
    watcher = Watcher(model, plugin.input[:2])
    shapes = watcher(made_up_feeds(model))
    with view.before(plugin):
        boxes, scores = _inputs(view, plugin, stated, *shapes.values())
        results = _results(view, kind, stated, boxes, scores, watcher.dtypes[plugin.input[0]])
    view.replace(plugin, [results[role] for role in _OUTPUTS[kind]])
    prune(model.graph)

    options: dict[str, Any] = {"agnostic": bool(stated.get("classagnostic"))}
    if (top_k := stated.get("topk", stated.get("nmstopk", 0))) > 0:
        options |= {"top_k": top_k, "top_k_per": "class"}
    # These count pixels inclusively unless their boxes are normalised; MMDeploy's never does.
    if kind.startswith(("BatchedNMS", "MultiClassNMS")) and stated.get("caffesemantics", True):
        options["plus_one"] = not stated.get("isnormalized", stated.get("normalized", True))
    if "Rotated" in kind:
        options["iou"] = _as_prob_iou(stated["iouthreshold"])
    return options


def _inputs(
    view: GraphView, plugin: onnx.NodeProto, stated: dict[str, Any], *samples: Any
) -> tuple[str, str]:
    """Boxes [B, N, 4 or 5], which are corners unless they are rotated, and scores [B, C, N]."""
    add, (some_boxes, some_scores), float32 = view.add, samples, onnx.TensorProto.FLOAT
    boxes, scores, *anchors = (add("Cast", name, to=float32) for name in plugin.input)
    if plugin.op_type in _CLASSES_FIRST:
        return boxes, scores
    width, classes = some_boxes.shape[-1], some_scores.shape[2]
    boxes = add("Reshape", boxes, _ints(0, 0, -1, width))
    scores = add("Sigmoid", scores) if stated.get("scoreactivation") else scores
    if some_boxes.ndim == 3 or (some_boxes == some_boxes[:, :, :1]).all():
        boxes = add("Gather", boxes, _ints(0), axis=2)  # Paddle repeats each box for every class
    elif len(plugin.output) == 3:
        raise Unreadable("it gives the indices of boxes that differ from class to class")
    else:  # each class's box becomes an anchor, on which the other classes score 0
        scores = add("Mul", add("Reshape", scores, _ints(0, 0, -1, 1)), np.eye(classes, dtype="f"))
    anchors = [add("Reshape", each, _ints(0, 0, 1, 4)) for each in anchors]
    if stated.get("boxcoding"):
        tables = boxes, *anchors
        halves = [[add("Gather", x, _ints(at, at + 1), axis=3) for at in (0, 2)] for x in tables]
        centres, sizes = halves[0]
        for anchor_centres, anchor_sizes in halves[1:]:
            centres = add("Add", anchor_centres, add("Mul", centres, anchor_sizes))
            sizes = add("Mul", add("Exp", sizes), anchor_sizes)
        reach = add("Mul", sizes, np.array(0.5, "f"))
        boxes = add("Concat", add("Sub", centres, reach), add("Add", centres, reach), axis=3)
    elif anchors:
        boxes = add("Add", boxes, *anchors)
    scores = add("Transpose", add("Reshape", scores, _ints(0, -1, classes)), perm=[0, 2, 1])
    return add("Reshape", boxes, _ints(0, -1, width)), scores


def _results(
    view: GraphView, kind: str, stated: dict[str, Any], boxes: str, scores: str, dtype: Any
) -> dict[str, str]:
    """The detections in every form that a plugin gives."""
    add, rotated, zero = view.add, "Rotated" in kind, np.array(0, "f")
    floats, int32 = helper.np_dtype_to_tensor_dtype(dtype), onnx.TensorProto.INT32
    rows = stated.get("maxoutputboxes", stated.get("keeptopk", -1))
    rows = rows if rows > 0 else _USUAL_ROWS
    iou = stated.get("iouthreshold", stated.get("nmsthreshold", 0))
    # ONNX has no NMS for rotated boxes. One on the upright boxes shows where their columns go.
    upright = add("Gather", boxes, _ints(0, 1, 2, 3), axis=2) if rotated else boxes
    limits = _ints(rows), *np.array([[iou], [stated.get("scorethreshold", 0)]], "f")
    picks = add("NonMaxSuppression", upright, scores, *limits, center_point_box=int(rotated))
    if (background := stated.get("backgroundclass", stated.get("backgroundlabel", -1))) >= 0:
        others = add("Sub", add("Gather", picks, np.array(1), axis=1), _ints(background))
        picks = add("Gather", picks, add("Reshape", add("NonZero", others), _ints(-1)))

    shape = add("Shape", scores)
    kept = add("ScatterND", add("ConstantOfShape", shape), picks, add("GatherND", scores, picks))
    kept = add("Pad", add("Flatten", kept), _ints(0, 0, 0, rows))
    best, places = view.append(helper.make_node("TopK", [kept, view.constant(_ints(rows))], "ab"))
    real, count = add("Greater", best, zero), add("Gather", shape, _ints(2))
    labels, anchors = add("Div", places, count), add("Mod", places, count)

    def column(name: str) -> str:
        return add("Reshape", name, _ints(0, 0, 1))

    def padded(name: str, fill: int, to: int = int32) -> str:
        return add("Cast", add("Where", real, name, np.array(fill, np.int64)), to=to)

    def flat(name: str, width: int) -> str:
        table = add("Reshape", name, _ints(-1, width))
        return add("Compress", table, add("Reshape", real, _ints(-1)), axis=0)

    spread = add("Expand", column(anchors), _ints(1, 1, 4 + rotated))
    boxes = add("GatherElements", boxes, spread, axis=1)
    if stated.get("clipboxes", "BatchedNMS" in kind or "BatchedRotatedNMS" in kind):
        boxes = add("Clip", boxes, zero, np.array(1, "f"))
    boxes = add("Cast", add("Where", column(real), boxes, zero), to=floats)
    best, float_labels = add("Cast", best, to=floats), padded(labels, -1, floats)
    totals = add("CumSum", add("Cast", real, to=int32), np.array(1))
    return {
        "picks": picks,
        "count": add("Gather", totals, _ints(rows - 1), axis=1),
        "boxes": boxes,
        "scores": best,
        "dets": add("Concat", boxes, column(best), axis=2),
        "labels": padded(labels, -1),
        "labels_or_0": padded(labels, 0),
        "float_labels": float_labels,
        "anchors": padded(anchors, -1),
        "rows": flat(add("Concat", column(float_labels), column(best), boxes, axis=2), 6),
        "row_anchors": flat(padded(anchors, -1), 1),
        "row_counts": add("Gather", totals, np.array(rows - 1), axis=1),
    }


def _as_prob_iou(iou: float) -> float:
    """The ProbIoU of two equal boxes that lie in line and overlap with this IoU."""
    shift = (1 - iou) / (1 + iou)  # in sides, of which the variance is 1/12
    return round(1 - math.sqrt(1 - math.exp(-1.5 * shift**2)), 3)


def _ints(*numbers: int) -> Any:
    return np.array(numbers, np.int64)
