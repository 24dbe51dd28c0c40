"""Reading a model's outputs, whatever their layout, as the padded layout."""

from collections.abc import Callable

import numpy as np

from onnxpost.model.runtime import Tensors
from onnxpost.spec.layouts import EFFICIENT_NAMES, EXTRAS, LayoutName
from onnxpost.spec.recipe import Recipe


def to_padded(outputs: Tensors, recipe: Recipe, batch: int = 1) -> Tensors:
    """A model's outputs in the padded layout. Only the flat layout needs to be told the `batch`.

    The ultralytics layout has no masks: it gives `coefficients` and `prototypes` instead.
    """
    return _READERS[recipe.options.layout](outputs, recipe, batch)


def _from_efficientnms(outputs: Tensors, recipe: Recipe, batch: int) -> Tensors:
    renamed = {ours: outputs[theirs] for ours, theirs in EFFICIENT_NAMES.items()}
    return renamed | {"count": renamed["count"].squeeze(1)} | _extras(outputs)


def _from_ultralytics(outputs: Tensors, recipe: Recipe, batch: int) -> Tensors:
    rows = outputs["output0"]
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
        found["coefficients"], found["prototypes"] = rest, outputs["output1"]
    return found


def _from_flat(outputs: Tensors, recipe: Recipe, batch: int) -> Tensors:
    table, most = outputs["output"], recipe.options.max_det
    images = table[:, 0].astype(int)
    counts = np.bincount(images, minlength=batch)
    rows = np.arange(len(table)) - np.searchsorted(images, images)
    columns = {
        "boxes": table[:, 1:5],
        "scores": table[:, 6],
        "labels": table[:, 5].astype(np.int32),
    }
    found = {"count": counts.astype(np.int32)}
    for name, values in (columns | _extras(outputs)).items():
        shape = (batch, counts.max() if name == "masks" else most, *values.shape[1:])
        found[name] = np.full(shape, -1 if name == "labels" else 0, values.dtype)
        found[name][images, rows] = values
    return found


def _extras(outputs: Tensors) -> Tensors:
    return {name: outputs[name] for name in EXTRAS if name in outputs}


_READERS: dict[LayoutName, Callable[[Tensors, Recipe, int], Tensors]] = {
    "padded": lambda outputs, *_: outputs,
    "ultralytics": _from_ultralytics,
    "efficientnms": _from_efficientnms,
    "flat": _from_flat,
}
