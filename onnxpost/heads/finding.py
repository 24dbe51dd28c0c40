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
    if not search.facts.image_sizes:
        return Found(outcome.ranking[0], None, outcome)
    choice = choose_preparation(search, outcome.ranking[0])
    if not (choice.given and outcome.confirmed):  # a poor choice does not change what the head is
        outcome = outcome.under(choice.preparation)
    return Found(search.with_anchors(outcome), choice, outcome)
