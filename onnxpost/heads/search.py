"""The order of experiments: cheap and likely ones first, until a reading is confirmed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxpost.heads.anchors import with_anchors
from onnxpost.heads.enumeration import of_parts, with_stock_anchors
from onnxpost.heads.experiment import FIRST_PICTURES, MORE_PICTURES, Experiment, Run, Trial
from onnxpost.heads.facts import Facts
from onnxpost.heads.measurement import Measurement
from onnxpost.heads.pictures import DRAWN_PICTURES, cropped_pictures, photo_pictures
from onnxpost.heads.preparation import Candidates, Preparation, candidates
from onnxpost.heads.ranking import (
    FINALISTS,
    GOOD_QUALITY,
    Tested,
    by_merit,
    by_oddness,
    checked,
    ranked,
)
from onnxpost.heads.readings import Reading
from onnxpost.model.probe import Probe
from onnxpost.utils.images import Pixels
from onnxpost.utils.progress import tracked

_PHOTO_PICTURES = 20  # two of each photo; enough to rank readings
_GOOD_ENOUGH = 0.8  # the quality at which the search ends
_SURE_ACCURACY = 0.75


@dataclass(frozen=True)
class Outcome:
    ranking: list[Tested]  # the best first: by measurement if that confirms it, else by oddness
    trial: Trial | None = None  # in which they were measured

    @classmethod
    def of(cls, readings: Sequence[Reading], trial: Trial) -> "Outcome":
        outcome = cls(ranked(readings, trial), trial)
        return outcome if outcome.confirmed else cls(by_oddness(outcome.ranking), trial)

    @property
    def confirmed(self) -> bool:
        return bool(self.ranking) and self.ranking[0].measurement.confirmed

    def under(self, preparation: Preparation) -> "Outcome":
        """The best readings, ranked anew under another preparation."""
        if self.trial is None or preparation == self.trial.preparation:
            return self
        readings = [each.reading for each in self.ranking[:FINALISTS]]
        outcome = Outcome.of(readings, self.trial._replace(preparation=preparation))
        return outcome if outcome.ranking else self


class Search:
    """The experiments on one detector. `choices` are the user's options, which rule."""

    def __init__(
        self, probe: Probe, facts: Facts, choices: Mapping[str, Any], photos: Sequence[Pixels]
    ) -> None:
        self.probe, self.experiment, self.facts = probe, Experiment(probe), facts
        self._image, self._choices, self._photos = probe.image, choices, photos
        self.photos = tuple(
            photo_pictures(photos if facts.is_network else (), self.experiment.size)
        )

    def candidates(self, reading: Reading) -> Candidates:
        assert self._image is not None
        return candidates(reading.nearest, self._choices, self._image, self.facts)

    def best(self, readings: Sequence[Reading], recombine: bool) -> Outcome:
        """Rank these readings and, with `recombine`, any others that can be made of parts."""
        noise = self.experiment.noise
        likeliest = by_oddness(checked(readings, noise))
        if not self.facts.is_network:
            return Outcome(likeliest)
        if recombine and all(each.objections for each in likeliest):
            likeliest = by_oddness(likeliest + checked(self._recombined(noise), noise))
        if not likeliest:
            return Outcome([])
        readings = _with_usual_variants(readings)
        usual, *others = self.candidates(likeliest[0].reading).preparations
        scalings = [each for each in others if each.channels == usual.channels]
        return self._quick_test(readings, usual) or self._full_test(
            readings, usual, scalings, recombine
        )

    def _recombined(self, run: Run) -> list[Reading]:
        return [*of_parts(self.facts, lambda each: not run.against_scores(each))]

    def _quick_test(self, readings: Sequence[Reading], usual: Preparation) -> Outcome | None:
        """Most detectors are of a known family, and show it in the first pictures."""
        experiment, photos = self.experiment, self.photos[:_PHOTO_PICTURES]
        for pictures in (experiment.drawn(2), photos or experiment.drawn(FIRST_PICTURES)):
            trial = Trial(experiment, pictures, usual)
            ranking = ranked(readings, trial)
            if ranking and ranking[0].convincing:
                return Outcome(ranking, trial)
        to_beat = max((each.merit for each in ranking if each.measurement.confirmed), default=0)
        stated = [each for each in ranking if each.stated and each.merit >= 0.8 * to_beat]
        if stated and (stated[0].measurement.confirmed or not photos):
            return Outcome(stated, trial)
        return None

    def _full_test(
        self,
        readings: Sequence[Reading],
        usual: Preparation,
        scalings: Sequence[Preparation],
        recombine: bool,
    ) -> Outcome:
        """With more pictures and other `scalings`, until a reading does well."""
        experiment, photos = self.experiment, self.photos[:_PHOTO_PICTURES]
        trials = [Trial(experiment, photos, each) for each in (usual, *scalings) if photos]
        trials.append(Trial(experiment, experiment.drawn(MORE_PICTURES), usual))
        trials += [Trial(experiment, experiment.drawn(FIRST_PICTURES), each) for each in scalings]
        outcomes: list[Outcome] = []
        for trial in tracked(trials, "Trying readings"):
            others = self._recombined(trial.first_run) if recombine else []
            outcome = Outcome.of([*readings, *others], trial)
            found = outcome.ranking[0].measurement if outcome.confirmed else Measurement()
            # Under a wrong preparation, a detector that knows none of the objects imagines some.
            if trial.preparation == usual or found.accuracy > 0.7 or found.agreement > 0.8:
                outcomes.append(outcome)
            if found.quality > _GOOD_ENOUGH:
                break
        confirmed = [each for each in outcomes if each.confirmed]
        return max(confirmed, key=lambda each: each.ranking[0].merit, default=outcomes[0])

    def with_anchors(self, outcome: Outcome) -> Tested:
        """The best reading, once the anchors of the likeliest ones are established."""
        first, trial, contenders = outcome.ranking[0], outcome.trial, _needing_anchors(outcome)
        needs_none = not first.reading.has_anchors
        if not (trial and contenders) or (needs_none and first.measurement.quality > GOOD_QUALITY):
            return first
        drawn = self.experiment.drawn(DRAWN_PICTURES)
        pictures = drawn + self.photos
        # Where the drawn objects give no sure scale, the edges that cut them or the photos must.
        if trial.on_photos or first.measurement.accuracy <= _SURE_ACCURACY:
            whole = self._photos or [each.pixels for each in drawn[:MORE_PICTURES]] * 3
            pictures += tuple(cropped_pictures(whole, self.experiment.size))
        fitting = trial._replace(pictures=pictures)
        finalists = [with_anchors(each, fitting, bool(self.photos)) for each in contenders]
        if needs_none:
            finalists.append(first)
        final = trial._replace(pictures=self.photos if trial.on_photos else drawn)
        return by_merit(each.measured(final) for each in finalists)[0].with_best_keypoints(final)


def _needing_anchors(outcome: Outcome) -> list[Tested]:
    """For each box coding, the best reading that could still win with the right anchors."""
    least_merit, best = 0.75 * outcome.ranking[0].merit, dict[str, Tested]()
    for each in outcome.ranking[: FINALISTS if outcome.confirmed else 1]:
        if each.reading.has_anchors and not each.reading.fixed and each.merit >= least_merit:
            best.setdefault(each.reading.head.box, each)
    return list(best.values())


def _with_usual_variants(readings: Sequence[Reading]) -> list[Reading]:
    """Also with stock anchors, and with boxes from 0 to 1, as YOLO has after TensorFlow Lite."""
    plain = [each for each in readings if not (each.head.coded or each.fixed)]
    return [
        *readings,
        *(stock for each in readings if each.guessed_sizes for stock in with_stock_anchors(each)),
        *(each.changed(normalised=True) for each in plain if each.nearest.name.startswith("yolo")),
    ]
