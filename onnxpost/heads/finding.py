"""Finding a detector's head among all that are known."""

from typing import NamedTuple

from onnxpost.heads.enumeration import of_families
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.preparation_choice import Choice, choose_preparation
from onnxpost.heads.ranking import Tested
from onnxpost.heads.search import Outcome, Search


class Found(NamedTuple):
    best: Tested
    choice: Choice | None  # of the preparation; None for a model that takes no image
    outcome: Outcome


def find_head(search: Search) -> Found | None:
    """The best of all readings, which may still leave a question. None if none is possible."""
    readings = of_families(RECOGNISABLE, search.facts, any_axes=True)
    return completed(search, search.best(readings, recombine=True))


def completed(search: Search, outcome: Outcome) -> Found | None:
    """The best reading with its preparation and its anchors."""
    if not outcome.ranking:
        return None
    first = outcome.ranking[0]
    if not search.facts.image_sizes:
        return Found(first, None, outcome)

    def under(choice: Choice) -> Found:
        # A poor choice of the user's does not change what the head is.
        own = outcome if choice.given and outcome.confirmed else outcome.under(choice.preparation)
        return Found(search.with_anchors(own), choice, own)

    choice = choose_preparation(search, first)
    found = under(choice)
    if found.best.reading.head.priors == first.reading.head.priors or found.best.missing:
        return found
    # The preparations were compared on boxes of the wrong sizes.
    again = choose_preparation(search, found.best)
    return found._replace(choice=again) if again.preparation == choice.preparation else under(again)
