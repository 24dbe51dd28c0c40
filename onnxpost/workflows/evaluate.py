"""Measure a detector's accuracy on labelled images."""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, Unpack

import onnx

from onnxpost.check.evaluation import require
from onnxpost.check.evaluation.baseline import Baseline
from onnxpost.check.evaluation.entries import Kept, Kind
from onnxpost.check.evaluation.labels import LabelFiles
from onnxpost.check.evaluation.metrics import Metrics, keypoint_tolerances, measure, with_rates
from onnxpost.check.evaluation.outcomes import COCO_DETECTIONS, Outcomes
from onnxpost.check.evaluation.plots import check_plot, plot_precision_recall
from onnxpost.check.evaluation.search import FEWEST_TO_JUDGE
from onnxpost.check.evaluation.task import CHECK_PREPARATION, FAIR_SCORE, Task
from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.heads.verdict import UndecidedHead
from onnxpost.inference.detector import Detector
from onnxpost.model.interface import class_names
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.model.runtime import Provider
from onnxpost.rewrite.splicing.classes import with_class_numbers
from onnxpost.rewrite.splicing.pair import load_whole
from onnxpost.rewrite.splicing.recipe import checked_choices
from onnxpost.spec.keywords import OptionKeywords
from onnxpost.spec.names import Names
from onnxpost.spec.options import TUNABLE_INPUTS, Options
from onnxpost.spec.recipe import find_recipe, read_recipe
from onnxpost.utils.files import PathLike, check_destinations, files_among, replacing
from onnxpost.utils.progress import tracked
from onnxpost.utils.text import counted
from onnxpost.workflows.attach import attach_and_report

T = TypeVar("T")
P = TypeVar("P")

_MASK_OUTPUTS = {"masks", "prototypes"}
_HIGHEST_FAIR_SCORE = 0.01
_NEXT_TO_NOTHING = 0.02  # AP50
FAIR_OPTIONS = {"score": FAIR_SCORE, "max_det": COCO_DETECTIONS, "multi_label": True}
# What a bare detector takes over from the spliced model that it is compared with.
NMS_OPTIONS = ("nms", *Options.with_role("threshold"), "multi_label", "agnostic")


@dataclass(frozen=True)
class Evaluation(Metrics):
    """The metrics of the boxes, with those of masks and keypoints where both sides have them."""

    # Of the boxes of all classes together, at IoU 0.5 and the model's own `score` threshold.
    precision: float
    recall: float
    F1: float
    score: float
    masks: Metrics | None
    keypoints: Metrics | None
    images: int
    detections: int
    options: Options  # as AP was measured
    notes: list[str]
    baseline: Baseline | None
    failures: list[str]  # why the model fails against `baseline` or `min_ap`; empty if it passes


def evaluate(
    model: ModelSource,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    *,
    network: ModelSource | None = None,
    baseline: ModelSource | None = None,
    min_ap: float | None = None,
    split: str | None = None,
    names: Names | None = None,
    skip_missing: bool = False,
    keypoint_sigmas: Sequence[float] | None = None,
    save: PathLike | None = None,
    plot: PathLike | None = None,
    providers: str | Sequence[Provider] | None = None,
    progress: bool = False,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    **options: Unpack[OptionKeywords],
) -> Evaluation:
    """COCO's AP and AR of a model, and its precision, recall and F1, on labelled images.

    Args:
        model: A spliced model, which is measured as it is, or a bare detector. That is attached to
            first, with `head`, `outputs` and `options` over settings that are fair for AP.
        images: The folder of images. It is not needed with a data.yaml.
        labels: A data.yaml, a COCO JSON file, or a folder of YOLO or Pascal VOC files. It is not
            needed if the labels are in `images`.
        network: The network that `split` wrote, if `model` is its post-processing.
        baseline: An earlier model. A box AP below its own, beyond noise, is among the `failures`.
        min_ap: A box AP below this is among the `failures`.
        split: Which part of a divided data set to use. The default is "val".
        names: The model's classes in its own order, in the labels' words.
        skip_missing: Leave out labels whose image is not there, or does not open.
        keypoint_sigmas: The OKS tolerance of each keypoint, or of all, unless they are COCO's 17.
        save: Where to write the detections as COCO JSON.
        plot: Where to draw the precision-recall curves.
        providers: onnxruntime's execution providers, as for `Detector`.

    >>> result = onnxpost.evaluate("yolov8n.onnx", "photos")
    >>> result.AP50 > 0.5, result.score
    (True, 0.25)
    """
    require("faster_coco_eval")
    if plot is not None:
        check_plot(plot)
    choices, files = checked_choices(options), LabelFiles(images, labels, split, skip_missing)
    if min_ap is not None and not 0 <= min_ap <= 1:
        raise OnnxpostError(f"--min-ap is {min_ap:g} but should be a fraction, as 0.35")
    sources = [each for each in (model, network, baseline) if each is not None]
    inputs = [path for source in sources for path in files_of(source)] + files_among(head, names)
    check_destinations([save, plot], inputs + files.inputs())
    models = [load_whole(model, network), *([] if baseline is None else [load_model(baseline)])]
    subject, *others = _subjects(models, head, outputs, names, choices, files)

    def start(subject: _Subject) -> tuple[Detector, Task]:
        detector = Detector(subject.model, providers=providers, **subject.thresholds)
        return detector, Task(detector.recipe, detector.names, files, names)

    (detector, task), notes = start(subject), subject.notes
    if others and (count := len(task.dataset.images)) < FEWEST_TO_JUDGE:
        raise OnnxpostError(
            f"{counted(count, 'image')} cannot tell a loss from noise: label {FEWEST_TO_JUDGE} or "
            "more, or use --min-ap"
        )
    sigmas = keypoint_tolerances(task, detector.recipe.head.keypoints, keypoint_sigmas, notes)
    unoutlined = [i.path.name for i, o in task.measured_objects() if not (o.outline or o.crowd)]
    kept, outcomes, has_masks = _detect(
        detector, task, not unoutlined or save is not None, progress
    )

    notes += task.notes() + _unfairness(task, subject.measured)
    measured: dict[Kind, Metrics] = {"boxes": measure(task, kept)}
    if has_masks and unoutlined:
        notes.append(
            f"Masks are not measured: {task.dataset.source} has no outline for {len(unoutlined)} "
            f"objects, first in {unoutlined[0]}."
        )
    elif has_masks:
        measured["masks"] = measure(task, kept, "masks")
    if sigmas and kept[0].keypoints is not None:
        measured["keypoints"] = measure(task, kept, "keypoints", sigmas)
    if (measured["boxes"].AP50 or 0) < _NEXT_TO_NOTHING:
        notes.append(f"The model finds next to nothing. {CHECK_PREPARATION}.")
    compared, failures = None, []
    for old_detector, old_task in map(start, others):
        old_outcomes = _detect(old_detector, old_task, False, progress)[1]
        notes += [f"Baseline: {note}" for note in old_task.notes() if note not in notes]
        compared = Baseline.of((task, outcomes), (old_task, old_outcomes))
        if compared.difference.high < 0:
            failures.append(f"AP is below the baseline's beyond noise: {compared.difference:+}")
    if min_ap is not None and (ap := measured["boxes"].AP or 0) < min_ap:
        failures.append(f"AP is {ap:.4f}, below the floor of {min_ap:g}")
    if save is not None:
        _save(save, task, kept)
    if plot is not None:
        plot_precision_recall(plot, measured)
    return Evaluation(
        **with_rates(measured["boxes"], task, outcomes, subject.deployed),
        score=subject.deployed.score,
        masks=measured.get("masks"),
        keypoints=measured.get("keypoints"),
        images=len(kept),
        detections=sum(len(each.scores) for each in kept),
        options=subject.measured,
        notes=notes,
        baseline=compared,
        failures=failures,
    )


class _Subject(NamedTuple):
    """The model to run. AP needs a lower score threshold than an app would use."""

    model: onnx.ModelProto
    measured: Options  # for AP
    deployed: Options  # for precision, recall and F1
    thresholds: dict[str, Any]  # to feed to the model
    notes: list[str]


def _subjects(
    models: list[onnx.ModelProto],
    head: HeadSource,
    outputs: Sequence[str] | None,
    names: Names | None,
    choices: dict[str, Any],
    files: LabelFiles,
) -> Iterator[_Subject]:
    """Each model under the NMS of a spliced one among them, as far as its own can change."""
    built = [recipe.options for recipe in map(find_recipe, models) if recipe]
    fixed: dict[str, Any] = next(({"score": each.score} for each in built if not each.tunable), {})
    shared = {
        name: getattr(each, name) for each in built for name in NMS_OPTIONS if name != "score"
    }
    for model in models:
        if not (recipe := find_recipe(model)):
            yield _bare_subject(model, head, outputs, names, shared | fixed | choices, files)
        else:
            own = (fixed if recipe.options.tunable else {}) | choices
            yield _spliced_subject(model, head, outputs, own)


def _spliced_subject(
    model: onnx.ModelProto, head: HeadSource, outputs: Sequence[str] | None, choices: dict[str, Any]
) -> _Subject:
    """The model as it is. Only its thresholds can change, and any other choice is refused."""
    recipe, choices = read_recipe(model), with_class_numbers(choices, class_names(model))
    deployed = recipe.options.replace(**choices)
    changed = [
        k for k, v in deployed if v != getattr(recipe.options, k) and k not in TUNABLE_INPUTS
    ]
    if head not in ("auto", recipe.head.name):
        changed.append("head")
    if outputs:
        changed.append("outputs")
    if changed:
        raise OnnxpostError(
            f"this model is spliced already, so its {changed[0].replace('_', '-')} cannot change: "
            "leave that option out, or give the bare detector"
        )
    fed, notes = {name: getattr(deployed, name) for name in TUNABLE_INPUTS if name in choices}, []
    if deployed.tunable and "score" not in choices and deployed.score > FAIR_SCORE:
        fed["score"] = FAIR_SCORE
        notes = [f"The model is tunable, so its AP was measured at score {FAIR_SCORE}."]
    return _Subject(model, deployed.replace(**fed), deployed, fed, notes)


def _bare_subject(
    model: onnx.ModelProto,
    head: HeadSource,
    outputs: Sequence[str] | None,
    names: Names | None,
    choices: dict[str, Any],
    files: LabelFiles,
) -> _Subject:
    """The detector with the post-processing that is fair for AP."""
    fair: dict[str, Any] = FAIR_OPTIONS | choices
    attach = partial(attach_and_report, model, head=head, outputs=outputs, names=names, **fair)
    attached, _ = with_photos_if_needed(attach, files.folder.root)
    recipe, restored = attached.recipe, attached.prepared.restored
    usual = dict(Options()) | recipe.head.defaults | restored.options(choices)
    deployed = recipe.options.replace(score=usual["score"])
    notes = [
        *attached.prepared.notes(shlex.quote(str(files.folder.root))),
        "The bare detector was measured with the NMS shown.",
    ]
    return _Subject(attached.model, recipe.options, deployed, {}, notes)


def _detect(
    detector: Detector, task: Task, with_masks: bool, progress: bool
) -> tuple[list[Kept], Outcomes, bool]:
    """The detections in each image, what became of each, and whether the model gives masks."""
    kept, records, has_masks = [], [], False
    for index, image in enumerate(tracked(task.dataset.images, "Detecting", progress)):
        feeds, framing = detector.prepare(image.path)
        padded = detector.infer(feeds)
        has_masks = bool(_MASK_OUTPUTS & padded.keys())
        if not with_masks:
            padded = {name: each for name, each in padded.items() if name not in _MASK_OUTPUTS}
        found = framing.result(padded)
        records += task.judge(index, [found])
        kept.append(Kept.of(found, task.classes))
    return kept, Outcomes(records, task.objects), has_masks


def with_photos_if_needed(step: Callable[..., T], photos: P) -> tuple[T, P | None]:
    """`step()`, or if that cannot tell the head, `step(images=...)` with the photos that it got."""
    try:
        return step(), None
    except UndecidedHead:
        return step(images=photos), photos


def _unfairness(task: Task, options: Options) -> list[str]:
    """Notes on what keeps the AP below that which the detector could reach."""
    notes = []
    if (score := max([options.score, *dict(options.class_score).values()])) > _HIGHEST_FAIR_SCORE:
        notes.append(
            f"The score threshold {score:g} is too high for a fair AP: it cuts off the "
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
