"""The factor by which a box's score falls, given its IoU with a better box."""

from collections.abc import Callable

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.suppression.candidates import NmsParams


def weights(overlaps: Value, params: NmsParams) -> Value:
    return WEIGHTINGS[params.options.nms_kind.weighting](overlaps, params).named("weights")


def gaussian(squared_overlaps: Value, params: NmsParams) -> Value:
    return ops.exp(squared_overlaps / -params.sigma).named("weights")


WEIGHTINGS: dict[str, Callable[[Value, NmsParams], Value]] = {
    "hard": lambda iou, params: 1 - (iou > params.iou).astype(np.float32),
    "linear": lambda iou, params: 1 - (iou > params.iou).astype(np.float32) * iou,
    "gaussian": lambda iou, params: gaussian(iou * iou, params),
}
