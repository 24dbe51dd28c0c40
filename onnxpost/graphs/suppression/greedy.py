"""The one rule behind hard NMS and Soft-NMS, which settles many boxes in each round.

Scores only fall. So a live box that beats every live box that it interacts with has its final score
already, and is settled. The settled boxes then decay the rest. The result is that of the paper's
one-at-a-time algorithm, and with weights of 0 it is that of hard NMS.
"""

from collections.abc import Callable

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.suppression.candidates import NmsParams
from onnxpost.spec.conventions import TINY

# It stands for the logarithm of 0: its product with 0 is not NaN.
_LOG_OF_ZERO = -1000


def log_weights(overlaps: Value, params: NmsParams) -> Value:
    """The logarithm of the factor by which a box's score falls, given its IoU with a better box."""
    return WEIGHTINGS[params.options.nms_kind.weighting](overlaps, params).named("log_weights")


def reach(params: NmsParams) -> Value:
    """The IoU above which two boxes interact."""
    return params.iou if params.options.nms_kind.parameter == "iou" else params.iou.like(0)


def unbeaten(own: Value, scores: Value, interacts: Value, is_earlier: Value) -> Value:
    """Which of some boxes, whose scores are `own` [..., p], are settled, as 0 or 1.

    `scores` [..., m] are those of all live boxes. `interacts` and `is_earlier` [..., p, m] are 0 or
    1. Of two boxes with equal scores, the earlier is the better.
    """
    rivals = interacts * (scores[..., None, :] if scores.rank > 1 else scores)
    best, best_earlier = ops.reduce_max(rivals, -1), ops.reduce_max(rivals * is_earlier, -1)
    return (~(own < best) & (own > best_earlier)).astype(np.float32).named("settled")


def weights(logs: Value, params: NmsParams) -> Value:
    """The factors with these logarithms."""
    if params.options.nms_kind.parameter == "sigma":
        return ops.exp(logs).named("weights")
    return ops.relu(ops.exp(logs) - TINY).named("weights")  # some runtimes' Exp never reaches 0


def decayed(scores: Value, settled: Value, logs: Value, params: NmsParams) -> Value:
    """`scores` [..., m] once the `settled` [..., p] have decayed them by `logs` [..., p, m]."""
    sums = (settled[..., None, :] @ logs).squeeze(-2)
    return (scores * weights(sums, params)).named("decayed")


def exceeds_iou(overlaps: Value, params: NmsParams) -> Value:
    return (overlaps > params.iou).astype(np.float32)


WEIGHTINGS: dict[str, Callable[[Value, NmsParams], Value]] = {
    "hard": lambda iou, params: exceeds_iou(iou, params) * _LOG_OF_ZERO,
    "linear": lambda iou, params: ops.maximum(
        ops.log(ops.relu(1 - exceeds_iou(iou, params) * iou)), _LOG_OF_ZERO
    ),
    "gaussian": lambda iou, params: iou * iou / -params.sigma,
}
