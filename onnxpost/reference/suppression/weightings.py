"""The factor by which a box's score falls, given its IoU with a better box."""

from collections.abc import Callable

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.spec.options import Options


def weights(overlaps: Array, options: Options) -> Array:
    if options.nms_kind.algorithm == "none":
        return np.ones_like(overlaps)
    return WEIGHTINGS[options.nms_kind.weighting](overlaps, options).astype(np.float32)


WEIGHTINGS: dict[str, Callable[[Array, Options], Array]] = {
    "hard": lambda iou, options: np.where(iou > np.float32(options.iou), 0, 1),
    "linear": lambda iou, options: np.where(iou > np.float32(options.iou), 1 - iou, 1),
    "gaussian": lambda iou, options: np.exp(-(iou**2) / np.float32(options.sigma)),
}
