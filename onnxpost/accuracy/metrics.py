"""COCO's AP and AR, by faster-coco-eval, and detections in COCO's format."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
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
_FARTHEST_VERTEX = 10  # image sides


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

    def entries(self, image_id: int | str, category: int | None = None) -> Iterator[dict[str, Any]]:
        """As in COCO's results files; of one category, if given."""
        for row in np.flatnonzero((self.categories == category) | (category is None)):
            x1, y1, x2, y2 = self.boxes[row].tolist()
            entry: dict[str, Any] = {
                "image_id": image_id,
                "category_id": int(self.categories[row]),
                "score": float(self.scores[row]),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
            if self.keypoints is not None:
                points = ([*point, 1.0][:3] for point in self.keypoints[row].tolist())
                entry["keypoints"] = [value for point in points for value in point]
            if self.masks is not None:
                entry["segmentation"] = self.masks[row]
            yield entry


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
            _annotation(each, images[n], kind, sigmas) | {"image_id": n}
            for n in images_of[category]
            for each in images[n].objects
            if each.category == category
        ]
        if not (count := sum(not each["ignore"] for each in labelled)):
            continue
        detected = [
            _detection(entry, kind)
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


def _annotation(
    each: LabelledObject, image: LabelledImage, kind: Kind, sigmas: Sequence[float] | None
) -> dict[str, Any]:
    entry: dict[str, Any] = {"bbox": list(each.box)}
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
        # Drawing a polygon takes time and memory by its length, inside the image or not.
        reach = _FARTHEST_VERTEX * max(image.size)
        if all(len(part) % 2 == 0 and max(map(abs, part)) < reach for part in outline):
            return masks.merge(masks.frPyObjects(outline, *image.size))
    elif tuple(outline["size"]) == image.size:
        with suppress(ValueError, RuntimeError):
            listed = isinstance(outline["counts"], list)
            if not listed or sum(outline["counts"]) == math.prod(image.size):
                runs = masks.frPyObjects(outline, *image.size) if listed else outline
                masks.decode(runs)  # which finds damaged text
                return runs
    raise OnnxpostError(
        f"an outline in the labels of {image.path} is damaged, or not for its {image.size[1]}×"
        f"{image.size[0]} pixels: export the labels again"
    )


def _encode(mask: NDArray[np.bool_]) -> dict[str, Any]:
    runs = require("faster_coco_eval").mask.frPyObjects(run_lengths(mask), *mask.shape)
    return {"size": list(mask.shape), "counts": runs["counts"].decode()}
