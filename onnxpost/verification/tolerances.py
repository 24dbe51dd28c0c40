"""How far float32 rounding can move a result. Anything further is a fault."""

import numpy as np

from onnxpost.reference.arrays import Array

IOU_SLACK = 1e-4
ROTATED_IOU_SLACK = 5e-4  # its square root magnifies rounding near 1


def score_slack(scores: Array) -> Array:
    return 1e-6 + 1e-4 * abs(scores)


def boxes_agree(a: Array, b: Array) -> Array:
    """For each row. Rounding follows a box's largest coordinate."""
    return (abs(a - b) <= 1e-5 + 3e-5 * abs(b).max(-1, keepdims=True, initial=0)).all(-1)


def scores_agree(a: Array, b: Array) -> Array:
    return np.asarray(abs(a - b) <= score_slack(b))
