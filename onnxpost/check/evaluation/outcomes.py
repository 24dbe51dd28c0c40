"""What became of each detection, and AP, precision and recall on any multiset of the images."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation.truth import IOU_THRESHOLDS, Figures, Indices, Overlaps, Truth
from onnxpost.reference import suppression
from onnxpost.spec.options import Options

Weights = Figures  # [draws, images]: how often each image counts in each draw

_AREAS = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
_RECALLS = np.linspace(0, 1, 101)
_VALUES_AT_ONCE = 250_000


class Outcomes:
    """Pairs the detections of each image with its objects by COCO's rules, at each IoU threshold.

    Objects of another `size` are ignored, and so are detections of another size that hit nothing.
    """

    def __init__(self, images: Sequence[Overlaps], truth: Truth, size: str = "all") -> None:
        found = Overlaps.joined(images)
        self.truth, self._scores, self._labels = truth, found.scores, found.labels
        self._images, self._classes = found.images.astype(int), truth.indices[found.labels]
        rivals = self._images * len(truth.names) + self._classes
        self._ranks = suppression.ranks(rivals)
        self._wanted = ~truth.ignored & _has_size(truth.areas, size)
        rows = found.rows + np.searchsorted(self._images, truth.images[found.objects])

        # The best detection chooses first. It takes the free object that it overlaps most, and an
        # ignored one only if it has no other. Each turn tries one pair of every image and class.
        order = np.lexsort((-found.objects, -found.ious, ~self._wanted[found.objects], rows))
        turns = suppression.ranks(rivals[rows[order]])
        self._hits, paired = np.zeros((2, len(rivals), len(IOU_THRESHOLDS)), bool)
        taken = np.zeros((len(truth.objects), len(IOU_THRESHOLDS)), bool)
        for pairs in np.split(order[np.argsort(turns)], np.bincount(turns).cumsum()):
            row, each = rows[pairs], found.objects[pairs]
            wins = (found.ious[pairs, None] >= IOU_THRESHOLDS) & ~paired[row] & ~taken[each]
            paired[row] |= wins
            taken[each] |= wins & ~truth.crowd[each, None]
            self._hits[row] |= wins & self._wanted[each, None]
        self._excused = ~self._hits & (paired | ~_has_size(found.areas, size)[:, None])

    def objects(self, weights: Figures) -> Figures:
        """How many objects of each class are to be found, in one draw."""
        counts = weights[self.truth.images] * self._wanted
        return np.bincount(self.truth.classes, counts, len(self.truth.names)).astype(float)

    def recalls(self, limit: int) -> Figures:
        """COCO's AR of each class that has objects, with so many detections of it in an image."""
        wanted = np.bincount(self.truth.classes, self._wanted, len(self.truth.names))
        right = np.bincount(self._classes, self._hits.mean(1) * (self._ranks < limit), len(wanted))
        return right[wanted > 0] / wanted[wanted > 0]

    def average_precision(self, weights: Weights) -> Figures:
        """COCO's AP in each draw, over the classes that have objects in it."""
        return class_mean([curves.mean((1, 2)) for _, curves in self.curves(weights)])

    def curves(self, weights: Weights) -> Iterator[tuple[int, Figures]]:
        """Each class that has objects, and its precisions [draws, IoU thresholds, 101 recalls].

        They are NaN in a draw that has none of its objects.
        """
        truth, is_drawn = self.truth, weights.sum(0)[self._images] > 0
        counted = np.flatnonzero(is_drawn & (self._ranks < truth.limits[-1]))
        order = counted[np.lexsort((-self._scores[counted], self._classes[counted]))]
        sizes = np.bincount(self._classes[order], minlength=len(truth.names))
        by_class = np.split(order, sizes.cumsum())
        for index in np.unique(truth.classes[self._wanted]).tolist():
            rows, holders = by_class[index], truth.images[self._wanted & (truth.classes == index)]
            step = _VALUES_AT_ONCE // (len(IOU_THRESHOLDS) * len(rows) + 1) + 1
            parts = np.split(weights, range(step, len(weights), step))
            yield index, np.concatenate([self._curves(rows, holders, part) for part in parts])

    def _curves(self, rows: Indices, holders: Indices, weights: Weights) -> Figures:
        """Of one class, from its `rows` best first and the image of each of its objects."""
        hits, excused, wanted = self._hits[rows], self._excused[rows], weights[:, holders].sum(1)
        counts = weights[:, self._images[rows]]
        notable = np.flatnonzero((hits | excused).any(1))  # a plain miss only adds to `seen`
        seen, counts = counts.cumsum(1)[:, None, notable], counts[:, None, notable]
        right, spared = ((counts * each[notable].T).cumsum(2) for each in (hits, excused))
        precision = np.zeros((*right.shape[:2], len(notable) + 1))  # 0 for what is never reached
        precision[..., :-1] = right / np.maximum(seen - spared, 1)
        best_beyond = np.maximum.accumulate(precision[..., ::-1], 2)[..., ::-1]
        # Each recall takes the best precision at or beyond the detection that first reaches it.
        reached = np.searchsorted(_RECALLS, right / np.maximum(wanted, 1)[:, None, None], "right")
        steps = np.diff(reached, axis=2, prepend=0, append=len(_RECALLS))
        curves = np.repeat(best_beyond, steps.ravel()).reshape(len(weights), -1, len(_RECALLS))
        return np.where(wanted[:, None, None] > 0, curves, np.nan)

    def counts(self, weights: Figures, thresholds: Figures, options: Options) -> Figures:
        """Right and all detections above each threshold, in one draw: [2, classes, thresholds].

        A label that has a `class_score` in `options` has passed that already, and always counts.
        """
        exempt = np.isin(self._labels, list(dict(options.class_score)))
        scores = np.where(exempt, np.inf, self._scores)
        shape = len(self.truth.names), len(thresholds) + 1
        cells = self._classes * shape[1] + np.searchsorted(thresholds.astype(np.float32), scores)
        counts = self._count(cells, shape[0] * shape[1], weights[self._images]).reshape(2, *shape)
        return counts[..., :0:-1].cumsum(2)[..., ::-1]

    def rates(self, weights: Weights, options: Options) -> dict[str, Figures]:
        """F1, precision and recall in each draw, at the score thresholds of `options`."""
        thresholds = suppression.thresholds(options, np.arange(len(self.truth.indices)))
        passed, images = self._scores > thresholds[self._labels], weights.shape[1]
        right, found = self._count(self._images, images, passed) @ weights.T
        return rates(right, found, weights @ np.bincount(self.truth.images, self._wanted, images))

    def _count(self, bins: Indices, size: int, weights: NDArray[Any]) -> Figures:
        """In each bin, the detections that are right at IoU 0.5, and all that are not excused."""
        kinds = self._hits[:, 0], ~self._excused[:, 0]
        return np.array([np.bincount(bins, weights * rows, size) for rows in kinds])


def rates(right: Figures, found: Figures, wanted: Figures) -> dict[str, Figures]:
    """From the numbers of right detections, of all detections, and of labelled objects."""
    parts = {"F1": (found + wanted) / 2, "precision": found, "recall": wanted}
    return {name: right / np.maximum(whole, 1) for name, whole in parts.items()}


def class_mean(figures: Sequence[Figures]) -> Figures:
    """Of each class's figure in each draw, over the classes that are in that draw."""
    return np.nansum(figures, 0) / np.maximum(np.isfinite(figures).sum(0), 1)


def _has_size(areas: NDArray[Any], size: str) -> NDArray[np.bool_]:
    return (_AREAS[size][0] <= areas) & (areas <= _AREAS[size][1])
