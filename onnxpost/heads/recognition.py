"""Establishing a detector's head and image preparation, and saying what is known of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.heads.checks import DOUBT, FATAL, against_facts, best_scores
from onnxpost.heads.decision import (
    decide_decoding,
    decide_preparation,
    differ,
    measured,
)
from onnxpost.heads.enumeration import of_families
from onnxpost.heads.expected import Expected, KnownBoxes
from onnxpost.heads.facts import read_facts
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.fitting import why_no_fit
from onnxpost.heads.head_files import Wanted
from onnxpost.heads.pictures import ImageSize, known_pictures, photo_pictures
from onnxpost.heads.pool import Hypothesis, Pool
from onnxpost.heads.preparation import PARTS, Preparation
from onnxpost.heads.readings import Reading
from onnxpost.heads.search import HeadSearch, add_keypoint_codings, is_settled
from onnxpost.heads.solving import reproduce
from onnxpost.heads.tuning import CONFIDENT, EXACT, MANY_ROWS, NEAR, SEVERE
from onnxpost.heads.verdict import Basis, Confirmation, Recognition, reasons
from onnxpost.model.probe import Probe
from onnxpost.reference.arrays import sigmoid
from onnxpost.spec.head import Head
from onnxpost.spec.options import in_pixel_units
from onnxpost.spec.schema import given as given_only
from onnxpost.utils.images import ImageSource
from onnxpost.utils.text import counted


@dataclass(frozen=True)
class Evidence:
    """What the user has besides the model. Of the first three, the first that is given is used."""

    expected: Expected | None = None
    labelled: Sequence[KnownBoxes] = ()
    images: ImageSource | Iterable[ImageSource] | None = None
    beside: Mapping[str, Any] = field(default_factory=dict)  # options that another file states


def recognise(
    probe: Probe,
    wanted: Wanted | None = None,
    *,
    ordered: bool = False,
    choices: Mapping[str, Any] | None = None,
    evidence: Evidence | None = None,
) -> Recognition:
    """The head of the tensors that `probe` watches, with what it rests on.

    A `wanted` head is refused if the evidence contradicts it. `ordered` says that the user listed
    the tensors, and the image options among `choices` rule.
    """
    facts, evidence = read_facts(probe, ordered), evidence or Evidence()
    given = {**in_pixel_units(wanted.defaults if wanted else {}), **(choices or {})}
    known = evidence.expected.photos if evidence.expected else evidence.labelled
    photos = known_pictures(known)
    if probe.image and facts.is_network and not photos and evidence.images is not None:
        photos = photo_pictures(evidence.images, probe.image.size)
    search = HeadSearch(probe, facts, given, evidence.beside, photos)
    pool, best = _named(search, wanted) if wanted else _unnamed(search)
    decoding, question = decide_decoding(pool, best)
    if wanted and wanted.stated and not best.measurement.is_confirmed:
        decoding = Basis("stated", "it is the decoding that the model came with")
    doubts = [each.text for each in best.objections if not pool.has_expected]
    if best.measurement.keypoint_error > NEAR:
        doubts.append("its keypoints do not follow the pictures in any known coding")
    best, bases, more = decide_preparation(search, pool, best)
    if known and best.reading.sizes == "fitted" and not question:
        best, idle = pool.refit_on_zoomed_photos(best)
        doubts += [f"{counted(idle, 'prior')} never fired, and may have wrong sizes"] * bool(idle)
    reading = _with_keypoints_tested(search, best) if known else best.reading
    if wanted is None or wanted.built_in:
        reading = _without_untrained_class(search, reading)

    usual = search.assumption(reading).preparation
    flags = {key: getattr(usual, key) for key in usual._fields if key in given}
    flags |= usual.part("pixels") if "pixels" in bases and bases["pixels"].kind == "given" else {}
    final = best.preparation._replace(**flags) if bases else usual
    head, shown, reproduction = reading.finished(), dict[str, Any](), None
    if evidence.expected:
        # A size or a tight fit is chosen for speed, and is not meant to be the owner's.
        tested = final._replace(size=best.preparation.size)
        tested = tested._replace(**best.preparation.part("fit")) if final.fit == "tight" else tested
        options = head.defaults | {k: v for k, v in given.items() if k != "nms"}
        reproduction, shown = reproduce(
            pool, Hypothesis(reading, tested), evidence.expected, options
        )
        if not reproduction:
            nearest = ", ".join([head.name, *map(tested.describe, PARTS)])
            question = (
                f"nothing reproduces the expected detections. The nearest is {nearest}: "
                f"{reproduction}. {'; '.join(more) or _CHECK_THE_FILE}"
            )
            decoding = Basis("guess", decoding.text)
    if bases:
        # A fit or a size that a flag chose is an option of the model, and no trait of the head.
        plain = Preparation.of({"size": search.experiment.size, **head.defaults})._asdict()
        chosen = {key: plain[key] for key in choices or () if key in PARTS["fit"] + PARTS["size"]}
        head = _with_defaults(head, final._replace(**chosen), search.experiment.size)
        head = head.replace(defaults=head.defaults | shown)
    texts = {p: ", ".join(filter(None, [final.describe(p), bases[p].text])) for p in bases}
    bases = {part: replace(basis, text=texts[part]) for part, basis in bases.items()}
    confirmation = Confirmation(decoding, **bases, doubts=(*doubts, *more), expected=reproduction)
    guesses = [part for part in confirmation.guesses if part in PARTS and facts.is_network]
    return Recognition(
        head,
        tuple(output.name for output in reading.outputs),
        reasons(reading),
        confirmation,
        question,
        plausible=not question or (best.cost < SEVERE and reading.sizes != "placeholder"),
        preparation=given_only(final.part("pixels") | final.part("fit")) if bases else {},
        guessed={key: value for part in guesses for key, value in final.part(part).items()},
        shown=shown,
    )


_CHECK_THE_FILE = (
    "Check that the file has corners in the pixels of these photos, and that your code resizes "
    "without antialiasing, as cv2.resize does by default. For a decoding of your own, give a head "
    "file (docs/head-files.md)"
)


def _with_defaults(head: Head, preparation: Preparation, size: ImageSize) -> Head:
    """With the parts that differ from what the head and an input of this size give anyway."""
    usual = Preparation.of({"size": size, **head.defaults})
    for part in PARTS:
        if preparation.part(part) != usual.part(part):
            head = head.replace(defaults=head.defaults | given_only(preparation.part(part)))
    return head


def _unnamed(search: HeadSearch) -> tuple[Pool, Hypothesis]:
    facts = search.facts
    pool = search.run(of_families(RECOGNISABLE, facts, any_axes=True), recombine=True)
    best = next(iter(pool.ranking()), None)
    shapes = [each.shapes_seen[0] for each in facts.outputs]
    is_one_row = all(s[:1] == (facts.batch,) and sum(n != 1 for n in s[1:]) == 1 for s in shapes)
    if is_one_row and not (best and best.measurement.is_confirmed):
        raise OnnxpostError(
            f"{facts.shapes} holds no boxes, like a classifier's output. Give a detector"
        )
    if best is None:
        raise OnnxpostError(
            f"no known head fits {facts.shapes}. Name the detector's tensors with --outputs, or "
            "describe them in a head file (docs/head-files.md)"
        )
    return pool, best


def _named(search: HeadSearch, wanted: Wanted) -> tuple[Pool, Hypothesis]:
    """The best form of a head that the user names, unless the evidence contradicts it."""
    facts, usual, noise = search.facts, wanted.heads[0], search.experiment.noise
    free = wanted.built_in and any(usual is head for head in RECOGNISABLE)  # not yolov5-stock
    readings = [
        replace(each, named=True, fixed=not free and each.sizes == "own")
        for each in of_families(wanted.heads, facts, wanted.any_axes)
    ]
    if wanted.stated and readings:
        return search.trust(readings)
    objections = (o for r in readings for o in (*noise.against_scores(r), *against_facts(r)))
    fatal = next((each.text for each in objections if each.cost == FATAL), None)
    pool = search.run(readings, recombine=False)
    best = next((each for each in pool.ranking() if not _is_far_fetched(each, usual, fatal)), None)
    if best and (is_settled(pool, best) or not (facts.is_network or best.is_opposed)):
        return pool, best

    others = search.run(of_families(RECOGNISABLE, facts, any_axes=True), recombine=True)
    rival = next((h for h in others.ranking()[:1] if not decide_decoding(others, h)[1]), None)
    advice = "Check the head, or name tensors with --outputs"
    if rival:
        name = rival.reading.nearest.name
        advice = f"Use --head {name}" if rival.reading.family else "Leave out --head to use that"
        if rival.measurement.is_confirmed:
            advice = f"Read as {name}, {measured(others, rival)}. {advice}"
    if best is None:
        cause = fatal or why_no_fit(usual, facts)
    elif (rival and _is_outdone(others, best, rival, wanted)) or _finds_nonsense(
        search, pool, best
    ):
        cause = next((o.text for o in best.objections if o.cost > DOUBT), measured(pool, best))
    else:
        return pool, best
    raise OnnxpostError(f"{facts.shapes} is no {usual.name} head: {cause}. {advice}")


def _is_far_fetched(hypothesis: Hypothesis, usual: Head, fatal: str | None) -> bool:
    """Whether it is another variant than the usual one, bent to suit the name."""
    head, objections = hypothesis.reading.head, hypothesis.objections
    is_variant = (head.extends or head.name) != (usual.extends or usual.name)
    return is_variant and hypothesis.is_opposed and bool(fatal or len(objections) > 1)


def _is_outdone(pool: Pool, named: Hypothesis, rival: Hypothesis, wanted: Wanted) -> bool:
    """Whether the rival wins, although the user's word answers any doubt."""
    if not rival.measurement.is_confirmed:
        # A head of the user's own may well mean what no built-in one does.
        return wanted.built_in and named.is_opposed and rival.cost < 1
    ours = pool.put(Hypothesis(named.reading, rival.preparation))
    return pool.beats(rival, ours) and differ(pool, rival, ours, by_convention=False)


def _finds_nonsense(search: HeadSearch, pool: Pool, best: Hypothesis) -> bool:
    """Unless the user's pixels are at fault, or it is untrained and so as confident on noise."""
    reading = best.reading
    if not best.finds_nonsense or pool.has_expected:
        return False
    on_noise = best_scores(reading.head, search.experiment.noise.best_rows(reading, 1)[1]).max()
    is_trained = max(on_noise, CONFIDENT) < pool.rows(best).scores.max() / 2
    return is_trained and search.assumption(reading).bases["pixels"].kind != "given"


def _with_keypoints_tested(search: HeadSearch, best: Hypothesis) -> Reading:
    """Known boxes say nothing of keypoints, so the photos are shown again, moved and mirrored."""
    reading = best.reading
    if reading.fixed or not (reading.head.keypoints and reading.head.coded):
        return reading
    photos = [each.pixels for each in search.photos[: search.few]]
    pool = Pool(search.experiment, photo_pictures(photos, search.experiment.size))
    add_keypoint_codings(pool, pool.put(best))
    return pool.ranking()[0].reading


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
