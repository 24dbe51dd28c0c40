"""Finding the reading and the image preparation that explain a detector's outputs best."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxpost.heads import checks, parts
from onnxpost.heads.anchors import fit_anchors, sizes_of
from onnxpost.heads.checks import Objection
from onnxpost.heads.experiment import FIRST_PICTURES, Experiment, Run
from onnxpost.heads.facts import Facts
from onnxpost.heads.measurement import Measurement
from onnxpost.heads.pictures import DRAWN_PICTURES, Picture, cropped_pictures, photo_pictures
from onnxpost.heads.preparation import Candidates, Preparation, candidates
from onnxpost.heads.readings import Reading, of_parts, with_stock_anchors
from onnxpost.model.probe import Probe
from onnxpost.utils.images import Pixels

_ODDNESS_COST = 0.95  # an unusual reading must measure better by this factor for each odd part
_OBJECTION_COST = 0.85
_CONVINCING = 0.85  # quality
_KEYPOINT_ERROR = 0.12
_PHOTOS_FOR_READINGS = 8
_FINALISTS = 12
_MOST_MEASURED = 120


@dataclass(frozen=True)
class Tested:
    """A reading with all that is known for and against it."""

    reading: Reading
    objections: tuple[Objection, ...]
    measurement: Measurement = field(default_factory=Measurement)
    anchors: str | None = None  # how its anchors were established, if it has any
    missing: str | None = None  # why they could not be
    contradicted: bool = False  # whether the ones that it has are known to be wrong

    @cached_property
    def oddness(self) -> float:
        reading = self.reading
        return reading.oddness + bool(
            reading.facts.named_classes and not checks.has_named_classes(reading)
        )

    @property
    def is_opposed(self) -> bool:
        """Whether there is more against it than a doubt."""
        return any(each.weight > checks.DOUBT for each in self.objections)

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
        if (
            self.objections
            or self.oddness > 1
            or reading.unread
            or self.keypoints_fail
            or found.purity < 0.6
        ):
            return False
        if reading.head.coded:
            return found.on_objects and found.quality > 0.92
        return found.on_objects and found.quality > _CONVINCING

    @property
    def stated(self) -> bool:
        """Whether the file settles it, with decoded boxes and the classes that it names."""
        reading, found = self.reading, self.measurement
        usual = self.oddness == 0 and not (self.objections or reading.head.coded)
        return (
            usual
            and checks.has_named_classes(reading)
            and (found.confident < 8 or found.agreement > 0.4)
        )


@dataclass(frozen=True)
class Outcome:
    ranking: list[Tested]  # the best first; by measurement if that confirms any, else by oddness
    preparation: Preparation | None = None  # with which they were measured


class Search:
    """The experiments on one detector. `choices` are the user's options, which rule."""

    def __init__(
        self, probe: Probe, facts: Facts, choices: Mapping[str, Any], photos: Sequence[Pixels]
    ) -> None:
        self.experiment, self.facts = Experiment(probe), facts
        self._image, self._choices, self._photos = probe.image, choices, photos
        self.photos = photo_pictures(photos, self.experiment.size) if facts.is_network else []

    @property
    def scales_itself(self) -> bool:
        """Whether the graph prepares its input, so that the channel order is still open."""
        return not (self.facts.from_ultralytics or {"mean", "std"} & self._choices.keys())

    def objections(self, reading: Reading) -> list[Objection]:
        """Those to a reading's scores, and from the file."""
        return [*self.experiment.noise.against_scores(reading), *checks.against_facts(reading)]

    def again(self, ranking: Sequence[Tested], preparation: Preparation) -> list[Tested]:
        """The best of a ranking, ranked anew under another preparation."""
        pictures = self.experiment.drawn() + tuple(self.photos[: 2 * _PHOTOS_FOR_READINGS])
        readings = [each.reading for each in ranking[: 4 * _FINALISTS]]
        return self._ranked(readings, pictures, preparation) or [*ranking]

    def measured_fully(self, tested: Tested, preparation: Preparation) -> Tested:
        """On enough pictures to compare two readings fairly."""
        return self._measured(tested, self.experiment.drawn(8) + tuple(self.photos), preparation)

    def candidates(self, reading: Reading) -> Candidates:
        assert self._image is not None
        family = reading.nearest
        return candidates(family.name, family.defaults, self._choices, self._image, self.facts)

    def best(self, readings: Sequence[Reading], recombine: bool) -> Outcome:
        """Rank these readings and, with `recombine`, any others that can be made of parts."""
        on_noise = _by_oddness(self._checked(readings, self.experiment.noise))
        if not self.facts.is_network:
            return Outcome(on_noise)
        readings = [
            *readings,
            *(s for r in readings if r.guessed_sizes for s in with_stock_anchors(r)),
        ]
        readings += [
            each.changed(normalised=True)
            for each in readings
            if not (each.head.coded or each.fixed) and each.nearest.name.startswith("yolo")
        ]
        likeliest, noise = on_noise, self.experiment.noise
        if recombine and all(each.objections for each in on_noise):
            likeliest = _by_oddness([*on_noise, *self._checked(self._recombined(noise), noise)])
        if not likeliest:
            return Outcome([])
        preparations = self.candidates(likeliest[0].reading).preparations
        scalings = [each for each in preparations if each.channels == preparations[0].channels]
        photos = tuple(self.photos[: 2 * _PHOTOS_FOR_READINGS])
        outcomes = []
        # Most detectors show what they are in the first step.
        steps = [(scalings[0], 2), *((each, FIRST_PICTURES) for each in scalings), (scalings[0], 8)]
        for preparation, count in steps:
            pictures = self.experiment.drawn(count) + photos * (count > 2)
            ranking = self._ranked(readings, pictures, preparation)
            if ranking and ranking[0].convincing:
                return Outcome(ranking, preparation)
            if count == 2:
                continue
            if stated := [
                each for each in ranking if each.stated and each.merit >= 0.8 * ranking[0].merit
            ]:
                return Outcome(stated, preparation)
            if recombine:
                others = self._recombined(self.experiment.run(pictures[0], preparation))
                ranking = self._ranked([*readings, *others], pictures, preparation)
            outcomes.append(Outcome(ranking, preparation))
            if (
                ranking
                and ranking[0].measurement.confirmed
                and ranking[0].measurement.confidence > 0.4
            ):
                break
        confirmed = [o for o in outcomes if any(t.measurement.confirmed for t in o.ranking[:1])]
        if confirmed:
            return max(confirmed, key=lambda outcome: outcome.ranking[0].merit)
        return Outcome(_by_oddness(outcomes[-1].ranking), scalings[0])

    def _recombined(self, run: Run) -> Iterator[Reading]:
        return of_parts(self.facts, lambda reading: not run.against_scores(reading))

    def _checked(self, readings: Iterable[Reading], run: Run) -> list[Tested]:
        """Without those that cannot be. Only families get the benefit of the doubt."""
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

    def _ranked(
        self, readings: Sequence[Reading], pictures: Sequence[Picture], preparation: Preparation
    ) -> list[Tested]:
        checked = self._checked(readings, self.experiment.run(pictures[0], preparation))
        if len(checked) > _MOST_MEASURED:
            promise = {
                each.reading: self.experiment.promise(each.reading, pictures, preparation)
                for each in checked
            }
            checked.sort(key=lambda each: (each.reading.family is None, -promise[each.reading]))
            families = sum(each.reading.family is not None for each in checked)
            checked = checked[: families + _MOST_MEASURED]
        ranking = _by_merit(self._measured(each, pictures, preparation) for each in checked)
        # Keypoints are tried in every coding, for as long as that could bring a reading to the top.
        best = 0.0
        for at, each in enumerate(ranking[: 4 * _FINALISTS]):
            if each.measurement.keypoint_error is not None and each.merit > 0.8 * best:
                ranking[at] = self._with_best_keypoints(each, pictures, preparation)
            best = max(best, ranking[at].merit)
        return _by_merit(ranking)

    def _measured(
        self, tested: Tested, pictures: Sequence[Picture], preparation: Preparation
    ) -> Tested:
        return replace(
            tested, measurement=self.experiment.measure(tested.reading, pictures, preparation)
        )

    def _with_best_keypoints(
        self, tested: Tested, pictures: Sequence[Picture], preparation: Preparation
    ) -> Tested:
        if tested.reading.fixed:
            return tested
        others = [
            self._measured(
                replace(tested, reading=tested.reading.changed(**coding)), pictures, preparation
            )
            for coding in parts.KEYPOINT_CODINGS
        ]
        best = min(others, key=lambda each: each.measurement.keypoint_error or 1)
        errors = best.measurement.keypoint_error or 1, tested.measurement.keypoint_error or 1
        return best if errors[0] < 0.8 * errors[1] else tested

    def with_anchors(self, ranking: Sequence[Tested], preparation: Preparation) -> Tested:
        """The best reading, once the anchors of the likeliest ones are established."""
        first, codings = ranking[0], dict[Any, Tested]()
        for each in ranking[: 4 * _FINALISTS] if first.measurement.confirmed else ranking[:1]:
            if (
                each.reading.has_anchors
                and not each.reading.fixed
                and each.merit >= 0.75 * first.merit
            ):
                codings.setdefault(each.reading.head.box, each)
        if not codings or (
            not first.reading.has_anchors and first.measurement.quality > _CONVINCING
        ):
            return first
        pictures = self.experiment.drawn(DRAWN_PICTURES) + tuple(self.photos)
        pictures += tuple(cropped_pictures(self._photos, self.experiment.size))
        finalists = [self._anchored(each, pictures, preparation) for each in codings.values()]
        if not first.reading.has_anchors:
            finalists.append(self._measured(first, pictures, preparation))
        return self._with_best_keypoints(_by_merit(finalists)[0], pictures, preparation)

    def _anchored(
        self, tested: Tested, pictures: Sequence[Picture], preparation: Preparation
    ) -> Tested:
        """With fitted anchors, or with the stock ones that those come close to."""
        fitted = fit_anchors(self.experiment, tested.reading, pictures, preparation)
        known, total = int(fitted.measured.sum()), len(fitted.measured)
        stock = [tested.reading] * (not tested.reading.guessed_sizes) + with_stock_anchors(
            tested.reading
        )

        def deviation(reading: Reading) -> float:
            gaps = np.log(sizes_of(reading) / sizes_of(fitted.reading))[fitted.measured]
            scale = np.median(gaps, 0)
            return float(
                abs(gaps - scale).mean() + fitted.scaled * max(abs(scale).max() - 0.1, 0) / 2
            )

        nearest = min(stock, key=deviation, default=None) if known >= min(3, total) else None
        if nearest and deviation(nearest) < 0.08:
            text = f"its anchors are stock ones, as {known} of its {total} priors show"
            result = replace(tested, reading=nearest, anchors=text)
        elif fitted.scaled and 3 * known >= 2 * total:
            text = f"its anchors are fitted, {known} of {total} by measurement"
            result = replace(tested, reading=fitted.reading, anchors=text)
        else:
            lack = (
                f"only {known} of its {total} priors fired"
                if fitted.scaled or 3 * known < 2 * total
                else "nothing showed their scale"
            )
            off = nearest is not None
            likeliest = fitted.reading if off else next(iter(stock), tested.reading)
            reading = replace(likeliest, guessed_sizes=tested.reading.guessed_sizes)
            result = replace(tested, reading=reading, missing=lack, contradicted=off)
        return self._measured(result, pictures, preparation)


def _by_merit(tested: Iterable[Tested]) -> list[Tested]:
    return sorted(tested, key=lambda each: -each.merit)


def _by_oddness(tested: Iterable[Tested]) -> list[Tested]:
    return sorted(
        tested, key=lambda each: (sum(1 + o.weight for o in each.objections), each.oddness)
    )
