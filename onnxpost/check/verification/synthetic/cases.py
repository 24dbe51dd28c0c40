"""Arrangements of objects that each expose one kind of fault. A detector finds none in noise."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.detections import detect
from onnxpost.reference.frames.preprocess import Placement
from onnxpost.reference.suppression import thresholds
from onnxpost.spec.options import Options

# Ten times what rounding explains, so that a threshold which is off by more is caught.
_STEP = 2e-3
_EITHER_SIDE = (("above", _STEP), ("below", -_STEP))
_MOST_OBJECTS = 2000
_CLASSES_IN_A_CASE = 20


class Objects(NamedTuple):
    boxes: Array  # [n, 4], corners
    scores: Array  # [n, C]


def synthetic_cases(
    options: Options,
    num_classes: int,
    size: tuple[int, int],
    exact: bool = False,
    placement: Placement | None = None,
) -> dict[str, Objects]:
    """Objects by the name of what they test, on a canvas of (height, width).

    With `exact`, no rounding comes between a synthetic score and the threshold. `placement`
    says where the frame lies on the canvas, if the model answers in a frame's pixels.
    """
    if placement is None or not options.min_size:
        placement = Placement(size, size, size, (0, 0))
    cases = _Cases(options, num_classes, placement)
    in_frame = {
        "a crowd": cases.crowd(),
        "no objects": cases.objects(np.zeros((0, 4)), [], []),
        **dict(cases.around_score(exact)),
        "equal classes": cases.equal_classes(),
        **dict(cases.around_iou()),
        **dict(cases.around_decayed_score()),
        **dict(cases.around_edges()),
        **dict(cases.around_caps()),
    }
    offset = np.tile(placement.corner[::-1], 2)
    return {name: each._replace(boxes=each.boxes + offset) for name, each in in_frame.items()}


class _Cases:
    def __init__(self, options: Options, num_classes: int, placement: Placement) -> None:
        self.options, self.num_classes = options, num_classes
        self.canvas = np.array(placement.size[::-1], float)
        # The width and the height, on the canvas, of a box that just reaches `min_size`.
        least = max(options.min_size - options.plus_one, 0)
        self.least = least * self.canvas / placement.frame[::-1]
        self.reported = np.array(options.classes or range(num_classes))
        self.thresholds = thresholds(options, np.arange(num_classes))
        self.own = np.intersect1d(self.reported, list(dict(options.class_score))).astype(int)
        self.paired = np.r_[self.reported, self.own][-1]  # one with its own threshold, if any
        self.rng = np.random.default_rng(0)

    def objects(
        self, boxes: Array, scores: Array | list[float], labels: Array | list[int]
    ) -> Objects:
        table = np.zeros((len(boxes), self.num_classes))
        table[np.arange(len(boxes)), np.asarray(labels, int)] = scores
        return Objects(boxes, table)

    def passing(self, boxes: Array, shares: Array | list[float], labels: Array | int) -> Objects:
        """Objects that score from their threshold (share 0) to 1 (share 1)."""
        labels = np.broadcast_to(labels, len(boxes))
        floor = self.thresholds[labels]
        return self.objects(boxes, floor + (1 - floor) * np.asarray(shares), labels)

    def large_enough(self, boxes: Array) -> Array:
        """The boxes, grown where `min_size` would drop them."""
        return np.hstack([boxes[:, :2], np.maximum(boxes[:, 2:], boxes[:, :2] + self.least * 1.1)])

    def apart(self, count: int) -> Array:
        """Boxes that do not touch, wider than they are high."""
        side = int(np.ceil(np.sqrt(count)))
        cells = np.stack(np.divmod(np.arange(count), side), 1)
        in_cells = np.hstack([cells + 0.1, cells + np.array([0.8, 0.6])])
        return self.large_enough(in_cells * np.tile(self.canvas / side, 2))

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
        crowd = self.passing(boxes, rng.integers(1, 40, count) / 41, labels)
        shares, has_second = rng.uniform(0.01, 0.9, count), rng.random((count, 1)) < 0.3
        seconds = self.passing(boxes, shares, rng.choice(few, count)).scores * has_second
        return Objects(self.large_enough(boxes), np.maximum(crowd.scores, seconds))

    def around_score(self, exact: bool) -> Iterator[tuple[str, Objects]]:
        """For the common threshold, and for each class that has its own."""
        common = np.setdiff1d(self.reported, self.own)
        groups = {"scores around the threshold": np.r_[common[:1], common[1:][-1:]]}
        room = min(self.options.max_det, self.options.top_k or _MOST_OBJECTS) // 2
        length = np.clip(room, 1, _CLASSES_IN_A_CASE)
        for labels in np.split(self.own, range(length, len(self.own), length)):
            groups[f"scores around the thresholds of the classes {labels.tolist()}"] = labels
        for name, labels in groups.items():
            threshold = self.thresholds[labels]
            step = np.maximum(threshold * _STEP, 1e-5)
            near = [threshold + step, threshold - step, threshold / 2]
            if exact:
                near.append(threshold)
            if len(scores := np.concatenate(near).clip(0, 1)):
                boxes = self.apart(len(scores))
                yield name, self.objects(boxes, scores, np.tile(labels, len(near)))

    def around_edges(self) -> Iterator[tuple[str, Objects]]:
        shares = np.array([[-0.03, -0.02, 0.1, 0.1], [0.9, 0.9, 1.02, 1.03]])
        boxes = shares * np.tile(self.canvas, 2)
        yield "objects across the edges", self.passing(boxes, [0.7, 0.6], self.reported[0])
        # A box that is too small scores higher, so it shows if it is dropped too late.
        for axis, side in enumerate(("width", "height")) if self.options.min_size else ():
            boxes = self.large_enough(np.tile(self.canvas, (3, 2)) * [0.1, 0.1, 0.6, 0.6])
            step = max(self.least[axis] * _STEP, 3e-4 * self.canvas.max())
            boxes[:, axis + 2] = boxes[:, axis] + self.least[axis] + [-step, step, -step]
            # Clipping to the frame makes the third too small.
            boxes[2, [axis, axis + 2]] -= boxes[2, axis] + np.array([self.least[axis], 0])
            yield f"a {side} around the least", self.passing(boxes, [0.9, 0.7, 0.8], self.paired)

    def equal_classes(self) -> Objects:
        scores, labels = np.zeros((1, self.num_classes)), [self.reported[0], -1]
        scores[0, labels] = self.thresholds[labels].max() * 0.8 + 0.2
        return Objects(self.apart(1), scores)

    def pair(self, overlap: float) -> Array:
        """Two boxes, small enough to show the +1 convention, yet around some cells."""
        corner = self.canvas / 10
        sides = np.maximum(np.minimum(self.canvas / 2, (38, 26)), self.least * 1.1)
        first = np.r_[corner, corner + sides]
        width = first[2] - first[0] + self.options.plus_one
        second = first + np.array([1, 0, 1, 0]) * width * (1 - overlap) / (1 + overlap)
        return np.stack([first, second])

    def around_iou(self) -> Iterator[tuple[str, Objects]]:
        for name, step in _EITHER_SIDE:
            boxes = self.pair(np.clip(self.options.iou + step, 0, 1))
            pair = self.passing(boxes, [0.98, 0.95], self.paired)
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
        alone = options.replace(
            portable=False, score=0, class_score=(), min_size=0, max_det=2, classes=None, top_k=None
        )
        boxes = self.pair(overlap)
        weight = detect(boxes[None], np.ones((1, 2, 1)), alone)["scores"][0, 1]
        for name, step in _EITHER_SIDE:
            if 0 < (decayed := self.thresholds[self.paired] * (1 + step)) < 0.98 * weight:
                pair = self.objects(boxes, [0.99, decayed / weight], [self.paired] * 2)
                yield f"a score that decays to just {name} the threshold", pair

    def scattered(self, count: int) -> Objects:
        shares = self.rng.permutation(count) / count * 0.9 + 0.05
        return self.passing(self.apart(count), shares, np.resize(self.reported, count))

    def around_caps(self) -> Iterator[tuple[str, Objects]]:
        """A portable graph must say where its cap or its rounds change the result."""
        top_k = self.options.top_k or 0
        count = min(max(self.options.max_det, top_k) + 20, _MOST_OBJECTS)
        yield "more objects than the cap", self.scattered(count)
        if not self.options.portable:
            return
        yield "as many objects as the cap", self.scattered(min(top_k, _MOST_OBJECTS))
        count = min(top_k + 1, _MOST_OBJECTS)
        boxes = self.apart(2)[(np.arange(count) == count - 1).astype(int)]
        shares = np.linspace(0.95, 0.05, count)
        yield "an object behind many equal ones", self.passing(boxes, shares, self.paired)
        first, second = self.pair(min(self.options.iou + 10 * _STEP, 1))
        rounds = self.options.nms_kind.rounds
        for name, count in ("short", max(rounds - 1, 2)), ("long", 4 * rounds + 2):
            boxes = first + np.arange(count)[:, None] * (second - first)
            shares = np.linspace(0.95, 0.7, count)
            yield f"a {name} chain of overlaps", self.passing(boxes, shares, self.paired)
