"""How well decoded boxes agree with known ones: drawn, labelled, expected, or in another view."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnxpost.heads import tuning
from onnxpost.heads.pictures import Pictures
from onnxpost.heads.tuning import CONFIDENT, ENOUGH, EXACT, FLOOR, LOOSE, NEAR, NEIGHBOURS, TWIN_IOU
from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry import iou

_SAME_OBJECT = 0.5  # the IoU from which AP counts a box as found


class TopRows(NamedTuple):
    """Anchors of several pictures, best first."""

    pictures: Array  # [n], the place of each one's picture
    scores: Array
    class_scores: Array  # [n, k], those of its best few classes
    boxes: Array  # [n, 4]
    keypoints: Array | None = None  # [n, P, 2 or 3], where their coding is to be tested
    priors: Array | None = None  # [n], the number of each one's prior size

    def first(self, count: int = tuning.MOST_ROWS) -> "TopRows":
        return TopRows._make(each if each is None else each[:count] for each in self)


@dataclass(frozen=True, eq=False)
class Measurement:
    gains: Array  # how well each object was found
    agreement: float = 0  # with the known boxes, from 0 to 1
    confident: int = 0  # boxes, after suppression
    is_confirmed: bool = False  # the agreement is high, and rests on enough boxes
    likelihood: float = EXACT**2  # what it adds to a score; the same for all that show nothing
    keypoint_error: float = 0  # between views, as a fraction of the box
    is_exact: bool = False  # nothing but rounding sets it apart from the expected detections


NOTHING = Measurement(np.zeros(1))


@np.errstate(all="ignore")
def measure(found: TopRows, pictures: Pictures) -> Measurement:
    """What speaks for a hypothesis whose best anchors on `pictures` these are."""
    if (known := pictures[0].known) is None:
        result = _on_views(found.first(), pictures) if len(found.scores) else NOTHING
    else:
        limits = np.array([each.pixels.shape[1::-1] * 2 for each in pictures])
        found = found._replace(boxes=found.boxes.clip(0, limits[found.pictures]))
        result = (_on_labels if known.scores is None else _on_expected)(found, pictures)
    # Columns that are mistaken for classes score about as high as the true one.
    class_margin = _mean(found.scores**2 / (found.class_scores**2).sum(1), found.scores)
    factor = min(class_margin / FLOOR, 1) if result.is_confirmed else 1
    return replace(result, likelihood=result.likelihood * factor)


def _on_expected(found: TopRows, pictures: Pictures) -> Measurement:
    """For each expected detection, how close the nearest anchor comes in box and in score."""
    closeness = []
    for at, picture in enumerate(pictures):
        assert picture.known is not None and picture.known.scores is not None
        own, expected = found.pictures == at, picture.known.scores[: len(picture.objects)]
        table = iou_to_a_pixel(picture.objects, found.boxes[own])
        gaps = abs(found.class_scores[own] - expected[:, None, None]).min(2)
        # An anchor with the same box and a higher score would have been reported in its place.
        highest = ((iou(picture.objects, picture.objects) > _SAME_OBJECT) * expected).max(1)
        excess = ((table > TWIN_IOU) * found.scores[own]).max(1, initial=0) - highest
        closeness.append((table * (1 - np.maximum(gaps, excess[:, None]))).max(1, initial=0))
    errors = 1 - np.concatenate(closeness)
    gains, agreement = EXACT / (EXACT + errors), 1 - errors.mean()
    is_confirmed, is_exact = agreement >= FLOOR, agreement > 1 - EXACT
    return Measurement(gains, agreement, len(errors), is_confirmed, gains.mean(), 0, is_exact)


def _on_labels(found: TopRows, pictures: Pictures) -> Measurement:
    """For each labelled object, its share of the AP over all classes, times its box's IoU."""
    gains = np.zeros(sum(len(each.objects) for each in pictures))
    found = found.first(NEIGHBOURS * len(gains))
    leading = np.zeros(len(found.scores), bool)
    for own in (found.pictures == at for at in range(len(pictures))):
        leading[own] = _leading(iou(found.boxes[own], found.boxes[own]))
    accuracy, objects = (each[leading] for each in _on_objects(found, pictures))
    hit, first = np.unique(objects * (accuracy > _SAME_OBJECT), return_index=True)
    hit, first, scores = hit[hit > 0], first[hit > 0], found.scores[leading]
    gains[hit - 1] = (first.argsort().argsort() + 1) / (first + 1) * accuracy[first]
    # A weak detector is often wrong, so only its best boxes say how well they are decoded.
    agreement = _mean((accuracy / LOOSE).clip(0, 1)[: 2 * ENOUGH], scores[: 2 * ENOUGH])
    is_confirmed = (scores[first] > CONFIDENT).sum() >= ENOUGH and agreement >= FLOOR
    return Measurement(gains, agreement, (scores > CONFIDENT).sum(), is_confirmed, gains.mean())


def _on_views(found: TopRows, pictures: Pictures) -> Measurement:
    """How well boxes lie on drawn objects, and follow a subject from one view to another."""
    scores, (views, same_subject, boxes, points) = found.scores, on_subjects(found, pictures)
    table, elsewhere = iou(boxes, boxes) * same_subject, same_subject & (views[:, None] != views)
    leading = _leading(table * ~elsewhere)
    table *= elsewhere & leading
    # A box on no subject agrees with nothing. One whose subject is found only once is not tested.
    following = np.where(elsewhere.any(1) | (views < 0), table.max(1), np.nan)
    both = np.stack([following, (_on_objects(found, pictures)[0] / LOOSE).clip(0, 1)])
    values, error = np.nansum(both, 0) / np.isfinite(both).sum(0), 0.0
    if points is not None and (best := leading & (following > _SAME_OBJECT)).any():
        error = _keypoint_error(boxes[best], points[best], points[table.argmax(1)[best]])
    agreement, confident = _mean(values, scores), leading & (scores > CONFIDENT)
    is_confirmed = agreement >= FLOOR and (confident & (values >= FLOOR)).sum() >= ENOUGH
    gains = np.zeros(sum(len(each.views) for each in pictures) + 1)
    np.maximum.at(gains, views, np.nan_to_num(values) * scores * agreement)
    likelihood = agreement**2 * (1 - min(error, 1 - FLOOR)) if is_confirmed else EXACT**2
    return Measurement(gains[:-1], agreement, confident.sum(), is_confirmed, likelihood, error)


def on_subjects(found: TopRows, pictures: Pictures) -> tuple[Array, Array, Array, Array | None]:
    """The view that each row's centre lies on, or -1, and [n, n] whether two show one subject.

    Then the boxes and the keypoints in fractions of that subject, as if it were not mirrored.
    """
    every = [(at, *view) for at, picture in enumerate(pictures) for view in picture.views]
    places, names, regions, mirrored = map(np.array, zip(*every, strict=True))
    centres = (found.boxes[:, None, :2] + found.boxes[:, None, 2:]) / 2
    inside = ((centres >= regions[:, :2]) & (centres <= regions[:, 2:])).all(2)
    inside &= found.pictures[:, None] == places
    views = np.where(inside.any(1), inside.argmax(1), -1)
    regions = np.where(mirrored[:, None], regions[:, [2, 1, 0, 3]], regions)[views, None]
    origin, extent = regions[..., :2], regions[..., 2:] - regions[..., :2]
    boxes = ((found.boxes.reshape(-1, 2, 2) - origin) / extent).reshape(-1, 4)
    boxes = np.where(mirrored[views, None], boxes[:, [2, 1, 0, 3]], boxes)
    points = None if found.keypoints is None else (found.keypoints[..., :2] - origin) / extent
    same_subject = (names[:, None] == names)[views][:, views] & (views >= 0) & (views[:, None] >= 0)
    return views, same_subject, boxes, points


def _on_objects(found: TopRows, pictures: Pictures) -> tuple[Array, Array]:
    """For each detection, its best IoU with a known box, and that box's number from 1; or NaN."""
    counts = np.array([len(picture.objects) for picture in pictures])
    objects = np.concatenate([np.zeros((1, 4)), *(each.objects for each in pictures)])
    own = found.pictures[:, None] == np.r_[-1, np.repeat(np.arange(len(pictures)), counts)]
    table = iou(found.boxes, objects) * own
    return np.where(counts[found.pictures] > 0, table.max(1), np.nan), table.argmax(1)


def _leading(overlaps: Array) -> Array:
    """The rows that no better one overlaps."""
    return np.asarray(~np.tril(overlaps > _SAME_OBJECT, -1).any(1))


def _mean(values: Array, scores: Array) -> float:
    weights = scores**2 * np.isfinite(values)
    return float(np.nansum(values * weights) / max(weights.sum(), 1e-30))


def _keypoint_error(boxes: Array, points: Array, partners: Array) -> float:
    """How far keypoints lie from their partner's. 1 if they are off the box, or in one place."""
    sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
    # To the nearest one, since a mirror exchanges left and right.
    distances = np.linalg.norm(points[:, :, None] - partners[:, None], axis=3).min(2)
    centres = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    near = np.median(abs(points - centres).max(2), 1) < (0.5 + NEAR) * sides
    apart = (np.ptp(points, axis=1).min(1) > NEAR * sides) | (points.shape[1] < 3)
    return float(np.median(np.where(near & apart, np.median(distances, 1) / sides, 1)))


def iou_to_a_pixel(a: Array, b: Array) -> Array:
    """IoU [n, m], but 1 within a pixel: owners often cut boxes to whole pixels, small ones too."""
    return np.where(abs(a[:, None] - b).max(2, initial=0) <= 1, 1, iou(a, b))
