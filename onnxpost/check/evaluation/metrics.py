"""COCO's AP and AR, by faster-coco-eval."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation import require
from onnxpost.check.evaluation.entries import Kept, Kind, detected_entry, labelled_entry
from onnxpost.check.evaluation.outcomes import Outcomes, rates
from onnxpost.check.evaluation.task import Task
from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import Options

_IOU_TYPES = {"boxes": "bbox", "masks": "segm", "keypoints": "keypoints"}
_IOU_50, _IOU_75 = 0, 5  # among the ten thresholds
# How far off each of COCO's 17 body points may be, as a share of the person's size.
_COCO_SIGMAS = (
    *(0.026, 0.025, 0.025, 0.035, 0.035, 0.079, 0.079, 0.072, 0.072),
    *(0.062, 0.062, 0.107, 0.107, 0.087, 0.087, 0.089, 0.089),
)


@dataclass(frozen=True)
class ClassMetrics:
    """The figures of one class that has labelled objects, from 0 to 1."""

    name: str
    objects: int
    AP: float
    AP50: float
    AP75: float
    AR: float
    precision_curve: list[float] = field(repr=False)  # at IoU 0.5, for recall 0, 0.01, ... 1
    # Of boxes only, at IoU 0.5 and the model's own score threshold.
    precision: float | None = None
    recall: float | None = None
    F1: float | None = None


@dataclass(frozen=True)
class Metrics:
    """From 0 to 1. None where no object counts, such as AP_small without small objects.

    ARn allows n detections of each class in an image. COCO has only AR20 for keypoints.
    """

    AP: float | None
    AP50: float | None
    AP75: float | None
    AP_small: float | None
    AP_medium: float | None
    AP_large: float | None
    AR1: float | None
    AR10: float | None
    AR20: float | None
    AR100: float | None
    AR_small: float | None
    AR_medium: float | None
    AR_large: float | None
    classes: list[ClassMetrics] = field(repr=False)


def measure(
    task: Task, kept: Sequence[Kept], kind: Kind = "boxes", sigmas: Sequence[float] | None = None
) -> Metrics:
    """The metrics of one `Kept` for each of the task's images. `sigmas` are for keypoints.

    Classes are measured one at a time, so that only one's detections are ever Python objects.
    """
    images = task.dataset.images
    images_of = defaultdict[int, list[int]](list)
    for number, (image, found) in enumerate(zip(images, kept, strict=True)):
        for category in {*found.categories.tolist(), *(each.category for each in image.objects)}:
            images_of[category].append(number)
    classes, precisions, recalls = [], [], []
    for category, name in zip(task.classes.categories, task.classes.names, strict=True):
        labelled = [
            labelled_entry(each, images[n], kind, sigmas) | {"image_id": n}
            for n in images_of[category]
            for each in images[n].objects
            if each.category == category
        ]
        if not (count := sum(not each["ignore"] for each in labelled)):
            continue
        detected = [
            detected_entry(entry, kind)
            for n in images_of[category]
            for entry in kept[n].entries(n, category)
        ]
        sizes = {n: images[n].size for n in images_of[category]}
        evaluator = _evaluate_class(sizes, labelled, detected, kind, sigmas)
        # [IoU, recall, size] and [IoU, size, most detections]; -1 for a size without objects.
        precisions.append(evaluator.eval["precision"][:, :, 0, :, -1].copy())
        recalls.append(evaluator.eval["recall"][:, 0].copy())
        figures = _figures(evaluator.params, precisions[-1][None], recalls[-1][None])
        classes.append(
            ClassMetrics(
                name,
                count,
                **{key: figures[key] for key in ("AP", "AP50", "AP75")},
                AR=figures[f"AR{evaluator.params.maxDets[-1]}"],
                precision_curve=precisions[-1][_IOU_50, :, 0].tolist(),
            )
        )
    figures = _figures(evaluator.params, np.array(precisions), np.array(recalls)) if classes else {}
    absent: dict[str, Any] = dict.fromkeys(Metrics.__dataclass_fields__.keys() - {"classes"})
    return Metrics(**absent | figures, classes=classes)


def with_rates(boxes: Metrics, task: Task, outcomes: Outcomes, options: Options) -> dict[str, Any]:
    """The fields of `boxes`, with precision, recall and F1 at the thresholds of `options`."""
    everything = np.ones(len(task.dataset.images))
    right, found = outcomes.counts(everything, np.array([options.score]), options)[..., 0]
    wanted = task.objects.count(everything)

    def figures(classes: Any) -> dict[str, Any]:
        sums = (each[classes].sum() for each in (right, found, wanted))
        return {name: float(value) for name, value in rates(*sums).items()}

    labelled = zip(boxes.classes, np.flatnonzero(wanted), strict=True)
    classes = [replace(each, **figures(index)) for each, index in labelled]
    return vars(boxes) | figures(...) | {"classes": classes}


def keypoint_tolerances(
    task: Task, shape: tuple[int, int] | None, given: Sequence[float] | None, notes: list[str]
) -> Sequence[float] | None:
    """The sigma of each of the model's keypoints. None, with a note, if they cannot be measured."""
    count = shape[0] if shape else 0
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


def _evaluate_class(
    sizes: Mapping[int, tuple[int, int]],
    labelled: list[dict[str, Any]],
    detected: list[dict[str, Any]],
    kind: Kind,
    sigmas: Sequence[float] | None,
) -> Any:
    library, indexed = require("faster_coco_eval"), []
    images = [{"id": n, "height": height, "width": width} for n, (height, width) in sizes.items()]
    for annotations in (labelled, detected):
        for number, annotation in enumerate(annotations, 1):  # COCO takes the id 0 for no match
            annotation.update(id=number, category_id=1)
        contents = {"images": images, "annotations": annotations, "categories": [{"id": 1}]}
        indexed.append(library.COCO(contents))
    evaluator = library.COCOeval_faster(*indexed, _IOU_TYPES[kind], kpt_oks_sigmas=sigmas)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def _figures(
    parameters: Any, precision: NDArray[np.float64], recall: NDArray[np.float64]
) -> dict[str, Any]:
    """By the names of `Metrics`, from arrays whose first axis is the class."""
    curves = precision[..., 0]
    parts = {"AP": curves, "AP50": curves[:, _IOU_50], "AP75": curves[:, _IOU_75]}
    for index, size in enumerate(parameters.areaRngLbl[1:], 1):
        parts |= {f"AP_{size}": precision[..., index], f"AR_{size}": recall[:, :, index, -1]}
    for index, most in enumerate(parameters.maxDets):
        parts[f"AR{most}"] = recall[:, :, 0, index]
    return {name: _mean(values) for name, values in parts.items()}


def _mean(values: NDArray[np.float64]) -> float | None:
    return float(values[values > -1].mean()) if (values > -1).any() else None
