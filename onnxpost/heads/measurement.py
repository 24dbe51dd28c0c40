"""How well decoded boxes agree with known ones: drawn, labelled, expected, or in another view."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onnxpost.heads.pictures import Picture
from onnxpost.heads.reproduction import overlaps, overlaps_to_a_pixel
from onnxpost.heads.tuning import (
    CONFIDENT,
    ENOUGH,
    EXACT,
    FINALISTS,
    FLOOR,
    LOOSE,
    NEAR,
    TWIN_IOU,
)
from onnxpost.reference.arrays import Array

_SAME_OBJECT = 0.5  # the IoU from which AP counts a box as found


class TopRows(NamedTuple):
    """Anchors of several pictures, best first."""

    pictures: Array  # [n], the place of each one's picture
    scores: Array
    class_scores: Array  # [n, k], those of its best few classes
    boxes: Array  # [n, 4]
    keypoints: Array | None = None  # [n, P, 2 or 3], where their coding is to be tested
    priors: Array | None = None  # [n], the number of each one's prior size


@dataclass(frozen=True, eq=False)
class Measurement:
    agreement: float = 0  # with the known boxes, from 0 to 1
    confident: int = 0  # boxes, after suppression
    is_confirmed: bool = False  # the agreement is high, and rests on enough boxes
    likelihood: float = EXACT**2  # what it adds to a score; the same for all that show nothing
    gains: Array = field(default_factory=lambda: np.zeros(1))  # how well each object was found
    keypoint_error: float = 0  # between views, as a fraction of the box

    @property
    def is_nonsense(self) -> bool:
        """Whether it finds much, and what it finds agrees with nothing."""
        return self.confident >= 2 * ENOUGH and self.agreement < 1 - FLOOR


class Subject(NamedTuple):
    """The detections on one subject, in fractions of the subject as if it were not mirrored."""

    rows: Array  # their places among all detections
    views: Array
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


def subjects(found: TopRows, pictures: Sequence[Picture]) -> Iterator[Subject]:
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
    own = np.where(inside.any(1), numbers[views], -1)
    for number in range(numbers.max() + 1):
        rows = np.flatnonzero(own == number)
        own_points = None if points is None else points[rows]
        yield Subject(rows, views[rows], boxes[rows], own_points)


def on_objects(found: TopRows, pictures: Sequence[Picture]) -> tuple[Array, Array]:
    """For each detection, its best IoU with a known box, and that box's number from 1; or NaN."""
    counts = np.array([len(picture.objects) for picture in pictures])
    objects = np.concatenate([np.zeros((1, 4)), *(each.objects for each in pictures)])
    own = found.pictures[:, None] == np.r_[-1, np.repeat(np.arange(len(pictures)), counts)]
    table = overlaps(found.boxes, objects.astype(np.float32)) * own
    return np.where(counts[found.pictures] > 0, table.max(1), np.nan), table.argmax(1)


@np.errstate(all="ignore")
def estimate(found: TopRows, pictures: Sequence[Picture]) -> float:
    """A quick stand-in for `measure`: how well the best boxes lie on objects, or on each other."""
    best = TopRows(*(each[:FINALISTS] for each in found[:4]))
    if not len(best.scores):
        return 0
    accuracy = on_objects(best, pictures)[0]
    if np.isnan(accuracy).any():
        table = overlaps(best.boxes, best.boxes) * (best.pictures[:, None] == best.pictures)
        accuracy = (table - np.eye(len(table))).max(1)
    return float(np.nan_to_num(accuracy * best.scores.clip(0, 2 * CONFIDENT)).mean())


@np.errstate(all="ignore")
def measure(found: TopRows, pictures: Sequence[Picture]) -> Measurement:
    """What speaks for a hypothesis whose best anchors on `pictures` these are."""
    if (known := pictures[0].known) is None:
        result = _on_views(found, pictures) if len(found.scores) else Measurement()
    else:
        limits = np.array([each.pixels.shape[1::-1] * 2 for each in pictures])
        found = found._replace(boxes=found.boxes.clip(0, limits[found.pictures]))
        result = (_on_labels if known.scores is None else _on_expected)(found, pictures)
    if not result.is_confirmed:
        return result
    # Columns that are mistaken for classes score about as high as the true one.
    class_margin = _mean(found.scores**2 / (found.class_scores**2).sum(1), found.scores)
    return replace(result, likelihood=result.likelihood * min(class_margin / FLOOR, 1))


def _on_expected(found: TopRows, pictures: Sequence[Picture]) -> Measurement:
    """For each expected detection, how close the nearest anchor comes in box and in score."""
    closeness = []
    for at, picture in enumerate(pictures):
        assert picture.known is not None and picture.known.scores is not None
        own, expected = found.pictures == at, picture.known.scores[: len(picture.objects)]
        table = overlaps_to_a_pixel(picture.objects, found.boxes[own])
        gaps = abs(found.class_scores[own] - expected[:, None, None]).min(2)
        # An anchor with the same box and a higher score would have been reported in its place.
        highest = ((overlaps(picture.objects, picture.objects) > _SAME_OBJECT) * expected).max(1)
        excess = ((table > TWIN_IOU) * found.scores[own]).max(1, initial=0) - highest
        table = table * (1 - np.maximum(gaps, excess[:, None]))
        closeness.append(table.max(1, initial=0))
    errors = 1 - np.concatenate(closeness)
    gains = EXACT / (EXACT + errors)
    return Measurement(
        1 - errors.mean(), len(errors), 1 - errors.mean() >= FLOOR, gains.mean(), gains
    )


def _on_labels(found: TopRows, pictures: Sequence[Picture]) -> Measurement:
    """For each labelled object, its share of the AP over all classes, times its box's IoU."""
    leading = np.zeros(len(found.scores), bool)
    for at in range(len(pictures)):
        own = found.boxes[found.pictures == at]
        leading[found.pictures == at] = ~np.tril(overlaps(own, own) > _SAME_OBJECT, -1).any(1)
    accuracy, objects = (each[leading] for each in on_objects(found, pictures))
    hit, first = np.unique(objects * (accuracy > _SAME_OBJECT), return_index=True)
    hit, first = hit[hit > 0], first[hit > 0]
    gains = np.zeros(sum(len(each.objects) for each in pictures))
    gains[hit - 1] = (first.argsort().argsort() + 1) / (first + 1) * accuracy[first]
    scores = found.scores[leading]
    agreement = _mean((accuracy / LOOSE).clip(0, 1), scores)
    enough = (scores[first] > CONFIDENT).sum() >= ENOUGH
    confident = int((scores > CONFIDENT).sum())
    return Measurement(agreement, confident, enough and agreement >= FLOOR, gains.mean(), gains)


def _on_views(found: TopRows, pictures: Sequence[Picture]) -> Measurement:
    """How well boxes lie on drawn objects, and follow a subject from one view to another."""
    count, scores = len(found.scores), found.scores
    # A box on no subject agrees with nothing. One whose subject is found only once is not tested.
    following, errors, leading = np.zeros(count), np.full(count, np.nan), np.ones(count, bool)
    views = np.full(count, -1)
    for subject in subjects(found, pictures):
        rows, table = subject.rows, overlaps(subject.boxes, subject.boxes)
        views[rows], same_view = subject.views, subject.views[:, None] == subject.views
        leading[rows] = ~np.tril(same_view & (table > _SAME_OBJECT), -1).any(1)
        table = table * (~same_view & leading[rows])
        following[rows] = np.nan if same_view.all() else table.max(1)
        if subject.keypoints is not None and not same_view.all():
            best = np.flatnonzero(leading[rows] & (following[rows] > _SAME_OBJECT))
            points, partners = subject.keypoints[best], subject.keypoints[table.argmax(1)[best]]
            errors[rows[best]] = _keypoint_errors(subject.boxes[best], points, partners)
    both = np.stack([following, (on_objects(found, pictures)[0] / LOOSE).clip(0, 1)])
    values = np.nansum(both, 0) / np.isfinite(both).sum(0)
    agreement, confident = _mean(values, scores), leading & (scores > CONFIDENT)
    is_confirmed = agreement >= FLOOR and (confident & (values >= FLOOR)).sum() >= ENOUGH
    error = float(np.nanmedian(errors)) if np.isfinite(errors).any() else 0
    gains = np.zeros(sum(len(each.views) for each in pictures) + 1)
    np.maximum.at(gains, views, np.nan_to_num(values) * scores * agreement)
    likelihood = agreement**2 * (1 - min(error, 2 * NEAR)) if is_confirmed else EXACT**2
    return Measurement(agreement, int(confident.sum()), is_confirmed, likelihood, gains[:-1], error)


def _mean(values: Array, scores: Array) -> float:
    weights = scores**2 * np.isfinite(values)
    return float(np.nansum(values * weights) / max(weights.sum(), 1e-30))


def _keypoint_errors(boxes: Array, points: Array, partners: Array) -> Array:
    """How far keypoints lie from their partner's. 1 if they are off the box, or in one place."""
    sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
    # To the nearest one, since a mirror exchanges left and right.
    distances = np.linalg.norm(points[:, :, None] - partners[:, None], axis=3).min(2)
    centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    near = np.median(abs(points - centres).max(2), 1) < (0.5 + NEAR) * sides
    apart = (np.ptp(points, axis=1).min(1) > NEAR * sides) | (points.shape[1] < 3)
    return np.where(near & apart, np.median(distances, 1) / sides, 1)
