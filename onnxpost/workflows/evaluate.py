"""Measure a detector's accuracy on labelled images."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, Unpack

import numpy as np
import onnx

from onnxpost.check.evaluation.labels import LabelFiles
from onnxpost.check.evaluation.metrics import Baseline, Metrics, measure
from onnxpost.check.evaluation.plots import check_plot, plot_precision_recall
from onnxpost.check.evaluation.search import FEWEST_TO_JUDGE
from onnxpost.check.evaluation.task import CHECK_PREPARATION, FAIR_SCORE, Task
from onnxpost.check.evaluation.truth import COCO_DETECTIONS, with_run_lengths
from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.heads.verdict import UndecidedHead
from onnxpost.inference.detector import Detector
from onnxpost.inference.result import Result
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
from onnxpost.utils.files import PathLike, check_destinations, replacing
from onnxpost.utils.progress import tracked
from onnxpost.utils.text import counted
from onnxpost.workflows.attach import attach_and_report

T = TypeVar("T")
Networks = ModelSource | list[ModelSource] | tuple[ModelSource, ...] | None

_MASK_OUTPUTS = {"masks", "prototypes"}
_HIGHEST_FAIR_SCORE = 0.01
_NEXT_TO_NOTHING = 0.02  # AP50
FAIR_OPTIONS = {"score": FAIR_SCORE, "max_det": COCO_DETECTIONS, "multi_label": True}
_NMS_OPTIONS = ("nms", *Options.with_role("threshold"), "multi_label", "agnostic")


@dataclass(frozen=True, kw_only=True)
class Evaluation(Metrics):
    """The metrics of the boxes, with those of masks and keypoints where both sides have them."""

    # Of the boxes of all classes together, at IoU 0.5 and the model's own `score` threshold.
    precision: float
    recall: float
    F1: float
    score: float
    masks: Metrics | None = None
    keypoints: Metrics | None = None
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
    network: Networks = None,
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
        network: The network of `model` or `baseline`, if that is from `split`; a list for both.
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
    check_plot(plot)
    choices, files = checked_choices(options), LabelFiles(images, labels, split, skip_missing)
    if min_ap is not None and not 0 <= min_ap <= 1:
        raise OnnxpostError(f"--min-ap is {min_ap:g} but should be a fraction, as 0.35")
    sources = [model] if baseline is None else [model, baseline]
    model_files = map(files_of, sources + _listed(network))
    check_destinations([save, plot], *model_files, head, names, files.inputs)
    models = load_with_networks(sources, network)
    choices |= {"head": head, "outputs": outputs, "names": names}
    subjects = [_Subject(m, _shared_nms(m, models) | choices, files, providers) for m in models]
    subject, *others = subjects
    task, detector, count = subject.task, subject.detector, len(subject.task.dataset.images)
    if others and count < FEWEST_TO_JUDGE:
        raise OnnxpostError(
            f"{counted(count, 'image')} cannot tell a loss from noise: label {FEWEST_TO_JUDGE} or "
            "more, or use --min-ap"
        )
    gives = detector.infer(detector.prepare(task.dataset.images[0].path)[0])
    points = gives["keypoints"].shape[2] if "keypoints" in gives else 0
    sigmas = keypoint_sigmas
    if sigmas is not None and not (len(sigmas) in (1, points) and all(0 < s < 1 for s in sigmas)):
        raise OnnxpostError(
            f"the model has {points} keypoints: give --keypoint-sigmas one fraction, as 0.05, for "
            "each or for all"
        )
    masks = task.masks() if _MASK_OUTPUTS & gives.keys() else None
    truths = {"masks": masks, "keypoints": task.keypoints(points, sigmas) if points else None}

    found = subject.detect(progress, with_masks=bool(truths["masks"] or save))
    fields = measure(task.truth, found, subject.app)
    fields |= {kind: Metrics(**measure(truth, found)) for kind, truth in truths.items() if truth}
    notes = subject.notes + task.notes + list(_unfairness(task, subject.measured, found))
    if fields["AP50"] < _NEXT_TO_NOTHING:
        notes.append(f"The model finds next to nothing. {CHECK_PREPARATION}.")
    compared, failures = None, []
    for old in others:
        compared = Baseline.of((task.truth, found), (old.task.truth, old.detect(progress)))
        notes += [f"Baseline: {note}" for note in old.task.notes if note not in notes]
        if compared.difference.high < 0:
            failures.append(f"AP is below the baseline's beyond noise: {compared.difference:+}")
    if min_ap is not None and fields["AP"] < min_ap:
        failures.append(f"AP is {fields['AP']:.4f}, below the floor of {min_ap:g}")
    result = Evaluation(
        **fields,
        score=subject.app.score,
        images=count,
        detections=sum(int((task.truth.indices[each.labels] >= 0).sum()) for each in found),
        options=subject.measured,
        notes=notes,
        baseline=compared,
        failures=failures,
    )
    if save is not None:
        with replacing(save) as stream:
            stream.write(b"[")
            for index, entry in enumerate(_coco_results(task, found)):
                stream.write(f"{',' if index else ''}\n{json.dumps(entry)}".encode())
            stream.write(b"\n]\n")
    if plot is not None:
        measured = {kind: fields[kind] for kind in truths if kind in fields}
        plot_precision_recall(plot, {"boxes": result, **measured})
    return result


class _Subject:
    """A model to run. Its options are `measured` for AP, and those of an `app` for the rest."""

    def __init__(
        self, model: onnx.ModelProto, keywords: dict[str, Any], files: LabelFiles, providers: Any
    ) -> None:
        notes, fed = [], {}
        if recipe := find_recipe(model):
            app = _with_thresholds(model, **keywords)
            fed = {name: getattr(app, name) for name in TUNABLE_INPUTS if name in keywords}
            if app.tunable and "score" not in fed and app.score > FAIR_SCORE:
                fed["score"] = FAIR_SCORE
                notes = [f"The model is tunable, so its AP was measured at score {FAIR_SCORE}."]
        else:
            fair: dict[str, Any] = FAIR_OPTIONS | keywords
            fair["images"] = files.root if fair.get("int8") else None  # to calibrate on
            step = partial(attach_and_report, model, **fair)
            attached, _ = with_photos_if_needed(step, files.root)
            model, recipe, prepared = attached.model, attached.recipe, attached.prepared
            usual = dict(Options()) | recipe.head.defaults | prepared.restored.options(keywords)
            app = recipe.options.replace(score=usual["score"])
            notes = prepared.notes(files.root)
            notes.append("The bare detector was measured with the NMS shown.")
        self.app, self.measured, self.notes = app, recipe.options.replace(**fed), notes
        self.detector = Detector(model, providers=providers, **fed)
        self.task = Task(recipe, self.detector.names, files, keywords["names"])

    def detect(self, progress: bool, with_masks: bool = False) -> list[Result]:
        results, unwanted = [], () if with_masks else _MASK_OUTPUTS
        for image in tracked(self.task.dataset.images, "Detecting", progress):
            feeds, framing = self.detector.prepare(image.path)
            padded = {k: v for k, v in self.detector.infer(feeds).items() if k not in unwanted}
            results.append(with_run_lengths(framing.result(padded)))
        self.task.check_classes(results)
        return results


def _with_thresholds(
    model: onnx.ModelProto, head: HeadSource, outputs: object, names: object, **choices: Any
) -> Options:
    """The options of a spliced model, in which only thresholds can change."""
    recipe = read_recipe(model)
    wanted = recipe.options.replace(**with_class_numbers(choices, class_names(model)))
    differs = {name: value != getattr(recipe.options, name) for name, value in wanted}
    differs |= {"head": head not in ("auto", recipe.head.name), "outputs": bool(outputs)}
    if changed := [name for name in differs if differs[name] and name not in TUNABLE_INPUTS]:
        raise OnnxpostError(
            f"this model is spliced already, so its {changed[0].replace('_', '-')} cannot change: "
            "leave that option out, or give the bare detector"
        )
    return wanted


def _shared_nms(model: onnx.ModelProto, models: list[onnx.ModelProto]) -> dict[str, Any]:
    """The NMS of the other model, as far as `model` can take it over. A tunable score is free."""
    built = (recipe.options for recipe in map(find_recipe, models) if recipe)
    score = next(({"score": each.score} for each in built if not each.tunable), {})
    if recipe := find_recipe(model):
        return score if recipe.options.tunable else {}
    return {name: value for name, value in nms_of(models).items() if name != "score"} | score


def nms_of(models: list[onnx.ModelProto]) -> dict[str, Any]:
    """What a bare detector takes over from a spliced model that it is compared with."""
    recipes = filter(None, map(find_recipe, models))
    return {name: getattr(recipe.options, name) for recipe in recipes for name in _NMS_OPTIONS}


def load_with_networks(sources: list[ModelSource], network: Networks) -> list[onnx.ModelProto]:
    """The models. Each that is a post-processing from `split` is joined to the next network."""
    models, networks = list(map(load_model, sources)), _listed(network)
    halves = [bool((recipe := find_recipe(model)) and recipe.split) for model in models]
    if sum(halves) != len(networks):
        raise OnnxpostError(
            f"`split` wrote {sum(halves) or 'none'} of the models here, and --network is given "
            f"{counted(len(networks), 'time')}: give it once for each of those, in their order"
        )
    pairs = zip(models, halves, strict=True)
    return [load_whole(model, networks.pop(0)) if is_half else model for model, is_half in pairs]


def _listed(network: Networks) -> list[ModelSource]:
    return [*network] if isinstance(network, list | tuple) else [network] if network else []


def with_photos_if_needed(step: Callable[..., T], photos: object) -> tuple[T, object]:
    """`step()`, or if that cannot tell the head, `step(images=...)` with the photos that it got."""
    with suppress(UndecidedHead):
        return step(), None
    return step(images=photos), photos


def _unfairness(task: Task, options: Options, found: list[Result]) -> Iterator[str]:
    """Notes on what keeps the AP below that which the detector could reach."""
    if (score := max([options.score, *dict(options.class_score).values()])) > _HIGHEST_FAIR_SCORE:
        yield (
            f"The score threshold {score:g} is too high for a fair AP: it cuts off the "
            f"precision-recall curve. Build the model with --score {FAIR_SCORE} or --tunable."
        )
    if options.max_det < COCO_DETECTIONS:
        yield f"Max-det {options.max_det} is below the {COCO_DETECTIONS} of published APs."
    if cut := sum(not each.complete for each in found):
        yield f"This portable model had too little room for {counted(cut, 'image')}: raise --top-k."
    crowds = Counter(zip(task.truth.images, task.truth.classes, strict=True))
    (image, _), most = crowds.most_common(1)[0]
    if most > COCO_DETECTIONS:
        yield (
            f"COCO's AP counts {COCO_DETECTIONS} detections of a class in an image, and "
            f"{task.dataset.images[image].path.name} has {most} objects of one: no detector "
            "reaches AP 1 here."
        )


def _coco_results(task: Task, detections: Sequence[Result]) -> Iterator[dict[str, Any]]:
    """An entry of COCO's results file for each detection of a measured class."""
    for image, found in zip(task.dataset.images, detections, strict=True):
        indices = task.classes.indices[found.labels]
        for row in np.flatnonzero(indices >= 0):
            x1, y1, x2, y2 = found.boxes[row].tolist()
            entry: dict[str, Any] = {"image_id": image.id}
            entry["category_id"] = task.classes.categories[indices[row]]
            entry |= {"score": float(found.scores[row]), "bbox": [x1, y1, x2 - x1, y2 - y1]}
            if found.keypoints is not None:
                points = ([*point, 1.0][:3] for point in found.keypoints[row].tolist())
                entry["keypoints"] = [value for point in points for value in point]
            if found.masks is not None:
                entry["segmentation"] = found.masks[row]
            yield entry
