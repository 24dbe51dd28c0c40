"""Establishing a detector's head and image preparation, and saying what is known of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.heads.decision import decide_decoding, decide_preparation, differ, measured
from onnxpost.heads.enumeration import of_families
from onnxpost.heads.expected import Expected, KnownBoxes
from onnxpost.heads.experiment import class_scores
from onnxpost.heads.facts import Facts
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.head_files import Wanted
from onnxpost.heads.pictures import known_pictures, photo_pictures, zoomed_pictures
from onnxpost.heads.pool import Hypothesis, Pool
from onnxpost.heads.preparation import PARTS, Preparation
from onnxpost.heads.readings import DOUBT, FATAL, Reading
from onnxpost.heads.reproduction import reproduce
from onnxpost.heads.search import HeadSearch
from onnxpost.heads.shapes import why_no_fit
from onnxpost.heads.solving import fired, with_fitted_sizes
from onnxpost.heads.tuning import CONFIDENT, EXACT, MANY_ROWS, NEAR, SEVERE
from onnxpost.heads.verdict import Basis, Confirmation, Recognition, reasons
from onnxpost.model.interface import class_names
from onnxpost.model.probe import Probe
from onnxpost.reference.arrays import sigmoid
from onnxpost.spec.head import Head
from onnxpost.spec.options import in_pixel_units
from onnxpost.spec.schema import given as given_only
from onnxpost.utils.images import ImageSource
from onnxpost.utils.text import counted

_CHECK_THE_FILE = (
    "Check that the file has corners in the pixels of these photos, that your code scales them to "
    "one size, and that its NMS does not average boxes. For a decoding of your own, give a head "
    "file (docs/head-files.md)"
)


class Evidence(NamedTuple):
    """What the user has besides the model. Of the first three, the first that is given is used."""

    expected: Expected | None = None
    labelled: Sequence[KnownBoxes] = ()
    images: ImageSource | Iterable[ImageSource] | None = None
    beside: Mapping[str, Any] = {}  # the options of a preprocessor_config.json


def recognise(
    probe: Probe, wanted: Wanted | None, choices: dict[str, Any], evidence: Evidence, ordered: bool
) -> Recognition:
    """The head of the tensors that `probe` watches, with what it rests on.

    A `wanted` head is refused if the evidence contradicts it. `ordered` says that the user listed
    the tensors, and the image options among `choices` rule.
    """
    facts = Facts(probe, ordered)
    given = in_pixel_units(wanted.defaults if wanted else {}) | choices
    known = evidence.expected.photos if evidence.expected else evidence.labelled
    photos = known_pictures(known)
    if probe.image and facts.is_network and not photos and evidence.images is not None:
        photos = photo_pictures(evidence.images, probe.image.size)
    old = (wanted and wanted.stated) or {}
    stated = {"its old post-processing": old, "preprocessor_config.json": evidence.beside}
    search = HeadSearch(probe, facts, photos, given, stated)
    pool, best = _named(search, wanted) if wanted else _unnamed(search)
    decoding, question = decide_decoding(pool, best)
    if wanted and wanted.stated is not None and not best.found.is_confirmed:
        decoding = Basis("stated", "it is the decoding that the model came with")
    doubts = [each.text for each in best.reading.objections if not pool.has_expected]
    best, bases, more = decide_preparation(search, pool, best)
    reading, last = (best.reading, []) if question else _refined(search, best)
    if wanted is None or wanted.built_in:
        reading = _without_untrained_class(search, reading)

    final = best.preparation._replace(**search.assume(reading).given)
    head, shown, result = Head.parse(reading.head.model_dump()), dict[str, Any](), None
    if evidence.expected:
        # A size or a tight fit is chosen for speed, and is not meant to be the owner's.
        tested = final._replace(size=best.preparation.size)
        tested = tested._replace(**best.preparation.part("fit")) if final.fit == "tight" else tested
        candidates = [search.experiment.candidates(reading, tested, each) for each in photos]
        expected = evidence.expected.on([each.known for each in photos if each.known])
        usual = head.defaults | {key: given[key] for key in given if key != "nms"}
        result, shown = reproduce(expected, candidates, head, class_names(probe.model), usual)
        if not result:
            nearest = ", ".join([head.name, *map(tested.describe, PARTS)])
            decoding = Basis("guess", decoding.text)
            question = (
                f"nothing reproduces the expected detections. The nearest is {nearest}: "
                f"{result}. {'; '.join(more) or _CHECK_THE_FILE}"
            )

    # A fit or a size that a flag chose is an option of the model, and no trait of the head.
    plain = Preparation.of({"size": search.experiment.size, **head.defaults})
    chosen = {*PARTS["fit"], "size"}.intersection(choices)
    own = final._replace(**{key: getattr(plain, key) for key in chosen})
    for part, basis in bases.items():
        if own.part(part) != plain.part(part):
            head = head.replace(defaults=head.defaults | given_only(own.part(part)))
        bases[part] = Basis(basis.kind, ", ".join(filter(None, [final.describe(part), basis.text])))
    confirmation = Confirmation(decoding, **bases, doubts=(*doubts, *more, *last), expected=result)
    guesses = [part for part in confirmation.guesses if part in PARTS and facts.is_network]
    return Recognition(
        head.replace(defaults=head.defaults | shown),
        tuple(output.name for output in reading.outputs),
        reasons(reading),
        confirmation,
        question,
        plausible=not question or (reading.cost < SEVERE and reading.sizes != "placeholder"),
        preparation=given_only(final.part("pixels") | final.part("fit")) if bases else {},
        guessed={key: value for part in guesses for key, value in final.part(part).items()},
        shown=shown,
    )


def _refined(search: HeadSearch, best: Hypothesis) -> tuple[Reading, list[str]]:
    """With what known boxes leave open, and the photos show when they are moved; and doubts."""
    reading, photos, experiment, doubts = best.reading, search.photos, search.experiment, []
    if search.known and reading.sizes == "fitted":  # few photos leave some priors idle
        shown = photos + zoomed_pictures(photos)
        rows = partial(experiment.top_rows, how=best.preparation, pictures=shown)
        reading = with_fitted_sizes(reading, rows, shown)
        if idle := int((~fired(reading, rows(reading))).sum()):
            doubts.append(f"{counted(idle, 'prior')} never fired, and may have wrong sizes")
    if search.known and reading.head.keypoints and reading.head.coded and not reading.fixed:
        sources = [each.pixels for each in photos[: search.few]]
        moved = Pool(experiment, photo_pictures(sources, experiment.size))
        moved.add_details([moved.put(reading, best.preparation)])
        reading, best = moved.best.reading, moved.best
    if best.found.keypoint_error > NEAR:
        doubts.append("its keypoints do not follow the pictures in any known coding")
    return reading, doubts


def _unnamed(search: HeadSearch) -> tuple[Pool, Hypothesis]:
    facts, pool = search.facts, search.run()
    shapes = [each.shapes_seen[0] for each in facts.outputs]
    is_one_row = all(s[:1] == (facts.batch,) and sum(n != 1 for n in s[1:]) == 1 for s in shapes)
    if is_one_row and not any(each.found.is_confirmed for each in pool.members):
        cause = "holds no boxes, like a classifier's output"
        raise OnnxpostError(f"{facts.shapes} {cause}. Give a detector")
    if not pool.members:
        raise OnnxpostError(
            f"no known head fits {facts.shapes}. Name the detector's tensors with --outputs, or "
            "describe them in a head file (docs/head-files.md)"
        )
    return pool, pool.best


def _named(search: HeadSearch, wanted: Wanted) -> tuple[Pool, Hypothesis]:
    """The best form of a head that the user names, unless the evidence contradicts it."""
    facts, usual = search.facts, wanted.heads[0]
    free = wanted.built_in and any(usual is head for head in RECOGNISABLE)  # not yolov5-stock
    readings = [
        replace(each, named=True, fixed=not free and each.sizes == "own")
        for each in of_families(wanted.heads, facts, wanted.any_axes)
    ]
    if wanted.stated is not None and readings:
        return _trusted(search, min(readings, key=lambda each: each.outputs != facts.outputs))
    objections = (each for r in map(search.checks.checked, readings) for each in r.objections)
    fatal = next((each.text for each in objections if each.cost == FATAL), None)
    pool = search.run(readings)
    best = next((h for h in pool.ranking() if not _is_far_fetched(h.reading, usual, fatal)), None)
    is_settled = best and pool.settles(best) and not best.reading.has_open_sizes
    if best and (is_settled or not (facts.is_network or best.reading.is_opposed)):
        return pool, best

    others = search.run()
    rival = next((h for h in others.ranking()[:1] if not decide_decoding(others, h)[1]), None)
    advice = "Check the head, or name tensors with --outputs"
    if rival:
        name = rival.reading.nearest.name
        advice = f"Use --head {name}" if rival.reading.family else "Leave out --head to use that"
        if rival.found.is_confirmed:
            advice = f"Read as {name}, {measured(others, rival)}. {advice}"
    if best is None:
        cause = fatal or why_no_fit(usual, facts)
    elif (rival and _is_outdone(others, best, rival, wanted)) or _misses(search, pool, best):
        grave = (each.text for each in best.reading.objections if each.cost > DOUBT)
        cause = next(grave, measured(pool, best))
    else:
        return pool, best
    raise OnnxpostError(f"{facts.shapes} is no {usual.name} head: {cause}. {advice}")


def _trusted(search: HeadSearch, reading: Reading) -> tuple[Pool, Hypothesis]:
    """The model's own decoding, which is shown pictures only to learn its preparation."""
    assumed, pool = search.assume(reading), Pool(search.experiment)
    if search.facts.is_network and (search.photos or assumed.bases["pixels"].kind == "guess"):
        pool = search.run([reading])
    return pool, pool.best if pool.members else pool.put(reading, assumed.preparation)


def _is_far_fetched(reading: Reading, usual: Head, fatal: str | None) -> bool:
    """Whether it is another variant than the usual one, bent to suit the name."""
    is_variant = (reading.head.extends or reading.head.name) != (usual.extends or usual.name)
    return is_variant and reading.is_opposed and bool(fatal or len(reading.objections) > 1)


def _is_outdone(pool: Pool, named: Hypothesis, rival: Hypothesis, wanted: Wanted) -> bool:
    """Whether the rival wins, although the user's word answers any doubt."""
    if not rival.found.is_confirmed:
        # A head of the user's own may well mean what no built-in one does.
        return wanted.built_in and named.reading.is_opposed and rival.reading.cost < 1
    ours = pool.put(replace(named.reading, objections=()), rival.preparation)
    return pool.beats(rival, ours) and differ(pool, rival, ours)


def _misses(search: HeadSearch, pool: Pool, best: Hypothesis) -> bool:
    """Unless the user's pixels are at fault, or it is untrained and so as confident on noise."""
    if not best.finds_nonsense or pool.has_expected:
        return False
    reading, scores = best.reading, pool.rows(best.reading, best.preparation).scores
    on_noise = class_scores(reading.head, search.experiment.noise.best_rows(reading, 1)[1]).max()
    is_trained = max(on_noise, CONFIDENT) < scores.max() / 2
    return is_trained and search.assume(reading).bases["pixels"].kind != "given"


def _without_untrained_class(search: HeadSearch, reading: Reading) -> Reading:
    """With one class, YOLOv7 scores by the objectness alone. YOLOv5 trains that class to be 1."""
    head, first = reading.head, reading.head.tensors[0]
    is_lone = head.num_classes == 1 and first.columns == ("box", "objectness", "classes")
    if not (reading.traits.may_skip_single_class and is_lone and reading.facts.is_network):
        return reading
    scores = search.experiment.noise.best_rows(reading, MANY_ROWS)[1]["classes"]
    if np.median(scores if head.activation == "none" else sigmoid(scores)) > 1 - EXACT:
        return reading
    return reading.changed(tensors=(first.replace(columns=("box", "classes", "unused")),))
