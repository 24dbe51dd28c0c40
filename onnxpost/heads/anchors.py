"""Solving for the sizes of priors, which a raw export does not hold.

An anchor that fires on a known box must give that box's size, and anchors that fire on one object
must agree. The anchor that has an expected detection's score gave that very box, so it counts most.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from onnxpost.heads.measurement import TopRows, subjects
from onnxpost.heads.pictures import Picture
from onnxpost.heads.readings import Reading
from onnxpost.heads.reproduction import overlaps
from onnxpost.heads.tuning import CONFIDENT, EXACT, NEAR, ROUNDS
from onnxpost.reference.arrays import Array

# For each equation: its factor for each prior [P], and for width and height its result and weight.
_Equations = tuple[Array, Array, Array]


def sizes_of(reading: Reading) -> Array:
    """The width and height of each prior, level after level."""
    assert reading.head.priors is not None
    return np.concatenate([shapes for _, shapes in reading.head.priors.levels])


def fired(reading: Reading, found: TopRows) -> Array:
    """For each prior, whether enough of it is among the best rows for its size to be tested."""
    assert found.priors is not None
    return np.bincount(found.priors, found.scores**2, len(sizes_of(reading))) > CONFIDENT**2


@np.errstate(all="ignore")
def with_fitted_sizes(
    reading: Reading, decode: Callable[[Reading], TopRows], pictures: Sequence[Picture]
) -> Reading:
    """The reading with the sizes that explain best what `decode` gives on these pictures."""
    for _ in range(ROUNDS):  # better sizes tell better which boxes belong together
        found = decode(reading)
        assert found.priors is not None and reading.head.priors is not None
        own = np.eye(len(sizes_of(reading)))[found.priors]
        parts = [*_between_anchors(found, own, pictures), *_to_known_boxes(found, own, pictures)]
        factors, results, weights = map(np.concatenate, zip(*parts, strict=True))
        changes = [_solve(factors, results[:, side], weights[:, side]) for side in (0, 1)]
        sizes = iter((sizes_of(reading) * np.exp(changes).T).clip(0.1, 1e5).round(2).tolist())
        levels = [[tuple(next(sizes)) for _ in shapes] for _, shapes in reading.head.priors.levels]
        priors = reading.head.priors.model_copy(update={"sizes": tuple(map(tuple, levels))})
        reading = replace(reading.changed(priors=priors), sizes="fitted")
    return reading


def _solve(factors: Array, results: Array, trust: Array) -> Array:
    """Least squares that give up on mismatched pairs. A prior without equations stays as it is."""
    weights = trust
    for step in range(ROUNDS, -1, -1):
        weighted = factors.T * weights
        damping = EXACT**2 * np.eye(len(weighted))
        solution = np.linalg.solve(weighted @ factors + damping, weighted @ results)
        weights = trust / (1 + ((factors @ solution - results) / (NEAR * (step or 1))) ** 2)
    return solution


def _between_anchors(found: TopRows, own: Array, pictures: Sequence[Picture]) -> list[_Equations]:
    equations = []
    for subject in subjects(found, pictures):
        start, end, rows = subject.boxes[:, :2], subject.boxes[:, 2:], subject.rows
        centres, sides = (start + end) / 2, (end - start).clip(1e-6)
        together = (abs(centres[:, None] - centres) < NEAR * np.sqrt(sides[:, None] * sides)).all(2)
        a, b = np.nonzero(np.triu(together, 1))
        weights = found.scores[rows[a]] * found.scores[rows[b]] / together.sum(1)[a]
        gaps = np.log(sides[b] / sides[a])
        equations.append((own[rows[a]] - own[rows[b]], gaps, np.c_[weights, weights]))
    return equations


def _to_known_boxes(found: TopRows, own: Array, pictures: Sequence[Picture]) -> list[_Equations]:
    equations = []
    for at, picture in enumerate(pictures):
        if not len(picture.objects):
            continue
        rows, known = np.flatnonzero(found.pictures == at), picture.objects
        boxes, scores = found.boxes[rows], found.scores[rows]
        centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
        # [n, known, 2, 2]: from a centre to each side, but for sides that the photo's edge cuts.
        reach = (known.reshape(-1, 2, 2) - centres[:, None, None]) * [[-1], [1]]
        uncut = ((known > 1) & (known < np.tile(picture.pixels.shape[1::-1], 2) - 1)).reshape(
            -1, 2, 2
        )
        half = (reach * uncut).sum(2) / uncut.sum(1)
        off_centre = np.nan_to_num(abs(np.diff(reach, axis=2))[:, :, 0] / half / 4 * uncut.all(1))
        near = (reach > 0).all((2, 3)) & (off_centre < NEAR).all(2)
        trust = near * scores[:, None] ** 2
        if picture.known and picture.known.scores is not None:
            error = abs(scores[:, None] - picture.known.scores[: len(known)]) + off_centre.max(2)
            trust = trust * (1 + (NEAR / (error + EXACT * NEAR)) ** 2)
        pick = np.arange(len(rows)), (trust * overlaps(boxes, known)).argmax(1)
        gaps = np.log(half[pick] / halves)
        weights = trust[pick][:, None] * np.isfinite(gaps)
        equations.append((own[rows], np.where(np.isfinite(gaps), gaps, 0), weights))
    return equations
