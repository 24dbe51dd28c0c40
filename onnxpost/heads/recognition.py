"""Establishing a detector's head and image preparation, and saying what is known of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.heads.facts import Facts, read_facts
from onnxpost.heads.finding import Found, check_head, find_head
from onnxpost.heads.head_files import HeadSource, look_up
from onnxpost.heads.preparation import KEYS, Preparation
from onnxpost.heads.questions import GIVE_PHOTOS, missing_anchors, undecided
from onnxpost.heads.ranking import Tested
from onnxpost.heads.search import Search
from onnxpost.heads.verdict import MOST_LISTED, Confirmation, Recognition, measured, reasons
from onnxpost.model.interface import ImageInput
from onnxpost.model.probe import Probe
from onnxpost.spec.head import Head
from onnxpost.spec.options import in_pixel_units
from onnxpost.utils.images import Pixels
from onnxpost.utils.text import some

_ONE_CLASS = ("box", "objectness", "classes")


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
    search = Search(probe, facts, in_pixel_units(stated) | dict(choices or {}), photos)
    found = check_head(search, named) if named else find_head(search)
    shapes = some(facts.outputs, MOST_LISTED)
    if not (named or (found and found.outcome.confirmed)) and _is_classifier(facts):
        raise OnnxpostError(f"{shapes} holds no boxes, like a classifier's output. Give a detector")
    if found is None:
        raise OnnxpostError(
            f"no known head fits {shapes}. Name the detector's tensors with --outputs, or describe "
            "them in a head file (docs/head-files.md)"
        )
    best, choice = found.best, found.choice
    question = missing_anchors(best, bool(search.photos))
    question = question or (None if named else undecided(best, found.outcome))
    head = best.reading.finished()
    if choice and choice.preparation != Preparation.of(head.defaults):
        head = head.replace(defaults=head.defaults | choice.preparation._asdict())
    if probe.image and (named is None or named.built_in):
        head = _as_its_makers_do(head, found, search, probe.image)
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
    photos = "more photos" if search.photos else GIVE_PHOTOS
    return f"it rests on {basis}; {text}. To confirm it, give {photos}"


def _as_its_makers_do(head: Head, found: Found, search: Search, image: ImageInput) -> Head:
    """The conventions of a family that depend on the export."""
    if head.name == "detr" and (image.ignores_padding or not image.fixed_size):
        fit = "corner" if image.fixed_size else "tight"  # both keep the aspect ratio
        return head.replace(defaults=head.defaults | {"fit": fit, "fill": "mean"})
    # With one class, YOLOv7 never trains the class column, and scores by the objectness alone.
    first, is_yolo = head.tensors[0], head.name.startswith(("yolov5", "yolov7"))
    if (
        is_yolo
        and head.num_classes == 1
        and first.columns == _ONE_CLASS
        and search.facts.is_network
    ):
        classes = search.experiment.noise.best_rows(found.best.reading, 32)[1]["classes"]
        if np.median(classes) < (0.99 if head.activation == "none" else 4.6):
            return head.replace(tensors=[first.replace(columns=("box", "classes", "unused"))])
    return head
