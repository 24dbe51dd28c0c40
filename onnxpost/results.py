"""One image's detections, and how they get from the detector's input back to that image."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onnxpost.reference.preprocess import placement

Floats: TypeAlias = NDArray[np.float32]
Size: TypeAlias = tuple[int, int]  # height and width


@dataclass(frozen=True, eq=False)
class Result:
    """The n detections of an image, best first, in that image's pixels."""

    boxes: Floats  # [n, 4], x1, y1, x2, y2; clipped to the image unless they are rotated
    scores: Floats  # [n]
    labels: NDArray[np.int32]  # [n]
    keypoints: Floats | None = None  # [n, P, 2 or 3]: x, y and perhaps a score
    angles: Floats | None = None  # [n], radians clockwise about the centre of the box
    masks: NDArray[np.bool_] | None = None  # [n, H, W]

    def __len__(self) -> int:
        return len(self.scores)

    @classmethod
    def of(cls, padded: Mapping[str, NDArray[Any]], index: int = 0) -> Result:
        """One image of a batch in the padded layout, as it is."""
        count = padded["count"][index]
        names = cls.__dataclass_fields__.keys() & padded.keys()
        return cls(**{name: padded[name][index, :count] for name in names})


@dataclass(frozen=True)
class Placement:
    """Where an image lies in the detector's input."""

    image: Size
    resized: Size
    offset: Size  # top and left

    @classmethod
    def of(cls, image: Size, canvas: Size, fit: str) -> Placement:
        return cls(image, *placement(image, canvas, fit))

    def result(self, padded: Mapping[str, NDArray[Any]], index: int = 0) -> Result:
        """One image of a batch in the padded layout, in that image's own pixels."""
        found = Result.of(padded, index)
        corners = self._points(found.boxes.reshape(-1, 2, 2))
        if found.angles is None:
            corners = corners.clip(0, np.array(self.image[::-1], np.float32))
        keypoints = found.keypoints
        if keypoints is not None:
            keypoints = np.concatenate([self._points(keypoints[..., :2]), keypoints[..., 2:]], -1)
        masks = None if found.masks is None else self._masks(found.masks)
        return Result(
            corners.reshape(-1, 4), found.scores, found.labels, keypoints, found.angles, masks
        )

    def _points(self, points: Floats) -> Floats:
        gain = np.divide(self.image, self.resized)[::-1]
        return ((points - self.offset[::-1]) * gain).astype(np.float32)

    def _masks(self, masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Bilinear, and only around each object: most of a large photo's mask is empty."""
        (top, left), (height, width) = self.offset, self.resized
        masks = masks[:, top : top + height, left : left + width]
        if self.resized == self.image:
            return masks
        result = np.zeros((len(masks), *self.image), bool)
        gain = np.divide(self.image, self.resized)
        for mask, target in zip(masks, result, strict=True):
            rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
            if not len(rows):
                continue
            extent = np.array([[rows[0] - 1, columns[0] - 1], [rows[-1] + 2, columns[-1] + 2]])
            start, stop = (extent * gain + [[0], [1]]).astype(int).clip(0, self.image)
            window = np.minimum([start / gain, stop / gain], self.resized)[:, ::-1]
            grey = Image.fromarray(mask.astype(np.uint8) * np.uint8(255))
            part = grey.resize(
                tuple(stop - start)[::-1], Image.Resampling.BILINEAR, tuple(window.ravel())
            )
            target[start[0] : stop[0], start[1] : stop[1]] = np.asarray(part) > 127
        return result


def run_lengths(mask: NDArray[np.bool_]) -> dict[str, list[int]]:
    """A mask [H, W] as COCO's uncompressed RLE: runs of 0 and 1 in turn, column by column."""
    columns = np.flatnonzero(mask.any(0))
    first, last = (columns[0], columns[-1]) if len(columns) else (0, 0)
    pixels = mask[:, first : last + 1].ravel("F")
    changes = np.flatnonzero(np.diff(pixels, prepend=False, append=False)) + first * len(mask)
    counts = np.diff(changes[changes < mask.size], prepend=0, append=mask.size)
    return {"size": list(mask.shape), "counts": counts.tolist()}
