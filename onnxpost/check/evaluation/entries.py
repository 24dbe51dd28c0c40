"""Detections and labelled objects as the entries of COCO's files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation import require
from onnxpost.check.evaluation.classes import ClassMap
from onnxpost.check.evaluation.labels import LabelledImage, LabelledObject
from onnxpost.errors import OnnxpostError
from onnxpost.inference.result import Result, run_lengths

Kind = Literal["boxes", "masks", "keypoints"]
# The share of its box that a person fills, which stands in for an area that the labels lack.
_BODY_SHARE = 0.53
_FARTHEST_VERTEX = 10  # image sides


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
        every_row = np.arange(len(self.scores))
        for row in every_row if category is None else every_row[self.categories == category]:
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


def labelled_entry(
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


def detected_entry(entry: dict[str, Any], kind: Kind) -> dict[str, Any]:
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
