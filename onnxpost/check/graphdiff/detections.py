"""What differs between two sets of detections, whatever their order."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from onnxpost.check.graphdiff.literals import check_tolerances
from onnxpost.check.graphdiff.report import MOST_LINES
from onnxpost.inference.result import Result
from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry import iou
from onnxpost.spec.layouts import EXTRAS
from onnxpost.utils.text import capped, counted, some

PIXELS, SCORE = 0.1, 1e-3  # the default tolerances
_SAME_OBJECT_IOU, _SAME_MASK_IOU = 0.5, 0.99
_KINDS = ("lost", "new", "moved", "rescored")


@dataclass(frozen=True)
class Detection:
    box: list[float]
    score: float


@dataclass(frozen=True)
class DetectionChange:
    kinds: list[str]  # lost, or new, or one or both of moved and rescored
    image: str
    label: int
    before: Detection | None
    after: Detection | None
    note: str = ""

    def __str__(self) -> str:
        sides = [side for side in (self.before, self.after) if side]
        boxes = [f"[{', '.join(f'{value:.1f}' for value in side.box)}]" for side in sides]
        scores = [f"{side.score:.3f}" for side in sides]
        where = " → ".join(dict.fromkeys(boxes if "moved" in self.kinds else boxes[:1]))
        score = " → ".join(scores if "rescored" in self.kinds else scores[:1])
        sign = {"lost": "-", "new": "+"}.get(self.kinds[0], "~")
        text = f"{sign} {', '.join(self.kinds)}: class {self.label} at {where} scoring {score}"
        text += f" ({self.note})" if self.note else ""
        return f"{text} in {self.image}" if self.image else text


@dataclass
class DetectionDifference:
    """What `diff_runs` returns. It is true unless the detections are equal, and prints as a report.

    Boxes and keypoints within `pixels`, and scores within `score`, count as kept.
    """

    pixels: float = PIXELS
    score: float = SCORE
    images: int = 0
    kept: int = 0
    changes: list[DetectionChange] = field(default_factory=list)
    unlike: list[str] = field(default_factory=list)  # extras that the two give in different forms
    renamed: list[str] = field(default_factory=list)  # classes that lost or changed their names
    source: str = ""  # what was run, if not the user's images

    def __post_init__(self) -> None:
        check_tolerances(pixels=self.pixels, score=self.score)

    @property
    def equal(self) -> bool:
        """Agreement on no detections proves nothing."""
        return self.kept > 0 and not (self.changes or self.unlike or self.renamed)

    @property
    def counts(self) -> dict[str, int]:
        return {kind: sum(kind in change.kinds for change in self.changes) for kind in _KINDS}

    def add(self, image: str, old: Result, new: Result) -> None:
        """Compare the detections of one more image."""
        self.images += 1
        pairs = _pair(old, new, self.pixels, self.score)
        alike = [name for name in EXTRAS if _form(old, name) == _form(new, name)]
        shared = [name for name in alike if getattr(old, name) is not None]
        if pairs:
            self.unlike = [name for name in EXTRAS if name in self.unlike or name not in alike]
        for a, label in enumerate(old.labels.tolist()):
            if (b := pairs.get(a)) is None:
                self.changes.append(DetectionChange(["lost"], image, label, _found(old, a), None))
            elif differences := list(self._differences(old, a, new, b, shared)):
                kinds = sorted({kind for kind, _ in differences})
                note = ", ".join(note for _, note in differences if note)
                sides = _found(old, a), _found(new, b)
                self.changes.append(DetectionChange(kinds, image, label, *sides, note))
            else:
                self.kept += 1
        for b in sorted(set(range(len(new))) - set(pairs.values())):
            label = int(new.labels[b])
            self.changes.append(DetectionChange(["new"], image, label, None, _found(new, b)))

    def _differences(
        self, old: Result, a: int, new: Result, b: int, shared: list[str]
    ) -> Iterator[tuple[str, str]]:
        if (shift := _gap(old.boxes[a], new.boxes[b]).max()) > self.pixels:
            yield "moved", f"by {shift:.3g} px"
        if _gap(old.scores[a], new.scores[b]) > self.score:
            yield "rescored", ""
        for name in shared:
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
        if self.renamed:
            yield f"~ class names: {some(self.renamed, 6)}"
        yield from (f"~ {name}: given by only one, or in another shape" for name in self.unlike)
        yield from capped([str(change) for change in self.changes], most)

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def __bool__(self) -> bool:
        return not self.equal


def _form(result: Result, name: str) -> tuple[int, ...] | None:
    extra = getattr(result, name)
    return None if extra is None else extra.shape[1:]


def _found(result: Result, row: int) -> Detection:
    box = result.boxes[row].astype(float).round(4).tolist()
    return Detection(box, round(float(result.scores[row]), 6))


def _pair(old: Result, new: Result, pixels: float, score: float) -> dict[int, int]:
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
                shifts = _gap(old.boxes[a], new.boxes[others]).max(1)
                gaps = _gap(old.scores[a], new.scores[others])
                costs, near = shifts + gaps, (shifts <= pixels) & (gaps <= most)
            if near.any():
                pairs[a] = b = int(others[near][costs[near].argmin()])
                free[b] = False
    return pairs


def _gap(a: Array, b: Array) -> Array:
    """|a - b|, where NaN is infinitely far from all but itself."""
    with np.errstate(all="ignore"):
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        gaps = abs(np.subtract(a, b, dtype=float))
    return np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps))
