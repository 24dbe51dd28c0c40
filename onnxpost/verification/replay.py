"""Telling a float32 flip from a fault.

One flip changes all that follows it, so no tolerance on the result can tell. Instead the model's
answer is replayed pick by pick, with an interval for every score that covers the rounding. Each
pick must be one that the rules allow within those intervals.
"""

from typing import NamedTuple

import numpy as np

from onnxpost.options import Options
from onnxpost.reference.arrays import Array
from onnxpost.reference.suppression import Pairs, finite_scores, overlaps_with, weights
from onnxpost.verification.tolerances import IOU_SLACK, boxes_agree, score_slack


class Fault(Exception):
    """A difference that rounding does not explain."""


class Answer(NamedTuple):
    """A model's detections in one image."""

    boxes: Array
    scores: Array
    labels: Array


def replay(answer: Answer, boxes: Array, scores: Array, options: Options, exact: bool) -> Pairs:
    """The candidates that `answer` stands for, with the nearest scores that the rules allow.

    With `exact`, the model has the very `scores` [N, C] that we have, so only overlaps can flip.
    """
    found, sure = _candidates(finite_scores(boxes, scores), options, exact)
    low, high = found.scores.copy(), found.scores.copy()
    threshold = np.float32(options.score)
    picks, allowed = [], []

    def slack() -> Array:
        return score_slack(high) * (not exact or high != found.scores)

    def describe(index: int) -> str:
        return _describe(boxes[found.anchors[index]], low[index], found.labels[index])

    for row, (box, score, label) in enumerate(zip(*answer, strict=True)):
        nearest = high if options.nms == "hard" else score.clip(low, high)
        fits = (found.labels == label) & (abs(score - nearest) <= score_slack(high))
        fits &= (high > 0) & (high + slack() > threshold)
        fits[fits] = boxes_agree(box, boxes[found.anchors[fits]])
        if not (fits.any() and score > threshold):
            raise Fault(f"row {row}, {_describe(box, score, label)}, should not be there")
        distances = abs(boxes[found.anchors[fits]] - box).max(1) + abs(nearest[fits] - score)
        pick = int(np.flatnonzero(fits)[distances.argmin()])
        better = sure & (low - slack() > high[pick] + slack()[pick])
        if exact and high[pick] == found.scores[pick]:
            better[:pick] |= (sure & (low == found.scores) & (low == high[pick]))[:pick]
        if better.any():
            raise Fault(f"row {row} should be {describe(int((low * better).argmax()))}")
        picks.append(pick)
        allowed.append(nearest[pick])
        overlaps = overlaps_with(pick, boxes, found, options)
        low *= weights((overlaps + IOU_SLACK * (overlaps > 0)).clip(0, 1), options)
        high *= weights((overlaps - IOU_SLACK).clip(0, 1), options)
        low[pick] = high[pick] = 0

    missed = sure & (low - slack() > threshold)
    if len(picks) < options.max_det and missed.any():
        raise Fault(f"{describe(int((low * missed).argmax()))} is missing")
    return found.at(np.array(picks, int))._replace(scores=np.array(allowed, np.float32))


def _candidates(scores: Array, options: Options, exact: bool) -> tuple[Pairs, Array]:
    """The pairs that may be candidates, and which of them surely are."""
    slack = np.zeros_like(scores) if exact else score_slack(scores)
    threshold, classes = np.float32(options.score), np.arange(scores.shape[1])
    possible, sure = (scores > 0) & (scores + slack > threshold), scores - slack > threshold
    if not options.multi_label:
        near_best = scores + 2 * slack >= scores.max(1, keepdims=True)
        possible &= classes == scores.argmax(1)[:, None] if exact else near_best
        sure &= possible & (possible.sum(1, keepdims=True) == 1)
    if options.classes is not None:
        possible &= np.isin(classes, options.classes)
    anchors, labels = np.nonzero(possible)
    found, sure, slack = Pairs(anchors, labels, scores[possible]), sure[possible], slack[possible]
    if options.top_k is None or len(sure) <= options.top_k:
        return found, sure
    order = np.argsort(-found.scores, kind="stable")
    inside = np.argsort(order) < options.top_k
    if not exact:
        sure &= found.scores - 2 * slack > found.scores[order[options.top_k]]
        last_sure = np.sort(found.scores[sure | inside])[0]
        inside = found.scores + 2 * slack >= last_sure
    return found.at(inside), sure[inside]


def _describe(box: Array, score: float, label: int) -> str:
    corners = ", ".join(f"{value:.2f}" for value in box)
    return f"class {label} at [{corners}] scoring {score:.5f}"
