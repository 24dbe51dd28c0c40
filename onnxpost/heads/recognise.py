"""Choosing the head that the evidence fits, and refusing to guess."""

import json
import math
from dataclasses import dataclass
from itertools import permutations

from onnxpost.errors import OnnxpostError
from onnxpost.heads.evidence import Evidence, Output
from onnxpost.heads.families import HEADS
from onnxpost.heads.spec import Head


@dataclass(frozen=True)
class Recognition:
    head: Head  # with its class count
    outputs: tuple[str, ...]  # in the head's order
    reasons: tuple[str, ...]


class Misfit(Exception):
    """Why a head is not this model's."""


def recognise(evidence: Evidence, wanted: str | Head = "auto") -> Recognition:
    """The one head that fits, or the `wanted` one unless the evidence contradicts it."""
    shapes = ", ".join(map(str, evidence.outputs))
    fitting = []
    for head in HEADS.values():
        try:
            fitting.append(_fit(head, evidence, guessing=True))
        except Misfit:
            continue
    flags = " or ".join(f"--head {each.head.name}" for each in fitting)
    if wanted != "auto":
        if isinstance(wanted, str) and wanted not in HEADS:
            raise OnnxpostError(f"there is no head {wanted!r}: use auto, {', '.join(HEADS)}")
        head = HEADS[wanted] if isinstance(wanted, str) else wanted
        try:
            return _fit(head, evidence, guessing=False)
        except Misfit as misfit:
            advice = f"Use {flags}" if fitting else "Name the tensors to read with --outputs"
            raise OnnxpostError(f"{shapes} is no {head.name} head: {misfit}. {advice}") from None
    if len(fitting) > 1:
        raise OnnxpostError(f"{shapes} fits several heads: choose with {flags}")
    if fitting:
        return fitting[0]
    if all(len(output.shape) <= 2 for output in evidence.outputs):
        raise OnnxpostError(
            f"{shapes} holds no boxes: this looks like a classifier. Give a detector"
        )
    raise OnnxpostError(f"no known head fits {shapes}: name one with --head and --outputs")


def _fit(head: Head, evidence: Evidence, guessing: bool) -> Recognition:
    if head.name == "yolov8":
        head = _with_extras(head, evidence)
    if len(evidence.outputs) != len(head.tensors) + head.has("coefficients"):
        raise Misfit(f"it has {len(head.tensors)} outputs")
    orders = [evidence.outputs] if evidence.ordered else permutations(evidence.outputs)
    misfits = []
    for outputs in orders:
        try:
            return _fit_in_order(head, outputs, evidence, guessing)
        except Misfit as misfit:
            misfits.append(misfit)
    raise misfits[0]


def _with_extras(head: Head, evidence: Evidence) -> Head:
    """The variant for segmentation, pose or rotated boxes."""
    prototypes = [output for output in evidence.outputs if len(output.shape) == 4]
    extra: dict[str, object] = {}
    if prototypes:
        column, extra = "coefficients", {"coefficients": prototypes[0].values.shape[1]}
    elif "kpt_shape" in evidence.metadata:
        column, extra = "keypoints", {"keypoints": json.loads(evidence.metadata["kpt_shape"])}
    elif evidence.metadata.get("task") == "obb":
        column = "angle"
    else:
        return head
    return head.replace(tensors=[{"axes": "BCN", "columns": ["box", "classes", column]}], **extra)


def _fit_in_order(
    head: Head, outputs: tuple[Output, ...], evidence: Evidence, guessing: bool
) -> Recognition:
    anchors = set()
    for tensor, output in zip(head.tensors, outputs, strict=False):
        if len(output.shape) != len(tensor.axes) or not output.shape[tensor.axes.index("C")]:
            raise Misfit(f"{output.name} should be [{', '.join(tensor.axes)}] with C fixed")
        width = output.values.shape[tensor.axes.index("C")]
        anchors.add(output.values.shape[tensor.axes.index("N")])
        if "classes" in tensor.columns and head.num_classes is None:
            others = sum(head.width(column) for column in tensor.columns if column != "classes")
            head = head.replace(num_classes=max(width - others, 1))
        if width != head.row_width(tensor):
            raise Misfit(f"{output.name} should have {head.row_width(tensor)} columns")
        if output.computed and "classes" in tensor.columns and (guessing or head.name != "boxes"):
            table = output.values.swapaxes(tensor.axes.index("C"), -1)
            scores = table[..., head.spans(tensor)["classes"]]
            if scores.size and (scores.min() < -1e-6 or scores.max() > 1.01):
                raise Misfit("its scores are not probabilities")
    if len(anchors) > 1:
        raise Misfit("the outputs differ in their number of anchors")
    reasons = [f"{', '.join(map(str, outputs))} has its layout, with {head.num_classes} classes"]
    if guessing and head.name != "boxes":
        height, width = evidence.image_size or (640, 640)
        cells = sum(math.ceil(height / s) * math.ceil(width / s) for s in (8, 16, 32))
        if anchors != {cells * (3 if head.has("objectness") else 1)}:
            raise Misfit("the anchors do not fill its grids")
        reasons.append("the anchors fill grids at strides 8, 16 and 32")
    return Recognition(head, tuple(output.name for output in outputs), tuple(reasons))
