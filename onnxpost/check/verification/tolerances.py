"""How far float32 rounding can move a result. Anything further is a fault."""

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.spec.options import Options

SIDE_SLACK = 5e-4  # pixels, in a side of a proposal
PROPOSAL_SLACK = 2e-5  # of the image's longer side, in a corner of a proposal
FEATURE_SLACK = 1e-3  # of the largest pooled feature
MASK_LOGIT_SLACK = 1e-3  # of a mask's largest logit; a pixel nearer to 0 may go either way
MASK_PROBABILITY_SLACK = 2e-3  # likewise, around the threshold of a pasted mask
_GREY_LEVEL_SLACK = 0.2  # in a prepared pixel: Resize finds its sampling positions in float32
_BYTE_SLACK = 0.5  # in whatever is rounded to a byte
_YUV_BYTE_SLACK = 1.65  # the same once converted: blue is up to 1.164 Y + 2.112 U


def pixel_slack(prepared: Array, options: Options, is_averaged: bool) -> Array:
    """Means of pixels are bytes, and half-precision and integer pixels may go either way."""
    is_yuv = options.camera.is_yuv
    levels = _GREY_LEVEL_SLACK + is_averaged * (_YUV_BYTE_SLACK if is_yuv else _BYTE_SLACK)
    levels += (options.feeds_bytes or is_yuv) * _BYTE_SLACK
    step = np.spacing(abs(prepared)) if prepared.dtype.kind == "f" else 1
    return np.asarray(levels / min(options.std) + step)


def iou_slack(boxes: Array) -> float:
    """The square root in the overlap of rotated boxes magnifies rounding near 1."""
    return 5e-4 if boxes.shape[-1] == 5 else 1e-4


def score_slack(scores: Array) -> Array:
    return 1e-6 + 1e-4 * abs(scores)


def box_slack(boxes: Array) -> Array:
    """[..., 1]: rounding follows a box's largest coordinate."""
    return 1e-5 + 3e-5 * abs(boxes).max(-1, keepdims=True, initial=0)


def boxes_agree(a: Array, b: Array) -> Array:
    """For each row."""
    return np.asarray((abs(a - b) <= box_slack(b)).all(-1))


def scores_agree(a: Array, b: Array) -> Array:
    return np.asarray(abs(a - b) <= score_slack(b))


def coordinates_agree(a: Array, b: Array) -> bool:
    """For keypoints and other values that were mapped or copied, not selected."""
    return np.allclose(a, b, 1e-4, 1e-3, equal_nan=True)


def network_slack(values: Array, axis: tuple[int, ...] | None = None) -> Array:
    """How far a network's outputs can move if its sums run in another order.

    That follows the largest value, taken along `axis`.
    """
    share = 1e-2 if values.dtype == np.float16 else 1e-4
    return 1e-6 + share * abs(values).max(axis, where=np.isfinite(values), initial=0)
