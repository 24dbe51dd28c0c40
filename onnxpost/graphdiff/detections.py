"""Two sets of detections, matched whatever their order."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from onnxpost.graphdiff.literals import check_tolerances
from onnxpost.graphdiff.report import MOST_LINES, capped, counted
from onnxpost.reference.arrays import Array
from onnxpost.reference.overlap import iou
from onnxpost.results import Result

PIXELS, SCORE = 0.1, 1e-3  # the default tolerances
_SAME_OBJECT_IOU = 0.5
_SAME_MASK_IOU = 0.99
_EXTRAS = ("keypoints", "angles", "masks")
_KINDS = ("lost", "new", "moved", "rescored")


@dataclass(frozen=True)
class Found:
    box: list[float]
    score: float


@dataclass(frozen=True)
class DetectionChange:
    kinds: list[str]  # lost, or new, or one or both of moved and rescored
    image: str
    label: int
    before: Found | None
    after: Found | None
    note: str = ""

    def __str__(self) -> str:
        sides = [side for side in (self.before, self.after) if side]
        boxes = [f"[{', '.join(f'{value:.1f}' for value in side.box)}]" for side in sides]
        scores = [f"{side.score:.3f}" for side in sides]
        where = " → ".join(dict.fromkeys(boxes if "moved" in self.kinds else boxes[:1]))
        score = " → ".join(scores if "rescored" in self.kinds else scores[:1])
        sign = {"lost": "-", "new": "+"}.get(self.kinds[0], "~")
        text = f"{sign} {', '.join(self.kinds)}: class {self.label} at {where} scoring {score}"
        return text + f" ({self.note})" * bool(self.note) + f" in {self.image}" * bool(self.image)


@dataclass
class DetectionDifference:
    """Boxes and keypoints within `pixels`, and scores within `score`, count as kept."""

    pixels: float = PIXELS
    score: float = SCORE
    images: int = 0
    kept: int = 0
    changes: list[DetectionChange] = field(default_factory=list)
    unlike: list[str] = field(default_factory=list)  # extras that the two give in different forms
    source: str = ""  # what was run, if not the user's images

    def __post_init__(self) -> None:
        check_tolerances(pixels=self.pixels, score=self.score)

    @property
    def equal(self) -> bool:
        """Agreement on no detections proves nothing."""
        return self.kept > 0 and not (self.changes or self.unlike)

    @property
    def counts(self) -> dict[str, int]:
        kinds = Counter(kind for change in self.changes for kind in change.kinds)
        return {kind: kinds[kind] for kind in _KINDS}

    def add(self, image: str, old: Result, new: Result) -> None:
        """Compare the detections of one more image."""
        self.images += 1
        pairs = _Matcher(old, new, self.pixels, self.score).pairs
        shared = [name for name in _EXTRAS if _form(old, name) == _form(new, name)]
        if pairs:
            self.unlike = [e for e in _EXTRAS if e in self.unlike or e not in shared]
        for a, label in enumerate(old.labels.tolist()):
            if (b := pairs.get(a)) is None:
                self.changes.append(DetectionChange(["lost"], image, label, _found(old, a), None))
            elif faults := list(self._faults(old, a, new, b, shared)):
                kinds = sorted({kind for kind, _ in faults})
                note = ", ".join(note for _, note in faults if note)
                sides = _found(old, a), _found(new, b)
                self.changes.append(DetectionChange(kinds, image, label, *sides, note))
            else:
                self.kept += 1
        for b in sorted(set(range(len(new))) - set(pairs.values())):
            label = int(new.labels[b])
            self.changes.append(DetectionChange(["new"], image, label, None, _found(new, b)))

    def _faults(
        self, old: Result, a: int, new: Result, b: int, shared: list[str]
    ) -> Iterator[tuple[str, str]]:
        if (shift := _gap(old.boxes[a], new.boxes[b]).max()) > self.pixels:
            yield "moved", f"by {shift:.3g} px"
        if _gap(old.scores[a], new.scores[b]) > self.score:
            yield "rescored", ""
        for name in shared:
            if getattr(old, name) is None:
                continue
            before, after = getattr(old, name)[a], getattr(new, name)[b]
            if name == "masks":
                both, either = (before & after).sum(), (before | after).sum()
                if both < _SAME_MASK_IOU * either:
                    yield "moved", f"mask IoU {both / either:.3f}"
            elif name == "angles":
                turn = _gap(before, after)
                if turn * np.hypot(*(old.boxes[a, 2:] - old.boxes[a, :2])) / 2 > self.pixels:
                    yield "moved", f"turned by {np.degrees(turn):.3g}°"
            else:
                gaps = _gap(before, after)
                if (shift := gaps[:, :2].max()) > self.pixels:
                    yield "moved", f"a keypoint by {shift:.3g} px"
                if (shift := gaps[:, 2:].max(initial=0)) > self.score:
                    yield "rescored", f"a keypoint's score by {shift:.3g}"

    def lines(self, most: int | None = MOST_LINES) -> Iterator[str]:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self.counts.items())
        source = self.source or counted(self.images, "image")
        if self.equal:
            yield f"Equal: {counted(self.kept, 'detection')} in {source}"
        else:
            yield f"{self.kept:,} kept, {counts} in {source}"
        yield from (f"~ {name}: given by only one, or in another shape" for name in self.unlike)
        yield from capped([str(change) for change in self.changes], most)

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def __bool__(self) -> bool:
        """True unless the detections are equal."""
        return not self.equal


class _Matcher:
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
        shifts = _gap(self._old.boxes[a], self._new.boxes[others]).max(1)
        gaps = _gap(self._old.scores[a], self._new.scores[others])
        return np.where((shifts <= self._pixels) & (gaps <= score), shifts + gaps, np.inf)

    def _overlap_costs(self, a: int, others: Array) -> Array:
        overlaps = iou(self._old.boxes[a : a + 1], self._new.boxes[others])[0]
        return np.where(overlaps >= _SAME_OBJECT_IOU, -overlaps, np.inf)


def _gap(a: Array, b: Array) -> Array:
    """|a - b|, where NaN is infinitely far from all but itself."""
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        gaps = abs(np.subtract(a, b, dtype=float))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))


def _form(result: Result, name: str) -> tuple[int, ...] | None:
    extra = getattr(result, name)
    return None if extra is None else extra.shape[1:]


def _found(result: Result, row: int) -> Found:
    box = result.boxes[row].astype(float).round(4).tolist()
    return Found(box, round(float(result.scores[row]), 6))
