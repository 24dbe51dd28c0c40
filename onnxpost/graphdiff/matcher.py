"""Pairing two models' detections of one image."""

from collections.abc import Callable

import numpy as np

from onnxpost.inference.result import Result
from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry.iou import iou

_SAME_OBJECT_IOU = 0.5


class Matcher:
    """Pairs of one class: first the unchanged, then those in the same place, then by overlap."""

    def __init__(self, old: Result, new: Result, pixels: float, score: float) -> None:
        self.pairs: dict[int, int] = {}
        self._old, self._new, self._pixels, self._score = old, new, pixels, score
        self._free = np.ones(len(new), bool)
        # Only boxes whose left sides are near can be pairs, which spares a full table.
        self._by_left = np.argsort(new.boxes[:, 0], kind="stable")
        self._lefts = new.boxes[self._by_left, 0].astype(float)
        close = np.full(len(old), pixels)
        self._match(close, lambda a, others: self._distances(a, others, score))
        self._match(close, lambda a, others: self._distances(a, others, np.inf))
        self._match(abs(old.boxes[:, 2] - old.boxes[:, 0]), self._overlap_costs)

    def _match(self, reach: Array, costs_of: Callable[[int, Array], Array]) -> None:
        lefts = self._old.boxes[:, 0].astype(float)
        starts = np.searchsorted(self._lefts, lefts - reach)
        stops = np.searchsorted(self._lefts, lefts + reach, "right")
        for a in np.argsort(-self._old.scores, kind="stable").tolist():
            if a in self.pairs:
                continue
            others = self._by_left[starts[a] : stops[a]]
            others = others[self._free[others] & (self._new.labels[others] == self._old.labels[a])]
            if len(others) and (costs := costs_of(a, others)).min() < np.inf:
                self.pairs[a] = b = int(others[costs.argmin()])
                self._free[b] = False

    def _distances(self, a: int, others: Array, score: float) -> Array:
        shifts = gap(self._old.boxes[a], self._new.boxes[others]).max(1)
        gaps = gap(self._old.scores[a], self._new.scores[others])
        return np.where((shifts <= self._pixels) & (gaps <= score), shifts + gaps, np.inf)

    def _overlap_costs(self, a: int, others: Array) -> Array:
        overlaps = iou(self._old.boxes[a : a + 1], self._new.boxes[others])[0]
        return np.where(overlaps >= _SAME_OBJECT_IOU, -overlaps, np.inf)


def gap(a: Array, b: Array) -> Array:
    """|a - b|, where NaN is infinitely far from all but itself."""
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        gaps = abs(np.subtract(a, b, dtype=float))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))
