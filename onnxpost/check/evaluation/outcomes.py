"""What became of each detection, and AP, precision and recall on any multiset of the images."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation.matching import IOU_THRESHOLDS, Truth, match, ranks
from onnxpost.inference.result import Result
from onnxpost.spec.options import Options

COCO_DETECTIONS = 100  # that COCO counts of each class in an image
# Bit t of `hits` and `excused` is for IoU threshold t. `surplus` is past COCO's 100 of a class.
_RECORD = np.dtype(
    [("score", "f4"), ("label", "i4"), ("hits", "u2"), ("excused", "u2"), ("surplus", "?")]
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
    labels = np.concatenate([each.labels for each in found])
    settings = _owners(found)
    rows = np.flatnonzero(indices[labels] >= 0)
    classes, settings = indices[labels[rows]], settings[rows]
    hits, excused = match(truth, np.concatenate([f.boxes for f in found])[rows], classes, settings)
    records = np.empty(len(rows), _RECORD)
    records["score"] = np.concatenate([each.scores for each in found])[rows]
    records["label"] = labels[rows]
    records["hits"], records["excused"] = hits @ _BITS, excused @ _BITS
    records["surplus"] = ranks(settings * len(indices) + classes) >= COCO_DETECTIONS
    return np.split(records, np.searchsorted(settings, np.arange(1, len(found))))


@dataclass(frozen=True)
class Instances:
    """The image and the class index of each labelled object that is to be found."""

    images: NDArray[np.int64]
    classes: NDArray[np.int64]
    indices: NDArray[np.int64]  # the class index of each of the model's labels, or -1

    @classmethod
    def of(cls, truths: Sequence[Truth], indices: NDArray[np.int64]) -> "Instances":
        classes = [truth.classes[~truth.crowd] for truth in truths]
        return cls(_owners(classes), np.concatenate(classes), indices)

    def count(self, weights: Figures) -> Figures:
        """How many each class has, in one draw."""
        return np.bincount(self.classes, weights[self.images], self.indices.max() + 1).astype(float)


class Outcomes:
    """One setting's records, from each image."""

    def __init__(self, records: Sequence[NDArray[np.void]], objects: Instances) -> None:
        self._records, self._images = np.concatenate(records), _owners(records)
        self.objects, self._classes = objects, objects.indices[self._records["label"]]

    def average_precision(self, weights: Weights) -> Figures:
        """COCO's AP in each draw, over the classes that have objects in it."""
        return class_mean(np.array([*self.class_precisions(weights).values()]))

    def class_precisions(self, weights: Weights) -> dict[int, Figures]:
        """By class index, the AP in each draw. It is NaN where the class has no objects."""
        counted = np.flatnonzero(~self._records["surplus"] & (weights.sum(0)[self._images] > 0))
        order = counted[np.lexsort((-self._records["score"][counted], self._classes[counted]))]
        classes, figures = self._classes[order], {}
        for index in np.unique(self.objects.classes).tolist():
            rows = order[slice(*np.searchsorted(classes, [index, index + 1]))]
            wanted = weights[:, self.objects.images[self.objects.classes == index]].sum(1)
            step = _VALUES_AT_ONCE // (len(_BITS) * len(rows) + 1) + 1
            parts = (slice(start, start + step) for start in range(0, len(weights), step))
            areas = np.concatenate([self._area(rows, weights[at], wanted[at]) for at in parts])
            figures[index] = np.where(wanted > 0, areas, np.nan)
        return figures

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

    def counts(self, weights: Figures, thresholds: Figures, options: Options) -> Figures:
        """Right and all detections above each threshold, in one draw: [2, classes, thresholds].

        A label that has a `class_score` in `options` has passed that already, and always counts.
        """
        exempt = np.isin(self._records["label"], list(dict(options.class_score)))
        scores = np.where(exempt, np.inf, self._records["score"])
        shape = self.objects.indices.max() + 1, len(thresholds) + 1
        cells = self._classes * shape[1] + np.searchsorted(thresholds.astype(np.float32), scores)
        counts = self._count(cells, shape[0] * shape[1], weights[self._images]).reshape(2, *shape)
        return counts[..., :0:-1].cumsum(2)[..., ::-1]

    def rates(self, weights: Weights, options: Options) -> dict[str, Figures]:
        """F1, precision and recall in each draw, at the score thresholds of `options`."""
        thresholds = np.full(len(self.objects.indices), options.score, np.float32)
        for label, score in options.class_score:
            thresholds[label] = score
        passed = self._records["score"] > thresholds[self._records["label"]]
        images = weights.shape[1]
        right, found = self._count(self._images, images, passed) @ weights.T
        return rates(right, found, weights @ np.bincount(self.objects.images, None, images))

    def _count(self, bins: NDArray[np.int64], size: int, weights: NDArray[Any]) -> Figures:
        """In each bin, the detections that are right at IoU 0.5, and all that no crowd excuses."""
        hit, excused = (self._records[name] & _BITS[0] > 0 for name in ("hits", "excused"))
        return np.array([np.bincount(bins, weights * rows, size) for rows in (hit, ~excused)])


def rates(right: Figures, found: Figures, wanted: Figures) -> dict[str, Figures]:
    """From the numbers of right detections, of all detections, and of labelled objects."""
    parts = {"F1": (found + wanted) / 2, "precision": found, "recall": wanted}
    return {name: right / np.maximum(whole, 1) for name, whole in parts.items()}


def class_mean(figures: Figures) -> Figures:
    """Of [classes, draws], over the classes that are in each draw."""
    return np.nansum(figures, 0) / np.maximum(np.isfinite(figures).sum(0), 1)


def _owners(parts: Sequence[Sized]) -> NDArray[np.int64]:
    """For each item of the concatenated parts, the index of its part."""
    return np.repeat(np.arange(len(parts)), [len(part) for part in parts])
