"""Arrangements of objects that each expose one kind of fault. A detector finds none in noise."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.detections import detect
from onnxpost.spec.options import Options

# Ten times what rounding explains, so that a threshold which is off by more is caught.
_STEP = 2e-3
_EITHER_SIDE = (("above", _STEP), ("below", -_STEP))
_MOST_OBJECTS = 2000


class Objects(NamedTuple):
    boxes: Array  # [n, 4], corners
    scores: Array  # [n, C]


def synthetic_cases(
    options: Options, num_classes: int, size: tuple[int, int], exact: bool = False
) -> dict[str, Objects]:
    """Objects by the name of what they test, on a canvas of (height, width).

    With `exact`, no rounding comes between a synthetic score and the threshold.
    """
    cases = _Cases(options, num_classes, size)
    return {
        "a crowd": cases.crowd(),
        "no objects": cases.objects(np.zeros((0, 4)), [], []),
        "scores around the threshold": cases.around_score(exact),
        "equal classes": cases.equal_classes(),
        **dict(cases.around_iou()),
        **dict(cases.around_decayed_score()),
        "objects across the edges": cases.across_edges(),
        "more objects than the cap": cases.overflow(),
    }


class _Cases:
    def __init__(self, options: Options, num_classes: int, size: tuple[int, int]) -> None:
        self.options, self.num_classes = options, num_classes
        self.canvas = np.array(size[::-1], float)
        self.reported = np.array(options.classes or range(num_classes))
        self.rng = np.random.default_rng(0)

    def objects(
        self, boxes: Array, scores: Array | list[float], labels: Array | list[int]
    ) -> Objects:
        table = np.zeros((len(boxes), self.num_classes))
        table[np.arange(len(boxes)), np.asarray(labels, int)] = scores
        return Objects(boxes, table)

    def passing(self, share: Array) -> Array:
        """Scores from the threshold (0) to 1 (1)."""
        return self.options.score + (1 - self.options.score) * share

    def apart(self, count: int) -> Array:
        """Boxes that do not touch, wider than they are high."""
        side = int(np.ceil(np.sqrt(count)))
        cells = np.stack(np.divmod(np.arange(count), side), 1)
        in_cells = np.hstack([cells + 0.1, cells + np.array([0.8, 0.6])])
        return in_cells * np.tile(self.canvas / side, 2)

    def crowd(self, clusters: int = 8, members: int = 10) -> Objects:
        """Overlapping clusters, with second labels and equal scores."""
        rng, count = self.rng, clusters * members
        centres = np.tile(rng.uniform(0.25, 0.75, (clusters, 2)), (members, 1))
        sizes = np.tile(rng.uniform(0.08, 0.3, (clusters, 2)), (members, 1))
        centres += sizes * rng.normal(0, 0.12, (count, 2))
        sizes *= rng.uniform(0.85, 1.15, (count, 2))
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2]) * np.tile(self.canvas, 2)
        few = np.array([self.reported[0], self.reported[-1], 0, self.num_classes - 1])
        labels = np.tile(np.resize(few, clusters), members)
        crowd = self.objects(boxes, self.passing(rng.integers(1, 40, count) / 41), labels)
        second = self.passing(rng.uniform(0.01, 0.9, count)) * (rng.random(count) < 0.3)
        seconds = self.objects(boxes, second, rng.choice(few, count))
        return Objects(boxes, np.maximum(crowd.scores, seconds.scores))

    def around_score(self, exact: bool) -> Objects:
        threshold = self.options.score
        step = max(threshold * _STEP, 1e-5)
        scores = [min(threshold + step, 1), max(threshold - step, 0), threshold / 2]
        if exact:
            scores.append(threshold)
        return self.objects(self.apart(len(scores)), scores, [self.reported[0]] * len(scores))

    def equal_classes(self) -> Objects:
        scores = np.zeros((1, self.num_classes))
        scores[0, [self.reported[0], -1]] = self.passing(np.array(0.2))
        return Objects(self.apart(1), scores)

    def pair(self, overlap: float, scores: Array | list[float]) -> Objects:
        """Two boxes of one class, small enough to show the +1 convention, yet around some cells."""
        corner = self.canvas / 10
        first = np.r_[corner, corner + np.minimum(self.canvas / 2, (38, 26))]
        width = first[2] - first[0] + self.options.plus_one
        second = first + np.array([1, 0, 1, 0]) * width * (1 - overlap) / (1 + overlap)
        return self.objects(np.stack([first, second]), scores, [self.reported[-1]] * 2)

    def around_iou(self) -> Iterator[tuple[str, Objects]]:
        for name, step in _EITHER_SIDE:
            overlap = np.clip(self.options.iou + step, 0, 1)
            pair = self.pair(overlap, self.passing(np.array([0.98, 0.95])))
            yield f"an overlap just {name} the IoU threshold", pair

    def around_decayed_score(self) -> Iterator[tuple[str, Objects]]:
        """Left out where no score is high enough to decay only as far as the threshold."""
        options = self.options
        if options.nms_kind.parameter is None:
            return
        overlap = min(0.5, (options.sigma / 10) ** 0.5)
        if options.nms_kind.parameter == "iou":
            overlap = min(options.iou + 10 * _STEP, 1)
        # Two boxes of score 1 show the weight at that overlap.
        alone = options.replace(score=0, max_det=2, classes=None, top_k=None)
        boxes, scores = self.pair(overlap, [1, 1])
        weight = detect(boxes[None], scores[None], alone)["scores"][0, 1]
        for name, step in _EITHER_SIDE:
            if 0 < (decayed := options.score * (1 + step)) < 0.98 * weight:
                pair = self.pair(overlap, [0.99, decayed / weight])
                yield f"a score that decays to just {name} the threshold", pair

    def across_edges(self) -> Objects:
        boxes = np.array([[-0.03, -0.02, 0.1, 0.1], [0.9, 0.9, 1.02, 1.03]])
        scores = self.passing(np.array([0.7, 0.6]))
        return self.objects(boxes * np.tile(self.canvas, 2), scores, [self.reported[0]] * 2)

    def overflow(self) -> Objects:
        count = min(max(self.options.max_det, self.options.top_k or 0) + 20, _MOST_OBJECTS)
        scores = self.passing(self.rng.permutation(count) / count * 0.9 + 0.05)
        return self.objects(self.apart(count), scores, np.resize(self.reported, count))
