"""Whether detections are those that the owner's own code gave, and how they differ if not."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxpost.heads.expected import Expected, KnownBoxes
from onnxpost.heads.tuning import EXACT, MOST, TWIN_IOU, TWIN_SCORE
from onnxpost.reference.arrays import Array
from onnxpost.spec.head import Head
from onnxpost.spec.names import name_key
from onnxpost.spec.vocabularies import COCO_80, COCO_91
from onnxpost.utils.text import counted


@dataclass(frozen=True)
class Reproduction:
    """How a model's detections compare with the expected ones. It is true if they reproduce them.

    >>> print(Reproduction(47, 47, 0, 0, 0.8, 0.004))
    47 of 47 detections reproduced, largest difference 0.8 px and 0.004 in score
    """

    expected: int
    reproduced: int
    missing: int  # expected ones without a twin, unless they are close to the score threshold
    extra: int  # likewise, of the model's
    box_error: float  # the largest among the twins, in pixels
    score_error: float
    notes: tuple[str, ...] = ()  # how the rest differ, and how labels were matched

    @property
    def ok(self) -> bool:
        share = self.reproduced / max(self.reproduced + max(self.missing, self.extra), 1)
        return share >= MOST and 2 * self.reproduced >= self.expected

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        text = f"{self.reproduced:,} of {counted(self.expected, 'detection')} reproduced"
        if self.reproduced:
            text += f", largest difference {self.box_error:.1f} px"
            text += f" and {self.score_error:.3f} in score"
        extra = [f"it finds {self.extra:,} more"] if self.extra else []
        return "; ".join([text, *extra, *self.notes])


class _Pair(NamedTuple):
    """An expected detection and the nearest one that was found. Each field has both."""

    boxes: Array
    scores: Array
    labels: tuple[int | str, int]
    is_close: bool


def compare(
    expected: Expected,
    found: Sequence[KnownBoxes],
    head: Head,
    names: Mapping[int, str],
    threshold: float,
) -> Reproduction:
    """`found` is what a model with this head, class names and score threshold finds in each photo.

    Boxes must be clipped to the photo on both sides.
    """
    pairs = [pair for sides in zip(expected.photos, found, strict=True) for pair in _pairs(*sides)]
    close = [pair for pair in pairs if pair.is_close]
    numberings = _numberings(expected, close, head, names)
    note, label_of = max(
        numberings, key=lambda each: sum(each[1].get(p.labels[1]) == _key(p) for p in close)
    )
    twins = [pair for pair in close if label_of.get(pair.labels[1]) == _key(pair)]
    theirs, ours = (
        np.concatenate([np.asarray(each.scores) for each in side])
        for side in (expected.photos, found)
    )
    twin_scores = np.array([pair.scores for pair in twins]).reshape(-1, 2)
    # Rounding tips the threshold, and the owner's may have been higher than the model's.
    edges = min(threshold, theirs.min()) + TWIN_SCORE, max(threshold + TWIN_SCORE, theirs.min())
    missing, extra = (
        int((scores > edge).sum() - (matched > edge).sum())
        for scores, matched, edge in zip((theirs, ours), twin_scores.T, edges, strict=True)
    )
    notes = [note] if note and twins else []
    if 2 * len(twins) < len(theirs) or missing > (1 - MOST) * len(theirs):
        notes += _differences(pairs, [p for p in close if label_of.get(p.labels[1]) != _key(p)])
    if expected.left_out:
        notes.append(f"{counted(expected.left_out, 'more photo')} of the file went unused")
    box_error = max((float(np.ptp(pair.boxes, axis=0).max()) for pair in twins), default=0)
    score_error = float(np.ptp(twin_scores, axis=1).max(initial=0))
    return Reproduction(len(theirs), len(twins), missing, extra, box_error, score_error, (*notes,))


def _key(pair: _Pair) -> int | str:
    return name_key(label) if isinstance(label := pair.labels[0], str) else label


def _pairs(theirs: KnownBoxes, ours: KnownBoxes) -> Iterator[_Pair]:
    """One to one, the most alike first. Equal scores pair boxes that have moved apart."""
    assert theirs.scores is not None and ours.scores is not None
    table = overlaps_to_a_pixel(theirs.boxes, ours.boxes)
    gaps = abs(theirs.scores[:, None] - ours.scores)
    is_close = (table > TWIN_IOU) & (gaps < TWIN_SCORE)
    likeness = 2 * is_close + table * (1 - gaps) + (1 - gaps / EXACT).clip(0) / 2
    while likeness.max(initial=0) > 0:
        a, b = np.unravel_index(likeness.argmax(), likeness.shape)
        likeness[a], likeness[:, b] = 0, 0
        boxes, scores = [theirs.boxes[a], ours.boxes[b]], [theirs.scores[a], ours.scores[b]]
        labels = theirs.labels[a], int(ours.labels[b])
        yield _Pair(np.array(boxes), np.array(scores), labels, bool(is_close[a, b]))


def _numberings(
    expected: Expected, close: Sequence[_Pair], head: Head, names: Mapping[int, str]
) -> Iterator[tuple[str, Mapping[int, int | str]]]:
    """The ways in which an owner may write our labels, each with a note."""
    classes = range(head.width("classes"))
    yield "", {label: label for label in classes}
    if head.background == "first":
        yield "the file numbers the classes without the background", {n: n - 1 for n in classes}
    if expected.has_category_ids:
        yield "the file numbers the classes from 1", {label: label + 1 for label in classes}
        yield "the file has COCO's category ids", dict(enumerate(map(COCO_91.index, COCO_80)))
    yield "", {label: name_key(name) for label, name in names.items()}
    if not {name_key(name) for name in names.values()} & {*map(_key, close)}:
        votes = Counter((_key(p), p.labels[1]) for p in close if isinstance(p.labels[0], str))
        label_of = dict(pair for pair, _ in reversed(votes.most_common()))
        note = "the model lacks the file's class names, so each was taken for one of its classes"
        yield note, {label: name for name, label in label_of.items()}


def _differences(pairs: Sequence[_Pair], mislabelled: Sequence[_Pair]) -> Iterator[str]:
    """How the model's detections typically differ from the expected ones."""
    if not pairs:
        yield "it finds nothing near them"
        return
    boxes = np.array([pair.boxes for pair in pairs])
    sides = (boxes[..., 2:] - boxes[..., :2]).clip(1)
    scale = np.median(sides[:, 1] / sides[:, 0], 0)
    shift = np.median(np.diff(boxes, axis=1).reshape(-1, 2), 0)
    gaps, slack = np.diff([pair.scores for pair in pairs]), (1 - TWIN_IOU) / 4
    if abs(scale - 1).max() > slack:
        yield "its boxes are scaled, to {:.2f} times the width and {:.2f} the height".format(*scale)
    if (abs(shift) > slack * np.median(sides[:, 0], 0)).any():
        yield "its boxes are shifted by {} px in x and {} px in y".format(
            *map(round, shift.tolist())
        )
    if np.median(abs(gaps)) > EXACT:
        yield f"its scores typically differ by {np.median(abs(gaps)):.2f}"
    if mislabelled:
        (theirs, ours), count = Counter(pair.labels for pair in mislabelled).most_common(1)[0]
        yield f"it gives other labels, such as {ours} where the file has {theirs!r} ({count}×)"


def overlaps(a: Array, b: Array) -> Array:
    """IoU [n, m]. Unlike the reference's, it spends no time on infinite boxes."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = sides[..., 0].clip(0) * sides[..., 1].clip(0)
    areas = [(each[:, 2] - each[:, 0]) * (each[:, 3] - each[:, 1]) for each in (a, b)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12))


def overlaps_to_a_pixel(a: Array, b: Array) -> Array:
    """The same, but 1 within a pixel: owners often cut boxes to whole pixels, small ones too."""
    return np.where(abs(a[:, None] - b).max(2, initial=0) <= 1, 1, overlaps(a, b))


def clipped(photo: KnownBoxes, size: tuple[int, ...]) -> KnownBoxes:
    """With its boxes cut off at the edges of a photo of this height and width."""
    return photo._replace(boxes=photo.boxes.clip(0, size[1::-1] * 2).astype(np.float32))
