"""From a head's tensors to boxes and scores, for every anchor."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from onnxpost.reference.arrays import Array, sigmoid, softmax
from onnxpost.reference.decode.priors import prior_boxes, prior_levels
from onnxpost.reference.decode.tables import as_table
from onnxpost.reference.geometry.boxes import convert_boxes
from onnxpost.spec.conventions import BoxFormat
from onnxpost.spec.head import FACTORS, Column, Head


def read_columns(head: Head, tensors: Sequence[Array]) -> dict[Column, Array]:
    """Each group of columns as float32 [B, N, width], over all levels."""
    parts: dict[Column, list[Array]] = {}
    for level in head.by_level(tensors):
        for tensor, array in level:
            table = as_table(np.asarray(array, np.float32), tensor.axes, head.row_width(tensor))
            for column, span in head.spans(tensor).items():
                parts.setdefault(column, []).append(table[..., span])
    parts.pop("unused", None)
    return {column: np.concatenate(levels, 1) for column, levels in parts.items()}


@np.errstate(all="ignore")
def decode(head: Head, tensors: Sequence[Array], size: tuple[int, int]) -> tuple[Array, Array]:
    """Corner boxes [B, N, 4] and class scores [B, N, C], for an input of (height, width)."""
    columns = read_columns(head, tensors)
    return _boxes(head, columns["box"], size), _scores(head, columns)


def _boxes(head: Head, codes: Array, size: tuple[int, int]) -> Array:
    if head.coded:
        boxes = _coded_boxes(head, codes, *prior_boxes(head, size))
    else:
        boxes = convert_boxes(codes, cast(BoxFormat, head.box), "xyxy")
    extent = np.tile(_extent(head, size), 2)
    if head.normalised:
        boxes = boxes * extent
    if head.clip:
        boxes = np.where(np.isfinite(boxes), boxes.clip(0, extent), np.nan)
    return boxes


def _coded_boxes(head: Head, codes: Array, centres: Array, sizes: Array, steps: Array) -> Array:
    if head.box == "distances":
        if (bins := head.width("box") // 4) > 1:
            shares = softmax(codes.reshape(*codes.shape[:2], 4, bins))
            codes = (shares * np.arange(bins, dtype=np.float32)).sum(-1)
        return np.dstack([centres - codes[..., :2] * sizes, centres + codes[..., 2:] * sizes])
    if head.box == "deltas":
        shift, growth = np.split(codes / np.array(head.weights, np.float32), 2, -1)
        growth = np.exp(growth)
        if head.max_growth:
            growth = np.where(np.isfinite(codes[..., 2:]), growth.clip(0, head.max_growth), np.nan)
        centres, sizes = centres + shift * sizes, growth * sizes
    elif head.box == "yolov5":
        shift, growth = np.split(2 * _squashed(head, codes), 2, -1)
        centres, sizes = centres + (shift - 1) * steps, growth**2 * sizes
    else:
        shift, growth = np.split(codes, 2, -1)
        centres, sizes = centres + (_squashed(head, shift) - 0.5) * steps, np.exp(growth) * sizes
    return convert_boxes(np.dstack([centres, sizes]), "cxcywh", "xyxy")


def _scores(head: Head, columns: dict[Column, Array]) -> Array:
    if head.has("label"):
        own = abs(columns["label"] - np.arange(head.width("classes"), dtype=np.float32)) < 0.5
        scores = _squashed(head, columns["score"]) * own
    elif head.activation == "softmax":
        scores = softmax(columns["classes"])
    else:
        scores = _squashed(head, columns["classes"])
    for factor in FACTORS:
        if factor in columns:
            scores = scores * _squashed(head, columns[factor])
    if head.background != "none":
        scores[..., 0 if head.background == "first" else -1] = 0
    return np.sqrt(scores) if head.square_root else scores


@np.errstate(all="ignore")
def decode_extras(head: Head, tensors: Sequence[Array], size: tuple[int, int]) -> dict[str, Array]:
    """Of keypoints [B, N, P, 2 or 3], angles [B, N] and coefficients [B, N, C], the head's."""
    columns, extras = read_columns(head, tensors), {}
    if head.keypoints:
        points = columns["keypoints"].reshape(*columns["box"].shape[:2], *head.keypoints)
        if head.coded:
            centres, sizes, _ = prior_boxes(head, size)[:, :, None]
            offsets = points[..., :2] * head.keypoint_gain + head.keypoint_shift
            points = np.concatenate([centres + offsets * sizes, sigmoid(points[..., 2:])], -1)
        elif head.normalised:
            points[..., :2] *= _extent(head, size)
        extras["keypoints"] = points
    if head.has("angle"):
        extras["angles"] = columns["angle"][..., 0]
    if head.has("coefficients"):
        extras["coefficients"] = columns["coefficients"]
    return extras


def levels_of(head: Head, tensors: Sequence[Array], size: tuple[int, int]) -> Array:
    """The level of the pyramid that each anchor lies on: [N]."""
    firsts = [level[0] for level in head.by_level(tensors)]
    if head.priors and len(firsts) == 1:
        counts = [len(level) for level in prior_levels(head, size)]
    else:
        counts = [as_table(array, t.axes, head.row_width(t)).shape[1] for t, array in firsts]
    return np.repeat(np.arange(len(counts)), counts)


def _extent(head: Head, size: tuple[int, int]) -> Array:
    return np.array((head.input_size or size)[::-1], np.float32)


def _squashed(head: Head, values: Array) -> Array:
    return values if head.activation == "none" else sigmoid(values)
