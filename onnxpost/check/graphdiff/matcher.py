"""Pairing two models' detections of one image."""

import numpy as np

from onnxpost.inference.result import Result
from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry.iou import iou

_SAME_OBJECT_IOU = 0.5


def pair_detections(old: Result, new: Result, pixels: float, score: float) -> dict[int, int]:
    """Rows of one class: first the unchanged, then those with the same box, then by overlap."""
    pairs: dict[int, int] = {}
    free = np.ones(len(new), bool)
    # Only boxes whose left sides are near can be pairs, which spares a full table.
    by_left = np.argsort(new.boxes[:, 0], kind="stable")
    lefts, new_lefts = old.boxes[:, 0].astype(float), new.boxes[by_left, 0].astype(float)
    for reach, most in ((pixels, score), (pixels, np.inf), (abs(old.boxes[:, 2] - lefts), None)):
        starts = np.searchsorted(new_lefts, lefts - reach)
        stops = np.searchsorted(new_lefts, lefts + reach, "right")
        for a in np.argsort(-old.scores, kind="stable").tolist():
            others = by_left[starts[a] : stops[a]]
            others = others[free[others] & (new.labels[others] == old.labels[a])]
            if a in pairs or not len(others):
                continue
            if most is None:
                costs = -iou(old.boxes[a : a + 1], new.boxes[others])[0]
                near = -costs >= _SAME_OBJECT_IOU
            else:
                shifts = gap(old.boxes[a], new.boxes[others]).max(1)
                gaps = gap(old.scores[a], new.scores[others])
                costs, near = shifts + gaps, (shifts <= pixels) & (gaps <= most)
            if near.any():
                pairs[a] = b = int(others[near][costs[near].argmin()])
                free[b] = False
    return pairs


def gap(a: Array, b: Array) -> Array:
    """|a - b|, where NaN is infinitely far from all but itself."""
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        gaps = abs(np.subtract(a, b, dtype=float))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))
