"""The names of a model's inputs and outputs, and reading any layout as the padded one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.options import FRAME_INPUT, TUNABLE_INPUTS, Options
from onnxpost.recipe import Recipe

Tensors = dict[str, NDArray[Any]]
EFFICIENT_NAMES = {
    "boxes": "det_boxes",
    "scores": "det_scores",
    "labels": "det_classes",
    "count": "num_dets",
}
EXTRAS = ("keypoints", "angles", "masks")


def output_names(options: Options) -> list[str]:
    """Every name that the layout may give an output."""
    return {
        "padded": [*EFFICIENT_NAMES, *EXTRAS],
        "efficientnms": [*EFFICIENT_NAMES.values(), *EXTRAS],
        "ultralytics": ["output0", "output1"],
        "flat": ["output", *EXTRAS],
    }[options.layout]


def reserved_names(options: Options) -> list[str]:
    """Those of our outputs and inputs, which no tensor of the host may keep."""
    names = output_names(options)
    if options.preprocess:
        names.append(FRAME_INPUT)
    if options.tunable:
        names += TUNABLE_INPUTS.values()
    return names


def to_padded(outputs: Mapping[str, NDArray[Any]], recipe: Recipe, batch: int = 1) -> Tensors:
    """A model's outputs in the padded layout. Only the flat layout needs to be told the `batch`.

    The ultralytics layout has no masks: it gives `coefficients` and `prototypes` instead.
    """
    extras = {name: outputs[name] for name in EXTRAS if name in outputs}
    match recipe.options.layout:
        case "efficientnms":
            renamed = {ours: outputs[theirs] for ours, theirs in EFFICIENT_NAMES.items()}
            return renamed | {"count": renamed["count"].squeeze(1)} | extras
        case "ultralytics":
            prototypes = {"prototypes": outputs["output1"]} if "output1" in outputs else {}
            return _from_ultralytics(outputs["output0"], recipe) | prototypes
        case "flat":
            return _from_flat(outputs["output"], extras, batch, recipe.options.max_det)
    return dict(outputs)


def _from_ultralytics(rows: NDArray[Any], recipe: Recipe) -> Tensors:
    head, scores, rest = recipe.head, rows[..., 4], rows[..., 6:]
    found = {
        "boxes": rows[..., :4],
        "scores": scores,
        "labels": np.where(scores > 0, rows[..., 5], -1).astype(np.int32),
        "count": (scores > 0).sum(1, np.int32),
    }
    if head.has("angle"):
        centres, halves = rows[..., :2], rows[..., 2:4] / 2
        found["boxes"] = np.concatenate([centres - halves, centres + halves], -1)
        found["angles"], rest = rest[..., 0], rest[..., 1:]
    if head.keypoints:
        keypoints, rest = np.split(rest, [head.width("keypoints")], -1)
        found["keypoints"] = keypoints.reshape(*scores.shape, *head.keypoints)
    if head.has("coefficients"):
        found["coefficients"] = rest
    return found


def _from_flat(table: NDArray[Any], extras: Tensors, batch: int, most: int) -> Tensors:
    images = table[:, 0].astype(int)
    counts = np.bincount(images, minlength=batch)
    rows = np.arange(len(table)) - np.searchsorted(images, images)
    columns = {
        "boxes": table[:, 1:5],
        "scores": table[:, 6],
        "labels": table[:, 5].astype(np.int32),
    }
    found = {"count": counts.astype(np.int32)}
    for name, values in (columns | extras).items():
        shape = (batch, counts.max() if name == "masks" else most, *values.shape[1:])
        found[name] = np.full(shape, -1 if name == "labels" else 0, values.dtype)
        found[name][images, rows] = values
    return found
