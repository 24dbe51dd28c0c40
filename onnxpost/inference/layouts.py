"""Reading a model's outputs, whatever their layout, as the padded layout."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from onnxpost.model.interface import USUAL_SIZE
from onnxpost.model.runtime import Tensors
from onnxpost.spec.head import Column, Head
from onnxpost.spec.layouts import EFFICIENT_NAMES, EXTRAS, OLD_CONTENTS, Content
from onnxpost.spec.recipe import Recipe


def to_padded(
    outputs: Tensors, recipe: Recipe, batch: int = 1, size: tuple[int, int] = USUAL_SIZE
) -> Tensors:
    """A model's outputs in the padded layout, for a `batch` of inputs of this height and width.

    The ultralytics and original layouts give `coefficients` and `prototypes` in place of masks.
    """
    extras = {name: outputs[name] for name in EXTRAS if name in outputs}
    match recipe.options.layout:
        case "padded":
            return outputs
        case "efficientnms":
            renamed = {ours: outputs[theirs] for ours, theirs in EFFICIENT_NAMES.items()}
            return renamed | {"count": renamed["count"].squeeze(1)} | extras
        case "ultralytics":
            return _from_ultralytics(outputs, recipe.head)
        case "flat":
            return _from_flat(outputs["output"], extras, batch, recipe.options.max_det)
        case "original":
            return _from_original(outputs, recipe, batch, size)


def _from_ultralytics(outputs: Tensors, head: Head) -> Tensors:
    rows = outputs["output0"]
    scores, rest = rows[..., 4], rows[..., 6:]
    found = {"boxes": rows[..., :4], "scores": scores}
    found["labels"] = np.where(scores > 0, rows[..., 5], -1).astype(np.int32)
    found["count"] = (scores > 0).sum(1, np.int32)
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


def _from_flat(table: NDArray[Any], extras: Tensors, batch: int, most: int) -> Tensors:
    images, labels = table[:, 0].astype(int), table[:, 5].astype(np.int32)
    counts = np.bincount(images, minlength=batch)
    rows = np.arange(len(table)) - np.searchsorted(images, images)
    columns = {"boxes": table[:, 1:5], "scores": table[:, 6], "labels": labels}
    found = {"count": counts.astype(np.int32)}
    for name, values in (columns | extras).items():
        shape = (batch, counts.max() if name == "masks" else most, *values.shape[1:])
        found[name] = np.full(shape, -1 if name == "labels" else 0, values.dtype)
        found[name][images, rows] = values
    return found


def _from_original(outputs: Tensors, recipe: Recipe, batch: int, size: tuple[int, int]) -> Tensors:
    head, columns = recipe.head, _old_columns(outputs, recipe, batch)
    real, extent = columns["score", 0] > 0, np.ones(2, np.float32)
    if head.normalised:
        extent = np.array(head.fraction_size(size)[::-1], np.float32)
    found = {
        ours: np.dstack([columns[name, at] * real for at in range(head.width(cast(Column, name)))])
        for name, ours in OLD_CONTENTS.items()
        if (name, 0) in columns and name not in ("label", "anchor")
    }
    first, second = found["boxes"][..., :2] * extent, found["boxes"][..., 2:] * extent
    corners = [first, second] if head.box == "xyxy" else [first - second / 2, first + second / 2]
    labels = [values - shift for (name, shift), values in columns.items() if name == "label"]
    found |= {name: found[name][..., 0] for name in ("scores", "angles") if name in found}
    found["boxes"], found["count"] = np.dstack(corners), real.sum(1, np.int32)
    found["labels"] = np.where(real, [*labels, head.foreground.start][0], -1).astype(np.int32)
    if head.keypoints:
        found["keypoints"] = found["keypoints"].reshape(*real.shape, *head.keypoints)
        found["keypoints"][..., :2] *= extent
    if head.has("coefficients"):
        found["prototypes"] = outputs[recipe.outputs[-1]]
    return found


def _old_columns(outputs: Tensors, recipe: Recipe, batch: int) -> dict[Content, NDArray[Any]]:
    """Each column of the original layout as [B, max_det], by what it holds."""
    most, lists = recipe.options.max_det, dict[Content, tuple[NDArray[Any], NDArray[Any]]]()
    listed = np.zeros(most, int)  # the image of each row, where the rows of all come as one list
    for each in recipe.interface:
        if ("count", 0) in each.columns:
            counts = outputs[each.name].ravel().astype(int)
            listed = np.repeat(np.arange(len(counts)), counts)
        elif ("image", 0) in each.columns and each.row_axis == 0:
            table = outputs[each.name].reshape(-1, len(each.columns))
            listed = table[:, each.columns.index(("image", 0))]
    for each in recipe.interface:
        if (axis := each.row_axis) is not None:
            table = np.moveaxis(outputs[each.name], axis, min(axis, 1))
            rows = table.reshape(-1, len(each.columns))
            images = np.arange(len(rows)) // (table.shape[1] if axis else most)
            if axis == 0 and each.padding is None:
                images = listed[: len(rows)].astype(int)
            batch = max(batch, images.max(initial=0) + 1)
            lists |= {content: (images, rows[:, at]) for at, content in enumerate(each.columns)}
    columns = {content: np.zeros((batch, most), np.float32) for content in lists}
    for content, (images, values) in lists.items():
        columns[content][images, np.arange(len(images)) - np.searchsorted(images, images)] = values
    return columns
