"""COCO's AP and AR, by faster-coco-eval, and detections in COCO's format."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from onnxpost.accuracy.classes import ClassMap
from onnxpost.accuracy.extra import require
from onnxpost.accuracy.labels import LabelledImage, LabelledObject
from onnxpost.accuracy.task import Task
from onnxpost.errors import OnnxpostError
from onnxpost.results import Result, run_lengths

Kind = Literal["boxes", "masks", "keypoints"]
_IOU_TYPES = {"boxes": "bbox", "masks": "segm", "keypoints": "keypoints"}
_IOU_50, _IOU_75 = 0, 5  # among the ten thresholds
# The share of its box that a person fills, which stands in for an area that the labels lack.
_BODY_SHARE = 0.53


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


@dataclass(frozen=True, slots=True)
class Kept:
    """All that stays of one image's detections: no pixels, and masks as run lengths."""

    categories: NDArray[np.int64]
    scores: NDArray[np.float32]
    boxes: NDArray[np.float32]
    masks: list[dict[str, Any]] | None
    keypoints: NDArray[np.float32] | None

    @classmethod
    def of(cls, found: Result, classes: ClassMap) -> "Kept":
        """The detections of the classes that are measured."""
        indices = classes.indices[found.labels]
        rows = np.flatnonzero(indices >= 0)
        masks = None if found.masks is None else [_encode(found.masks[row]) for row in rows]
        keypoints = None if found.keypoints is None else found.keypoints[rows]
        categories = np.array(classes.categories)[indices[rows]]
        return cls(categories, found.scores[rows], found.boxes[rows], masks, keypoints)

    def entries(self, image_id: int | str) -> Iterator[dict[str, Any]]:
        """As in COCO's results files."""
        boxes = self.boxes.astype(np.float64)
        boxes[:, 2:] -= boxes[:, :2]
        columns: dict[str, NDArray[Any]]
        columns = {"category_id": self.categories, "score": self.scores, "bbox": boxes}
        if self.keypoints is not None:
            points = np.ones((*self.keypoints.shape[:2], 3))
            points[..., : self.keypoints.shape[2]] = self.keypoints
            columns["keypoints"] = points.reshape(-1, 3 * points.shape[1])
        lists = {key: column.tolist() for key, column in columns.items()}
        if self.masks is not None:
            lists["segmentation"] = self.masks
        for values in zip(*lists.values(), strict=True):
            yield dict(zip(lists, values, strict=True), image_id=image_id)


def measure(
    task: Task, kept: Sequence[Kept], kind: Kind = "boxes", sigmas: Sequence[float] | None = None
) -> Metrics:
    """The metrics of one `Kept` for each of the task's images. `sigmas` are for keypoints."""
    library, categories = require("faster_coco_eval"), task.classes.categories
    images, measured = task.dataset.images, set(categories)
    labelled = [
        _annotation(each, image, kind, sigmas) | {"image_id": number}
        for number, image in enumerate(images)
        for each in image.objects
        if each.category in measured
    ]
    detected = [_detection(e, kind) for n, each in enumerate(kept) for e in each.entries(n)]
    sizes = [{"id": n, "height": i.size[0], "width": i.size[1]} for n, i in enumerate(images)]
    indexed = []
    for annotations in (labelled, detected):
        for number, annotation in enumerate(annotations, 1):  # COCO takes the id 0 for no match
            annotation["id"] = number
        listed = [{"id": category} for category in categories]
        contents = {"images": sizes, "annotations": annotations, "categories": listed}
        indexed.append(library.COCO(contents))
    evaluator = library.COCOeval_faster(*indexed, _IOU_TYPES[kind], kpt_oks_sigmas=sigmas)
    evaluator.params.catIds = categories
    evaluator.evaluate()
    evaluator.accumulate()
    counts = Counter(each["category_id"] for each in labelled if not each["ignore"])
    return _summary(evaluator, task.classes.names, [counts[category] for category in categories])


def _summary(evaluator: Any, names: Sequence[str], counts: Sequence[int]) -> Metrics:
    # [IoU, recall, class, size] and [IoU, class, size, most detections]; -1 without objects.
    precision, recall = evaluator.eval["precision"][..., -1], evaluator.eval["recall"]
    values = dict.fromkeys(Metrics.__dataclass_fields__.keys() - {"classes"})
    for index, size in enumerate(evaluator.params.areaRngLbl[1:], 1):
        values[f"AP_{size}"] = _mean(precision[..., index])
        values[f"AR_{size}"] = _mean(recall[:, :, index, -1])
    for index, most in enumerate(evaluator.params.maxDets):
        values[f"AR{most}"] = _mean(recall[:, :, 0, index])
    curves = precision[..., 0]
    values |= {"AP": _mean(curves), "AP50": _mean(curves[_IOU_50]), "AP75": _mean(curves[_IOU_75])}
    classes = [
        ClassMetrics(
            name,
            count,
            AP=float(curves[..., index].mean()),
            AP50=float(curves[_IOU_50, :, index].mean()),
            AP75=float(curves[_IOU_75, :, index].mean()),
            AR=float(recall[:, index, 0, -1].mean()),
            precision=curves[_IOU_50, :, index].tolist(),
        )
        for index, (name, count) in enumerate(zip(names, counts, strict=True))
        if count
    ]
    return Metrics(**values, classes=classes)


def _mean(values: NDArray[np.float64]) -> float | None:
    return float(values[values > -1].mean()) if (values > -1).any() else None


def _annotation(
    each: LabelledObject, image: LabelledImage, kind: Kind, sigmas: Sequence[float] | None
) -> dict[str, Any]:
    entry: dict[str, Any] = {"category_id": each.category, "bbox": list(each.box)}
    entry["iscrowd"] = entry["ignore"] = int(each.crowd)
    area = each.box[2] * each.box[3]
    if kind == "masks":
        entry["segmentation"] = _outline(each, image)
        area = float(require("faster_coco_eval").mask.area(entry["segmentation"]))
    if kind == "keypoints" and sigmas:
        entry["keypoints"] = list(each.keypoints or [0.0] * 3 * len(sigmas))
        entry["num_keypoints"] = sum(seen > 0 for seen in entry["keypoints"][2::3])
        entry["ignore"] |= not entry["num_keypoints"]
        area *= _BODY_SHARE
    return entry | {"area": each.area or area}


def _detection(entry: dict[str, Any], kind: Kind) -> dict[str, Any]:
    """With the area by which a false detection counts as small, medium or large."""
    if kind == "masks":
        entry["area"] = float(require("faster_coco_eval").mask.area(entry["segmentation"]))
    elif kind == "keypoints":
        xs, ys = entry["keypoints"][0::3], entry["keypoints"][1::3]
        entry["area"] = (max(xs) - min(xs)) * (max(ys) - min(ys))
    else:
        entry["area"] = entry["bbox"][2] * entry["bbox"][3]
    return entry


def _outline(each: LabelledObject, image: LabelledImage) -> dict[str, Any]:
    """As compressed run lengths. A crowd without an outline fills its box."""
    masks, (left, top, width, height) = require("faster_coco_eval").mask, each.box
    right, bottom = left + width, top + height
    outline = each.outline or [[left, top, right, top, right, bottom, left, bottom]]
    if isinstance(outline, list):
        return masks.merge(masks.frPyObjects(outline, *image.size))
    counts = outline["counts"]
    listed = isinstance(counts, list)
    if tuple(outline["size"]) != image.size or (listed and sum(counts) != np.prod(image.size)):
        raise OnnxpostError(
            f"a mask in the labels of {image.path} does not cover its {image.size[1]}×"
            f"{image.size[0]} pixels: export the labels again"
        )
    return masks.frPyObjects(outline, *image.size) if listed else outline


def _encode(mask: NDArray[np.bool_]) -> dict[str, Any]:
    runs = require("faster_coco_eval").mask.frPyObjects(run_lengths(mask), *mask.shape)
    return {"size": list(mask.shape), "counts": runs["counts"].decode()}
