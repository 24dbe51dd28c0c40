"""Weighing what speaks for and against readings, and putting them in order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnxpost.heads import checks, parts
from onnxpost.heads.checks import Objection
from onnxpost.heads.experiment import Run, Trial
from onnxpost.heads.measurement import GOOD_PURITY, MANY_BOXES, Measurement
from onnxpost.heads.readings import Reading

_ODDNESS_COST = 0.95  # an unusual reading must measure better by this factor for each odd part
_OBJECTION_COST = 0.85
GOOD_QUALITY, _GOOD_CODED_QUALITY = 0.85, 0.92
_KEYPOINT_ERROR = 0.12  # of a box's side
FINALISTS = 48
_MOST_MEASURED = 80  # of the plain and of the coded readings that are put together from parts


@dataclass(frozen=True)
class Tested:
    """A reading with all that is known for and against it."""

    reading: Reading
    objections: tuple[Objection, ...]
    measurement: Measurement = field(default_factory=Measurement)
    anchors: str | None = None  # how its anchors were established, if it has any
    missing: str | None = None  # why they could not be

    @cached_property
    def oddness(self) -> float:
        """The reading's own, and 1 more if the metadata names another number of classes."""
        reading = self.reading
        miscounts = reading.facts.named_classes and not checks.has_named_classes(reading)
        return reading.oddness + (1 if miscounts else 0)

    @property
    def is_opposed(self) -> bool:
        """Whether there is more against it than a doubt."""
        return any(each.weight > checks.DOUBT for each in self.objections)

    @property
    def is_plausible(self) -> bool:
        """Whether it is more than the least bad of the readings."""
        has_sizes = not (self.missing or self.reading.guessed_sizes)
        return has_sizes and not self.is_opposed and self.oddness < 2

    @property
    def keypoints_fail(self) -> bool:
        return (self.measurement.keypoint_error or 0) > _KEYPOINT_ERROR

    @property
    def merit(self) -> float:
        costs = _ODDNESS_COST**self.oddness * _OBJECTION_COST ** len(self.objections)
        keypoints = 0.8 if self.keypoints_fail else 1 - (self.measurement.keypoint_error or 0) / 3
        return float(self.measurement.merit * costs * keypoints)

    @property
    def convincing(self) -> bool:
        """Whether no other reading need be tried. Plain boxes leave less room for small errors."""
        reading, found = self.reading, self.measurement
        usual = self.oddness - reading.unread_cost <= 1 and not reading.may_miss_columns
        sound = not (self.objections or self.keypoints_fail) and found.purity >= GOOD_PURITY
        needed = _GOOD_CODED_QUALITY if reading.head.coded else GOOD_QUALITY
        return usual and sound and found.on_objects and found.quality > needed

    @property
    def stated(self) -> bool:
        """Whether the file settles it, with decoded boxes and the classes that it names."""
        reading, found = self.reading, self.measurement
        usual = self.oddness == 0 and not (self.objections or reading.head.coded)
        contradicted = found.confident >= MANY_BOXES and found.agreement <= 0.4
        return usual and checks.has_named_classes(reading) and not contradicted

    def measured(self, trial: Trial) -> "Tested":
        return replace(self, measurement=trial.measure(self.reading))

    def with_best_keypoints(self, trial: Trial) -> "Tested":
        """With another coding of its keypoints, if they then follow the pictures clearly better."""
        if self.reading.fixed or self.measurement.keypoint_error is None:
            return self
        readings = [self.reading.changed(**coding) for coding in parts.KEYPOINT_CODINGS]
        others = [replace(self, reading=each).measured(trial) for each in readings]
        best = min(others, key=lambda each: each.measurement.keypoint_error or 1)
        clearly = (best.measurement.keypoint_error or 1) < 0.8 * self.measurement.keypoint_error
        return best if clearly else self


def checked(readings: Iterable[Reading], run: Run) -> list[Tested]:
    """The readings that these values allow. Only families get the benefit of the doubt."""
    kept = []
    for reading in readings:
        objections = run.against_scores(reading)
        if not any(each.fatal for each in objections):
            objections = [*objections, *run.against_boxes(reading)]
        if not objections or reading.family:
            objections = [*objections, *checks.against_facts(reading)]
            if not any(each.fatal for each in objections):
                kept.append(Tested(reading, tuple(dict.fromkeys(objections))))
    return kept


def ranked(readings: Sequence[Reading], trial: Trial) -> list[Tested]:
    """The readings that the trial allows, measured, and the best first."""
    allowed = checked(readings, trial.first_run)
    shortlist = [each for each in allowed if each.reading.family]
    for coded in (False, True):
        others = [t for t in allowed if not t.reading.family and t.reading.head.coded == coded]
        if len(others) > _MOST_MEASURED:
            others.sort(key=lambda each: -trial.promise(each.reading))
        shortlist += others[:_MOST_MEASURED]
    ranking, best = by_merit(each.measured(trial) for each in shortlist), 0.0
    for at, each in enumerate(ranking[:FINALISTS]):
        if each.merit > 0.8 * best:  # better keypoints could still bring it to the top
            ranking[at] = each.with_best_keypoints(trial)
        best = max(best, ranking[at].merit)
    return by_merit(ranking)


def by_merit(tested: Iterable[Tested]) -> list[Tested]:
    return sorted(tested, key=lambda each: -each.merit)


def by_oddness(tested: Iterable[Tested]) -> list[Tested]:
    """The order where no experiment decides: the fewest objections, then the most usual."""
    return sorted(tested, key=lambda t: (sum(1 + o.weight for o in t.objections), t.oddness))
