"""Establishing a detector's head, or checking the one that the user names. It never guesses."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.heads.checks import DOUBT, against_facts, best_scores
from onnxpost.heads.experiment import MORE_PICTURES
from onnxpost.heads.facts import Facts, read_facts
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.fitting import why_no_fit
from onnxpost.heads.head_files import HeadSource, Wanted, look_up
from onnxpost.heads.measurement import CONFIDENT
from onnxpost.heads.preparation import KEYS, Preparation
from onnxpost.heads.preparation_choice import Choice, choose_preparation
from onnxpost.heads.ranking import Tested
from onnxpost.heads.readings import Reading, of_families
from onnxpost.heads.search import Outcome, Search
from onnxpost.heads.verdict import MOST_LISTED, Confirmation, Recognition, measured, reasons, roles
from onnxpost.model.probe import Probe
from onnxpost.spec.head import Head
from onnxpost.utils.images import Pixels
from onnxpost.utils.text import some

_GIVE_PHOTOS = "--images with a few dozen photos of what it detects"
_SAVE_HEAD = "`onnxpost inspect MODEL --save-head head.toml` writes"
_SCORE_NAME = re.compile("score|conf|prob|class|cls", re.IGNORECASE)
_CLEARLY_BETTER = 0.05  # in quality


class Found(NamedTuple):
    best: Tested
    choice: Choice | None  # of the preparation; None for a model that takes no image
    outcome: Outcome


def recognise(
    probe: Probe,
    wanted: HeadSource = "auto",
    *,
    ordered: bool = False,
    choices: Mapping[str, Any] | None = None,
    photos: Sequence[Pixels] = (),
) -> Recognition:
    """The head of the tensors that `probe` watches, with what confirms it.

    A `wanted` head is refused if the evidence contradicts it. `ordered` says that the user listed
    the tensors, and the image options among `choices` rule. `photos` are unlabelled RGB images.
    """
    facts, named = read_facts(probe, ordered), None if wanted == "auto" else look_up(wanted)
    stated = {key: named.defaults[key] for key in KEYS if key in named.defaults} if named else {}
    search = Search(probe, facts, stated | dict(choices or {}), photos)
    found = _check(search, named) if named else find_head(search)
    shapes = some(facts.outputs, MOST_LISTED)
    if not (named or (found and found.outcome.confirmed)) and _is_classifier(facts):
        raise OnnxpostError(f"{shapes} holds no boxes, like a classifier's output. Give a detector")
    if found is None:
        raise OnnxpostError(
            f"no known head fits {shapes}. Name the detector's tensors with --outputs, or describe "
            "them in a head file (docs/head-files.md)"
        )
    best, choice = found.best, found.choice
    question = _missing_anchors(best) or (None if named else _undecided(found))
    head = _with_conventions(best.reading, choice, search, probe, wanted)
    doubts = [objection.text for objection in best.objections]
    if best.keypoints_fail:
        doubts.append("its keypoints do not follow the pictures in any known coding")
    if best.missing and not question:
        doubts.append(f"its priors' sizes are taken to be the usual ones, since {best.missing}")
    confirmation = Confirmation(
        best.measurement.confirmed and not question,
        _how_confirmed(best, search),
        bool(choice and choice.confirmed),
        choice.text if choice else None,
        tuple(doubts),
    )
    names = tuple(output.name for output in best.reading.outputs)
    sound = not (best.is_opposed or best.missing or best.reading.guessed_sizes)
    plausible = not question or (sound and best.oddness < 2)
    return Recognition(head, names, reasons(best.reading), confirmation, question, plausible)


def find_head(search: Search) -> Found | None:
    readings = of_families(RECOGNISABLE, search.facts, any_axes=True)
    return _completed(search, search.best(readings, recombine=True))


def _completed(search: Search, outcome: Outcome) -> Found | None:
    """The best reading with its preparation and its anchors."""
    if not outcome.ranking:
        return None
    if not search.facts.image_sizes:
        return Found(outcome.ranking[0], None, outcome)
    choice = choose_preparation(search, outcome.ranking[0])
    if not (choice.given and outcome.confirmed):  # a poor choice does not change what the head is
        outcome = outcome.under(choice.preparation)
    return Found(search.with_anchors(outcome), choice, outcome)


def _check(search: Search, named: Wanted) -> Found:
    """The best form of a head that the user names, unless the evidence contradicts it."""
    if named.heads[0].name == "restored":
        named = _with_likeliest_preparation(named, search.facts)
    facts, usual = search.facts, named.heads[0]
    readings = of_families(named.heads, facts, named.any_axes)
    free = named.built_in and any(usual is head for head in RECOGNISABLE)  # not yolov5-stock
    readings = [replace(each, fixed=not (free or each.guessed_sizes)) for each in readings]
    outcome = search.best(readings, recombine=False)
    noise = search.experiment.noise
    objections = (
        o for each in readings for o in (*noise.against_scores(each), *against_facts(each))
    )
    fatal = [each.text for each in objections if each.fatal]
    if not outcome.confirmed:
        # With nothing to go by, a name falls back on no variant that has doubts of its own.
        likely = [
            each
            for each in outcome.ranking
            if (each.reading.head.extends or each.reading.head.name)
            == (usual.extends or usual.name)
            or not (each.is_opposed and (fatal or len(each.objections) > 1))
        ]
        outcome = replace(outcome, ranking=sorted(likely, key=partial(_unlikeliness, named)))
    found = _completed(search, outcome)
    best = found.best if found else None
    if (
        found
        and best
        and (best.convincing or best.stated or not (best.is_opposed or facts.is_network))
    ):
        return found
    rival = find_head(search)
    if rival and (_undecided(rival) or not (best is None or beats(rival, best, named))):
        rival = None
    if found and not rival and not _misses(search, found):
        return found
    if best is None:
        cause = fatal[0] if fatal else why_no_fit(usual, facts)
    else:
        cause = next(
            (each.text for each in best.objections if each.weight > DOUBT),
            measured(best.measurement),
        )
    raise OnnxpostError(
        f"{some(facts.outputs, MOST_LISTED)} is no {usual.name} head: {cause}. {_advice(rival)}"
    )


def _with_likeliest_preparation(named: Wanted, facts: Facts) -> Wanted:
    """A removed NMS says nothing of the image. The number of priors may give the family away."""
    telling = [
        head for head in RECOGNISABLE if head.priors and head.priors.sizes and not head.coded
    ]
    for reading in of_families(telling, facts, any_axes=True):
        if reading.head.priors:
            image = {key: reading.head.defaults[key] for key in (*KEYS, "fit", "fill")}
            return named._replace(
                heads=[named.heads[0].replace(defaults=image | dict(named.defaults))]
            )
    return named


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


def beats(rival: Found, named: Tested, wanted: Wanted) -> bool:
    """Whether another reading is so clearly right that the named one must be wrong."""
    other = rival.best
    if not (other.measurement.confirmed and (trial := rival.outcome.trial)):
        # A head of the user's own may well mean what no built-in one does.
        return wanted.built_in and named.is_opposed and not other.objections and other.oddness < 0.5
    if not trial.on_photos:
        trial = trial._replace(pictures=trial.experiment.drawn(MORE_PICTURES))
    theirs, ours = other.measured(trial), named.measured(trial)
    return (
        theirs.measurement.quality > ours.measurement.quality + _CLEARLY_BETTER
        or theirs.measurement.merit > 1.5 * ours.measurement.merit
        or (
            ours.keypoints_fail
            and theirs.reading.head.has("keypoints")
            and not theirs.keypoints_fail
        )
    )


def _misses(search: Search, found: Found) -> bool:
    """Whether a trained detector's confident boxes neither lie on objects nor follow them."""
    reading, result = found.best.reading, found.best.measurement
    if result.confident < 4 or result.accuracy > 0.35 or result.agreement > 0.35:
        return False
    # An untrained network is as confident on noise.
    on_noise = best_scores(reading.head, search.experiment.noise.best_rows(reading, 1)[1]).max()
    return bool(on_noise < result.confidence / 2 and result.confidence > 2 * CONFIDENT)


def _advice(rival: Found | None) -> str:
    if rival is None:
        return "Check the head, or name tensors with --outputs"
    best, name = rival.best, rival.best.reading.nearest.name
    evidence = f"Read as {name}, {measured(best.measurement)}. " * best.measurement.confirmed
    return evidence + (
        f"Use --head {name}" if best.reading.family else "Leave out --head to use that reading"
    )


def _undecided(found: Found) -> str | None:
    """Why the best reading may not be taken, where no experiment confirms it."""
    best, reading = found.best, found.best.reading
    if best.measurement.confirmed:
        return None
    shapes, name = some(reading.facts.outputs, MOST_LISTED), reading.nearest.name
    advice = "Name a head with --head and --outputs, or describe yours in a head file"
    if reading.facts.is_network:
        advice = f"Give {_GIVE_PHOTOS}. Or {_SAVE_HEAD} the best reading, for you to correct"
    if best.objections:
        cause = f"as {name}, {best.objections[0].text}"
        return f"no known head fits {shapes} beyond doubt: {cause}. {advice}"
    ahead = max(
        found.outcome.ranking, key=lambda each: each.measurement.merit * (not each.objections)
    )
    contradicted = (
        ahead.measurement.confidence > 0.1
        and ahead.measurement.merit > 2 * best.measurement.merit
        and ahead.measurement.quality > max(0.6, best.measurement.quality + 0.25)
    )
    trial = found.outcome.trial
    # Pictures of other things may lead a sound detector astray, but the user's photos must not.
    contradicted |= bool(trial and trial.on_photos and best.measurement.is_astray)
    if contradicted or best.oddness >= (1 if reading.head.coded else 1.5) + len(reading.unread):
        seen = f", and {measured(best.measurement)}" * reading.facts.is_network
        return f"no known head fits {shapes} beyond doubt: it is nearest to {name}{seen}. {advice}"
    ties = [
        each.reading
        for each in found.outcome.ranking
        if not each.objections
        and each.oddness == best.oddness
        and each.measurement.quality >= best.measurement.quality - 0.15
        and _meaning(each.reading) != _meaning(reading)
    ]
    if others := {each.nearest.name for each in ties} - {name}:
        flags = " or ".join(f"--head {each}" for each in (name, *sorted(others)))
        photos = f", or give {_GIVE_PHOTOS}" * reading.facts.is_network
        return f"{shapes} fits several heads, and nothing shows which: choose with {flags}{photos}"
    if any(each.head.keypoints != reading.head.keypoints for each in ties):
        return f"{shapes} fits {name} with keypoints of several shapes. {advice}"
    if ties and not reading.facts.ordered:
        return (
            f"{shapes} fits {name} in more than one way: use --head {name}, with --outputs in this "
            f"order for each level: {roles(reading.head)}"
        )
    return None


def _meaning(reading: Reading) -> object:
    """Equal for readings that give the same boxes. The factors of a score may change places."""
    head, defaults = reading.head, reading.nearest.defaults
    boxes = [
        (output, tensor.axes, head.spans(tensor).get("box"))
        for level in head.by_level(reading.outputs)
        for tensor, output in level
        if {"box", "size"} & {*tensor.columns}
    ]
    coding = head.box, head.coding, head.normalised, head.y_first, head.coded and head.priors
    scores = head.num_classes, head.activation, head.background, head.keypoints
    return boxes, coding, scores, Preparation.of(defaults)


def _missing_anchors(best: Tested) -> str | None:
    reading, priors = best.reading, best.reading.head.priors
    usually_refitted = reading.head.box.startswith("yolo") and best.missing
    if priors is None or not (reading.guessed_sizes or usually_refitted):
        return None
    lines = [f"  [{', '.join(['[W, H]'] * len(sizes))}],\n" for _, sizes in priors.levels]
    stock = (
        " If they are the stock ones, use --head yolov5-stock (also YOLOv7-tiny's) or "
        "--head yolov7-stock." * (reading.nearest.name == "yolov5-raw")
    )
    return (
        f"raw outputs do not hold their anchors, and {best.missing or 'no experiment shows them'}. "
        f"To have them fitted, give {_GIVE_PHOTOS}.{stock} Or write yours, in pixels, a line for "
        f"each stride ({', '.join(str(stride) for stride, _ in priors.levels)}), into anchors.toml "
        f"and use --head anchors.toml:\n"
        f'extends = "{reading.head.extends or reading.nearest.name}"\n'
        f"priors.sizes = [\n{''.join(lines)}]"
    )


def _is_classifier(facts: Facts) -> bool:
    """Whether each output is one row of numbers for each image."""
    shapes = [each.shapes_seen[0] for each in facts.outputs]
    return all(s[:1] == (facts.batch,) and sum(n != 1 for n in s[1:]) == 1 for s in shapes)


def _how_confirmed(best: Tested, search: Search) -> str:
    if not search.facts.is_network:
        return "it rests on shapes and values, since the model is too small to be shown pictures"
    text = measured(best.measurement)
    if best.measurement.confirmed:
        return text + (f"; {best.anchors}" if best.anchors else "")
    basis = (
        "its metadata, shapes and values"
        if search.facts.from_ultralytics
        else "its shapes and values"
    )
    photos = "more photos" if search.photos else _GIVE_PHOTOS
    return f"it rests on {basis}; {text}. To confirm it, give {photos}"


def _with_conventions(
    reading: Reading, choice: Choice | None, search: Search, probe: Probe, wanted: HeadSource
) -> Head:
    """The finished head, with the chosen preparation, and what its makers do in this case."""
    head, image = reading.finished(), probe.image
    defaults = dict(head.defaults)
    if choice and choice.preparation != Preparation.of(defaults):
        defaults |= choice.preparation._asdict()
    if head.name == "detr" and image and not image.fixed_size:
        defaults |= {"fit": "tight", "fill": "mean"}
    elif head.name == "detr" and image and image.ignores_padding:
        defaults |= {"fit": "corner", "fill": "mean"}
    head = head.replace(defaults=defaults)
    # With one class, YOLOv7 never trains the class column, and scores by the objectness alone.
    one_class = head.num_classes == 1 and head.name in ("yolov5", "yolov5-raw", "yolov7-stock")
    if one_class and not reading.fixed and search.facts.is_network:
        classes = search.experiment.noise.best_rows(reading, 32)[1]["classes"]
        if wanted == "yolov7" or np.median(classes) < (0.95 if head.activation == "none" else 3):
            return head.replace(
                tensors=[head.tensors[0].replace(columns=("box", "classes", "unused"))]
            )
    return head
