"""The (anchor, class) pairs of one image that compete in suppression."""

from typing import NamedTuple

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.spec.options import Options


class Pairs(NamedTuple):
    """(anchor, class) pairs and their scores."""

    anchors: Array
    labels: Array
    scores: Array

    def at(self, positions: Array) -> "Pairs":
        return Pairs(*(values[positions] for values in self))


def finite_scores(boxes: Array, scores: Array) -> Array:
    """Scores [N, C], with 0 wherever the score or its box is NaN or infinite."""
    return np.where(np.isfinite(scores) & np.isfinite(boxes).all(1, keepdims=True), scores, 0)


def thresholds(options: Options, labels: Array) -> Array:
    """The score threshold of each of `labels`."""
    each = np.full(labels.shape, options.score, np.float32)
    for label, score in options.class_score:
        each[labels == label] = score
    return each


@np.errstate(invalid="ignore", over="ignore")
def shorter_sides(boxes: Array, options: Options) -> Array:
    """[N]: what `min_size` is compared with, for boxes [N, 4 or 5]."""
    return (boxes[:, 2:4] - boxes[:, :2] + int(options.plus_one)).min(1)


def select(
    boxes: Array,
    scores: Array,
    options: Options,
    levels: Array | None = None,
    shown: Array | None = None,
) -> Pairs:
    """The candidates among boxes [N, 4] and scores [N, C], by anchor and then by class.

    `shown` has the boxes as the model reports them, if that is in other coordinates.
    """
    scores = finite_scores(boxes, scores)
    classes = np.arange(scores.shape[1])
    passes = scores > thresholds(options, classes)
    if options.min_size:
        sides = shorter_sides(boxes if shown is None else shown, options)
        passes &= sides[:, None] >= np.float32(options.min_size)
    if not options.multi_label:
        passes &= classes == scores.argmax(1)[:, None]
    if options.classes is not None:
        passes &= np.isin(classes, options.classes)
    anchors, labels = np.nonzero(passes)
    found = Pairs(anchors, labels, scores[passes])
    if options.top_k is None:
        return found
    return found.at(ranks(found.scores, cap_groups(found, options, levels)) < options.top_k)


def cap_groups(found: Pairs, options: Options, levels: Array | None) -> Array:
    """For each candidate, the group within which `top_k` counts. `levels` has each anchor's."""
    if options.top_k_per == "level" and levels is not None:
        return levels[found.anchors]
    return found.labels * (options.top_k_per == "class")


def ranks(scores: Array, groups: Array) -> Array:
    """Each score's rank in its group, 0 for the best. Of equal ones, the first is the better."""
    order = np.lexsort((-scores, groups))
    within = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return within[np.argsort(order)]
