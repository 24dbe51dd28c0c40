"""Selection and suppression in one image, one box at a time."""

from typing import NamedTuple

import numpy as np

from onnxpost.options import Options
from onnxpost.reference.arrays import Array
from onnxpost.reference.overlap import iou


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


def select(boxes: Array, scores: Array, options: Options) -> Pairs:
    """The candidates among boxes [N, 4] and scores [N, C], by anchor and then by class."""
    scores = finite_scores(boxes, scores)
    classes = np.arange(scores.shape[1])
    passes = scores > np.float32(options.score)
    if not options.multi_label:
        passes &= classes == scores.argmax(1)[:, None]
    if options.classes is not None:
        passes &= np.isin(classes, options.classes)
    anchors, labels = np.nonzero(passes)
    found = Pairs(anchors, labels, scores[passes])
    return found.at(np.sort(np.argsort(-found.scores, kind="stable")[: options.top_k]))


def overlaps_with(pick: int, boxes: Array, found: Pairs, options: Options) -> Array:
    """The IoU of one candidate with each, or 0 where their classes keep them apart."""
    rivals = options.agnostic | (found.labels == found.labels[pick])
    overlaps = np.zeros(len(rivals), np.float32)
    own = boxes[found.anchors[pick], None]
    overlaps[rivals] = iou(own, boxes[found.anchors[rivals]], options.plus_one)[0]
    return overlaps


def weights(overlaps: Array, options: Options) -> Array:
    """What a score is multiplied by when a better box overlaps it so much."""
    if options.nms == "soft-gaussian":
        return np.exp(-(overlaps**2) / np.float32(options.sigma))
    if options.nms == "none":
        return np.ones_like(overlaps)
    decayed = 1 - overlaps if options.nms == "soft-linear" else 0
    return np.where(overlaps > np.float32(options.iou), decayed, 1).astype(np.float32)


def suppress(boxes: Array, found: Pairs, options: Options) -> Pairs:
    """Take the best, decay the rest, and repeat while any is above the threshold."""
    scores, picks, picked_scores = found.scores.copy(), list[int](), []
    while len(picks) < options.max_det and (scores > np.float32(options.score)).any():
        pick = int(scores.argmax())
        picks.append(pick)
        picked_scores.append(scores[pick])
        scores *= weights(overlaps_with(pick, boxes, found, options), options)
        scores[pick] = 0
    return found.at(np.array(picks, int))._replace(scores=np.array(picked_scores, np.float32))
