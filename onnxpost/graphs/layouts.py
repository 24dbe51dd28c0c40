"""Padded detections in the layouts that other tools read."""

from collections.abc import Callable
from itertools import groupby
from typing import cast

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.geometry import convert_boxes
from onnxpost.spec.conventions import BoxFormat
from onnxpost.spec.head import Head
from onnxpost.spec.layouts import EFFICIENT_NAMES, EXTRAS, OLD_CONTENTS, LayoutName, OldOutput

Tensors = dict[str, Value]


def padded(found: Tensors) -> Tensors:
    return {name: found[name] for name in (*EFFICIENT_NAMES, *EXTRAS) if name in found}


def efficientnms(found: Tensors) -> Tensors:
    renamed = {EFFICIENT_NAMES.get(name, name): x for name, x in padded(found).items()}
    return {"num_dets": renamed.pop("num_dets")[:, None], **renamed}


def ultralytics(found: Tensors) -> Tensors:
    boxes = convert_boxes(found["boxes"], "xyxy", "cxcywh" if "angles" in found else "xyxy")
    labels = ops.relu(found["labels"].astype(np.float32))
    parts = [boxes, found["scores"][..., None], labels[..., None]]
    extras = ("angles", "keypoints", "coefficients")
    parts += [found[name].reshape(0, 0, -1) for name in extras if name in found]
    prototypes = {"output1": found["prototypes"]} if "prototypes" in found else {}
    return {"output0": ops.concat(parts, 2), **prototypes}


def flat(found: Tensors) -> Tensors:
    scores = found["scores"]
    positions = scores.graph.op("NonZero", scores > 0, shape=(2, None)).transpose()

    def rows(name: str) -> Value:
        shape = None, *found[name].shape[2:]
        return scores.graph.op("GatherND", found[name], positions, shape=shape)

    image, label = positions[:, :1].astype(np.float32), rows("labels").astype(np.float32)[:, None]
    table = ops.concat([image, rows("boxes"), label, rows("scores")[:, None]], 1)
    return {"output": table} | {name: rows(name) for name in EXTRAS if name in found}


def old_output(output: OldOutput, found: Tensors, head: Head, extent: Value | None) -> Value:
    """One output of the `original` layout. `extent` is the width and height that count as 1."""
    graph, axis, real = found["scores"].graph, output.row_axis, found["scores"] > 0
    if axis is None:
        count = found["count"].astype(output.dtype)
        return count.reshape(-1, *output.shape[1:]) if output.shape else count.squeeze(0)
    batch, rows = real.size(0), real.size(1)
    values = {name: found[ours] for name, ours in OLD_CONTENTS.items() if ours in found}
    values["box"] = convert_boxes(values["box"], "xyxy", cast(BoxFormat, head.box))
    values["image"] = ops.broadcast_to(ops.arange(graph, batch)[:, None], batch, rows)
    values["constant"] = ops.full_like(found["scores"], 0)
    if extent is not None:
        values["box"] = values["box"] / ops.concat([extent, extent])
    if extent is not None and head.keypoints:
        values["keypoints"] = values["keypoints"] / ops.concat([extent, [1]])[: head.keypoints[1]]
    parts = []
    for name, run in groupby(output.columns, lambda content: content[0]):
        table = values[name].astype(np.float32).reshape(batch, rows, -1)
        numbers = [number for _, number in run]
        parts.append(table + numbers if name in ("label", "constant") else table[:, :, numbers])
    table = ops.where(real[..., None], ops.concat(parts, 2), output.padding or 0)
    if output.padding is None and axis == 0:
        table = table.reshape(-1, len(output.columns))[ops.nonzero(real)]
    elif output.padding is None:
        table = table[:, : ops.reduce_max(found["count"].astype(np.int64), 0, keepdims=True)]
    if axis == 0:
        return table.reshape(*output.shape).astype(output.dtype)
    others = [at for at in range(1, len(output.shape)) if at != axis]
    table = table.reshape(batch, table.size(1), *(output.shape[at] for at in others))
    return table.transpose(*np.argsort([0, axis, *others]).tolist()).astype(output.dtype)


WRITERS: dict[LayoutName, Callable[[Tensors], Tensors]] = {
    "padded": padded,
    "ultralytics": ultralytics,
    "efficientnms": efficientnms,
    "flat": flat,
}
