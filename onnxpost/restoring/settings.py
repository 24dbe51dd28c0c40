"""Reading the thresholds and caps of old post-processing, as options of ours."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnxpost.model.structure import attributes_of, upstream
from onnxpost.restoring.edit import MOVING, RESHAPING
from onnxpost.restoring.selection import GATHERS, Selection, Unreadable
from onnxpost.spec.head import Head
from onnxpost.spec.options import MOST_DETECTIONS

# The attributes of TensorRT's, MMDeploy's and Paddle's NMS nodes, in lower case without "_".
_PLUGIN_OPTIONS = {
    "score": ("scorethreshold",),
    "iou": ("iouthreshold", "nmsthreshold"),
    "max_det": ("maxoutputboxes", "keeptopk"),
    "top_k": ("topk", "nmstopk"),
}
_MOST_PADDED_ROWS = 1000
_LEAST_CLASS_OFFSET = 2048


@dataclass
class Settings:
    """How the old post-processing chose its detections."""

    kind: str  # what suppressed, for messages
    options: dict[str, Any] = field(default_factory=dict)
    per_class: int | None = None  # the most detections of one class; we have no such option
    centred: bool = False  # whether the NMS took its boxes for centres and sizes
    background: int = -1
    logits: bool = False  # whether it applied a sigmoid itself
    rotated: bool = False
    best_anchors: int | None = None  # a cap on anchors, which may each have several candidates
    clipped: bool = False  # whether it clipped the boxes after suppressing
    misread: bool = False  # whether it took corners for centres and sizes
    weighted: bool = False  # whether it reported the mean of the boxes around each pick
    indices: str | None = None  # the NMS's own output, if no output holds the boxes as they were
    dropped: int = 0  # reported columns for which we have no output
    # Where the score threshold is read: a node's first output, and the position of the input.
    score_readers: list[tuple[str, int]] = field(default_factory=list)


def plugin_settings(node: onnx.NodeProto) -> Settings:
    """From the attributes of a node such as EfficientNMS_TRT or BatchedNMS_TRT."""
    given = {
        name.lower().replace("_", ""): np.ravel(value)[0].item()
        for name, value in attributes_of(node).items()
    }
    options: dict[str, Any] = {"multi_label": True, "agnostic": bool(given.get("classagnostic"))}
    for option, names in _PLUGIN_OPTIONS.items():
        for name in names:
            options |= {option: _short(given[name])} if given.get(name, -1) >= 0 else {}
    if "top_k" in options:
        options["top_k_per"] = "class"
    # These count pixels inclusively unless their boxes are normalised; MMDeploy's never does.
    if node.op_type.startswith(("BatchedNMS", "MultiClassNMS")):
        options["plus_one"] = not given.get("isnormalized", given.get("normalized", True))
    background = next((value for name, value in given.items() if "background" in name), -1)
    centred, logits = bool(given.get("boxcoding")), bool(given.get("scoreactivation"))
    return Settings(node.op_type, options, None, centred, background, logits)


def graph_settings(old: Selection, nms: onnx.NodeProto, reported: list[str]) -> Settings:
    """From a NonMaxSuppression node, or the IoU comparison of rotated NMS, and the nodes around.

    `reported` are the tensors from which the outputs take the rows that survive.
    """
    rotated = nms.op_type != "NonMaxSuppression"
    centred = rotated or bool(attributes_of(nms).get("center_point_box"))
    found = Settings("rotated NMS" if rotated else nms.op_type, centred=centred, rotated=rotated)
    options, scores = found.options, []
    if not rotated:
        cap, iou, score = (old.scalar(nms.input, position) for position in (2, 3, 4))
        if cap == 0 or not any(nms.input[2:3]):
            raise Unreadable("it never keeps a box, since its cap for each class is 0 or missing")
        found.per_class = cap if cap and cap <= MOST_DETECTIONS else None
        options |= {} if iou is None else {"iou": _short(iou)}
        scores += [0.0] * (len(nms.input) < 5) if score is None else [score]
    else:
        options["iou"] = _short(old.threshold(nms))
    for node in old.nodes:
        after = node.output[0] in old.picks
        if node.op_type == "NonMaxSuppression" and len(node.input) == 5:
            found.score_readers.append((node.output[0], 4))
        elif (limit := old.threshold(node)) and not (rotated and after):
            if old.source(node.input[0], RESHAPING).op_type == "Sub":  # a side of a box
                options["min_size"] = _short(limit)
            elif 0 < limit < 1:
                scores.append(limit)
                found.score_readers.append((node.output[0], 1))
        elif node.op_type == "TopK" and (cap := _cap(old, node.input[1:])):
            options["max_det" if after else "top_k"] = cap
            if not after and old.source(node.input[0], RESHAPING).op_type == "ReduceMax":
                found.best_anchors = cap
        elif node.op_type == "Slice" and _takes_first_picks(old, node):
            options |= {"max_det": cap} if (cap := _cap(old, node.input[2:3])) else {}
        elif node.op_type == "NonZero" and old.source(node.input[0], MOVING) == nms:
            found.background = 0  # Paddle drops the picks of class 0
    options |= {"score": _short(max(*scores, 0.0))} if scores else {}
    # Boxes that only NMS sees may be moved apart by their class, or be a pixel larger.
    for_nms = upstream(old.graph, nms.input[:1]) - upstream(old.graph, reported)
    options |= {"agnostic": True, "plus_one": False}
    for node in (n for n in old.nodes if n.op_type in ("Add", "Mul") and n.output[0] in for_nms):
        factor = old.scalar(node.input, 1)
        if any(map(old.is_label, node.input)) or (factor or 0) >= _LEAST_CLASS_OFFSET:
            options["agnostic"] = False
        elif node.op_type == "Add" and factor == 1 and not rotated:
            options["plus_one"] |= old.source(node.input[0], MOVING).op_type != "ReduceMax"
    return found


def complete(found: Settings, head: Head, one_score: bool, parts: int, levels: int) -> None:
    """Settle the options that depend on the head.

    With `one_score`, NMS saw one score for each anchor. Candidates were selected in `parts`, which
    are the `levels` of a pyramid or else the classes.
    """
    options, classes = found.options, len(range(head.width("classes"))[head.foreground])
    class_axis = options["agnostic"] and not one_score  # offsets stand in for that axis
    if "multi_label" not in options:
        options["multi_label"] = not one_score and classes > 1
        options["agnostic"] = options["agnostic"] and one_score and classes > 1
    if found.best_anchors and options["multi_label"]:
        del options["top_k"]
    if "top_k" in options and parts > 1:
        options["top_k_per"] = "level" if levels > 1 else "class"
    if cap := found.per_class:
        total = cap * (classes if class_axis else 1)
        if total <= options.get("max_det", _MOST_PADDED_ROWS):
            options["max_det"] = total
        if cap == 1 and class_axis:
            options |= {"top_k": 1, "top_k_per": "class"}
        if not class_axis or cap == 1 or cap >= options.get("max_det", total):
            found.per_class = None


def _short(number: Any) -> Any:
    """A float32 or float16 as it was typed: 0.7, and not 0.699999988."""
    if not isinstance(number, float):
        return number
    return float(
        str(np.float16(number) if float(np.float16(number)) == number else np.float32(number))
    )


def _cap(old: Selection, names: list[str]) -> int | None:
    """The constant k in a length that is k, or min(k, the number of rows)."""
    caps = []
    for name in names:
        node = old.source(name, RESHAPING | {"ReduceMin"})
        if (value := old.value(name, RESHAPING | {"ReduceMin"})) is not None:
            caps += [int(each) for each in value.ravel() if 0 < each <= MOST_DETECTIONS]
        elif node.op_type in ("Concat", "Min", "Where", "Clip"):
            caps += filter(None, [_cap(old, node.input[node.op_type == "Where" :])])
    return min(caps, default=None)


def _takes_first_picks(old: Selection, node: onnx.NodeProto) -> bool:
    """Whether a Slice cuts the list of picks short, and not their columns."""
    source = old.source(node.input[0], RESHAPING | GATHERS)
    is_list = node.input[0] in old.picks and source.op_type in ("NonMaxSuppression", "TopK")
    return is_list and (len(node.input) < 4 or old.scalar(node.input, 3) == 0)
