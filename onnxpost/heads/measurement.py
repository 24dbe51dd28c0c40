"""How well detections land on known objects, and how well they follow a subject between views."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onnxpost.heads.pictures import Picture
from onnxpost.reference.arrays import Array

CONFIDENT = 0.25
FEWEST_HITS = 3
MANY_BOXES = 8
# Sound detectors reach these, and more of either proves nothing.
GOOD_PURITY, _GOOD_CONFIDENCE = 0.6, 0.4
_HIT = 0.6  # IoU with a known object
_AS_GOOD_AS_ANY = 0.8  # detectors differ in where they let a face or a hand end
_BEST_FEW = 64
_SAME_OBJECT = 0.5  # IoU between two boxes of one view


class Detections(NamedTuple):
    """Anchors of several pictures, best first."""

    pictures: Array  # [n], the place of each one's picture
    anchors: Array
    scores: Array
    shares: Array  # of the best class, in the sum of all class scores
    boxes: Array  # [n, 4]
    keypoints: Array | None  # [n, P, 2 or 3], where their coding is to be tested


@dataclass(frozen=True)
class Measurement:
    """Means are over the best anchors, weighted by their scores."""

    hits: int = 0  # drawn objects that a confident box lies on
    accuracy: float = 0  # mean IoU with the drawn objects
    followed: int = 0  # confident boxes that are found again in another view
    agreement: float = 0  # mean IoU with the same box in another view
    confident: int = 0  # boxes, after suppression
    confidence: float = 0  # the mean score of the best few
    purity: float = 1  # mean share of the best class
    keypoint_error: float | None = None  # between views, as a fraction of the box
    quality: float = 0  # accuracy and agreement in one number, from 0 to 1
    yields: tuple[float, ...] = ()  # for each subject: its scores, weighted by agreement

    @property
    def on_objects(self) -> bool:
        """Whether the known objects bear the reading out."""
        return self.hits >= FEWEST_HITS and self.accuracy >= 0.55 and self.agreement >= 0.6

    @property
    def confirmed(self) -> bool:
        """Whether they do, or else the agreement between views does."""
        return self.on_objects or (self.followed >= 2 * FEWEST_HITS and self.agreement >= 0.72)

    @property
    def is_astray(self) -> bool:
        """Whether many confident boxes follow nothing."""
        return self.confident >= MANY_BOXES and self.quality < 0.25

    @property
    def merit(self) -> float:
        """What readings are ranked by: the quality, lowered for weak or undecided scores."""
        sureness = min(self.confidence / _GOOD_CONFIDENCE, 1) * min(self.purity / GOOD_PURITY, 1)
        return float(self.quality * sureness**0.5)


class Subject(NamedTuple):
    """The detections on one subject, in fractions of the subject as if it were not mirrored."""

    rows: Array  # their places among all detections
    views: Array
    whole: Array  # whether the picture shows all of the subject
    boxes: Array
    keypoints: Array | None


@lru_cache(64)
def _views(pictures: tuple[Picture, ...]) -> tuple[Array, Array, Array, Array]:
    """Of all views: the picture, the number of the subject, the region, and the mirroring."""
    views = [(at, view) for at, picture in enumerate(pictures) for view in picture.views]
    subjects = np.unique([view.subject for _, view in views], return_inverse=True)[1]
    regions = np.array([view.region for _, view in views], np.float32)
    mirrored = np.array([view.mirrored for _, view in views])
    return np.array([at for at, _ in views]), subjects, regions, mirrored


def subjects(found: Detections, pictures: Sequence[Picture]) -> Iterator[Subject]:
    """The detections by the subject that their centres lie on."""
    places, numbers, regions, mirrored = _views(tuple(pictures))
    centres = (found.boxes[:, None, :2] + found.boxes[:, None, 2:]) / 2
    inside = ((centres >= regions[:, :2]) & (centres <= regions[:, 2:])).all(2)
    inside &= found.pictures[:, None] == places
    views = inside.argmax(1)

    def on_subject(points: Array) -> Array:
        corner, end = regions[views, None, :2], regions[views, None, 2:]
        points = (points - corner) / (end - corner)
        points[..., 0] = np.where(mirrored[views, None], 1 - points[..., 0], points[..., 0])
        return points

    boxes = on_subject(found.boxes.reshape(-1, 2, 2)).reshape(-1, 4)
    boxes = np.where(mirrored[views, None], boxes[:, [2, 1, 0, 3]], boxes)
    points = None if found.keypoints is None else on_subject(found.keypoints[..., :2])
    whole = regions[:, :2].min(1) >= 0
    own = np.where(inside.any(1), numbers[views], -1)
    for number in range(numbers.max() + 1):
        rows = np.flatnonzero(own == number)
        own_points = None if points is None else points[rows]
        yield Subject(rows, views[rows], whole[views[rows]], boxes[rows], own_points)


def overlaps(a: Array, b: Array) -> Array:
    """IoU [n, m]. Unlike the reference's, it spends no time on infinite boxes."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = sides[..., 0].clip(0) * sides[..., 1].clip(0)
    areas = [(each[:, 2] - each[:, 0]) * (each[:, 3] - each[:, 1]) for each in (a, b)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12))


def on_objects(found: Detections, pictures: Sequence[Picture]) -> tuple[Array, Array]:
    """For each detection, its best IoU with a drawn object, and that object. NaN on a photo."""
    counts = np.array([len(picture.objects) for picture in pictures])
    objects = np.concatenate([np.zeros((1, 4)), *(each.objects for each in pictures)])
    own = found.pictures[:, None] == np.r_[-1, np.repeat(np.arange(len(pictures)), counts)]
    table = overlaps(found.boxes, objects.astype(np.float32)) * own
    return np.where(counts[found.pictures] > 0, table.max(1), np.nan), table.argmax(1)


@np.errstate(all="ignore")
def promise(found: Detections, pictures: Sequence[Picture]) -> float:
    """How well the best few boxes lie on drawn objects or, on photos, on their neighbours."""
    if not len(found.scores):
        return 0
    best = Detections(*(None if each is None else each[:_BEST_FEW] for each in found))  # type: ignore[arg-type]
    accuracy = on_objects(best, pictures)[0]
    if np.isnan(accuracy).any():
        table = overlaps(best.boxes, best.boxes) * (best.pictures[:, None] == best.pictures)
        accuracy = np.where(np.isnan(accuracy), (table - np.eye(len(table))).max(1), accuracy)
    sureness = min(best.scores.mean(), 0.5)
    return float(np.nan_to_num(accuracy * best.shares**0.5).mean() * sureness**0.5)


@np.errstate(all="ignore")
def measure(found: Detections, pictures: Sequence[Picture]) -> Measurement:
    """Everything that speaks for a reading whose detections on `pictures` these are."""
    count, scores = len(found.scores), found.scores
    if not count:
        return Measurement()
    # A box on no subject agrees with nothing. One whose subject is found only once is not tested.
    agreement, errors, leading = np.zeros(count), np.full(count, np.nan), np.ones(count, bool)
    yields = []
    for subject in subjects(found, pictures):
        rows, table = subject.rows, overlaps(subject.boxes, subject.boxes)
        same_view = subject.views[:, None] == subject.views
        leading[rows] = ~np.tril(same_view & (table > _SAME_OBJECT), -1).any(1)
        table = table * (~same_view & leading[rows])
        agreement[rows] = np.nan if same_view.all() else table.max(1)
        yields.append(float(np.nansum((scores**2 * (2 * agreement - 1) * leading)[rows])))
        if subject.keypoints is not None and not same_view.all():
            best = np.flatnonzero(agreement[rows] > _SAME_OBJECT)[:16]
            points, partners = subject.keypoints[best], subject.keypoints[table.argmax(1)[best]]
            errors[rows[best]] = _keypoint_errors(subject.boxes[best], points, partners)
    accuracy, objects = on_objects(found, pictures)
    confident = leading & (scores > CONFIDENT)

    def mean(values: Array) -> float:
        weights = scores**2 * np.isfinite(values)
        return float(np.nansum(values * weights) / max(weights.sum(), 1e-30))

    on_target = np.where(np.isnan(accuracy), agreement, np.minimum(accuracy / _AS_GOOD_AS_ANY, 1))
    return Measurement(
        hits=len(np.unique(objects[confident & (accuracy > _HIT)])),
        accuracy=mean(accuracy),
        followed=int((confident & (agreement > 0.7)).sum()),
        agreement=mean(agreement),
        confident=int(confident.sum()),
        confidence=float(scores[leading][:3].sum() / 3),
        purity=mean(found.shares),
        keypoint_error=float(np.nanmedian(errors)) if np.isfinite(errors).any() else None,
        quality=0.6 * mean(agreement) + 0.4 * mean(on_target),
        yields=tuple(yields),
    )


def _keypoint_errors(boxes: Array, points: Array, partners: Array) -> Array:
    """How far keypoints lie from their partner's. 1 if they are off the box, or in one place."""
    sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
    # To the nearest one, since a mirror exchanges left and right.
    distances = np.linalg.norm(points[:, :, None] - partners[:, None], axis=3).min(2)
    centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    near = np.median(abs(points - centres).max(2), 1) < 0.6 * sides
    apart = (points.std(1).min(1) > 0.03 * sides) | (points.shape[1] < 3)
    return np.where(near & apart, np.median(distances, 1) / sides, 1)
