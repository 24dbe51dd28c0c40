"""The labelled objects, and how far detections overlap them: as boxes, masks or keypoints."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation import require
from onnxpost.check.evaluation.classes import ClassMap
from onnxpost.check.evaluation.labels.dataset import LabelledImage, LabelledObject
from onnxpost.errors import OnnxpostError
from onnxpost.inference.result import Result, run_lengths

Figures = NDArray[np.float64]
Indices = NDArray[np.int64]

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
COCO_DETECTIONS = 100  # that COCO counts of each class in an image
# The share of its box that a person fills, which stands in for an area that the labels lack.
_BODY_SHARE = 0.53
_FARTHEST_VERTEX = 10  # image sides


class Overlaps(NamedTuple):
    """All that stays of some detections, with their pairs of one class at IoU 0.5 or more."""

    images: NDArray[np.int32]
    scores: NDArray[np.float32]
    labels: NDArray[np.int32]
    areas: NDArray[Any]
    rows: Indices  # of each pair: the detection within its image, the object and their IoU
    objects: Indices
    ious: Figures

    @classmethod
    def joined(cls, parts: Sequence["Overlaps"]) -> "Overlaps":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Truth:
    """The objects of the measured classes in all images, as boxes. Each array has one for each."""

    sizes: Sequence[str] = ("small", "medium", "large")
    limits: Sequence[int] = (1, 10, COCO_DETECTIONS)  # of AR, in detections of a class in an image

    def __init__(self, images: Sequence[LabelledImage], classes: ClassMap) -> None:
        index_of = {category: index for index, category in enumerate(classes.categories)}
        by_image = [[o for o in image.objects if o.category in index_of] for image in images]
        self.indices, self.names = classes.indices, classes.names
        self.images = np.repeat(np.arange(len(images)), [len(own) for own in by_image])
        self.objects = [each for own in by_image for each in own]
        self.classes = np.array([index_of[each.category] for each in self.objects], int)
        self.boxes = np.array([each.box for each in self.objects], float).reshape(-1, 4)
        self.areas = self._stated_areas(self.boxes[:, 2] * self.boxes[:, 3])
        self.crowd = self.ignored = np.array([each.crowd for each in self.objects], bool)

    def _stated_areas(self, otherwise: Figures) -> Figures:
        return np.array([o.area or area for o, area in zip(self.objects, otherwise, strict=True)])

    def in_image(self, image: int) -> Indices:
        return np.arange(*np.searchsorted(self.images, [image, image + 1]))

    def overlaps(self, image: int, found: Result) -> Overlaps:
        """Of the detections in the image of this number. Classes that are not measured drop out."""
        own, classes = self.in_image(image), self.indices[found.labels]
        kept = classes >= 0
        table, areas = (each[kept] for each in self.compare(found, own))
        close = (table >= IOU_THRESHOLDS[0]) & (classes[kept, None] == self.classes[own])
        rows, columns = np.nonzero(close)
        images, pairs = np.full(len(areas), image, np.int32), (rows, own[columns], table[close])
        return Overlaps(images, found.scores[kept], found.labels[kept], areas, *pairs)

    def compare(self, found: Result, objects: Indices) -> tuple[Figures, NDArray[Any]]:
        """The IoU [detections, objects], and the area of each detection.

        Against a crowd, the overlap is a share of the detection alone.
        """
        ours, theirs = found.boxes.T.astype(float), self.boxes[objects].T
        own_areas, their_areas = (ours[2:] - ours[:2]).prod(0), theirs[2:].prod(0)
        theirs[2:] += theirs[:2]
        # In a crowded image, few pairs touch.
        touch = (ours[:2, :, None] < theirs[2:, None]) & (ours[2:, :, None] > theirs[:2, None])
        rows, columns = np.nonzero(touch[0] & touch[1])
        a, b = ours[:, rows], theirs[:, columns]
        shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod(0)
        union = own_areas[rows] + (their_areas[columns] - shared) * ~self.crowd[objects[columns]]
        table = np.zeros((len(found), len(objects)))
        table[rows, columns] = shared / np.where(shared, union, 1)
        return table, own_areas


class MaskTruth(Truth):
    """The objects as masks. Detections must come `with_run_lengths`."""

    def __init__(self, images: Sequence[LabelledImage], classes: ClassMap) -> None:
        super().__init__(images, classes)
        self._masks = [*map(_outline, self.objects, (images[n] for n in self.images.tolist()))]
        self.areas = self._stated_areas(_mask_tools().area(self._masks))

    def compare(self, found: Result, objects: Indices) -> tuple[Figures, NDArray[Any]]:
        assert found.masks is not None
        ours, theirs = found.masks.tolist(), [self._masks[each] for each in objects]
        table = _mask_tools().iou(ours, theirs, self.crowd[objects].astype(int).tolist())
        return np.reshape(table, (len(ours), len(theirs))), np.array(_mask_tools().area(ours))


class KeypointTruth(Truth):
    """The objects as keypoints, whose overlap is COCO's OKS with these `sigmas`."""

    sizes, limits = ("medium", "large"), (20,)

    def __init__(self, images: Sequence[LabelledImage], classes: ClassMap, sigmas: Figures) -> None:
        super().__init__(images, classes)
        self._variances, unseen = np.square(2 * sigmas), [0] * 3 * len(sigmas)
        points = [each.keypoints if each.seen_keypoints else unseen for each in self.objects]
        self._points = np.reshape(np.array(points, float), (-1, len(sigmas), 3))
        self.ignored = self.crowd | ~(self._points[..., 2] > 0).any(1)
        self.areas = self._stated_areas(_BODY_SHARE * self.boxes[:, 2] * self.boxes[:, 3])

    def compare(self, found: Result, objects: Indices) -> tuple[Figures, NDArray[Any]]:
        assert found.keypoints is not None
        ours, theirs = found.keypoints[:, None, :, :2].astype(float), self._points[objects]
        seen = theirs[..., 2] > 0
        # An object without keypoints has them all anywhere within one box's size around its box.
        start, size = np.split(self.boxes[objects, None], 2, 2)
        anywhere, unseen = ours.clip(start - size, start + 2 * size), seen.sum(1)[:, None] == 0
        gaps = np.square(ours - np.where(unseen[..., None], anywhere, theirs[..., :2])).sum(3)
        spreads = 2 * self._variances * (self.areas[objects, None] + np.spacing(1))
        table = np.mean(np.exp(-gaps / spreads), 2, where=seen | unseen)
        return table, np.ptp(ours[:, 0], axis=1).prod(1)


def with_run_lengths(found: Result) -> Result:
    """With each mask as COCO's compressed run lengths, which are small enough to keep."""
    if found.masks is None:
        return found
    masks = (_mask_tools().frPyObjects(run_lengths(mask), *mask.shape) for mask in found.masks)
    return replace(found, masks=np.array([m | {"counts": m["counts"].decode()} for m in masks]))


def _outline(each: LabelledObject, image: LabelledImage) -> dict[str, Any]:
    """As compressed run lengths. A crowd without an outline fills its box."""
    masks, (left, top, width, height) = _mask_tools(), each.box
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


def _mask_tools() -> Any:
    return require("faster_coco_eval").mask
