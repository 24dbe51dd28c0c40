"""One image's detections, and how they get from the detector's input back to that image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from onnxpost.reference.frames.preprocess import Placement
from onnxpost.reference.masks.prototypes import mask_logits

Floats: TypeAlias = NDArray[np.float32]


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
    def of(cls, padded: Mapping[str, NDArray[Any]], index: int = 0) -> Self:
        """One image of a batch in the padded layout, as it is."""
        count = padded["count"][index]
        names = cls.__dataclass_fields__.keys() & padded.keys()
        return cls(**{name: padded[name][index, :count] for name in names})


@dataclass(frozen=True)
class Framing:
    """The way back from a model's outputs to the image that it was given."""

    placement: Placement

    @property
    def image(self) -> tuple[int, int]:
        """Its height and width."""
        return self.placement.frame

    def result(self, padded: Mapping[str, NDArray[Any]], index: int = 0) -> Result:
        """One image of a batch in the padded layout, in that image's own pixels."""
        found, place = Result.of(padded, index), self.placement
        boxes, keypoints, masks = found.boxes, found.keypoints, found.masks
        if found.angles is None:
            boxes = place.boxes_to_frame(boxes)
        else:
            boxes = place.points_to_frame(boxes.reshape(-1, 2)).reshape(-1, 4)
        if keypoints is not None:
            keypoints = place.points_to_frame(keypoints)
        if masks is not None:
            masks = self._resized(masks)
        elif "prototypes" in padded:
            coefficients, prototypes = padded["coefficients"][index], padded["prototypes"][index]
            masks = np.zeros((len(found), *self.image), bool)
            for mask, own, box in zip(masks, coefficients, boxes, strict=False):
                logits, window = mask_logits(own, prototypes, box, place)
                mask[window] = logits > 0
        return Result(boxes, found.scores, found.labels, keypoints, found.angles, masks)

    def _resized(self, masks: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Bilinear, and only around each object: most of a large photo's mask is empty."""
        (top, left), size = self.placement.corner, self.placement.size
        masks = masks[:, top : top + size[0], left : left + size[1]]
        if size == self.image:
            return masks
        result = np.zeros((len(masks), *self.image), bool)
        gain = np.divide(self.image, size)
        for mask, target in zip(masks, result, strict=True):
            rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
            if not len(rows):
                continue
            extent = np.array([[rows[0] - 1, columns[0] - 1], [rows[-1] + 2, columns[-1] + 2]])
            start, stop = (extent * gain + [[0], [1]]).astype(int).clip(0, self.image)
            window = np.minimum([start / gain, stop / gain], size)[:, ::-1]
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
