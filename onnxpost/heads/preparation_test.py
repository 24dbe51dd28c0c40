"""Choosing the scaling and the channel order under which a detector works best."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxpost.heads.pictures import Picture
from onnxpost.heads.preparation import Preparation
from onnxpost.heads.search import Search, Tested
from onnxpost.reference.arrays import Array
from onnxpost.utils.progress import tracked
from onnxpost.utils.text import counted

_DRAWN = 8
_FIRST_PHOTOS, _FINALISTS = 8, 3
_SIGNIFICANT = 2  # standard errors
# By how much another preparation must do better on the drawn pictures than a family's own.
_MARGIN, _MARGIN_IF_UNKNOWN = 1.4, 1.1
_ENOUGH = 3  # about so many sure boxes, for a comparison to mean anything
# Exports of these forms come from many makers, who prepare their images in many ways.
_MANY_MAKERS = ("boxes", "restored", "rtdetr")


class Choice(NamedTuple):
    preparation: Preparation
    confirmed: bool
    text: str  # the preparation, and what speaks for it


def choose_preparation(search: Search, best: Tested, working: Preparation | None) -> Choice:
    """The likeliest preparation, unless another does clearly better. `working` was used so far."""
    preparations, source, stated = search.candidates(best.reading)
    own = preparations[0]
    if len(preparations) == 1 or (stated and not search.photos and not search.scales_itself):
        return Choice(own, stated, f"{own}, {source}")
    if search.photos and (choice := _on_photos(search, best, preparations, source)):
        return choice
    if best.measurement.confirmed and (
        choice := _on_drawings(search, best, preparations, source, working)
    ):
        return choice
    advice = ". To test it, give --images" * (search.facts.is_network and not search.photos)
    return Choice(own, stated, f"{own}, {source}{advice}")


def _yields(
    search: Search, best: Tested, pictures: Sequence[Picture], preparation: Preparation
) -> Array:
    """For each subject: confidence times agreement between views, lowered for loose boxes."""
    found = search.experiment.measure(best.reading, pictures, preparation)
    subjects = {view.subject for picture in pictures for view in picture.views}
    return np.array(found.yields or [0] * len(subjects)) * found.quality**2


def _on_drawings(
    search: Search,
    best: Tested,
    preparations: Sequence[Preparation],
    source: str,
    working: Preparation | None,
) -> Choice | None:
    own, pictures = preparations[0], search.experiment.drawn(_DRAWN)
    scalings = tracked(
        [each for each in preparations if each.channels == own.channels], "Trying pixel scalings"
    )
    totals = {each: _yields(search, best, pictures, each).sum() for each in scalings}
    if (swapped := max(totals, key=totals.__getitem__).swapped()) in preparations:
        totals[swapped] = _yields(search, best, pictures, swapped).sum()
    first, second = sorted(totals, key=totals.__getitem__, reverse=True)[:2]
    known = best.oddness < 1 and best.reading.nearest.name not in _MANY_MAKERS
    ahead = totals[first] > (_MARGIN if known else _MARGIN_IF_UNKNOWN) * totals[own]
    # Under a wrong preparation, a detector that knows none of the objects starts to imagine some.
    found = search.experiment.measure(best.reading, pictures, first)
    real = found.on_objects and found.accuracy > 0.7 and totals[first] > (_ENOUGH if known else 1)
    if first != own and ahead and real:
        chosen, source = first, f"in place of {own}"
    elif totals[first] > _ENOUGH:
        chosen = own
    else:
        return None
    if chosen == first and totals[first] > max(_MARGIN_IF_UNKNOWN * totals[second], _ENOUGH):
        return Choice(
            chosen, True, f"{chosen}, {source}; it does best of {len(totals)} on the drawn pictures"
        )
    rival = second if chosen == first else first
    return Choice(
        chosen,
        False,
        f"{chosen}, {source}; the drawn pictures do not tell it from {rival}. "
        "To decide, give --images",
    )


def _on_photos(
    search: Search, best: Tested, preparations: Sequence[Preparation], source: str
) -> Choice | None:
    own, few, count = preparations[0], search.photos[: 2 * _FIRST_PHOTOS], len(search.photos) // 2
    totals = {
        each: _yields(search, best, few, each).sum()
        for each in tracked(preparations, "Trying preparations")
    }
    finalists = [*dict.fromkeys([own, *sorted(totals, key=totals.__getitem__)[-_FINALISTS:]])]
    yields = {
        each: _yields(search, best, search.photos, each)
        for each in tracked(finalists, "Comparing the best")
    }
    first = max(yields, key=lambda each: yields[each].sum())
    if yields[first].sum() < 1:
        return None

    def beats(a: Preparation, b: Preparation) -> bool:
        gains = yields[a] - yields[b]
        return count > 3 and bool(gains.mean() > _SIGNIFICANT * gains.std(ddof=1) / count**0.5)

    photos = counted(count, "photo")
    clearly = beats(first, own) or yields[first].sum() > 4 * yields[own].sum()
    chosen, source = (first, f"in place of {own}") if clearly and first != own else (own, source)
    if unbeaten := [each for each in finalists if each != chosen and not beats(chosen, each)]:
        rival = max(unbeaten, key=lambda each: yields[each].sum())
        return Choice(
            chosen, False, f"{chosen}, {source}; too few to tell it from {rival}: {photos}"
        )
    return Choice(chosen, True, f"{chosen}, {source}; it does best of {len(totals)} on {photos}")
