"""Proposing hypotheses: likely and cheap ones first, until no other could matter."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import get_args

from onnxpost.heads.checks import Checks
from onnxpost.heads.enumeration import of_families, of_parts
from onnxpost.heads.experiment import Experiment
from onnxpost.heads.facts import Facts
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.measurement import measure
from onnxpost.heads.parts import Part
from onnxpost.heads.pictures import DRAWN_PICTURES, Pictures, drawn_picture
from onnxpost.heads.pool import Hypothesis, Pool
from onnxpost.heads.preparation import SCALINGS, Preparation, assume
from onnxpost.heads.readings import DOUBT, Reading
from onnxpost.heads.solving import solve_scaling
from onnxpost.heads.tuning import EXACT, FEW, FEW_PICTURES, FINALISTS, FLOOR, NEAR, ROUNDS
from onnxpost.model.probe import Probe
from onnxpost.spec.options import Interpolation
from onnxpost.utils.progress import tracked

# What owners' scripts usually choose.
_SIZES = [(side, side) for side in (640, 320, 416, 512, 256, 384, 480, 800, 1024, 1280)]
_SIZES += [(480, 640), (384, 640), (240, 320)]
_LARGEST_SIDE = 2560  # of a photo that is fed whole
_FITS = "stretch", "letterbox", "corner"
_FILTERS: list[Part] = [{"interpolation": each} for each in get_args(Interpolation)]
_PADDINGS: list[Part] = [{"fill": each} for each in (0, 114, 128, "mean")]
_PADDINGS += [{"rounding": "down"}, {"rounding": "nearest"}]


class HeadSearch:
    """The experiments on one detector. `photos` have known boxes, or show each photo twice.

    `given` are the user's options, and `stated` those of each other source.
    """

    def __init__(self, probe: Probe, facts: Facts, photos: Pictures, given: Part, stated: Part):
        self.experiment, self.facts, self.photos = Experiment(probe), facts, photos
        self.assume = cache(partial(assume, probe=probe, given=given, stated=stated))
        # So many photos rank hypotheses well enough. Labels are noisier than detections.
        self.known = photos[0].known if photos else None
        self.few = self.known and FEW * (2 if self.known.scores is None else 1)

    @cached_property
    def checks(self) -> Checks:
        if not (self.facts.is_network and (image := self.experiment.probe.image)):
            return Checks(self.experiment.noise)
        # Some detectors see objects all over noise, and no scaling upsets one less than this.
        return Checks(self.experiment.run(self._drawn(1)[0], Preparation.of(image.scaling)))

    def run(self, named: Sequence[Reading] | None = None) -> Pool:
        """Ranks the `named` readings, or else the families and all that can be made of parts."""
        is_tested, blind = self.facts.is_network or self.known, Pool(self.experiment)
        recombine = named is None
        readings = [*(of_families(RECOGNISABLE, self.facts, True) if named is None else named)]
        plain = [each for each in readings if is_tested and not (each.head.coded or each.fixed)]
        readings += [r.changed(normalised=True) for r in plain if r.traits.may_be_normalised]
        blind.add(readings := self.checks.allowed(readings), SCALINGS[0])
        if is_tested and recombine and all(each.objections for each in readings):
            blind.add(self._shortlist(blind, SCALINGS[0]), SCALINGS[0])
        if not (is_tested and blind.members):
            return blind
        likeliest = blind.best.reading
        readings, start = readings or [likeliest], self.assume(likeliest).preparation
        if self.known:
            return self._final(self._widen(self.photos[: self.few], readings, start, recombine))
        if not (self.photos or likeliest.has_open_sizes):
            (pool := Pool(self.experiment, self._drawn(FEW_PICTURES))).add(readings, start)
            if pool.settles(pool.best) and not pool.best.reading.has_open_sizes:
                return self._final(pool)
        trials = [self.photos, self._drawn(DRAWN_PICTURES - 2)]
        if any(each.has_open_sizes and not each.is_opposed for each in readings):
            trials = [self._drawn(DRAWN_PICTURES), self.photos]  # only known boxes tell sizes apart
        for pictures in filter(None, trials):
            best = (pool := self._widen(pictures, readings, start, recombine)).best
            if best.found.is_confirmed or (pictures is self.photos and best.finds_nonsense):
                break
        return self._final(pool)

    def _drawn(self, count: int) -> Pictures:
        return tuple(drawn_picture(index, self.experiment.size) for index in range(count))

    @cached_property
    def _recombined(self) -> list[Reading]:
        """Only families get the benefit of a doubt, unless known boxes can overrule it."""
        worst = DOUBT if self.known else 0

        def passes(reading: Reading, boxes: bool = False) -> bool:
            return all(each.cost <= worst for each in self.checks.on_values(reading, boxes))

        found = [each for each in of_parts(self.facts, passes) if passes(each, boxes=True)]
        places = {key: at for at, key in enumerate(dict.fromkeys(r.score_key for r in found))}
        return sorted(found, key=lambda each: places[each.score_key])  # neighbours share work

    def _shortlist(self, pool: Pool, preparation: Preparation) -> list[Reading]:
        """Plain boxes, coded ones and those that still lack their sizes each have their places."""

        def recall(reading: Reading) -> float:
            shown = pool.pictures[: FEW if len(pool.pictures[0].objects) else None]
            best = self.experiment.top_rows(reading, preparation, shown).first(2 * FINALISTS)
            return float(measure(best, shown).gains.mean())

        shortlist = []
        for kind in range(3):
            own = [r for r in self._recombined if r.head.coded + (r.sizes == "placeholder") == kind]
            if len(own) > FINALISTS and pool.pictures:
                own.sort(key=recall, reverse=True)
            shortlist += own[:FINALISTS]
        return self.checks.allowed(each.like_its_nearest() for each in shortlist)

    def _widen(self, shown: Pictures, usual: list[Reading], how: Preparation, more: bool) -> Pool:
        """Adds other scalings and, with `more`, other readings, while the best leaves room."""
        (pool := Pool(self.experiment, shown)).add(usual, how)
        # A detector of other things rightly finds nothing in drawings, however they are scaled.
        plausible = SCALINGS if self.photos else self.assume(pool.best.reading).rivals
        for preparation in tracked([how, *how.rescaled(plausible)], "Trying readings"):
            readings = usual
            for recombines in (False, True)[: 1 + more]:
                if recombines and not pool.settles(pool.best):
                    readings = usual + self._shortlist(pool, preparation)
                pool.add(readings, preparation)
                if self.known and pool.best.found.is_confirmed:
                    pool.add(readings, preparation := self._climb(pool))
            if pool.best.found.is_confirmed:
                return pool
        if self.known:
            pool.add(readings, self._climb(pool))
        return pool

    def _climb(self, pool: Pool) -> Preparation:
        """Changes one part of the best preparation at a time, or else two, while that helps."""

        def tries(others: Sequence[Preparation]) -> None:
            # A wrong formula for the scores can make up for wrong pixels, so a few compete.
            ranking = pool.ranking()
            best_of = {each.reading.score_key: each.reading for each in ranking[::-1]}
            keys = [*dict.fromkeys(each.reading.score_key for each in ranking)][:FEW]
            for other in tracked(others, "Trying preparations"):
                for key in [] if pool.best.found.is_exact else keys:
                    pool.vary(best_of[key], other)

        for _ in range(ROUNDS):
            before = pool.best.preparation
            for part in ("fit", "pixels", "size"):
                tries(self.rivals(pool, pool.best, part))
            best = pool.best
            if best.preparation == before and pool.has_expected and not pool.settles(best):
                fits = [each for each in self.rivals(pool, best, "fit") if each.fit != before.fit]
                pixels = [each.part("pixels") for each in self.rivals(pool, best, "pixels")]
                tries([fit._replace(**each) for fit in fits for each in pixels])
            if pool.best.preparation == before:
                break
        return pool.best.preparation

    def rivals(self, pool: Pool, best: Hypothesis, part: str) -> list[Preparation]:
        """The preparations that differ from the best in one part, and that this pool can judge."""
        own, assumed = best.preparation, self.assume(best.reading)
        usual, changes = own._replace(**assumed.preparation.part(part)), list[Part]()
        image = self.experiment.probe.image
        assert image is not None
        is_doubtful = pool.has_expected or assumed.bases[part].kind == "guess"
        if not self.known:
            # Neither drawings nor photos tell a fit or a size, or replace pixels that work.
            if part == "pixels" and (assumed.rivals or not own.agrees_with(usual, part)):
                changes = [each.part(part) for each in (*assumed.rivals, own.swapped())]
        elif part == "pixels":
            swapped = own.swapped()  # owners often reverse the channels or their means alone
            orders = [swapped, own._replace(channels=swapped.channels)]
            changes = [p.part(part) for p in (*orders, orders[1].swapped()) if not image.grey]
            if not (image.scaling or best.found.is_exact):
                changes += [each.part(part) for each in own.rescaled(SCALINGS)]
        elif part == "fit":
            small = all(max(each.pixels.shape) <= _LARGEST_SIDE for each in self.photos)
            free = [] if image.fixed_size else ["tight", *["native"] * small]
            changes = [{"fit": fit, "stride": None} for fit in (*_FITS, *free)]
            changes += _FILTERS + _PADDINGS * (own.fit != "stretch") if pool.has_expected else []
        elif is_doubtful and not (image.fixed_size or best.found.is_exact):
            changes = [{"size": size} for size in _SIZES if own.fit != "native"]
        others = [usual, *(own._replace(**keys) for keys in changes)]
        return [each for each in dict.fromkeys(others) if each != own]

    def _final(self, pool: Pool) -> Pool:
        """The best readings under one preparation, and on all photos if their boxes are known."""
        best, final = pool.best, Pool(self.experiment, self.photos if self.known else pool.pictures)
        preparation, least = best.preparation, best.score / 2 if self.known else 0
        finalists = dict.fromkeys(each.reading for each in pool.ranking() if each.score >= least)
        if not self.known:
            own = pool.put(best.reading, self.assume(best.reading).preparation)
            if own.found.is_confirmed or not best.found.is_confirmed:
                preparation = own.preparation
        elif pool.has_expected and best.found.agreement > 1 - FLOOR and not pool.settles(best):
            # Six free numbers fit some noise too, so the other photos must bear them out.
            judge = Pool(self.experiment, self.photos[self.few :] or self.photos)
            solved = solve_scaling(preparation, partial(pool.agreement, best.reading))
            before, after = (judge.agreement(best.reading, each) for each in (preparation, solved))
            preparation = solved if after > before + EXACT / 2 else preparation
        for reading in [*finalists][:FINALISTS]:
            final.vary(reading, preparation)
        if not self.known:
            final.members = [h for h in final.members if not _is_outweighed(h, final)]
        return final


def _is_outweighed(odd: Hypothesis, pool: Pool) -> bool:
    """Without known boxes, an odd reading does not win by a hair, nor against what is stated."""
    usual = [each for each in pool.members if each.reading.cost < odd.reading.cost]
    missed = [h.found.agreement for h in usual if h.found.is_confirmed < odd.found.is_confirmed]
    by_a_hair = any(agreement + NEAR > odd.found.agreement for agreement in missed)
    return by_a_hair or any(each.reading.is_stated for each in usual)
