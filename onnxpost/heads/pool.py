"""Hypotheses, the one score that ranks them, and the one rule by which one beats another."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxpost.heads import parts
from onnxpost.heads.enumeration import with_stock_sizes
from onnxpost.heads.experiment import Experiment
from onnxpost.heads.measurement import Measurement, TopRows
from onnxpost.heads.pictures import Pictures
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.readings import Reading
from onnxpost.heads.solving import with_fitted_sizes
from onnxpost.heads.tuning import CLOSE, DISCOUNT, ENOUGH, FLOOR, GOOD, MARGIN, NEAR, SIGMAS


class Hypothesis(NamedTuple):
    reading: Reading
    preparation: Preparation
    found: Measurement

    @property
    def score(self) -> float:
        return float(self.found.likelihood * DISCOUNT**self.reading.cost)

    @property
    def finds_nonsense(self) -> bool:
        """Whether it finds much that agrees with nothing. Fine-tuned detectors imagine things in
        drawings, so that is no fault of boxes that the file or the checks show to be decoded.
        """
        reading, head = self.reading, self.reading.head
        is_at_anchors = head.priors and not (head.coded or reading.objections)
        is_far = self.found.confident >= 2 * ENOUGH and self.found.agreement < 1 - FLOOR
        return is_far and not (reading.is_stated or is_at_anchors)


class Pool:
    """Hypotheses that are measured on the same pictures. Without any, their costs decide."""

    def __init__(self, experiment: Experiment, pictures: Pictures = ()) -> None:
        self.experiment, self.pictures = experiment, pictures
        self.members: list[Hypothesis] = []
        self._added = set[tuple[Reading, Preparation]]()
        known = pictures[0].known if pictures else None
        self.has_known_boxes = known is not None
        self.has_expected = known is not None and known.scores is not None

    @property
    def best(self) -> Hypothesis:
        return max(self.members, key=lambda each: each.score)

    def ranking(self) -> list[Hypothesis]:
        return sorted(dict.fromkeys(self.members), key=lambda each: -each.score)

    def beats(self, a: Hypothesis, b: Hypothesis) -> bool:
        """By a margin and, between two preparations, beyond noise. An exact match has none."""
        if a.preparation == b.preparation:
            return a.score > MARGIN * b.score
        ours, theirs = np.broadcast_arrays(a.found.gains, b.found.gains)
        noise = 0 if a.found.is_exact else np.std(ours - theirs) / max(len(ours) - 1, 1) ** 0.5
        margin = MARGIN if self.has_known_boxes else 1 / FLOOR
        ahead = ours.mean() > max(margin * theirs.mean(), theirs.mean() + SIGMAS * noise)
        return bool(ahead and a.found.is_confirmed)

    def settles(self, best: Hypothesis) -> bool:
        """Whether no other reading need be tried."""
        reading, found = best.reading, best.found
        if self.has_expected:
            return found.agreement > 1 - CLOSE
        is_good = found.is_confirmed and found.agreement > GOOD and found.keypoint_error < NEAR
        is_usual = reading.cost <= 1 + reading.has_open_sizes and not reading.objections
        return (is_good and is_usual) or (reading.is_stated and not self.has_known_boxes)

    def rows(self, reading: Reading, preparation: Preparation) -> TopRows:
        return self.experiment.top_rows(reading, preparation, self.pictures)

    def put(self, reading: Reading, preparation: Preparation) -> Hypothesis:
        found = self.experiment.measure(reading, preparation, self.pictures)
        self.members.append(Hypothesis(reading, preparation, found))
        return self.members[-1]

    def agreement(self, reading: Reading, preparation: Preparation) -> float:
        return self.put(reading, preparation).found.agreement

    def vary(self, reading: Reading, preparation: Preparation) -> Hypothesis:
        """`put`, for a reading whose sizes may have been fitted under another preparation."""
        varied = self.put(reading, preparation)
        refits = self.has_known_boxes and reading.sizes == "fitted" and varied.found.confident
        return self.fit_sizes(varied) if refits else varied

    def fit_sizes(self, start: Hypothesis) -> Hypothesis:
        """Adds the hypothesis with the prior sizes that suit these pictures best."""
        rows = partial(self.rows, preparation=start.preparation)
        return self.put(with_fitted_sizes(start.reading, rows, self.pictures), start.preparation)

    def add(self, readings: Iterable[Reading], preparation: Preparation) -> None:
        """The best of each box coding that lacks its sizes gets stock ones, and fitted ones."""
        new = [each for each in readings if (each, preparation) not in self._added]
        self._added |= {(each, preparation) for each in new}
        added, best_of = [self.put(each, preparation) for each in new], {}
        for each in sorted(added, key=_by_agreement):
            head = each.reading.head
            if head.priors and each.reading.has_open_sizes and each.found.confident:
                coding = head.box, head.coding, head.prior_by_prior, head.priors.step
                best_of[coding, each.reading.family and each.reading.score_key] = each
        for each in best_of.values():
            stock = [self.put(sized, preparation) for sized in with_stock_sizes(each.reading)]
            added += [*stock, self.fit_sizes(max([each, *stock], key=_by_agreement))]
        self.add_details(added)

    def add_details(self, hypotheses: Iterable[Hypothesis]) -> None:
        """Other codings of the keypoints, or what owners vary in a decoding, for the best few."""
        for each in sorted(hypotheses, key=lambda h: -h.score)[:ENOUGH]:
            details = parts.KEYPOINT_CODINGS if each.found.keypoint_error > NEAR / 2 else []
            if self.has_expected and not each.found.is_exact:
                details = parts.variations(each.reading.head)
            for keys in [] if each.reading.fixed else details:
                self.put(each.reading.changed(**keys), each.preparation)


def _by_agreement(hypothesis: Hypothesis) -> tuple[float, float]:
    reading, _, found = hypothesis
    return hypothesis.score * found.is_confirmed, found.agreement * DISCOUNT**reading.cost
