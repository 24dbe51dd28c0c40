"""What became of each detection, and AP, precision and recall on any multiset of the images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onnxpost.evaluation.matching import IOU_THRESHOLDS, Truth, match, ranks
from onnxpost.evaluation.task import COCO_DETECTIONS
from onnxpost.inference.result import Result

# Bit t of `hits` and `excused` is for IoU threshold t. `surplus` is past COCO's 100 of a class.
_RECORD = np.dtype(
    [("score", "f4"), ("class", "i4"), ("hits", "u2"), ("excused", "u2"), ("surplus", "?")]
)
_BITS = (1 << np.arange(len(IOU_THRESHOLDS))).astype(np.uint16)
_RECALLS = np.linspace(0, 1, 101)
_VALUES_AT_ONCE = 250_000

Weights = NDArray[np.float64]  # [draws, images]: how often each image counts in each draw
Figures = NDArray[np.float64]


def judge(
    truth: Truth, found: Sequence[Result], indices: NDArray[np.int64]
) -> list[NDArray[np.void]]:
    """For each setting's detections in one image, a record of each. `indices` maps the labels."""
    classes = indices[np.concatenate([each.labels for each in found])]
    settings = np.repeat(np.arange(len(found)), [len(each) for each in found])
    rows = np.flatnonzero(classes >= 0)
    classes, settings = classes[rows], settings[rows]
    hits, excused = match(truth, np.concatenate([f.boxes for f in found])[rows], classes, settings)
    records = np.empty(len(rows), _RECORD)
    records["score"], records["class"] = np.concatenate([f.scores for f in found])[rows], classes
    records["hits"], records["excused"] = hits @ _BITS, excused @ _BITS
    records["surplus"] = ranks(settings * len(indices) + classes) >= COCO_DETECTIONS
    return np.split(records, np.searchsorted(settings, np.arange(1, len(found))))


@dataclass(frozen=True)
class Objects:
    """The image and the class index of each labelled object that is to be found."""

    images: NDArray[np.int64]
    classes: NDArray[np.int64]

    @classmethod
    def of(cls, truths: Sequence[Truth]) -> "Objects":
        classes = [truth.classes[~truth.crowd] for truth in truths]
        return cls(_owners(classes), np.concatenate(classes))


class Outcomes:
    """One setting's records, from each image."""

    def __init__(self, records: Sequence[NDArray[np.void]], objects: Objects) -> None:
        self._records, self._images = np.concatenate(records), _owners(records)
        self._objects = objects

    def average_precision(self, weights: Weights) -> Figures:
        """COCO's AP in each draw, over the classes that have objects in it."""
        counted = np.flatnonzero(~self._records["surplus"] & (weights.sum(0)[self._images] > 0))
        records = self._records[counted]
        order = counted[np.lexsort((-records["score"], records["class"]))]
        classes = self._records["class"][order]
        total, present = np.zeros((2, len(weights)))
        for index in np.unique(self._objects.classes):
            rows = order[slice(*np.searchsorted(classes, [index, index + 1]))]
            wanted = weights[:, self._objects.images[self._objects.classes == index]].sum(1)
            step = _VALUES_AT_ONCE // (len(_BITS) * len(rows) + 1) + 1
            for start in range(0, len(weights), step):
                draws = slice(start, start + step)
                total[draws] += self._area(rows, weights[draws], wanted[draws])
            present += wanted > 0
        return total / np.maximum(present, 1)

    def _area(self, rows: NDArray[np.int64], weights: Weights, wanted: Figures) -> Figures:
        """One class's AP, from its `rows` best first. Plain misses only add to a running count."""
        hits, excused = self._records["hits"][rows], self._records["excused"][rows]
        counts = weights[:, self._images[rows]]
        notable = np.flatnonzero(hits | excused)
        seen, counts = counts.cumsum(1)[:, None, notable], counts[:, None, notable]
        right, spared = (
            (counts * (bits[notable] & _BITS[:, None] > 0)).cumsum(2) for bits in (hits, excused)
        )
        precision = right / np.maximum(seen - spared, 1)
        best_beyond = np.maximum.accumulate(precision[..., ::-1], 2)[..., ::-1]
        # How many of COCO's 101 recalls are reached: each new one counts the best precision beyond.
        reached = np.searchsorted(_RECALLS, right / np.maximum(wanted, 1)[:, None, None], "right")
        return (best_beyond * np.diff(reached, axis=2, prepend=0)).sum(2).mean(1) / len(_RECALLS)

    def precision_and_recall(
        self, weights: Weights, thresholds: NDArray[np.float64]
    ) -> tuple[Figures, Figures]:
        """At IoU 0.5 over all classes, of the scores above each threshold: [draws, thresholds]."""
        passed = np.searchsorted(thresholds.astype(np.float32), self._records["score"])
        hit, excused = (self._records[name] & _BITS[0] > 0 for name in ("hits", "excused"))

        def above(rows: NDArray[np.bool_]) -> Figures:
            bins, images = passed[rows], self._images[rows]
            counts = [np.bincount(bins, draw[images], len(thresholds) + 1) for draw in weights]
            passing_just = np.array(counts, np.float64)[:, 1:]  # this threshold and no higher one
            return passing_just[:, ::-1].cumsum(1)[:, ::-1]

        right, wanted = above(hit), weights[:, self._objects.images].sum(1, keepdims=True)
        return right / np.maximum(above(~excused), 1), right / np.maximum(wanted, 1)


def _owners(parts: Sequence[NDArray[np.generic]]) -> NDArray[np.int64]:
    return np.repeat(np.arange(len(parts)), [len(part) for part in parts])
