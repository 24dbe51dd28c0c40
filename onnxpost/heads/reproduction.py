"""Whether detections are those that the owner's own code gave, and how they differ if not."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxpost.heads.expected import Expected, KnownBoxes
from onnxpost.heads.measurement import iou_to_a_pixel
from onnxpost.heads.tuning import CLOSE, EXACT, MANY_ROWS, MOST, TWIN_IOU, TWIN_SCORE
from onnxpost.reference.arrays import Array
from onnxpost.reference.detections import detect
from onnxpost.reference.frames.preprocess import Placement
from onnxpost.spec.head import Head
from onnxpost.spec.names import name_key
from onnxpost.spec.options import Options
from onnxpost.spec.vocabularies import COCO_80, COCO_91
from onnxpost.utils.text import counted

_TWENTIETHS = [step / 20 for step in range(1, 20)]  # the thresholds that people choose
_SUPPRESSION = {"nms", "iou", "agnostic", "multi_label", "score", "top_k", "top_k_per", "max_det"}
_FOUND = ("boxes", "scores", "labels")
_Names = Mapping[int, str]
_Options = Mapping[str, Any]
# The boxes and the class scores that suppression chooses from, and where the photo lies.
Candidates = tuple[Array, Array, Placement]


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
    typical_score_error: float = 0  # twins that are all a little off come from another pipeline

    @property
    def ok(self) -> bool:
        share = self.reproduced / max(self.reproduced + max(self.missing, self.extra), 1)
        is_close = self.typical_score_error <= CLOSE
        return share >= MOST and 2 * self.reproduced >= self.expected and is_close

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        text = f"{self.reproduced:,} of {counted(self.expected, 'detection')} reproduced"
        errors = f", largest difference {self.box_error:.1f} px and {self.score_error:.3f} in score"
        return "; ".join([text + errors * bool(self.reproduced), *self.notes])


class _Pair(NamedTuple):
    """An expected detection and the nearest one that was found."""

    boxes: Array  # of both
    scores: Array
    theirs: int | str  # the labels
    ours: int
    is_close: bool


def reproduce(
    expected: Expected, candidates: list[Candidates], head: Head, names: _Names, usual: _Options
) -> tuple[Reproduction, dict[str, Any]]:
    """How well each photo's boxes and class scores give the expected detections, and the options
    that they need for that. An option keeps its `usual` value unless the detections show another.
    """
    start = Options.parse({key: usual[key] for key in _SUPPRESSION & usual.keys()})

    def found(changes: _Options) -> Iterator[KnownBoxes]:
        for photo, (*tables, placement) in zip(expected.photos, candidates, strict=True):
            kept = detect(tables[0][None], tables[1][None], start.replace(**changes))
            boxes, scores, labels = (kept[name][0, : kept["count"][0]] for name in _FOUND)
            yield KnownBoxes(photo.image, placement.boxes_to_frame(boxes), scores, [*labels])

    def unmatched(changes: _Options) -> int:
        """On either side, among the best of each photo."""
        ours = [*found({**changes, "max_det": MANY_ROWS})]
        theirs = expected._replace(photos=[each.first(MANY_ROWS) for each in expected.photos])
        result = compare(theirs, ours, head, names, 0)
        return sum(len(each.boxes) for each in ours) + result.expected - 2 * result.reproduced

    def improved(changes: dict[str, Any], others: list[dict[str, Any]]) -> dict[str, Any]:
        """The middle one of the others that do best, if that is better."""
        before = unmatched(changes)
        counts = [unmatched(changes | each) for each in others if before]
        best = [each for each, n in zip(others, counts, strict=False) if n == min(counts) < before]
        return changes | best[len(best) // 2] if best else changes

    # The suppression is judged at the lowest score, and the score threshold under that suppression.
    lowest = float(_scores(expected.photos).min())
    ious = [{"nms": "hard", "iou": iou} for iou in _TWENTIETHS[1:-1]]
    # The user's classes may be the owner's, or a narrower choice.
    changes = improved({"score": max(lowest - EXACT**2, 0)}, [{"classes": usual.get("classes")}])
    changes = improved(changes, ious)
    for switch in ("agnostic", "multi_label"):
        if (other := improved(changes, [{switch: not getattr(start, switch)}])) is not changes:
            changes = improved(other, ious)
    del changes["score"]
    cuts = [each for each in _TWENTIETHS if lowest / 2 < each <= lowest + EXACT] or [lowest * MOST]
    changes = improved(changes, [{"score": round(each, 4)} for each in cuts])
    most = max(len(each.boxes) for each in expected.photos)
    changes |= {"max_det": most} if most > start.max_det else {}
    result = compare(expected, [*found(changes)], head, names, changes.get("score", start.score))
    return result, {key: changes[key] for key in changes if key != "classes"}


def compare(
    expected: Expected, found: Sequence[KnownBoxes], head: Head, names: _Names, threshold: float
) -> Reproduction:
    """`found` is what a model with this head, class names and score threshold finds in each photo.

    Boxes must be clipped to the photo on both sides.
    """
    pairs = [pair for sides in zip(expected.photos, found, strict=True) for pair in _pairs(*sides)]
    close = [pair for pair in pairs if pair.is_close]
    numberings = _numberings(expected, close, head, names)
    note, label_of = max(numberings, key=lambda n: sum(n[1].get(p.ours) == p.theirs for p in close))
    twins = [pair for pair in close if label_of.get(pair.ours) == pair.theirs]
    theirs, ours = _scores(expected.photos), _scores(found)
    matched, lowest = np.array([pair.scores for pair in twins]).reshape(-1, 2), theirs.min()
    # Rounding tips the threshold, and the owner's may have been higher than the model's.
    edges = min(threshold, lowest) + TWIN_SCORE, max(threshold + TWIN_SCORE, lowest)
    missing = int((theirs > edges[0]).sum() - (matched[:, 0] > edges[0]).sum())
    extra = int((ours > edges[1]).sum() - (matched[:, 1] > edges[1]).sum())
    notes = [f"it finds {len(ours) - len(twins):,} more"] * (len(ours) > len(twins))
    notes += [note] * bool(note and twins)
    gaps = np.ptp(matched, axis=1) if twins else np.zeros(1)
    if len(twins) < MOST * len(theirs) or np.median(gaps) > EXACT:
        mislabelled = [pair for pair in close if label_of.get(pair.ours) != pair.theirs]
        notes += _differences(pairs, mislabelled) if pairs else ["it finds nothing near them"]
    if twins and lowest > threshold + TWIN_SCORE:
        notes.append(f"they do not show the score threshold, since none is below {lowest:.2f}")
    if expected.left_out:
        notes.append(f"{counted(expected.left_out, 'more photo')} of the file went unused")
    box_error = max((float(np.ptp(pair.boxes, axis=0).max()) for pair in twins), default=0)
    errors = box_error, float(gaps.max()), (*notes,), float(np.median(gaps))
    return Reproduction(len(theirs), len(twins), missing, extra, *errors)


def _scores(photos: Sequence[KnownBoxes]) -> Array:
    return np.hstack([np.asarray(each.scores) for each in photos])


def _pairs(theirs: KnownBoxes, ours: KnownBoxes) -> Iterator[_Pair]:
    """One to one, the most alike first. Equal scores pair boxes that have moved apart."""
    assert theirs.scores is not None and ours.scores is not None
    table = iou_to_a_pixel(theirs.boxes, ours.boxes)
    gaps = abs(theirs.scores[:, None] - ours.scores)
    close = (table > TWIN_IOU) & (gaps < TWIN_SCORE)
    likeness = 2 * close + table * (1 - gaps) + (1 - gaps / EXACT).clip(0) / 2
    while likeness.max(initial=0) > 0:
        a, b = np.unravel_index(likeness.argmax(), likeness.shape)
        likeness[a], likeness[:, b] = 0, 0
        boxes, scores = [theirs.boxes[a], ours.boxes[b]], [theirs.scores[a], ours.scores[b]]
        label = name_key(label) if isinstance(label := theirs.labels[a], str) else label
        yield _Pair(np.array(boxes), np.array(scores), label, int(ours.labels[b]), close.item(a, b))


def _numberings(
    expected: Expected, close: Sequence[_Pair], head: Head, names: _Names
) -> Iterator[tuple[str, Mapping[int, int | str]]]:
    """The ways in which an owner may write our labels, each with a note."""
    classes, known = range(head.width("classes")), {n: name_key(names[n]) for n in names}
    yield "", {label: label for label in classes}
    if head.background == "first":
        yield "the file numbers the classes without the background", {n: n - 1 for n in classes}
    if expected.has_category_ids:
        yield "the file numbers the classes from 1", {label: label + 1 for label in classes}
        yield "the file has COCO's category ids", dict(enumerate(map(COCO_91.index, COCO_80)))
    yield "", known
    if not {*known.values()} & {pair.theirs for pair in close}:
        votes = Counter((p.theirs, p.ours) for p in close if isinstance(p.theirs, str))
        label_of = dict(pair for pair, _ in reversed(votes.most_common()))
        note = "the model lacks the file's class names, so each was taken for one of its classes"
        yield note, {label: name for name, label in label_of.items()}


def _differences(pairs: Sequence[_Pair], mislabelled: Sequence[_Pair]) -> Iterator[str]:
    """How the model's detections typically differ from the expected ones."""
    boxes = np.array([pair.boxes for pair in pairs])
    sides = (boxes[..., 2:] - boxes[..., :2]).clip(1)
    scale = np.median(sides[:, 1] / sides[:, 0], 0)
    shift = np.median(np.diff(boxes, axis=1).reshape(-1, 2), 0)
    if abs(scale - 1).max() > CLOSE:
        yield "its boxes are scaled, to {:.2f} times the width and {:.2f} the height".format(*scale)
    if (abs(shift) > CLOSE * np.median(sides[:, 0], 0)).any():
        yield f"its boxes are shifted by {round(shift[0])} px in x and {round(shift[1])} px in y"
    if (gap := np.median(abs(np.diff([pair.scores for pair in pairs])))) > EXACT:
        yield f"its scores typically differ by {gap:.2f}"
    for (theirs, ours), count in Counter((p.theirs, p.ours) for p in mislabelled).most_common(1):
        yield f"it gives other labels, such as {ours} where the file has {theirs!r} ({count}×)"
