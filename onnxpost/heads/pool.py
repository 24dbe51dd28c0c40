"""Hypotheses, the one score that ranks them, and the one rule by which one beats another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from onnxpost.heads import checks
from onnxpost.heads.anchors import fired, with_fitted_sizes
from onnxpost.heads.checks import DOUBT, FATAL, Objection
from onnxpost.heads.experiment import DetectorRun, Experiment
from onnxpost.heads.measurement import Measurement, TopRows, estimate, measure
from onnxpost.heads.pictures import Picture, zoomed_pictures
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.readings import Reading
from onnxpost.heads.tuning import DISCOUNT, FINALISTS, MARGIN, STANDARD_ERRORS, WIDE_MARGIN
from onnxpost.model.runtime import RunFailure


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A reading and a preparation, with all that is known for and against them."""

    reading: Reading
    preparation: Preparation
    objections: tuple[Objection, ...] = ()
    measurement: Measurement = field(default_factory=Measurement)

    @cached_property
    def cost(self) -> float:
        return self.reading.cost + sum(each.cost for each in self.objections)

    @cached_property
    def score(self) -> float:
        return float(self.measurement.likelihood * DISCOUNT**self.cost)

    @property
    def is_stated(self) -> bool:
        """Whether the file settles it, with decoded boxes and the classes that it names."""
        return self.cost < 1 and self.reading.has_named_classes and not self.reading.head.coded

    @property
    def finds_nonsense(self) -> bool:
        """Fine-tuned detectors imagine things in drawings. That is no fault of boxes that are known
        to be decoded: by the file, or since the checks found each at its anchor.
        """
        head = self.reading.head
        is_at_anchors = head.priors and not (head.coded or self.objections)
        return self.measurement.is_nonsense and not (self.is_stated or is_at_anchors)

    @property
    def is_opposed(self) -> bool:
        """Whether there is more against it than a doubt."""
        return any(each.cost > DOUBT for each in self.objections)


class Pool:
    """Hypotheses that are measured on the same pictures. Without any, values on noise decide."""

    def __init__(self, experiment: Experiment, pictures: Sequence[Picture] = ()) -> None:
        self.experiment, self.pictures = experiment, tuple(pictures)
        self.members: list[Hypothesis] = []
        known = pictures[0].known if pictures else None
        self.has_known_boxes = known is not None
        self.has_expected = known is not None and known.scores is not None

    def ranking(self) -> list[Hypothesis]:
        return sorted(self.members, key=lambda each: -each.score)

    def beats(self, a: Hypothesis, b: Hypothesis) -> bool:
        """By a margin. Between two preparations, that must also be more than the noise."""
        if a.preparation == b.preparation:
            return a.score > MARGIN * b.score
        ours, theirs = np.broadcast_arrays(a.measurement.gains, b.measurement.gains)
        noise = np.std(ours - theirs) / max(len(ours) - 1, 1) ** 0.5
        margin = MARGIN if self.has_known_boxes else WIDE_MARGIN
        ahead = ours.mean() > max(margin * theirs.mean(), theirs.mean() + STANDARD_ERRORS * noise)
        return bool(ahead and a.measurement.is_confirmed)

    def first_run(self, preparation: Preparation) -> DetectorRun:
        experiment = self.experiment
        return experiment.run(self.pictures[0], preparation) if self.pictures else experiment.noise

    def tolerates(self, objections: Iterable[Objection]) -> bool:
        """In a reading that is put together from parts. Known boxes can overrule a doubt."""
        return all(self.has_known_boxes and each.cost <= DOUBT for each in objections)

    def add(self, readings: Iterable[Reading], preparation: Preparation) -> list[Hypothesis]:
        """Those that the values allow. Only families get the benefit of the doubt."""
        run, allowed = self.first_run(preparation), []
        for reading in readings:
            objections = run.against_scores(reading)
            if all(each.cost < FATAL for each in objections):
                objections = [*objections, *run.against_boxes(reading)]
            if reading.family or self.tolerates(objections):
                allowed.append(Hypothesis(reading, preparation, (*objections,)))
        added = []
        for each in self._shortlist(allowed):
            objections = [*dict.fromkeys([*each.objections, *checks.against_facts(each.reading)])]
            if all(objection.cost < FATAL for objection in objections):
                reading = each.reading.scored_as_usual()
                added.append(self.put(Hypothesis(reading, preparation, (*objections,))))
        return added

    def _shortlist(self, many: Sequence[Hypothesis]) -> Sequence[Hypothesis]:
        """Plain boxes, coded ones and those that still lack their sizes each have their places."""
        shortlist = [each for each in many if each.reading.family]
        for kind in range(3):
            own = [h for h in many if not h.reading.family and _kind(h.reading) == kind]
            if len(own) > FINALISTS and self.pictures:
                own.sort(key=lambda each: -estimate(self.rows(each), self.pictures))
            shortlist += own[:FINALISTS]
        return shortlist

    def put(self, hypothesis: Hypothesis, preparation: Preparation | None = None) -> Hypothesis:
        """Measures a hypothesis on these pictures, perhaps under another preparation."""
        own = Hypothesis(hypothesis.reading, preparation or hypothesis.preparation)
        try:
            found = measure(self.rows(own), self.pictures) if self.pictures else Measurement()
        except RunFailure:
            if own.preparation.size == self.experiment.size and own.preparation.fit != "tight":
                raise
            found = Measurement()  # it does not run at that size
        self.members.append(Hypothesis(own.reading, own.preparation, hypothesis.objections, found))
        return self.members[-1]

    def vary(self, start: Hypothesis, preparation: Preparation) -> Hypothesis:
        """Adds a hypothesis under another preparation. Fitted sizes are fitted anew."""
        varied = self.put(start, preparation)
        refits = self.has_known_boxes and start.reading.sizes == "fitted"
        return self.fit_sizes(varied) if refits and varied.measurement.confident else varied

    def fit_sizes(self, start: Hypothesis) -> Hypothesis:
        """Adds the hypothesis with the prior sizes that suit these pictures best."""
        rows = partial(
            self.experiment.top_rows, preparation=start.preparation, pictures=self.pictures
        )
        reading = with_fitted_sizes(start.reading, rows, self.pictures)
        return self.put(Hypothesis(reading, start.preparation, start.objections))

    def refit_on_zoomed_photos(self, start: Hypothesis) -> tuple[Hypothesis, int]:
        """Few photos leave some priors idle. Returns how many of them zooming does not wake."""
        pictures = self.pictures + zoomed_pictures(self.pictures)
        rows = partial(self.experiment.top_rows, preparation=start.preparation, pictures=pictures)
        reading = with_fitted_sizes(start.reading, rows, pictures)
        return replace(start, reading=reading), int((~fired(reading, rows(reading))).sum())

    def rows(self, hypothesis: Hypothesis) -> TopRows:
        return self.experiment.top_rows(hypothesis.reading, hypothesis.preparation, self.pictures)


def _kind(reading: Reading) -> int:
    return reading.head.coded + (reading.sizes == "placeholder")
