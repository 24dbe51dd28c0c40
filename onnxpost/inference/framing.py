"""Mapping detections from the detector's input back to the image that it was made from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onnxpost.inference.result import Floats, Result

Masks = NDArray[np.bool_]


@dataclass(frozen=True)
class Framing:
    """Where an image lies in the coordinates of a model's outputs. Every pair is (y, x)."""

    image: tuple[int, int]  # its own size
    canvas: tuple[int, int]  # the size of the detector's input
    corner: tuple[int, int]  # of the image on the canvas
    size: tuple[int, int]  # of the image on the canvas

    def result(
        self,
        padded: Mapping[str, NDArray[Any]],
        index: int = 0,
        added: Mapping[str, NDArray[Any]] | None = None,
    ) -> Result:
        """One image of a batch in the padded layout, in that image's own pixels.

        `added` has that image's part of any further outputs.
        """
        boxes = self._points(padded["boxes"][index].reshape(-1, 2)).reshape(-1, 4)
        clipped = boxes.clip(0, np.array(self.image[::-1] * 2, np.float32))
        # A box wholly in the padding is no detection.
        count = padded["count"][index]
        shown = np.flatnonzero((clipped[:count, 2:] > clipped[:count, :2]).all(1))
        rows = shown if len(shown) < count else slice(count)
        found, boxes = (
            Result.of(padded, index, rows),
            (boxes if "angles" in padded else clipped)[rows],
        )
        keypoints = None if found.keypoints is None else self._points(found.keypoints)
        masks = None if found.masks is None else self._resized(found.masks)
        if masks is None and "prototypes" in padded:
            coefficients = padded["coefficients"][index, rows]
            masks = self._cropped(np.tensordot(coefficients, padded["prototypes"][index], 1), boxes)
        lengths = padded["scores"].shape[1:]
        extras = {
            name: x[rows] if x.shape[:1] == lengths else x for name, x in (added or {}).items()
        }
        return replace(found, boxes=boxes, keypoints=keypoints, masks=masks, extras=extras)

    def _points(self, points: Floats) -> Floats:
        mapped = points.copy()
        gain = np.divide(self.image, self.size)
        mapped[..., :2] = (points[..., :2] - self.corner[::-1]) * gain[::-1]
        return mapped

    def _cropped(self, logits: Floats, boxes: Floats) -> Masks:
        """Masks from logits [n, h, w] that cover the canvas: positive, and inside their boxes."""
        masks = np.zeros((len(boxes), *self.image), bool)
        for mask, plane, box in zip(masks, logits, boxes, strict=True):
            self._paint(mask, plane, np.ceil(box.reshape(2, 2)[:, ::-1]))
        return masks

    def _resized(self, masks: Masks) -> Masks:
        """Only the surroundings of each object are resized: most of a large mask is empty."""
        if self.size == self.image:
            (top, left), (height, width) = self.corner, self.size
            return masks[:, top : top + height, left : left + width]
        result = np.zeros((len(masks), *self.image), bool)
        for mask, target in zip(masks, result, strict=True):
            ys, xs = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
            if len(ys):
                extent = np.array([[xs[0] - 1, ys[0] - 1], [xs[-1] + 3, ys[-1] + 3]], np.float32)
                self._paint(target, mask - np.float32(0.5), self._points(extent)[:, ::-1])
        return result

    def _paint(self, mask: Masks, plane: Floats, corners: NDArray[Any]) -> None:
        """Between two corners of `mask`, set the pixels at which `plane` is positive."""
        start, stop = window = corners.astype(int).clip(0, self.image)
        if (stop > start).all():
            on_canvas = window * np.divide(self.size, self.image) + self.corner
            on_plane = np.minimum(on_canvas * np.divide(plane.shape, self.canvas), plane.shape)
            part = Image.fromarray(plane).resize(
                tuple(stop - start)[::-1], Image.Resampling.BILINEAR, tuple(on_plane[:, ::-1].flat)
            )
            mask[start[0] : stop[0], start[1] : stop[1]] = np.asarray(part) > 0
