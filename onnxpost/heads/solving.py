"""Solving for what no file holds and no list has: the sizes of priors, and a mean and a std.

An anchor that fires on a known box must give that box's size, and anchors that fire on one object
must agree. The anchor that has an expected detection's score gave that very box, so it counts most.
"""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from onnxpost.heads.measurement import TopRows, on_subjects
from onnxpost.heads.pictures import Pictures
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.readings import Reading
from onnxpost.heads.tuning import CONFIDENT, EXACT, FLOOR, NEAR, ROUNDS
from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry import iou

# For each equation: its factor for each prior [P], and for width and height its result and weight.
_Equations = tuple[Array, Array, Array]


def fired(reading: Reading, found: TopRows) -> Array:
    """For each prior, whether enough of it is among the best rows for its size to be tested."""
    assert found.priors is not None and reading.head.priors is not None
    count = sum(len(shapes) for _, shapes in reading.head.priors.levels)
    return np.bincount(found.priors, found.scores**2, count) > CONFIDENT**2


@np.errstate(all="ignore")
def with_fitted_sizes(
    reading: Reading, decode: Callable[[Reading], TopRows], pictures: Pictures
) -> Reading:
    """The reading with the sizes that explain best what `decode` gives on these pictures."""
    for _ in range(ROUNDS):  # better sizes tell better which boxes belong together
        found, priors = decode(reading), reading.head.priors
        assert priors is not None and priors.sizes is not None
        before = np.concatenate(priors.sizes)
        own = np.eye(len(before))[found.priors]
        among = _between_anchors(found.first(), own, pictures)
        equations = chain([among], _to_known_boxes(found, own, pictures))
        factors, results, weights = map(np.concatenate, zip(*equations, strict=True))
        changes = [_solve(factors, results[:, side], weights[:, side]) for side in (0, 1)]
        after = iter((before * np.exp(changes).T).clip(0.1, 1e5).round(2).tolist())
        sizes = [[tuple(next(after)) for _ in level] for level in priors.sizes]
        reading = reading.with_sizes(sizes, "fitted")
    return reading


def _solve(factors: Array, results: Array, trust: Array) -> Array:
    """Least squares that give up on mismatched pairs. A prior without equations stays as it is."""
    weights, damping = trust, EXACT**2 * np.eye(factors.shape[1])
    for step in range(ROUNDS, -1, -1):
        weighted = factors.T * weights
        solution = np.linalg.solve(weighted @ factors + damping, weighted @ results)
        weights = trust / (1 + ((factors @ solution - results) / (NEAR * (step or 1))) ** 2)
    return solution


def _between_anchors(found: TopRows, own: Array, pictures: Pictures) -> _Equations:
    _, together, boxes, _ = on_subjects(found, pictures)
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clip(1e-6)
    for centre, side in zip(centres.T, sides.T, strict=True):
        together &= abs(centre[:, None] - centre) < NEAR * np.sqrt(side[:, None] * side)
    a, b = np.nonzero(np.triu(together, 1))
    weights = found.scores[a] * found.scores[b] / together.sum(1)[a]
    return own[a] - own[b], np.log(sides[b] / sides[a]), np.c_[weights, weights]


def _to_known_boxes(found: TopRows, own: Array, pictures: Pictures) -> Iterator[_Equations]:
    for at, picture in enumerate(pictures):
        if not len(known := picture.objects):
            continue
        rows, limits = found.pictures == at, np.tile(picture.pixels.shape[1::-1], 2)
        boxes, scores = found.boxes[rows], found.scores[rows]
        centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
        # [n, known, 2, 2]: from a centre to each side, but for sides that the photo's edge cuts.
        reach = (known.reshape(-1, 2, 2) - centres[:, None, None]) * [[-1], [1]]
        uncut = ((known > 1) & (known < limits - 1)).reshape(-1, 2, 2)
        half = (reach * uncut).sum(2) / uncut.sum(1)
        off_centre = np.nan_to_num(np.ptp(reach, axis=2) / half / 4 * uncut.all(1)).max(2)
        trust = (reach > 0).all((2, 3)) * (off_centre < NEAR) * scores[:, None] ** 2
        if picture.known and picture.known.scores is not None:
            error = abs(scores[:, None] - picture.known.scores[: len(known)]) + off_centre
            trust = trust * (1 + (NEAR / (error + EXACT * NEAR)) ** 2)
        pick = np.arange(len(scores)), (trust * iou(boxes, known)).argmax(1)
        gaps = np.log(half[pick] / halves)
        weights = trust[pick][:, None] * np.isfinite(gaps)
        yield own[rows], np.nan_to_num(gaps, posinf=0, neginf=0), weights


def solve_scaling(best: Preparation, agreement: Callable[[Preparation], float]) -> Preparation:
    """A pattern search over brightness and contrast, of all channels alike and of each.

    A network's answer to them is too rough for gradients, and flat in some directions. So this
    finds values that give the owner's detections, which need not be the owner's own.
    """

    def moved(change: Array) -> Preparation:
        growth, grey = np.exp(change[3:]), 255 / 2
        mean = (grey + np.subtract(best.mean, grey) * growth + grey * change[:3]).round(1).tolist()
        return best._replace(mean=tuple(mean), std=tuple((growth * best.std).round(2).tolist()))

    directions = np.r_[np.eye(2).repeat(3, 1), np.eye(6)]
    for step in (1 - FLOOR) / 2 ** np.arange(ROUNDS):
        before = agreement(best)
        for change in step * np.c_[directions, -directions].reshape(-1, 6):
            while agreement(moved(change)) > agreement(best) + EXACT * NEAR:
                best = moved(change)
        if agreement(best) < before + EXACT / 2:
            break
    return best
