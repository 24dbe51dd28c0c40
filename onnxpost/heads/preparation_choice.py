"""Choosing the scaling and the channel order under which a detector works best."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxpost.heads.experiment import MORE_PICTURES, Trial
from onnxpost.heads.facts import trained_on_0_to_1
from onnxpost.heads.pictures import Picture
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.ranking import Tested
from onnxpost.heads.readings import Reading
from onnxpost.heads.search import Search
from onnxpost.reference.arrays import Array
from onnxpost.utils.progress import tracked
from onnxpost.utils.text import counted

_FIRST_PHOTOS, _FINALISTS = 8, 3
_SIGNIFICANT = 2  # standard errors
# By how much another preparation must do better on the drawn pictures than a family's own.
_MARGIN, _LEAST_MARGIN = 1.4, 1.1
_ENOUGH = 3  # about so many sure boxes, for a comparison to mean anything
# Exports of these forms come from many makers, who prepare their images in many ways.
_MANY_MAKERS = ("rtdetr", "blazeface")
_DRAWINGS = "the drawn pictures"
_YOLO_CUSTOM = Preparation.of({})


class Choice(NamedTuple):
    preparation: Preparation
    confirmed: bool
    text: str  # the preparation, and what speaks for it
    given: bool = False  # the user chose it over one that does better


class _Comparison(NamedTuple):
    best: Preparation  # the likeliest one, unless another does clearly better
    runner_up: Preparation | None  # one that it does not clearly beat
    pictures: str


def choose_preparation(search: Search, tested: Tested) -> Choice:
    """The likeliest preparation, unless the user left it open and another does clearly better."""
    preparations, source, stated, given, channels = search.candidates(tested.reading)
    own, found = preparations[0], _on_photos(search, tested, preparations)
    if not (found or stated):
        found = _on_drawings(search, tested, preparations)
    if found is None or (stated and found.best == own):
        testable = search.facts.is_network and not (search.photos or stated)
        advice = ". To test it, give --images" if testable else ""
        return Choice(own, stated, f"{own}, {source}{advice}")

    allowed = own if given else found.best.in_order(channels or found.best.channels)
    if allowed != found.best:
        text = f"{allowed}, as given, but {found.best} does better on {found.pictures}"
        return Choice(allowed, False, text, given=True)
    rival = found.runner_up
    if given and found.pictures == _DRAWINGS and _is_yolo(tested.reading):
        rival = _YOLO_CUSTOM  # which drawings may not overrule
    if rival is None:
        verdict = f"it does best on {found.pictures}"
    elif search.photos:
        verdict = f"these photos do not tell it from {rival}"
    else:
        verdict = f"only --images could tell it from {rival}"
    origin = source if found.best == own else f"in place of {own}"
    return Choice(found.best, rival is None, f"{found.best}, {origin}; {verdict}")


def _yields(
    search: Search, tested: Tested, pictures: tuple[Picture, ...], preparation: Preparation
) -> Array:
    """For each subject: confidence times agreement between views, lowered for loose boxes."""
    found = Trial(search.experiment, pictures, preparation).measure(tested.reading)
    subjects = {view.subject for picture in pictures for view in picture.views}
    return np.array(found.yields or [0] * len(subjects)) * found.quality**2


def _on_drawings(
    search: Search, tested: Tested, preparations: Sequence[Preparation]
) -> _Comparison | None:
    preparations = _drawings_may_choose(search, tested, preparations)
    if len(preparations) < 2:
        return None
    own, pictures = preparations[0], search.experiment.drawn(MORE_PICTURES)
    scalings = [each for each in preparations if each.channels == own.channels]
    totals = {
        each: _yields(search, tested, pictures, each).sum()
        for each in tracked(scalings, "Trying pixel scalings")
    }
    if (swapped := max(totals, key=totals.__getitem__).swapped()) in preparations:
        totals[swapped] = _yields(search, tested, pictures, swapped).sum()
    first = max(totals, key=totals.__getitem__)
    found, with_own = (
        Trial(search.experiment, pictures, each).measure(tested.reading) for each in (first, own)
    )
    # Under a wrong preparation, a detector that knows none of the objects imagines some.
    if tested.measurement.is_astray and found.hits and found.quality > 0.6:
        return _Comparison(first, None if found.confirmed else own, _DRAWINGS)

    known = _has_known_preparation(tested.reading)
    if not found.on_objects or found.accuracy <= 0.7 or totals[first] <= (_ENOUGH if known else 1):
        return None
    margin = _MARGIN if known or totals[first] < _ENOUGH else _LEAST_MARGIN
    wins = found.quality >= with_own.quality and totals[first] > margin * totals[own]
    best = first if wins else own
    runner_up = max((each for each in totals if each != best), key=totals.__getitem__)
    clear = totals[best] > max(_LEAST_MARGIN * totals[runner_up], _ENOUGH)
    return _Comparison(best, None if clear else runner_up, _DRAWINGS)


def _drawings_may_choose(
    search: Search, tested: Tested, preparations: Sequence[Preparation]
) -> Sequence[Preparation]:
    """Drawings can be easier to see with more contrast, so YOLO's custom and the weights rule."""
    own, result = preparations[0], tested.measurement
    is_custom = _is_yolo(tested.reading) and own == _YOLO_CUSTOM
    if is_custom or not (result.confirmed or result.is_astray):
        return [own]
    if not any(own.mean) and trained_on_0_to_1(search.probe):
        return [each for each in preparations if not any(each.mean)]
    return preparations


def _is_yolo(reading: Reading) -> bool:
    return reading.nearest.name.startswith("yolov")


def _has_known_preparation(reading: Reading) -> bool:
    """Whether it is of a family whose detectors nearly all take the same pixels."""
    family = reading.nearest
    has_one = "mean" in family.defaults or family.name.startswith("yolo")
    return has_one and reading.is_trained_alike and family.name not in _MANY_MAKERS


def _on_photos(
    search: Search, tested: Tested, preparations: Sequence[Preparation]
) -> _Comparison | None:
    if not search.photos or len(preparations) < 2:
        return None
    own, few, count = preparations[0], search.photos[: 2 * _FIRST_PHOTOS], len(search.photos) // 2
    totals = {
        each: _yields(search, tested, few, each).sum()
        for each in tracked(preparations, "Trying preparations")
    }
    finalists = [*dict.fromkeys([own, *sorted(totals, key=totals.__getitem__)[-_FINALISTS:]])]
    yields = {
        each: _yields(search, tested, search.photos, each)
        for each in tracked(finalists, "Comparing the best")
    }
    ranking = sorted(yields, key=lambda each: -yields[each].sum())
    if yields[ranking[0]].sum() < 1:
        return None

    def beats(a: Preparation, b: Preparation) -> bool:
        gains = yields[a] - yields[b]
        significant = count > 3 and gains.mean() > _SIGNIFICANT * gains.std(ddof=1) / count**0.5
        return bool(significant or yields[a].sum() > max(4 * yields[b].sum(), 1))

    best = ranking[0] if beats(ranking[0], own) else own
    runner_up = next((each for each in ranking if each != best and not beats(best, each)), None)
    return _Comparison(best, runner_up, counted(count, "photo"))
