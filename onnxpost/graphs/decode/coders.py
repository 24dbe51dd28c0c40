"""From the columns that a head gives to corner boxes, scores and keypoints."""

import math
from collections.abc import Callable, Mapping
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


def boxes(head: Head, columns: Mapping[Column, Value], anchors: Value, size: InputSize) -> Value:
    """Corners [n, 4] in pixels, from the columns of `anchors`."""
    if head.box == "keypoints":
        points = keypoints(head, columns, anchors, size)[:, :, :2]
        corners = ops.concat([ops.reduce_min(points, 1), ops.reduce_max(points, 1)], 1)
        corners = (
            corners
            + ops.reduce_sum(points.reshape(-1, 2 * (head.keypoints or [0])[0]) * 0, 1)[:, None]
        )  # keeps a NaN
    elif head.coded:
        start, end = _corners(head, columns, prior_boxes(head, anchors, known_size(head, size)))
        corners = ops.concat([start, end], 1)
    else:
        corners = convert_boxes(_codes(head, columns), cast(BoxFormat, head.box), "xyxy")
    if head.normalised and head.box != "keypoints":
        corners = corners * _extent(corners, head.export_size or known_size(head, size), 2)
    if head.clip:
        # Min and Max may swallow a NaN, and do make infinity finite; such a box is to be dropped.
        inside = ops.minimum(ops.relu(corners), _extent(corners, known_size(head, size), 2))
        return inside + corners * 0
    return corners


def _codes(head: Head, columns: Mapping[Column, Value]) -> Value:
    """The four numbers of each box, x before y."""
    if "box" in columns:
        codes = _expected(columns["box"], head.width("box") // 4)
    else:
        codes = ops.concat([columns["position"], columns["size"]], 1)
    return _swap_xy(codes, [1, 0, 3, 2]) if head.y_first else codes


def _swap_xy(values: Value, order: list[int]) -> Value:
    places = values.graph.constant(order, np.int64)
    return values.graph.op("Gather", values, places, axis=values.rank - 1, shape=values.shape)


def _corners(
    head: Head, columns: Mapping[Column, Value], priors: PriorBoxes
) -> tuple[Value, Value]:
    codes = _codes(head, columns)
    if head.box == "distances":
        before, after = ops.split(codes, [2, 2])
        return priors.centres - before * priors.sizes, priors.centres + after * priors.sizes
    coding = head.box_coding
    sigmoid = (lambda t: t) if head.box_sigmoid_applied else ops.sigmoid
    shift, growth = ops.split(codes if {*head.weights} == {1} else codes / head.weights, [2, 2])
    if head.max_growth:
        growth = ops.minimum(growth, math.log(head.max_growth)) + growth * 0
    functions: dict[str, Callable[[Value], Value]] = {
        "linear": lambda t: t,
        "tanh": lambda t: t.graph.op("Tanh", t, shape=t.shape),
        "exp": ops.exp,
        "sigmoid": sigmoid,
        "wide-sigmoid": lambda t: sigmoid(t) * 2 - 1,
        "squared-sigmoid": lambda t: sigmoid(t) * sigmoid(t) * 4,
    }
    shift, half = functions[coding.centre](shift), functions[coding.size](growth) * 0.5
    if coding.centre == "sigmoid":
        shift = shift - 0.5
    centre = priors.centres + shift * (priors.sizes if coding.unit == "prior" else priors.steps)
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
    rooted = head.square_root or head.powers != (1, 1)
    return 1 / (1 + ops.exp(-values)) if rooted else ops.sigmoid(values)


def _factor(head: Head, column: Column, values: Value) -> Value:
    if column == "iou":
        return ops.clip(values, 0, 1) + values * 0  # Clip may make NaN finite, as it does infinity
    return _squashed(head, values)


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
    factors = [_factor(head, factor, columns[factor]) for factor in FACTORS if factor in columns]
    if head.powers != (1, 1):
        factors, result = [f ** head.powers[0] for f in factors], result ** head.powers[1]
    for factor in factors:
        result = result * factor
    if head.background != "none":
        result = result * np.isin(classes, classes[head.foreground])
    return ops.sqrt(result) if head.square_root else result


def keypoints(
    head: Head, columns: Mapping[Column, Value], anchors: Value, size: InputSize
) -> Value:
    """[n, P, 2 or 3] in pixels, from the columns of `anchors`."""
    assert head.keypoints is not None
    points = columns["keypoints"].reshape(-1, *head.keypoints)
    if head.y_first:
        points = _swap_xy(points, [1, 0, 2][: head.keypoints[1]])
    if not (head.coded or head.normalised):
        return points
    places, *confidence = ops.split(points, [2, 1][: head.keypoints[1] - 1])
    if head.normalised:
        extent = _extent(points, head.export_size or known_size(head, size))
        return ops.concat([places * extent, *confidence], 2)
    origin, unit = _keypoint_frame(
        head, columns, prior_boxes(head, anchors, known_size(head, size))
    )
    offsets = (places * head.keypoint_gain + head.keypoint_shift) * unit[:, None]
    return ops.concat([origin[:, None] + offsets, *map(ops.sigmoid, confidence)], 2)


def _keypoint_frame(
    head: Head, columns: Mapping[Column, Value], priors: PriorBoxes
) -> tuple[Value, Value]:
    """The origin and the unit of coded keypoints, each [n, 2]."""
    assert head.priors is not None
    origin, unit = priors.centres, priors.steps if head.keypoint_unit == "step" else priors.sizes
    if head.keypoint_origin == "cell":
        origin = origin - priors.steps * head.priors.offset
    if "box" in (head.keypoint_origin, head.keypoint_unit):
        start, end = _corners(head, columns, priors)
        origin = start if head.keypoint_origin == "box" else origin
        unit = end - start if head.keypoint_unit == "box" else unit
    return origin, unit


def _extent(like: Value, size: tuple[Size, Size], repeats: int = 1) -> Value:
    """Width and height, from a (height, width)."""
    return like.graph.pack(size[::-1] * repeats).astype(np.float32)
