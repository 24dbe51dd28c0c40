"""From a head's tensors to boxes, scores and keypoints, for every anchor."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from onnxpost.reference.arrays import Array, sigmoid, softmax
from onnxpost.reference.geometry import convert_boxes
from onnxpost.spec.conventions import BoxFormat
from onnxpost.spec.head import FACTORS, Axes, Column, Head, Tensor


def head_table(head: Head, tensor: Tensor, array: Array) -> Array:
    """One of a head's tensors as [B, N, width], with a row for each anchor."""
    if head.shared_classes:
        array = array.take(head.unshared(tensor), tensor.axes.index("C"))
    return as_table(array, tensor.axes, head.row_width(tensor))


def as_table(tensor: Array, axes: Axes, width: int) -> Array:
    """A tensor as [B, N, width]. Maps may stack several anchors of a cell along the channels."""
    if "B" not in axes:
        tensor = tensor[None]
    if "C" in axes[:-1]:
        stacked = tensor.reshape(len(tensor), tensor.shape[1] // width, width, *tensor.shape[2:])
        tensor = np.moveaxis(stacked, 2, -1)
    return tensor.reshape(len(tensor), math.prod(tensor.shape[1:]) // width, width)


def prior_levels(head: Head, size: tuple[int, int]) -> list[Array]:
    """For each level, float32 [n, 3, 2]: each prior's centre, size and cell step, as (x, y)."""
    priors, (height, width) = head.priors, head.input_size or size
    assert priors is not None
    image, levels = np.array([width, height]), []
    whole = np.array(head.fraction_size(size)[::-1])
    for index, (stride, shapes) in enumerate(priors.levels):
        if priors.sides == "ceil":
            columns, rows = math.ceil(width / stride), math.ceil(height / stride)
        else:
            columns, rows = (math.floor(math.ceil(side / 2) / (stride / 2)) for side in image)
        spread = image / [columns, rows]
        step = {"stride": stride, "spread": spread, "spread-floor": np.floor(spread)}[priors.step]
        cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).reshape(-1, 2)
        offsets = np.array(priors.offsets[index] if priors.offsets else priors.offset)
        level = np.empty((len(cells), len(shapes), 3, 2), np.float32)
        level[:, :, 0] = (cells[:, None] + offsets) * step
        level[:, :, 1] = np.array(shapes) * (whole if priors.relative else 1)
        level[:, :, 2] = step
        if priors.clamp:
            level[:, :, :2] = np.minimum(level[:, :, :2], image)
        levels.append((level.swapaxes(0, 1) if head.prior_by_prior else level).reshape(-1, 3, 2))
    return levels


def prior_boxes(head: Head, size: tuple[int, int]) -> Array:
    """Centres, sizes and steps of all anchors: [3, N, 2], ready to unpack."""
    return np.concatenate(prior_levels(head, size)).swapaxes(0, 1)


def read_columns(head: Head, tensors: Sequence[Array]) -> dict[Column, Array]:
    """Each group of columns as float32 [B, N, width], over all levels."""
    parts: dict[Column, list[Array]] = {}
    for level in head.by_level(tensors):
        for tensor, array in level:
            table = head_table(head, tensor, np.asarray(array, np.float32))
            for column, span in head.spans(tensor).items():
                parts.setdefault(column, []).append(table[..., span])
    parts.pop("unused", None)
    return {column: np.concatenate(levels, 1) for column, levels in parts.items()}


@np.errstate(all="ignore")
def decode(head: Head, tensors: Sequence[Array], size: tuple[int, int]) -> tuple[Array, Array]:
    """Corner boxes [B, N, 4] and class scores [B, N, C], for an input of (height, width)."""
    columns = read_columns(head, tensors)
    priors = prior_boxes(head, size) if head.coded else None
    return decode_boxes(head, columns, priors, size), decode_scores(head, columns)


def decode_boxes(
    head: Head, columns: dict[Column, Array], priors: Array | None, size: tuple[int, int]
) -> Array:
    """Corners [..., 4] from rows of columns. Coded boxes need the rows' `prior_boxes`."""
    if head.box == "keypoints":
        points = decode_keypoints(head, columns, priors, size)[..., :2]
        boxes = np.concatenate([points.min(-2), points.max(-2)], -1)
    else:
        boxes = _unclipped(head, columns, priors)
        boxes = boxes * np.tile(_extent(head.fraction_size(size)), 2) if head.normalised else boxes
    if head.clip:
        inside = boxes.clip(0, np.tile(_extent(head.input_size or size), 2))
        boxes = np.where(np.isfinite(boxes), inside, np.nan)
    return boxes


def _unclipped(head: Head, columns: dict[Column, Array], priors: Array | None) -> Array:
    halves: tuple[Column, ...] = ("box",) if "box" in columns else ("position", "size")
    codes = np.concatenate([columns[name] for name in halves], -1)
    if (bins := head.width("box") // 4) > 1:
        shares = softmax(codes.reshape(*codes.shape[:-1], 4, bins))
        codes = (shares * np.arange(bins, dtype=np.float32)).sum(-1)
    if head.y_first:
        codes = codes[..., [1, 0, 3, 2]]
    if not head.coded:
        return convert_boxes(codes, cast(BoxFormat, head.box), "xyxy")
    assert priors is not None
    centres, sizes, steps = priors
    codes = codes / np.array(head.weights, np.float32)
    first, second = codes[..., :2], codes[..., 2:]
    if head.box == "distances":
        return np.concatenate([centres - first * sizes, centres + second * sizes], -1)
    squash = np.asarray if head.box_sigmoid_applied else sigmoid
    functions: dict[str, Callable[[Array], Array]] = {
        "linear": np.asarray,
        "tanh": np.tanh,
        "exp": np.exp,
        "sigmoid": squash,
        "wide-sigmoid": lambda t: 2 * squash(t) - 1,
        "squared-sigmoid": lambda t: (2 * squash(t)) ** 2,
    }
    coding = head.box_coding
    shift = functions[coding.centre](first) - 0.5 * (coding.centre == "sigmoid")
    growth = functions[coding.size](second)
    if head.max_growth:
        growth = np.where(np.isfinite(second), growth.clip(0, head.max_growth), np.nan)
    centres = centres + shift * (sizes if coding.unit == "prior" else steps)
    return convert_boxes(np.concatenate([centres, growth * sizes], -1), "cxcywh", "xyxy")


def decode_keypoints(
    head: Head, columns: dict[Column, Array], priors: Array | None, size: tuple[int, int]
) -> Array:
    """Keypoints [..., P, 2 or 3] from rows of columns, as `decode_boxes` gives boxes."""
    assert head.keypoints is not None
    points = columns["keypoints"].reshape(*columns["keypoints"].shape[:-1], *head.keypoints)
    places, confidences = points[..., [1, 0] if head.y_first else [0, 1]], points[..., 2:]
    if head.normalised:
        places = places * _extent(head.fraction_size(size))
    if head.coded:
        assert priors is not None and head.priors is not None
        centres, sizes, steps = priors
        origins = {"centre": centres, "cell": centres - head.priors.offset * steps}
        units = {"prior": sizes, "step": steps}
        if head.box != "keypoints":
            boxes = _unclipped(head, columns, priors)
            origins["box"], units["box"] = boxes[..., :2], boxes[..., 2:] - boxes[..., :2]
        origin, unit = origins[head.keypoint_origin], units[head.keypoint_unit]
        offsets = places * head.keypoint_gain + head.keypoint_shift
        places = origin[..., None, :] + offsets * unit[..., None, :]
        confidences = sigmoid(confidences)
    return np.concatenate([places, confidences], -1)


def decode_scores(head: Head, columns: dict[Column, Array]) -> Array:
    """Class scores [..., C] from rows of columns. A background scores 0."""
    if head.has("label"):
        own = abs(columns["label"] - np.arange(head.width("classes"), dtype=np.float32)) < 0.5
        scores = _activated(head, "score", columns["score"]) * own
    elif head.activation == "softmax":
        scores = softmax(columns["classes"])
    else:
        scores = _activated(head, "classes", columns["classes"])
    factors = [_activated(head, name, columns[name]) for name in FACTORS if name in columns]
    if head.powers != (1, 1):
        factors, scores = [each ** head.powers[0] for each in factors], scores ** head.powers[1]
    for factor in factors:
        scores = scores * factor
    if head.background != "none":
        scores = scores.copy()
        scores[..., 0 if head.background == "first" else -1] = 0
    return np.sqrt(scores) if head.square_root else scores


@np.errstate(all="ignore")
def decode_extras(head: Head, tensors: Sequence[Array], size: tuple[int, int]) -> dict[str, Array]:
    """Of keypoints [B, N, P, 2 or 3], angles [B, N] and coefficients [B, N, C], the head's."""
    columns, extras = read_columns(head, tensors), {}
    if head.keypoints:
        priors = prior_boxes(head, size) if head.coded else None
        extras["keypoints"] = decode_keypoints(head, columns, priors, size)
    if head.has("angle"):
        extras["angles"] = columns["angle"][..., 0]
    if head.query_masks:
        batch, rows, _ = columns[head.deciding_column].shape
        own = np.eye(rows, head.coefficients, dtype=np.float32)
        extras["coefficients"] = np.broadcast_to(own, (batch, *own.shape))
    elif head.has("coefficients"):
        extras["coefficients"] = columns["coefficients"]
    return extras


def levels_of(head: Head, tensors: Sequence[Array], size: tuple[int, int]) -> Array:
    """The level of the pyramid that each anchor lies on: [N]."""
    firsts = [level[0] for level in head.by_level(tensors)]
    if head.priors and len(firsts) == 1:
        counts = [len(level) for level in prior_levels(head, size)]
    else:
        counts = [head_table(head, *first).shape[1] for first in firsts]
    return np.repeat(np.arange(len(counts)), counts)


def _extent(size: tuple[int, int]) -> Array:
    return np.array(size[::-1], np.float32)


def _activated(head: Head, column: Column, values: Array) -> Array:
    if column == "iou":
        return np.where(np.isfinite(values), values.clip(0, 1), np.nan)
    return values if head.activation == "none" else sigmoid(values)
