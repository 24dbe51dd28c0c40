"""Fitting the sizes of priors, which a raw export does not hold.

Anchors that fire on one object must agree on its size, which gives all sizes up to one scale for
widths and one for heights. Drawn objects give those scales, and so do objects that the edge of a
photo cuts, since their boxes end there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxpost.heads.checks import DOUBT, Objection
from onnxpost.heads.enumeration import with_stock_anchors
from onnxpost.heads.experiment import Trial
from onnxpost.heads.measurement import Detections, on_objects, subjects
from onnxpost.heads.pictures import ImageSize, Picture
from onnxpost.heads.ranking import Tested
from onnxpost.heads.readings import Reading
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode.priors import prior_levels

_ROUNDS = 4
_STOCK_DEVIATION = 0.08  # the mean of the logarithms, beyond which a stock set is not the one
_NEAR = 0.12  # of a box's side: the distance between two centres on one object
_LOG_SCALES = np.linspace(-1.5, 1.5, 151)
_FEWEST_CUT = 6  # boxes that end at an edge, for each of the two scales
_ENOUGH_WEIGHT = 0.3  # of pairs with other priors, for a prior's size to count as measured
_UNSCALED = Objection(
    "nothing showed the scale of its anchors; photos of large objects in --images can", DOUBT
)


class FittedAnchors(NamedTuple):
    reading: Reading
    precision: Array  # of each prior's size; 0 where it fired too seldom for that to be known
    scaled: bool  # whether the two common scales were found


def with_anchors(tested: Tested, trial: Trial, has_photos: bool) -> Tested:
    """With fitted anchors, or with the stock ones that those come close to.

    Every prior must be measured, unless the user's own photos show that a few are hardly used.
    """
    reading, fit = tested.reading, fit_anchors(tested.reading, trial)
    known, total = int(np.count_nonzero(fit.precision)), len(fit.precision)
    stock, comparable = _stock_sets(reading), known >= min(3, total)

    if comparable and (nearest := _matching_stock(stock, fit)):
        text = f"its anchors are stock ones, as {known} of its {total} priors show"
        objections = tested.objections if fit.scaled else (*tested.objections, _UNSCALED)
        return replace(tested, reading=nearest, anchors=text, objections=objections)
    if known < (2 / 3 * total if has_photos else total):
        missing = f"the test pictures showed {known} of its {total} priors"
    elif not fit.scaled:
        missing = "nothing showed their scale"
    else:
        text = f"its anchors are fitted, {known} of {total} by measurement"
        return replace(tested, reading=fit.reading, anchors=text)
    likeliest = fit.reading if comparable else next(iter(stock), reading)
    likeliest = replace(likeliest, guessed_sizes=reading.guessed_sizes or comparable)
    return replace(tested, reading=likeliest, missing=missing)


def _stock_sets(reading: Reading) -> list[Reading]:
    """The reading with each set of anchors that it may have, its family's own first."""
    stock = with_stock_anchors(reading)
    if not (stock or reading.guessed_sizes):
        return [reading]
    own = reading.nearest.priors and reading.nearest.priors.sizes
    return sorted(stock, key=lambda each: bool(each.head.priors and each.head.priors.sizes != own))


def _matching_stock(stock: Sequence[Reading], fit: FittedAnchors) -> Reading | None:
    deviations = {each: _deviation(sizes_of(each), fit) for each in stock}
    close = [each for each in stock if deviations[each] < _STOCK_DEVIATION]
    if not close:
        return None
    # YOLOv7's anchors are YOLOv5's at another scale, so without a scale the commoner set must win.
    return min(close, key=deviations.__getitem__) if fit.scaled else close[0]


def _deviation(sizes: Array, fit: FittedAnchors) -> float:
    """How far a set of sizes is from the fitted one. Priors that seldom fired count for less."""
    gaps = np.log(sizes / sizes_of(fit.reading))
    scale = np.median(gaps[fit.precision > 0], 0)
    scatter = np.average(abs(gaps - scale).mean(1), weights=fit.precision)
    # A tenth of the scale is owed to where boxes are taken to end.
    return float(scatter + (max(abs(scale).max() - 0.1, 0) / 2 if fit.scaled else 0))


@np.errstate(all="ignore")
def fit_anchors(reading: Reading, trial: Trial) -> FittedAnchors:
    """The reading with the sizes of priors that explain its detections best."""
    pictures, size = trial.pictures, trial.experiment.size
    priors = _prior_of_each_anchor(reading, size)
    for _ in range(_ROUNDS):  # better sizes tell better which anchors belong together
        found = trial.detections(reading)
        factors, weights = _relative_sizes(found, priors[found.anchors], priors.max() + 1, pictures)
        reading = _scaled(reading, factors)
        found, doubled = map(trial.detections, (reading, _scaled(reading, np.log([2, 2]))))
        scale, scaled = _scale_from_objects(found, doubled.boxes - found.boxes, pictures)
        if not scaled and (edges := _scale_from_edges(found, pictures, size)) is not None:
            scale, scaled = edges, True
        reading = _scaled(reading, scale)
    measured = weights > _ENOUGH_WEIGHT
    if reading.head.box == "deltas":
        reading = _squared(reading, measured)
    return FittedAnchors(reading, np.sqrt(weights) * measured, scaled)


def sizes_of(reading: Reading) -> Array:
    """The width and height of each prior, level after level."""
    assert reading.head.priors is not None
    return np.concatenate([shapes for _, shapes in reading.head.priors.levels])


def _prior_of_each_anchor(reading: Reading, size: ImageSize) -> Array:
    assert reading.head.priors is not None
    numbers, first = [], 0
    for (_, shapes), level in zip(
        reading.head.priors.levels, prior_levels(reading.head, size), strict=True
    ):
        own, cells = first + np.arange(len(shapes)), len(level) // len(shapes)
        numbers.append(own.repeat(cells) if reading.head.prior_by_prior else np.tile(own, cells))
        first += len(shapes)
    return np.concatenate(numbers)


def _scaled(reading: Reading, logarithms: Array) -> Reading:
    priors = reading.head.priors
    assert priors is not None
    sizes = iter((sizes_of(reading) * np.exp(logarithms)).clip(0.1, 1e5).round(1).tolist())
    levels = tuple(tuple(tuple(next(sizes)) for _ in shapes) for _, shapes in priors.levels)
    changed = reading.changed(priors=priors.model_copy(update={"sizes": levels}))
    return replace(changed, guessed_sizes=False)


def _squared(reading: Reading, measured: Array) -> Reading:
    """Priors that are all nearly square are square. The rest is where boxes are taken to end."""
    aspects = np.log(sizes_of(reading) / sizes_of(reading)[:, ::-1])
    nearly_square = abs(aspects[measured]).max(initial=0) < 0.3
    return _scaled(reading, -aspects / 2) if nearly_square else reading


def _relative_sizes(
    found: Detections, priors: Array, count: int, pictures: Sequence[Picture]
) -> tuple[Array, Array]:
    """The logarithm of a factor for each prior's sides, and the weight of the evidence for it."""
    firsts, seconds, gaps = [], [], []
    for subject in subjects(found, pictures):
        start, end = subject.boxes[:, :2], subject.boxes[:, 2:]
        centres, sides = (start + end) / 2, (end - start).clip(1e-6)
        reach = _NEAR * np.sqrt(sides[:, None] * sides)
        together = (abs(centres[:, None] - centres) < reach).all(2)
        own = priors[subject.rows]
        # An object that the picture's edge cuts has that size in this view alone.
        alike = (subject.whole[:, None] & subject.whole) | (subject.views[:, None] == subject.views)
        a, b = np.nonzero(together & alike & (own[:, None] < own))
        firsts.append(subject.rows[a])
        seconds.append(subject.rows[b])
        gaps.append(np.log(sides[b] / sides[a]))
    a, b, gap = np.concatenate(firsts), np.concatenate(seconds), np.concatenate(gaps)
    equations = np.eye(count)[priors[a]] - np.eye(count)[priors[b]]
    trust = weights = (found.scores[a] * found.scores[b]).astype(float)
    for tolerance in (0.6, 0.3, 0.15, 0.1, 0.1):  # least squares that give up on mismatched pairs
        weighted = equations.T * weights
        solution = np.linalg.solve(weighted @ equations + 1e-3 * np.eye(count), weighted @ gap)
        weights = trust / (1 + ((equations @ solution - gap) ** 2).sum(1) / tolerance**2)
    return solution, abs(equations).T @ weights


def _scale_from_objects(
    found: Detections, slopes: Array, pictures: Sequence[Picture]
) -> tuple[Array, bool]:
    """Logarithms of the scales that put boxes best on the drawn objects, and whether they do.

    The corners are linear in the priors' sizes, with these `slopes`.
    """
    drawn = np.flatnonzero([len(pictures[at].objects) for at in found.pictures])[:400]
    if not len(drawn):
        return np.zeros(2), False
    own, weights = found._replace(pictures=found.pictures[drawn]), found.scores[drawn] ** 2

    def matches(scale: Array) -> tuple[Array, Array]:
        boxes = found.boxes[drawn] + slopes[drawn] * np.tile(np.exp(scale) - 1, 2)
        return on_objects(own._replace(boxes=boxes.astype(np.float32)), pictures)

    scale = np.zeros(2)
    for direction, steps in (((1, 1), 6), ((1, -1), 6), ((1, 0), 1), ((0, 1), 1)):
        tried = scale + _LOG_SCALES[75 - 12 * steps : 76 + 12 * steps : steps, None] * direction
        scale = max(tried, key=lambda each: matches(each)[0] ** 2 @ weights)
    overlaps, objects = matches(scale)
    hits = np.unique(objects[(overlaps > 0.75) & (weights > 0.1)])
    near = weights * (overlaps > 0.4)  # the others are on something else, or too small to be exact
    sound = near.sum() > 0.6 * weights.sum() and overlaps @ near > 0.8 * near.sum()
    return scale, bool(len(hits) >= 8 and sound)


def _scale_from_edges(
    found: Detections, pictures: Sequence[Picture], size: ImageSize
) -> Array | None:
    """The logarithms of the scales with which many boxes end at a photo's edge, and few beyond."""
    on_photos = np.flatnonzero([not len(pictures[at].objects) for at in found.pictures])
    if not len(on_photos):
        return None
    regions = np.array([pictures[at].views[0].region for at in found.pictures[on_photos]])
    regions, boxes = regions.clip(0, size[::-1] * 2), found.boxes[on_photos]
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    room = np.minimum(centres - regions[:, :2], regions[:, 2:] - centres)
    # For each scale and box: how far the box stays from the edge, as a logarithm.
    gaps = np.nan_to_num(np.log(room / halves), nan=np.inf) - _LOG_SCALES[:, None, None]
    at_edge = np.exp(-0.5 * (gaps / 0.04) ** 2)
    support = np.einsum("snd,n->sd", at_edge - 2 * (gaps < -0.12), found.scores[on_photos])
    best = support.argmax(0)
    cut = [np.unique(found.pictures[on_photos][at_edge[best[d], :, d] > 0.5]) for d in (0, 1)]
    return _LOG_SCALES[best] if min(map(len, cut)) >= _FEWEST_CUT else None
