"""COCO's AP and AR, by faster-coco-eval."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.evaluation.entries import Kept, Kind, detected_entry, labelled_entry
from onnxpost.evaluation.extra import require
from onnxpost.evaluation.task import Task

_IOU_TYPES = {"boxes": "bbox", "masks": "segm", "keypoints": "keypoints"}
_IOU_50, _IOU_75 = 0, 5  # among the ten thresholds


@dataclass(frozen=True)
class ClassMetrics:
    name: str
    objects: int
    AP: float
    AP50: float
    AP75: float
    AR: float
    # At IoU 0.5, for recall 0, 0.01, ... 1.
    precision: list[float] = field(repr=False)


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
                precision=precisions[-1][_IOU_50, :, 0].tolist(),
            )
        )
    figures = _figures(evaluator.params, np.array(precisions), np.array(recalls)) if classes else {}
    absent: dict[str, Any] = dict.fromkeys(Metrics.__dataclass_fields__.keys() - {"classes"})
    return Metrics(**absent | figures, classes=classes)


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
