"""Reading the thresholds and caps of old post-processing, as options of ours."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnxpost.model.operators import GATHERS, MOVING, RESHAPING
from onnxpost.model.structure import attributes_of, upstream
from onnxpost.rewrite.restoring.selection import Selection, Unreadable
from onnxpost.spec.head import Head
from onnxpost.spec.options import MOST_DETECTIONS
from onnxpost.spec.schema import given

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
    labels_from_one: bool = False  # whether it added 1 to its labels, for a background before them
    rotated: bool = False
    polygons: bool = False  # whether it measured the exact overlap of rotated boxes
    offsets: bool = False  # whether it moved the boxes of each class apart
    best_anchors: int | None = None  # a cap on anchors, which may each have several candidates
    one_image: bool = False  # whether the detector loses its dynamic batch with it
    stated: dict[str, Any] = field(default_factory=dict)  # a plugin's further options
    # The nodes that clip the boxes after suppressing: their output, and the position of the boxes.
    clips: dict[str, int] = field(default_factory=dict)
    misread: bool = False  # whether it took corners for centres and sizes
    weighted: bool = False  # whether it reported the mean of the boxes around each pick
    # Where the score threshold is read: a node's first output, and the position of the input.
    score_readers: list[tuple[str, int]] = field(default_factory=list)

    @property
    def defaults(self) -> dict[str, Any]:
        """The options for the new model. A cap before a plugin is lower than the plugin's own."""
        caps = ("top_k", "top_k_per") if "top_k" in self.options else ()
        return self.options | {k: v for k, v in self.stated.items() if k not in caps}


def graph_settings(old: Selection, nms: onnx.NodeProto, reported: list[str]) -> Settings:
    """From a NonMaxSuppression node, or the IoU comparison of rotated NMS, and the nodes around.

    `reported` are the tensors from which the outputs take the rows that survive.
    """
    if nms.op_type == "NonMaxSuppression":
        inputs = [*nms.input, "", "", ""]
        cap, iou, score = (old.scalar(inputs, at) if inputs[at] else 0 for at in (2, 3, 4))
        if cap == 0:
            raise Unreadable("it never keeps a box, since its cap for each class is 0 or missing")
        # A threshold that the app feeds is left out.
        options = given({"iou": _short(iou), "score": score and _short(max(score, 0.0))})
        found = Settings(nms.op_type, options, cap if cap and cap <= MOST_DETECTIONS else None)
        found.centred = bool(attributes_of(nms).get("center_point_box"))
    else:
        iou = _short(old.threshold(nms))
        found = Settings("rotated NMS", {"iou": iou}, centred=True, rotated=True)
    _read_comparisons(old, found)
    _read_caps(old, found)
    _read_offsets(old, found, upstream(old.graph, nms.input[:1]) - upstream(old.graph, reported))
    # Paddle keeps the picks whose class, less that of the background, is not 0.
    for node in (old.source(n.input[0], MOVING) for n in old.nodes if n.op_type == "NonZero"):
        if node == nms:
            found.background = 0
        elif node.op_type == "Sub" and old.source(node.input[0], MOVING) == nms:
            found.background = old.scalar(node.input, 1)
    return found


def _read_comparisons(old: Selection, found: Settings) -> None:
    """The least side of a box, the highest score threshold, and the nodes that read a threshold."""
    for node in old.nodes:
        if node.op_type == "NonMaxSuppression" and any(node.input[4:]):
            found.score_readers.append((node.output[0], 4))
        limit = old.threshold(node)
        if not limit or (found.rotated and node.output[0] in old.picks):
            continue
        if old.source(node.input[0], RESHAPING).op_type == "Sub":  # a side of a box
            found.options["min_size"] = _short(limit)
        elif 0 < limit < 1:
            found.options["score"] = max(_short(limit), found.options.get("score", 0))
            found.score_readers.append((node.output[0], 1))


def _read_caps(old: Selection, found: Settings) -> None:
    """A cap before the NMS is `top_k`, and one after it `max_det`."""
    for node in old.nodes:
        if node.op_type == "TopK" and (cap := _cap(old, node.input[1:])):
            after = node.output[0] in old.picks
            found.options["max_det" if after else "top_k"] = cap
            if not after and old.source(node.input[0], RESHAPING).op_type == "ReduceMax":
                found.best_anchors = cap
        elif _takes_first_picks(old, node) and (cap := _cap(old, node.input[2:3])):
            found.options["max_det"] = cap


def _read_offsets(old: Selection, found: Settings, only_for_nms: set[str]) -> None:
    """Boxes that only the NMS sees may be moved apart by their class, or be a pixel larger."""
    found.options |= {"agnostic": True, "plus_one": False}
    for node in old.nodes:
        if node.op_type not in ("Add", "Mul") or node.output[0] not in only_for_nms:
            continue
        operand = old.scalar(node.input, 1) or 0
        if any(map(old.is_label, node.input)) or operand >= _LEAST_CLASS_OFFSET:
            found.options["agnostic"], found.offsets = False, True
        elif node.op_type == "Add" and operand == 1 and not found.rotated:
            found.options["plus_one"] |= old.source(node.input[0], MOVING).op_type != "ReduceMax"


def complete(found: Settings, head: Head, one_score: bool, parts: int, levels: int) -> None:
    """Settle the options that depend on the head.

    With `one_score`, NMS saw one score for each anchor. Candidates were selected in `parts`, which
    are the `levels` of a pyramid or else the classes.
    """
    options, classes = found.options, len(range(head.width("classes"))[head.foreground])
    class_axis = options["agnostic"] and not one_score  # offsets stand in for that axis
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
    half = np.float16(number)
    return float(str(half if float(half) == number else np.float32(number)))


def _cap(old: Selection, names: list[str]) -> int | None:
    """The constant k in a length that is k, or min(k, the number of rows)."""
    caps = []
    for name in names:
        node = old.source(name, RESHAPING | {"ReduceMin"})
        if (value := old.value(name, RESHAPING | {"ReduceMin"})) is not None:
            caps += [int(each) for each in value.ravel() if 0 < each <= MOST_DETECTIONS]
        elif node.op_type in ("Concat", "Min", "Where", "Clip"):
            operands = node.input[1:] if node.op_type == "Where" else node.input[:]
            caps += filter(None, [_cap(old, operands)])
    return min(caps, default=None)


def _takes_first_picks(old: Selection, node: onnx.NodeProto) -> bool:
    """Whether a node is a Slice that cuts the list of picks short, and not their columns."""
    if node.op_type != "Slice" or node.input[0] not in old.picks:
        return False
    source = old.source(node.input[0], RESHAPING | GATHERS)
    is_list = source.op_type in ("NonMaxSuppression", "TopK")
    return is_list and (len(node.input) < 4 or old.scalar(node.input, 3) == 0)
