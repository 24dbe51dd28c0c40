"""Selecting the candidates of one image, and each kind of NMS, one box at a time."""

import heapq
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry import iou, rotated_iou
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
    return found.at(ranks(cap_groups(found, options, levels), -found.scores) < options.top_k)


def cap_groups(found: Pairs, options: Options, levels: Array | None) -> Array:
    """For each candidate, the group within which `top_k` counts. `levels` has each anchor's."""
    if options.top_k_per == "level" and levels is not None:
        return levels[found.anchors]
    return found.labels * (options.top_k_per == "class")


def ranks(groups: Array, *keys: Array) -> Array:
    """How many items of its group come before each: by ascending key, and then as they stand."""
    order, result = np.lexsort((*keys, groups)), np.empty(len(groups), np.int64)
    result[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return result


@np.errstate(invalid="ignore")
def overlaps_with(pick: int, boxes: Array, found: Pairs, options: Options) -> Array:
    """The IoU of one candidate with each, or 0 where their classes keep them apart."""
    compared = options.agnostic | (found.labels == found.labels[pick])
    overlaps = np.zeros(len(compared), np.float32)
    measure = partial(rotated_iou if boxes.shape[1] == 5 else iou, plus_one=options.plus_one)
    own, anchors = boxes[found.anchors[pick], None], found.anchors[compared]
    if len(anchors) > len(boxes):  # many classes share each box
        overlaps[compared] = measure(own, boxes)[0, anchors]
    else:
        overlaps[compared] = measure(own, boxes[anchors])[0]
    return overlaps


def weights(overlaps: Array, options: Options) -> Array:
    if options.nms_kind.algorithm == "none":
        return np.ones_like(overlaps)
    return WEIGHTINGS[options.nms_kind.weighting](overlaps, options).astype(np.float32)


WEIGHTINGS: dict[str, Callable[[Array, Options], Array]] = {
    "hard": lambda iou, options: np.where(iou > np.float32(options.iou), 0, 1),
    "linear": lambda iou, options: np.where(iou > np.float32(options.iou), 1 - iou, 1),
    "gaussian": lambda iou, options: np.exp(-(iou**2) / np.float32(options.sigma)),
}


def suppress(boxes: Array, found: Pairs, options: Options) -> Pairs:
    """The detections of one image, best first."""
    algorithm = _matrix_nms if options.nms_kind.algorithm == "matrix" else _greedy_nms
    return algorithm(boxes, found, options)


def _greedy_nms(boxes: Array, found: Pairs, options: Options) -> Pairs:
    """Take the best, decay the rest, and repeat while any is above its threshold."""
    scores, picks, picked_scores = found.scores.copy(), list[int](), []
    limits = thresholds(options, found.labels)
    while len(picks) < options.max_det and scores.any():
        pick = int(scores.argmax())
        picks.append(pick)
        picked_scores.append(scores[pick])
        scores *= weights(overlaps_with(pick, boxes, found, options), options)
        scores[pick] = 0
        scores[scores <= limits] = 0
    return found.at(np.array(picks, int))._replace(scores=np.array(picked_scores, np.float32))


def _matrix_nms(boxes: Array, found: Pairs, options: Options) -> Pairs:
    """Decay each box by its least weight over the better boxes, less their own overlaps."""
    order = np.argsort(-found.scores, kind="stable")
    ranked, decayed = found.at(order), np.zeros_like(found.scores)
    compensation, best = np.zeros_like(found.scores), [np.float32(0)] * options.max_det
    limits = thresholds(options, ranked.labels)
    for rank, score in enumerate(ranked.scores):
        if best[0] > score:  # no box from here on can be among the best
            break
        squared = overlaps_with(rank, boxes, ranked.at(np.arange(rank + 1)), options)[:rank] ** 2
        compensation[rank] = squared.max(initial=0)
        penalty = (squared - compensation[:rank]).max(initial=0)
        if (final := score * np.exp(-penalty / np.float32(options.sigma))) > limits[rank]:
            decayed[order[rank]] = final
            heapq.heappushpop(best, final)
    kept = np.argsort(-decayed, kind="stable")[: options.max_det]
    return found._replace(scores=decayed).at(kept[decayed[kept] > 0])
