"""Pairing detections with labelled boxes by COCO's rules, for many settings at once.

faster-coco-eval gives only totals, at the cost of a Python object for each detection. A search
needs every detection's outcome, to resample images and to move the score threshold.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation.classes import ClassMap
from onnxpost.check.evaluation.labels import LabelledImage

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_PAIRS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Truth:
    """One image's labelled boxes, of the classes that are measured."""

    boxes: NDArray[np.float64]  # [g, 4], corners
    classes: NDArray[np.int64]  # [g], class indices
    crowd: NDArray[np.bool_]  # [g]

    @classmethod
    def of(cls, image: LabelledImage, classes: ClassMap) -> "Truth":
        index_of = {category: index for index, category in enumerate(classes.categories)}
        objects = [each for each in image.objects if each.category in index_of]
        boxes = np.array([each.box for each in objects], np.float64).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        indices = np.array([index_of[each.category] for each in objects], np.int64)
        return cls(boxes, indices, np.array([each.crowd for each in objects], np.bool_))


def match(
    truth: Truth, boxes: NDArray[Any], classes: NDArray[Any], settings: NDArray[Any]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which detections hit an object, and which are excused by a crowd, each [n, thresholds].

    `settings` [n] ascends, and each setting's detections come best first. In that order, each takes
    the free object of its class that it overlaps most, if their IoU is at least the threshold.
    """
    hits, excused = np.zeros((2, len(boxes), len(IOU_THRESHOLDS)), np.bool_)
    found, objects, overlaps = close_pairs(truth, boxes, classes)
    enough, crowd = overlaps[:, None] >= IOU_THRESHOLDS, truth.crowd[objects]
    np.logical_or.at(excused, found[crowd], enough[crowd])
    found, objects = found[~crowd], objects[~crowd]
    overlaps, enough = overlaps[~crowd], enough[~crowd]

    # Only detections of one setting and class compete, so all the first ones choose together.
    choosers, chooser_of = np.unique(found, return_inverse=True)
    turns = ranks(settings[choosers] * (classes.max(initial=0) + 1) + classes[choosers])[chooser_of]
    # A detection's pairs go from the worst to the best, so it takes the last that is open.
    order = np.lexsort((objects, overlaps, found, turns))
    prizes = settings[found] * len(truth.boxes) + objects  # each setting has its own of each object
    taken = np.zeros((prizes.max(initial=0) + 1, len(IOU_THRESHOLDS)), np.bool_)
    for pairs in np.split(order, np.flatnonzero(np.diff(turns[order])) + 1) if len(order) else ():
        is_open = enough[pairs] & ~taken[prizes[pairs]]
        positions = np.where(is_open, np.arange(len(pairs))[:, None], -1)
        detection_starts = np.flatnonzero(np.diff(found[pairs], prepend=-1))
        best = np.maximum.reduceat(positions, detection_starts)
        rows, thresholds = np.nonzero(best >= 0)
        won = pairs[best[rows, thresholds]]
        taken[prizes[won], thresholds] = hits[found[won], thresholds] = True
    return hits, excused & ~hits


def close_pairs(
    truth: Truth, boxes: NDArray[Any], classes: NDArray[Any] | None
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
    """The detection, object and IoU of each pair at IoU 0.5 or more; of one class, if given.

    Against a crowd, the overlap is a share of the detection alone.
    """
    parts = []
    left, top, right, bottom = truth.boxes.T.astype(np.float32, order="C")
    step = _PAIRS_AT_ONCE // max(len(truth.boxes), 1) + 1
    for start in range(0, max(len(boxes), 1), step):
        part = slice(start, start + step)
        x1, y1, x2, y2 = boxes[part].T[..., None]
        touch = (x1 <= right) & (y1 <= bottom) & (x2 >= left) & (y2 >= top)
        if classes is not None:
            touch &= classes[part, None] == truth.classes
        found, objects = np.divmod(np.flatnonzero(touch), len(truth.boxes))
        a, b = boxes[part].astype(np.float64).T[:, found], truth.boxes.T[:, objects]
        shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod(0)
        own, other = (a[2:] - a[:2]).prod(0), (b[2:] - b[:2]).prod(0)
        union = np.where(truth.crowd[objects], own, own + other - shared)
        overlaps = np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)
        close = overlaps >= IOU_THRESHOLDS[0]
        parts.append((found[close] + start, objects[close], overlaps[close]))
    found, objects, overlaps = map(np.concatenate, zip(*parts, strict=True))
    return found, objects, overlaps


def ranks(groups: NDArray[Any]) -> NDArray[np.int64]:
    """How many earlier items are in the same group."""
    order = np.argsort(groups, kind="stable")
    result = np.empty(len(groups), np.int64)
    result[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return result
