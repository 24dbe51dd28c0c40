"""Establishing a detector's head and image preparation, and saying what is known of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.heads.facts import Facts, read_facts
from onnxpost.heads.finding import Found, find_head
from onnxpost.heads.head_files import HeadSource, look_up
from onnxpost.heads.named import check_head
from onnxpost.heads.preparation import KEYS, Preparation
from onnxpost.heads.questions import GIVE_PHOTOS, missing_anchors, undecided
from onnxpost.heads.ranking import Tested
from onnxpost.heads.search import Search
from onnxpost.heads.verdict import Confirmation, Recognition, measured, reasons
from onnxpost.model.interface import ImageInput
from onnxpost.model.probe import Probe
from onnxpost.reference.arrays import sigmoid
from onnxpost.spec.head import Head
from onnxpost.spec.options import in_pixel_units
from onnxpost.utils.images import Pixels

_YOLO_COLUMNS = ("box", "objectness", "classes")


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
    found = check_head(search, named) if named else _best_head(search)
    best, choice = found.best, found.choice

    question = missing_anchors(best, bool(search.photos))
    if not (question or named):
        question = undecided(best, found.outcome, bool(search.photos))
    head = best.reading.finished()
    if choice and choice.preparation != Preparation.of(head.defaults):
        head = head.replace(defaults=head.defaults | choice.preparation._asdict())
    if fill := head.defaults.get("fill"):
        head = head.replace(defaults=head.defaults | in_pixel_units({"fill": fill}))
    if probe.image and (named is None or named.built_in):
        head = _as_its_makers_do(head, found, search, probe.image)

    names = tuple(output.name for output in best.reading.outputs)
    confirmation = _confirmation(found, search, is_settled=not question)
    plausible = not question or best.is_plausible
    return Recognition(head, names, reasons(best.reading), confirmation, question, plausible)


def _best_head(search: Search) -> Found:
    found, facts = find_head(search), search.facts
    if _is_classifier(facts) and not (found and found.outcome.confirmed):
        raise OnnxpostError(
            f"{facts.shapes} holds no boxes, like a classifier's output. Give a detector"
        )
    if found is None:
        raise OnnxpostError(
            f"no known head fits {facts.shapes}. Name the detector's tensors with --outputs, or "
            "describe them in a head file (docs/head-files.md)"
        )
    return found


def _confirmation(found: Found, search: Search, is_settled: bool) -> Confirmation:
    best, choice = found.best, found.choice
    doubts = [objection.text for objection in best.objections]
    if best.keypoints_fail:
        doubts.append("its keypoints do not follow the pictures in any known coding")
    if best.missing and is_settled:
        doubts.append(f"its priors' sizes are taken to be the usual ones, since {best.missing}")
    return Confirmation(
        head_confirmed=best.measurement.confirmed and is_settled,
        head=_how_confirmed(best, search),
        preparation_confirmed=choice is not None and choice.confirmed,
        preparation=choice.text if choice else None,
        doubts=tuple(doubts),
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
    basis = "metadata, shapes" if search.facts.from_ultralytics else "shapes"
    photos = "more photos" if search.photos else GIVE_PHOTOS
    return f"it rests on its {basis} and values; {text}. To confirm it, give {photos}"


def _as_its_makers_do(head: Head, found: Found, search: Search, image: ImageInput) -> Head:
    """The conventions of a family that depend on the export."""
    if head.name == "detr" and (image.ignores_padding or not image.fixed_size):
        fit = "corner" if image.fixed_size else "tight"  # both keep the aspect ratio
        return head.replace(defaults=head.defaults | {"fit": fit, "fill": "mean"})
    if _has_untrained_class(head, found, search):
        return head.replace(tensors=[head.tensors[0].replace(columns=("box", "classes", "unused"))])
    return head


def _has_untrained_class(head: Head, found: Found, search: Search) -> bool:
    """With one class, YOLOv7 scores by the objectness alone. YOLOv5 trains that class to be 1."""
    is_yolo = head.name.startswith(("yolov5", "yolov7")) and search.facts.is_network
    if not (is_yolo and head.num_classes == 1 and head.tensors[0].columns == _YOLO_COLUMNS):
        return False
    _, columns = search.experiment.noise.best_rows(found.best.reading, 32)
    scores = columns["classes"] if head.activation == "none" else sigmoid(columns["classes"])
    return bool(np.median(scores) < 0.99)
