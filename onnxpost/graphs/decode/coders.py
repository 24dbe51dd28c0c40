"""From the columns that a head gives to corner boxes, scores and keypoints."""

import math
from collections.abc import Mapping
from typing import cast

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.decode.priors import PriorBoxes, prior_boxes
from onnxpost.graphs.geometry.boxes import convert_boxes
from onnxpost.spec.conventions import BoxFormat
from onnxpost.spec.head import FACTORS, Column, Head

# The height and width of the detector's input; None where the head does not need them.
InputSize = tuple[Size, Size] | None


def known_size(head: Head, size: InputSize) -> tuple[Size, Size]:
    size = head.input_size or size
    assert size is not None, "this head needs the size of the detector's input"
    return size


def boxes(head: Head, codes: Value, anchors: Value, size: InputSize) -> Value:
    """Corners [n, 4] in pixels, from the box columns of `anchors`."""
    if head.coded:
        start, end = _corners(head, codes, prior_boxes(head, anchors, known_size(head, size)))
        corners = ops.concat([start, end], 1)
    else:
        corners = convert_boxes(codes, cast(BoxFormat, head.box), "xyxy")
    if head.normalised:
        corners = corners * _extent(head, codes, size, repeats=2)
    if head.clip:
        # Min and Max may swallow a NaN, and do make infinity finite; such a box is to be dropped.
        inside = ops.minimum(ops.relu(corners), _extent(head, codes, size, repeats=2))
        return inside + corners * 0
    return corners


def _corners(head: Head, codes: Value, priors: PriorBoxes) -> tuple[Value, Value]:
    if head.box == "distances":
        before, after = ops.split(_expected(codes, head.width("box") // 4), [2, 2])
        return priors.centres - before * priors.sizes, priors.centres + after * priors.sizes
    if head.box == "deltas":
        shift, growth = ops.split(codes if {*head.weights} == {1} else codes / head.weights, [2, 2])
        if head.max_growth:
            growth = ops.minimum(growth, math.log(head.max_growth)) + growth * 0
        centre, half = priors.centres + shift * priors.sizes, ops.exp(growth) * 0.5
    elif head.box == "yolov5":
        shift, growth = ops.split(_squashed(head, codes), [2, 2])
        centre, half = priors.centres + (shift * 2 - 1) * priors.steps, growth * growth * 2
    else:
        shift, growth = ops.split(codes, [2, 2])
        centre = priors.centres + (_squashed(head, shift) - 0.5) * priors.steps
        half = ops.exp(growth) * 0.5
    return centre - half * priors.sizes, centre + half * priors.sizes


def _expected(codes: Value, bins: int) -> Value:
    """Each side's distance, where it is given as logits of 0, 1, ... bins - 1."""
    if bins == 1:
        return codes
    return (ops.softmax(codes.reshape(-1, bins)) @ np.arange(bins)[:, None]).reshape(-1, 4)


def _squashed(head: Head, values: Value) -> Value:
    if head.activation == "none":
        return values
    # onnxruntime's Sigmoid is off by 1e-7, which a root would make visible.
    return 1 / (1 + ops.exp(-values)) if head.square_root else ops.sigmoid(values)


def scores(head: Head, columns: Mapping[Column, Value]) -> Value:
    """[n, C]; a background scores 0."""
    classes = np.arange(head.width("classes"))
    if head.has("label"):
        # Equal has no float kernel in old runtimes.
        own = abs(columns["label"] - classes) < 0.5
        result = _squashed(head, columns["score"]) * own.astype(np.float32)
    elif head.activation == "softmax":
        result = ops.softmax(columns["classes"])
    else:
        result = _squashed(head, columns["classes"])
    for factor in FACTORS:
        if factor in columns:
            result = result * _squashed(head, columns[factor])
    if head.background != "none":
        result = result * np.isin(classes, classes[head.foreground])
    return ops.sqrt(result) if head.square_root else result


def keypoints(head: Head, codes: Value, anchors: Value, size: InputSize) -> Value:
    """[n, P, 2 or 3] in pixels, from the keypoint columns of `anchors`."""
    assert head.keypoints is not None
    points = codes.reshape(-1, *head.keypoints)
    if not (head.coded or head.normalised):
        return points
    places, *confidence = ops.split(points, [2, 1][: head.keypoints[1] - 1])
    if head.normalised:
        return ops.concat([places * _extent(head, codes, size), *confidence], 2)
    priors = prior_boxes(head, anchors, known_size(head, size))
    offsets = (places * head.keypoint_gain + head.keypoint_shift) * priors.sizes[:, None]
    return ops.concat([priors.centres[:, None] + offsets, *map(ops.sigmoid, confidence)], 2)


def _extent(head: Head, like: Value, size: InputSize, repeats: int = 1) -> Value:
    """The input's width and height."""
    return like.graph.pack(known_size(head, size)[::-1] * repeats).astype(np.float32)
