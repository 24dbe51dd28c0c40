"""Telling a rounding difference from a fault.

A score or an IoU that rounds to the other side of a threshold changes every later pick, so no
tolerance on the result can tell the two apart. Instead the model's answer is replayed pick by
pick, with an interval for each score that covers the rounding. Each pick must be one that the
rules allow within those intervals.
"""

from typing import NamedTuple

import numpy as np

from onnxpost.check.verification.report import Fault
from onnxpost.check.verification.tolerances import box_slack, boxes_agree, iou_slack, score_slack
from onnxpost.model.runtime import Tensors
from onnxpost.reference import suppression
from onnxpost.reference.arrays import Array
from onnxpost.reference.suppression import Pairs
from onnxpost.spec.options import Options


class Decoded(NamedTuple):
    """What the reference decoded in one image."""

    boxes: Array  # [N, 4 or 5], between which overlaps are measured
    scores: Array  # [N, C]
    shown: Array  # the boxes as the model reports them
    levels: Array | None = None  # [N], for a cap that counts by level


def replay(answer: Tensors, decoded: Decoded, options: Options, exact: bool) -> Pairs:
    """The candidates that `answer` stands for, with the nearest scores that the rules allow.

    With `exact`, the model has the very scores that we have, so only overlaps are rounded.
    """
    boxes = decoded.shown
    found, sure = _candidates(decoded, options, exact)
    low, high = found.scores.copy(), found.scores.copy()
    if options.nms_kind.algorithm == "matrix":
        worst = answer["scores"][-1] if len(answer["scores"]) == options.max_det else 0
        contend = found.scores + score_slack(found.scores) >= worst
        found, sure = found.at(contend), sure[contend]
        low, high = _matrix_intervals(decoded.boxes, found, sure, options, exact)
    threshold = suppression.thresholds(options, found.labels)
    picks, allowed = [], []

    def slack() -> Array:
        return score_slack(high) * (not exact or high != found.scores)

    def candidate(index: int) -> str:
        return describe(boxes[found.anchors[index]], low[index], found.labels[index])

    rows = zip(answer["boxes"], answer["scores"], answer["labels"], strict=True)
    for row, (box, score, label) in enumerate(rows):
        nearest = high if options.nms_kind.is_hard else score.clip(low, high)
        fits = (found.labels == label) & (abs(score - nearest) <= score_slack(high))
        fits &= (high > 0) & (high + slack() > threshold) & (score > threshold)
        fits[fits] = boxes_agree(box, boxes[found.anchors[fits]])
        if not fits.any():
            raise Fault(f"row {row}, {describe(box, score, label)}, should not be there")
        distances = abs(boxes[found.anchors[fits]] - box).max(1) + abs(nearest[fits] - score)
        pick = int(np.flatnonzero(fits)[distances.argmin()])
        alive = sure & (low - slack() > threshold)
        better = alive & (low - slack() > high[pick] + slack()[pick])
        if exact and high[pick] == found.scores[pick]:
            better[:pick] |= (alive & (low == found.scores) & (low == high[pick]))[:pick]
        if better.any():
            raise Fault(f"row {row} should be {candidate(int((low * better).argmax()))}")
        picks.append(pick)
        allowed.append(nearest[pick])
        if options.nms_kind.algorithm != "matrix":
            least, most = _overlap_interval(pick, decoded.boxes, found, options)
            low *= suppression.weights(most, options)
            high *= suppression.weights(least, options)
        low[pick] = high[pick] = 0

    missed = sure & (low - slack() > threshold)
    if len(picks) < options.max_det and missed.any():
        raise Fault(f"{candidate(int((low * missed).argmax()))} is missing")
    return found.at(np.array(picks, int))._replace(scores=np.array(allowed, np.float32))


def _overlap_interval(
    pick: int, boxes: Array, found: Pairs, options: Options
) -> tuple[Array, Array]:
    overlaps = suppression.overlaps_with(pick, boxes, found, options)
    slack = iou_slack(boxes) * (overlaps > 0)
    return (overlaps - slack).clip(0, 1), (overlaps + slack).clip(0, 1)


def _matrix_intervals(
    boxes: Array, found: Pairs, sure: Array, options: Options, exact: bool
) -> tuple[Array, Array]:
    """The least and the most that each score can be after Matrix NMS. Near-ties go either way."""
    scores, places = found.scores, np.arange(len(sure))
    slack = 2 * score_slack(scores)

    def squared_with_better(own: int) -> Array:
        """[2, m]: IoU² with those that are surely better, and with those that may be."""
        surely = maybe = (scores > scores[own]) | ((scores == scores[own]) & (places < own))
        if not exact:
            surely, maybe = scores > scores[own] + slack, scores > scores[own] - slack
        least, most = _overlap_interval(own, boxes, found, options)
        return np.stack([least * (surely & sure), most * (maybe & (places != own))]) ** 2

    each = range(len(scores))
    compensation = np.reshape([squared_with_better(own).max(1) for own in each], (-1, 2)).T
    penalties = [(squared_with_better(own) - compensation[::-1]).max(1).clip(0) for own in each]
    high, low = (scores * np.exp(-np.reshape(penalties, (-1, 2)).T / options.sigma)).astype("f")
    return low, high


def _candidates(decoded: Decoded, options: Options, exact: bool) -> tuple[Pairs, Array]:
    """The pairs that may be candidates, and which of them surely are."""
    scores = suppression.finite_scores(decoded.boxes, decoded.scores)
    slack = np.zeros_like(scores) if exact else score_slack(scores)
    classes = np.arange(scores.shape[1])
    threshold = suppression.thresholds(options, classes)
    possible, sure = (scores > 0) & (scores + slack > threshold), scores - slack > threshold
    if not options.multi_label:
        near_best = scores + 2 * slack >= scores.max(1, keepdims=True)
        best = classes == scores.argmax(1)[:, None] if exact else near_best
        possible &= best
        sure &= best & (best.sum(1, keepdims=True) == 1)
    if options.min_size:
        spare = suppression.shorter_sides(decoded.shown, options)[:, None] - options.min_size
        possible &= spare >= -2 * box_slack(decoded.shown)
        sure &= spare > 2 * box_slack(decoded.shown)
    if options.classes is not None:
        possible &= np.isin(classes, options.classes)
    anchors, labels = np.nonzero(possible)
    found, sure, slack = Pairs(anchors, labels, scores[possible]), sure[possible], slack[possible]
    if options.top_k is None or len(sure) <= options.top_k:
        return found, sure
    groups = suppression.cap_groups(found, options, decoded.levels)
    inside = suppression.ranks(groups, -found.scores) < options.top_k
    for group in () if exact else np.unique(groups[~inside]):
        own = groups == group
        last_in, first_out = found.scores[own & inside].min(), found.scores[own & ~inside].max()
        doubtful = np.count_nonzero(own & inside & ~sure)  # each may leave its place to another
        if doubtful:
            last_in = np.sort(found.scores[own & ~inside])[-doubtful:][0]
        sure[own] &= (found.scores - 2 * slack > first_out)[own]
        inside[own] = (found.scores + 2 * slack >= last_in)[own]
    return found.at(inside), sure[inside]


def describe(box: Array, score: float, label: int) -> str:
    corners = ", ".join(f"{value:.2f}" for value in box)
    return f"class {label} at [{corners}] scoring {score:.5f}"
