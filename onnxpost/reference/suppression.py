"""Selection and suppression in one image, one box at a time."""

import heapq
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxpost.options import Options
from onnxpost.reference.arrays import Array
from onnxpost.reference.overlap import iou
from onnxpost.reference.rotated import rotated_iou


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


def select(boxes: Array, scores: Array, options: Options, levels: Array | None = None) -> Pairs:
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
    if options.top_k is None:
        return found
    return found.at(ranks(found.scores, cap_groups(found, options, levels)) < options.top_k)


def cap_groups(found: Pairs, options: Options, levels: Array | None) -> Array:
    """For each candidate, the group within which `top_k` counts. `levels` has each anchor's."""
    if options.top_k_per == "level" and levels is not None:
        return levels[found.anchors]
    return found.labels * (options.top_k_per == "class")


def ranks(scores: Array, groups: Array) -> Array:
    """Each score's place in its group, 0 for the best. Of equal ones, the first is the better."""
    order = np.lexsort((-scores, groups))
    places = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return places[np.argsort(order)]


@np.errstate(invalid="ignore")
def overlaps_with(pick: int, boxes: Array, found: Pairs, options: Options) -> Array:
    """The IoU of one candidate with each, or 0 where their classes keep them apart."""
    rivals = options.agnostic | (found.labels == found.labels[pick])
    overlaps = np.zeros(len(rivals), np.float32)
    measure = partial(rotated_iou if boxes.shape[1] == 5 else iou, plus_one=options.plus_one)
    own, anchors = boxes[found.anchors[pick], None], found.anchors[rivals]
    if len(anchors) > len(boxes):  # many classes share each box
        overlaps[rivals] = measure(own, boxes)[0, anchors]
    else:
        overlaps[rivals] = measure(own, boxes[anchors])[0]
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
    if options.nms == "matrix":
        return _suppress_by_matrix(boxes, found, options)
    scores, picks, picked_scores = found.scores.copy(), list[int](), []
    while len(picks) < options.max_det and (scores > np.float32(options.score)).any():
        pick = int(scores.argmax())
        picks.append(pick)
        picked_scores.append(scores[pick])
        scores *= weights(overlaps_with(pick, boxes, found, options), options)
        scores[pick] = 0
    return found.at(np.array(picks, int))._replace(scores=np.array(picked_scores, np.float32))


def _suppress_by_matrix(boxes: Array, found: Pairs, options: Options) -> Pairs:
    """Decay each box by the better one that tells most, allowing for how suppressed that is."""
    order = np.argsort(-found.scores, kind="stable")
    ranked, decayed = found.at(order), np.zeros_like(found.scores)
    compensation, best = np.zeros_like(found.scores), [np.float32(0)] * options.max_det
    for place, score in enumerate(ranked.scores):
        if best[0] > score:  # no box from here on can be among the best
            break
        squared = overlaps_with(place, boxes, ranked.at(np.arange(place + 1)), options)[:place] ** 2
        compensation[place] = squared.max(initial=0)
        penalty = (squared - compensation[:place]).max(initial=0)
        decayed[order[place]] = score * np.exp(-penalty / np.float32(options.sigma))
        heapq.heappushpop(best, decayed[order[place]])
    kept = np.argsort(-decayed, kind="stable")[: options.max_det]
    return found._replace(scores=decayed).at(kept[decayed[kept] > np.float32(options.score)])
