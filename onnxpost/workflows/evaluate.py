"""Measure a detector's accuracy on labelled images."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.evaluation.classes import Names
from onnxpost.evaluation.entries import Kept, Kind
from onnxpost.evaluation.extra import require
from onnxpost.evaluation.metrics import Metrics, measure
from onnxpost.evaluation.plots import check_plot, plot_precision_recall
from onnxpost.evaluation.task import CHECK_PREPARATION, COCO_DETECTIONS, FAIR_SCORE, Task
from onnxpost.heads import Head, HeadSource
from onnxpost.inference.detector import Detector
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.spec.keywords import OptionKeywords
from onnxpost.spec.options import TUNABLE_INPUTS, Options
from onnxpost.spec.recipe import Recipe, find_recipe
from onnxpost.spec.schema import given
from onnxpost.utils.files import PathLike, check_destinations, files_among, replacing
from onnxpost.utils.progress import tracked
from onnxpost.workflows.attach import attach

_MASK_OUTPUTS = {"masks", "prototypes"}
_HIGHEST_FAIR_SCORE = 0.01
_NEXT_TO_NOTHING = 0.02  # AP50
_FAIR_OPTIONS: dict[str, Any] = {
    "score": FAIR_SCORE,
    "max_det": COCO_DETECTIONS,
    "multi_label": True,
}
# How far off each of COCO's 17 body points may be, as a share of the person's size.
_COCO_SIGMAS = (
    *(0.026, 0.025, 0.025, 0.035, 0.035, 0.079, 0.079, 0.072, 0.072),
    *(0.062, 0.062, 0.107, 0.107, 0.087, 0.087, 0.089, 0.089),
)


@dataclass(frozen=True)
class Evaluation(Metrics):
    """The metrics of the boxes, with those of masks and keypoints where both sides have them."""

    masks: Metrics | None
    keypoints: Metrics | None
    images: int
    detections: int
    options: Options  # as they were measured
    notes: list[str]


def evaluate(
    model: ModelSource,
    images: PathLike,
    labels: PathLike,
    *,
    names: Names | None = None,
    skip_missing: bool = False,
    keypoint_sigmas: Sequence[float] | None = None,
    save: PathLike | None = None,
    plot: PathLike | None = None,
    progress: bool = False,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    **options: Unpack[OptionKeywords],
) -> Evaluation:
    """COCO's AP and AR of a model on a folder of images.

    `labels` is a COCO JSON file, or a folder of YOLO text or Pascal VOC XML files. A spliced model
    is measured as it is. A bare detector is attached to first, with `head`, `outputs` and `options`
    over settings that are fair for AP. `names` gives the model's classes in the labels' words.
    `save` gets the detections as COCO JSON, and `plot` the precision-recall curves.
    """
    require("faster_coco_eval")
    if plot is not None:
        check_plot(plot)
    choices = given(options)
    Options.parse(choices)
    detector, used, notes = _detector(load_model(model), head, outputs, choices)
    task = Task(detector.recipe, detector.names, images, labels, names, skip_missing)
    check_destinations([save, plot], files_of(model) + files_among(head, names) + task.files)
    sigmas = _keypoint_sigmas(task, detector.recipe.head, keypoint_sigmas, notes)
    unoutlined = [i.path.name for i, o in task.measured_objects() if not (o.outline or o.crowd)]
    kept, has_masks = [], False
    for image in tracked(task.dataset.images, "Detecting", progress):
        feeds, framing = detector.prepare(image.path)
        padded = detector.infer(feeds)
        has_masks = bool(_MASK_OUTPUTS & padded.keys())
        if unoutlined and save is None:  # nobody would see them
            padded = {name: each for name, each in padded.items() if name not in _MASK_OUTPUTS}
        found = framing.result(padded)
        task.witness(image, found)
        kept.append(Kept.of(found, task.classes))
    notes += task.notes() + _unfairness(task, used)
    if has_masks and unoutlined:
        notes.append(
            f"Masks are not measured: {task.dataset.source} has no outline for {len(unoutlined)} "
            f"objects, first in {unoutlined[0]}."
        )
    kinds: dict[Kind, bool] = {
        "boxes": True,
        "masks": has_masks and not unoutlined,
        "keypoints": bool(sigmas) and kept[0].keypoints is not None,
    }
    measured = {kind: measure(task, kept, kind, sigmas) for kind in kinds if kinds[kind]}
    if (measured["boxes"].AP50 or 0) < _NEXT_TO_NOTHING:
        notes.append(f"The model finds next to nothing. {CHECK_PREPARATION}.")
    if save is not None:
        _save(save, task, kept)
    if plot is not None:
        plot_precision_recall(plot, measured)
    return Evaluation(
        **vars(measured["boxes"]),
        masks=measured.get("masks"),
        keypoints=measured.get("keypoints"),
        images=len(kept),
        detections=sum(len(each.scores) for each in kept),
        options=used,
        notes=notes,
    )


def _detector(
    model: onnx.ModelProto, head: HeadSource, outputs: Sequence[str] | None, choices: dict[str, Any]
) -> tuple[Detector, Options, list[str]]:
    """The detector, the options that it runs with, and notes on them."""
    if (recipe := find_recipe(model)) is None:
        detector = Detector(attach(model, head=head, outputs=outputs, **_FAIR_OPTIONS | choices))
        note = "This is a bare detector, so it was measured with the post-processing shown."
        return detector, detector.recipe.options, [note]
    _refuse_changes(recipe, head, outputs, choices)
    notes = []
    if recipe.options.tunable and "score" not in choices and recipe.options.score > FAIR_SCORE:
        choices = choices | {"score": FAIR_SCORE}
        notes.append(
            f"The model is tunable, so it was measured at score {FAIR_SCORE}, not at its default "
            f"of {recipe.options.score:g}."
        )
    thresholds = {name: choices[name] for name in TUNABLE_INPUTS if name in choices}
    return Detector(model, **thresholds), recipe.options.replace(**choices), notes


def _refuse_changes(
    recipe: Recipe, head: HeadSource, outputs: Sequence[str] | None, choices: dict[str, Any]
) -> None:
    wanted = recipe.options.replace(**choices)
    changed = [k for k, v in wanted if v != getattr(recipe.options, k) and k not in TUNABLE_INPUTS]
    if head not in ("auto", recipe.head.name):
        changed.append("head")
    if outputs:
        changed.append("outputs")
    if changed:
        raise OnnxpostError(
            f"this model is spliced already, so its {changed[0].replace('_', '-')} cannot change: "
            "leave that option out, or give the bare detector"
        )


def _keypoint_sigmas(
    task: Task, head: Head, given: Sequence[float] | None, notes: list[str]
) -> Sequence[float] | None:
    """One for each keypoint; None if keypoints cannot be measured."""
    count = head.keypoints[0] if head.keypoints else 0
    if given is not None and (len(given) not in (1, count) or not all(0 < s < 1 for s in given)):
        raise OnnxpostError(
            f"the model has {count} keypoints: give --keypoint-sigmas one fraction, as 0.05, for "
            "each or for all"
        )
    if not count:
        return None
    points = [each.keypoints for _, each in task.measured_objects() if each.keypoints]
    counts = {len(each) // 3 for each in points if any(each[2::3])}
    if counts != {count}:
        labelled = " or ".join(map(str, sorted(counts))) or "none"
        reason = f"the model has {count}, and {task.dataset.source} has {labelled}"
    elif given is None and count != len(_COCO_SIGMAS):
        reason = "COCO's tolerances are for its 17. Give yours with --keypoint-sigmas, as 0.05"
    else:
        return _COCO_SIGMAS if given is None else list(given) * (count // len(given))
    notes.append(f"Keypoints are not measured: {reason}.")
    return None


def _unfairness(task: Task, options: Options) -> list[str]:
    """Notes on what keeps the AP below that which the detector could reach."""
    notes = []
    if options.score > _HIGHEST_FAIR_SCORE:
        notes.append(
            f"The score threshold {options.score:g} is too high for a fair AP: it cuts off the "
            f"precision-recall curve. Build the model with --score {FAIR_SCORE} or --tunable."
        )
    if options.max_det < COCO_DETECTIONS:
        notes.append(f"Max-det {options.max_det} is below the {COCO_DETECTIONS} of published APs.")
    crowds = Counter((image.path, each.category) for image, each in task.measured_objects())
    (path, _), most = crowds.most_common(1)[0]
    if most > COCO_DETECTIONS:
        notes.append(
            f"COCO's AP counts {COCO_DETECTIONS} detections of a class in an image, and "
            f"{path.name} has {most} objects of one: no detector reaches AP 1 here."
        )
    return notes


def _save(path: PathLike, task: Task, kept: Sequence[Kept]) -> None:
    """A detection a line, written as it is made."""
    pairs = zip(task.dataset.images, kept, strict=True)
    entries = (entry for image, each in pairs for entry in each.entries(image.id))
    with replacing(path) as stream:
        stream.write(b"[")
        for index, entry in enumerate(entries):
            stream.write(f"{',' if index else ''}\n{json.dumps(entry)}".encode())
        stream.write(b"\n]\n")
