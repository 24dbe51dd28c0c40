"""Padded detections in the layouts that other tools read."""

from collections.abc import Callable

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.geometry.boxes import convert_boxes
from onnxpost.spec.layouts import EFFICIENT_NAMES, EXTRAS, LayoutName

Tensors = dict[str, Value]


def padded(found: Tensors) -> Tensors:
    return {name: found[name] for name in (*EFFICIENT_NAMES, *EXTRAS) if name in found}


def efficientnms(found: Tensors) -> Tensors:
    outputs = {"num_dets": found["count"][:, None]}
    return outputs | {
        EFFICIENT_NAMES.get(k, k): v for k, v in padded(found).items() if k != "count"
    }


def ultralytics(found: Tensors) -> Tensors:
    boxes = convert_boxes(found["boxes"], "xyxy", "cxcywh" if "angles" in found else "xyxy")
    labels = ops.relu(found["labels"].astype(np.float32))
    parts = [boxes, found["scores"][..., None], labels[..., None]]
    for name in ("angles", "keypoints", "coefficients"):
        if name in found:
            parts.append(found[name].reshape(0, 0, -1))
    prototypes = {"output1": found["prototypes"]} if "prototypes" in found else {}
    return {"output0": ops.concat(parts, 2), **prototypes}


def flat(found: Tensors) -> Tensors:
    scores = found["scores"]
    positions = scores.graph.op("NonZero", scores > 0, shape=(2, None)).transpose()

    def rows(name: str) -> Value:
        return scores.graph.op(
            "GatherND", found[name], positions, shape=(None, *found[name].shape[2:])
        )

    image, label = positions[:, :1].astype(np.float32), rows("labels").astype(np.float32)[:, None]
    table = ops.concat([image, rows("boxes"), label, rows("scores")[:, None]], 1)
    return {"output": table} | {name: rows(name) for name in EXTRAS if name in found}


WRITERS: dict[LayoutName, Callable[[Tensors], Tensors]] = {
    "padded": padded,
    "ultralytics": ultralytics,
    "efficientnms": efficientnms,
    "flat": flat,
}
