"""Checking the head that the user names against the evidence."""

import re
from dataclasses import replace
from functools import partial

from onnxpost.errors import OnnxpostError
from onnxpost.heads.checks import DOUBT, against_facts, best_scores
from onnxpost.heads.enumeration import of_families
from onnxpost.heads.experiment import MORE_PICTURES
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.finding import Found, completed, find_head
from onnxpost.heads.fitting import why_no_fit
from onnxpost.heads.head_files import Wanted
from onnxpost.heads.measurement import CONFIDENT
from onnxpost.heads.preparation import KEYS
from onnxpost.heads.questions import meaning, undecided
from onnxpost.heads.ranking import Tested
from onnxpost.heads.search import Search
from onnxpost.heads.verdict import measured
from onnxpost.spec.head import Head

_SCORE_NAME = re.compile("score|conf|prob|class|cls", re.IGNORECASE)
_CLEARLY_BETTER = 0.05  # in quality


def check_head(search: Search, named: Wanted) -> Found:
    """The best form of a head that the user names, unless the evidence contradicts it."""
    facts, usual = search.facts, named.heads[0]
    # The head of a removed NMS is the graph's own decoding, so only the preparation is in question.
    restored = usual.name == "restored"
    if restored:
        named = named._replace(heads=[_with_likeliest_preparation(usual, search)])
    found, fatal = _best_form(search, named)
    if found and (restored or _needs_no_comparison(found.best)):
        return found

    rival = find_head(search)
    if rival and undecided(rival.best, rival.outcome, bool(search.photos)):
        rival = None
    if found is None:
        raise _refusal(search, usual, fatal or why_no_fit(usual, facts), rival)
    best = found.best
    against = (each.text for each in best.objections if each.weight > DOUBT)
    cause = next(against, measured(best.measurement))
    if rival and beats(rival, best, named):
        raise _refusal(search, usual, cause, rival)
    agrees = rival and meaning(best.reading) == meaning(rival.best.reading)
    if not agrees and _misses(search, found):
        raise _refusal(search, usual, cause, None)
    return found


def _needs_no_comparison(tested: Tested) -> bool:
    untestable = not (tested.reading.facts.is_network or tested.is_opposed)
    return tested.convincing or tested.stated or untestable


def _best_form(search: Search, named: Wanted) -> tuple[Found | None, str | None]:
    """The best reading under a name, and the first fatal objection to any of its forms."""
    usual, noise = named.heads[0], search.experiment.noise
    free = named.built_in and any(usual is head for head in RECOGNISABLE)  # not yolov5-stock
    readings = [
        replace(each, fixed=not (free or each.guessed_sizes))
        for each in of_families(named.heads, search.facts, named.any_axes)
    ]
    objections = (o for r in readings for o in (*noise.against_scores(r), *against_facts(r)))
    fatal = next((each.text for each in objections if each.fatal), None)
    outcome = search.best(readings, recombine=False)

    def is_far_fetched(tested: Tested) -> bool:
        head = tested.reading.head
        variant = (head.extends or head.name) != (usual.extends or usual.name)
        return variant and tested.is_opposed and bool(fatal or len(tested.objections) > 1)

    if not outcome.confirmed:
        likely = [each for each in outcome.ranking if not is_far_fetched(each)]
        outcome = replace(outcome, ranking=sorted(likely, key=partial(_unlikeliness, named)))
    return completed(search, outcome), fatal


def _with_likeliest_preparation(head: Head, search: Search) -> Head:
    """With the image options of a family that has as many priors as this model has rows."""
    telling = [h for h in RECOGNISABLE if h.priors and h.priors.sizes and not h.coded]
    for reading in of_families(telling, search.facts, any_axes=True):
        if reading.head.priors:
            image = {key: reading.head.defaults[key] for key in (*KEYS, "fit", "fill")}
            return head.replace(defaults=image | head.defaults)
    return head


def _unlikeliness(named: Wanted, tested: Tested) -> tuple[float, ...]:
    """The order among the forms of a named head, where no experiment tells them apart."""
    reading = tested.reading
    form = next(at for at, head in enumerate(named.heads) if head is reading.family)
    # Where nothing else tells two outputs of one shape apart, their names may.
    names = [
        output.name
        for tensor, output in next(reading.head.by_level(reading.outputs))
        if tensor.columns == ("box",)
    ]
    misnamed = not reading.facts.ordered and any(map(_SCORE_NAME.search, names))
    return (
        reading.is_blind and reading.is_transposed,
        tested.is_opposed,
        tested.oddness,
        form,
        len(tested.objections),
        misnamed,
    )


def beats(better: Found, named: Tested, wanted: Wanted) -> bool:
    """Whether another reading is so clearly right that the named one must be wrong."""
    other = better.best
    # A head of the user's own may well mean what no built-in one does.
    if wanted.built_in and named.is_opposed and not other.objections and other.oddness < 0.5:
        return True
    if not (other.measurement.confirmed and (trial := better.outcome.trial)):
        return False
    if not trial.on_photos:
        trial = trial._replace(pictures=trial.experiment.drawn(MORE_PICTURES))
    theirs, ours = other.measured(trial), named.measured(trial)
    has_sound_keypoints = theirs.reading.head.has("keypoints") and not theirs.keypoints_fail
    return (
        theirs.measurement.quality > ours.measurement.quality + _CLEARLY_BETTER
        or theirs.measurement.merit > 1.5 * ours.measurement.merit
        or (ours.keypoints_fail and has_sound_keypoints)
    )


def _misses(search: Search, found: Found) -> bool:
    """Whether a trained detector's confident boxes neither lie on objects nor follow them."""
    reading, result = found.best.reading, found.best.measurement
    if result.confident < 4 or max(result.accuracy, result.agreement) > 0.35:
        return False
    if found.choice and found.choice.given:
        return False  # the user's preparation is at fault, and is reported
    # An untrained network is as confident on noise.
    _, columns = search.experiment.noise.best_rows(reading, 1)
    on_noise = best_scores(reading.head, columns).max()
    return bool(on_noise < result.confidence / 2 and result.confidence > 2 * CONFIDENT)


def _refusal(search: Search, named: Head, cause: str, better: Found | None) -> OnnxpostError:
    advice = "Check the head, or name tensors with --outputs"
    if better:
        best, name = better.best, better.best.reading.nearest.name
        advice = (
            f"Use --head {name}" if best.reading.family else "Leave out --head to use that reading"
        )
        if best.measurement.confirmed:
            advice = f"Read as {name}, {measured(best.measurement)}. {advice}"
    return OnnxpostError(f"{search.facts.shapes} is no {named.name} head: {cause}. {advice}")
