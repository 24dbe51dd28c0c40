"""Proposing hypotheses: likely and cheap ones first, until no other could matter."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnxpost.heads import parts
from onnxpost.heads.enumeration import of_parts, with_stock_anchors
from onnxpost.heads.experiment import Experiment
from onnxpost.heads.facts import Facts
from onnxpost.heads.pictures import DRAWN_PICTURES, Picture, drawn_picture
from onnxpost.heads.pool import Hypothesis, Pool
from onnxpost.heads.preparation import SCALINGS, Assumption, Preparation, assume
from onnxpost.heads.readings import Reading
from onnxpost.heads.solving import with_solved_scaling
from onnxpost.heads.tuning import (
    ENOUGH,
    EXACT,
    FEW_PHOTOS,
    FEW_PICTURES,
    FINALISTS,
    GOOD,
    NEAR,
    ROUNDS,
    STANDARD_ERRORS,
)
from onnxpost.model.probe import Probe
from onnxpost.utils.progress import tracked

_SQUARE_SIDES = (640, 320, 416, 512, 256, 384, 480, 800, 1024, 1280)
_OBLONGS = [(480, 640), (384, 640), (240, 320)]


class HeadSearch:
    """The experiments on one detector.

    `given` are the user's options, and `beside` those that a file beside the model states. `photos`
    have known boxes, or show each of the user's photos twice.
    """

    def __init__(
        self,
        probe: Probe,
        facts: Facts,
        given: Mapping[str, Any],
        beside: Mapping[str, Any],
        photos: Sequence[Picture] = (),
    ) -> None:
        self.experiment, self.facts, self.photos = Experiment(probe), facts, photos
        self._given, self._beside = given, beside
        # So many pictures rank hypotheses well enough. Labels are noisier than detections.
        known = photos[0].known if photos else None
        self.few = known and FEW_PHOTOS * (2 if known.scores is None else 1)
        self._assumptions: dict[object, Assumption] = {}

    def assumption(self, reading: Reading) -> Assumption:
        if not self.facts.image_sizes:
            return Assumption(SCALINGS[0], {}, [])
        if (key := (id(reading.makers), id(reading.nearest))) not in self._assumptions:
            probe = self.experiment.probe
            self._assumptions[key] = assume(reading, probe, self._given, self._beside)
        return self._assumptions[key]

    def drawn(self, count: int) -> list[Picture]:
        return [drawn_picture(index, self.experiment.size) for index in range(count)]

    def run(self, readings: Sequence[Reading], recombine: bool) -> Pool:
        """Ranks these readings and, with `recombine`, any others that can be made of parts."""
        blind = Pool(self.experiment)
        blind.add(readings, SCALINGS[0])
        if not (self.facts.is_network or self.few):
            return blind
        readings = [*readings, *(each for reading in readings for each in _variants(reading))]
        if recombine and all(each.objections for each in blind.members):
            blind.add([*readings, *self._recombined(blind, SCALINGS[0])], SCALINGS[0])
        if not blind.members:
            return blind
        start = self.assumption(blind.ranking()[0].reading).preparation
        if self.photos and self.photos[0].known:
            return self._on_known_boxes(readings, start, recombine)
        if not self.photos:
            pool = Pool(self.experiment, self.drawn(FEW_PICTURES))
            pool.add(readings, start)
            if any(is_settled(pool, best) for best in pool.ranking()[:1]):
                return self._under_its_own_preparation(pool)
        trials = [self.photos, self.drawn(DRAWN_PICTURES)]
        if any(h.reading.has_anchors and not h.reading.fixed for h in blind.ranking()[:1]):
            trials.reverse()  # only the known boxes of drawings tell sets of anchors apart
        for pictures in filter(None, trials):
            pool = Pool(self.experiment, pictures)
            pool.add(readings, start)
            self._widen(pool, readings, start, recombine)
            is_real = pictures is self.photos
            if any(
                h.measurement.is_confirmed or (is_real and h.finds_nonsense)
                for h in pool.ranking()[:1]
            ):
                break
        return self._under_its_own_preparation(pool) if pool.members else blind

    def trust(self, readings: Sequence[Reading]) -> tuple[Pool, Hypothesis]:
        """For the model's own decoding, which is shown pictures only to learn its preparation."""
        reading = min(readings, key=lambda each: [*each.outputs] != [*self.facts.outputs])
        assumed, pool = self.assumption(reading), Pool(self.experiment)
        if self.facts.is_network and (self.photos or assumed.bases["pixels"].kind == "guess"):
            pool = self.run([reading], recombine=False)
        return pool, (pool.ranking() or [pool.put(Hypothesis(reading, assumed.preparation))])[0]

    def _recombined(self, pool: Pool, preparation: Preparation) -> list[Reading]:
        run = pool.first_run(preparation)
        return [*of_parts(self.facts, lambda each: pool.tolerates(run.against_scores(each)))]

    def _widen(
        self, pool: Pool, readings: Sequence[Reading], start: Preparation, recombine: bool
    ) -> None:
        """Adds fitted sizes, other readings and other scalings, while the best leaves room."""
        # A detector of other things rightly finds nothing in drawings, however they are scaled.
        plausible = self.assumption(pool.ranking()[0].reading).rivals if pool.members else None
        scalings = [
            each
            for each in _other_scalings(start)
            if self.photos
            or plausible is None
            or any(each.agrees_with(p, "pixels") for p in plausible)
        ]
        for preparation in tracked([start, *scalings], "Trying readings"):
            added = [*pool.members] if preparation == start else pool.add(readings, preparation)
            _add_details(pool, added)
            if recombine and not any(is_settled(pool, each, True) for each in pool.ranking()[:1]):
                _add_details(pool, pool.add(self._recombined(pool, preparation), preparation))
            for best in pool.ranking()[: pool.has_known_boxes]:
                self._climb(pool, best)
            if any(each.measurement.is_confirmed for each in pool.ranking()[:1]):
                return

    def _under_its_own_preparation(self, pool: Pool) -> Pool:
        """Readings are compared under one preparation: that of the best, if it works there."""
        best, final = pool.ranking()[0], Pool(self.experiment, pool.pictures)
        own = pool.put(best, self.assumption(best.reading).preparation)
        works = own.measurement.is_confirmed or not best.measurement.is_confirmed
        preparation = own.preparation if works else best.preparation
        for each in pool.ranking()[:FINALISTS]:
            if each.preparation == preparation:
                final.members.append(each)
            elif each.preparation == best.preparation:
                final.put(each, preparation)
        final.members = [
            h for h in final.members if not any(_outweighs(o, h) for o in final.members)
        ]
        return final

    def _on_known_boxes(
        self, readings: Sequence[Reading], start: Preparation, recombine: bool
    ) -> Pool:
        """Improves the reading and the preparation in turn on a few photos, then uses them all."""
        pool = Pool(self.experiment, self.photos[: self.few])
        _add_details(pool, pool.add(readings, start))
        if any(each.measurement.is_confirmed for each in pool.members):
            start = self._climb(pool, pool.ranking()[0]).preparation
            pool.members = []
            pool.add(readings, start)
        self._widen(pool, readings, start, recombine)
        if not pool.members:
            return pool
        best = pool.ranking()[0]
        least = best.score / 2
        if pool.has_expected and best.measurement.is_confirmed and not is_settled(pool, best):
            # Six free numbers fit some noise too, so all photos must bear them out.
            solved = with_solved_scaling(Pool(self.experiment, pool.pictures), best)
            judge = Pool(self.experiment, self.photos)
            best = solved if judge.beats(judge.put(solved), judge.put(best)) else best
        final = Pool(self.experiment, self.photos)
        finalists = dict.fromkeys(h.reading for h in pool.ranking()[:FINALISTS] if h.score > least)
        _add_details(final, final.add(finalists, best.preparation) or [final.put(best)])
        return final

    def _climb(self, pool: Pool, best: Hypothesis) -> Hypothesis:
        """Changes one part of the preparation at a time, or else two, while that does better."""

        def best_of(others: Sequence[Preparation]) -> Hypothesis:
            tried = [] if _is_exact(best) else tracked(others, "Trying preparations")
            return max([best, *(pool.vary(best, each) for each in tried)], key=lambda h: h.score)

        for _ in range(ROUNDS):
            before = best
            for part in ("fit", "pixels", "size"):
                best = best_of(self.rivals(pool, best, part))
            if best is before and pool.has_expected and not is_settled(pool, best):
                fits = {each.fit: each for each in self.rivals(pool, best, "fit")[::-1]}.values()
                pixels = [each.part("pixels") for each in self.rivals(pool, best, "pixels")]
                best = best_of([fit._replace(**each) for fit in fits for each in pixels])
            if best is before:
                break
        return best

    def rivals(self, pool: Pool, best: Hypothesis, part: str) -> list[Preparation]:
        """The preparations that differ from the best in one part, and that this pool can judge."""
        own, assumed = best.preparation, self.assumption(best.reading)
        usual = own._replace(**assumed.preparation.part(part))
        image = self.experiment.probe.image
        assert image is not None
        if not pool.has_known_boxes:
            # Neither drawings nor photos tell a fit or a size, or replace pixels that work.
            is_open = assumed.rivals or not own.agrees_with(usual, part)
            pixels = [*assumed.rivals, own.swapped()] if part == "pixels" and is_open else []
            others = [own._replace(**each.part(part)) for each in pixels]
        elif part == "pixels":
            swapped = [own.swapped()] * (not image.grey)
            unswapped = [each._replace(mean=own.mean, std=own.std) for each in swapped]
            scalings = [] if image.scaling or _is_exact(best) else _other_scalings(own)
            others = [*swapped, *unswapped, *scalings]
        elif part == "fit":
            fits = ["stretch", "letterbox", "corner", *["tight"] * (not image.fixed_size)]
            fills = [own.fill] if _is_exact(best) or not pool.has_expected else [0, 114, "mean"]
            others = [own._replace(fit=fit, stride=None) for fit in fits]
            others += [each._replace(fill=fill) for each in others[1:] for fill in fills]
        elif (
            image.fixed_size
            or _is_exact(best)
            or not (pool.has_expected or assumed.bases[part].kind == "guess")
        ):
            others = []
        else:
            shapes = [each.pixels.shape[:2] for each in pool.pictures[:1]]
            whole = [tuple(side + -side % 32 for side in shape) for shape in shapes]
            sizes = [*((n, n) for n in _SQUARE_SIDES), *_OBLONGS, *whole]
            others = [
                own._replace(size=size) for size in sizes if max(size) <= 2 * max(_SQUARE_SIDES)
            ]
        return [each for each in dict.fromkeys([usual, *others]) if each != own]


def _other_scalings(own: Preparation) -> list[Preparation]:
    return [each for each in map(own.scaled_like, SCALINGS) if not each.agrees_with(own, "pixels")]


def _outweighs(usual: Hypothesis, odd: Hypothesis) -> bool:
    """Without known boxes, an odd reading does not win by a hair, nor against what is stated."""
    ours, theirs = usual.measurement, odd.measurement
    by_a_hair = theirs.is_confirmed > ours.is_confirmed and ours.agreement + NEAR > theirs.agreement
    return usual.cost < odd.cost and (usual.is_stated or by_a_hair)


def _is_exact(hypothesis: Hypothesis) -> bool:
    """Whether nothing but rounding sets it apart from the expected detections."""
    return hypothesis.measurement.agreement > 1 - EXACT


def is_settled(pool: Pool, best: Hypothesis, has_details: bool = False) -> bool:
    """Whether no other reading need be tried."""
    reading, found = best.reading, best.measurement
    if pool.has_expected:
        return found.agreement > 1 - STANDARD_ERRORS * EXACT
    if reading.has_anchors and not (reading.fixed or has_details):
        return False
    is_good = found.is_confirmed and found.agreement > GOOD and found.keypoint_error < NEAR
    is_usual = best.cost <= 1 + has_details and not best.objections
    return (is_good and is_usual) or (best.is_stated and not pool.has_known_boxes)


def _variants(reading: Reading) -> Iterator[Reading]:
    """With stock anchors, and with boxes from 0 to 1."""
    if not reading.fixed:
        yield from with_stock_anchors(reading) if reading.has_anchors else ()
        if reading.traits.may_be_normalised and not reading.head.coded:
            yield reading.changed(normalised=True)


def _add_details(pool: Pool, hypotheses: Sequence[Hypothesis]) -> None:
    """Adds fitted sizes to the best of each box coding, and other keypoints to the best of all."""
    best_of = dict[object, Hypothesis]()
    for each in sorted(
        hypotheses, key=lambda h: (-h.score * h.measurement.is_confirmed, -h.measurement.agreement)
    ):
        head = each.reading.head
        if each.reading.has_anchors and not each.reading.fixed and each.measurement.confident:
            coding = head.box, head.coding, head.prior_by_prior, head.priors and head.priors.step
            best_of.setdefault((coding, each.reading.family is None), each)
    fitted = [pool.fit_sizes(each) for each in best_of.values()]
    for each in sorted([*hypotheses, *fitted], key=lambda h: -h.score)[:ENOUGH]:
        add_keypoint_codings(pool, each)
        if pool.has_expected and not (each.reading.fixed or _is_exact(each)):
            rooted = each.reading.changed(square_root=not each.reading.head.square_root)
            pool.put(replace(each, reading=rooted))


def add_keypoint_codings(pool: Pool, start: Hypothesis) -> None:
    if start.measurement.keypoint_error > NEAR / 2 and not start.reading.fixed:
        for coding in parts.KEYPOINT_CODINGS:
            pool.put(replace(start, reading=start.reading.changed(**coding)))
