"""From a frame's pixels to a detector's input, and its coordinates back to the frame."""

from typing import NamedTuple

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.spec.options import Options


class Placement(NamedTuple):
    """Where a frame lies on the detector's canvas. Every pair is (y, x)."""

    frame: tuple[int, int]
    canvas: tuple[int, int]
    size: tuple[int, int]  # that the frame is resized to
    corner: tuple[int, int]  # its top and left

    @classmethod
    def of(cls, frame: tuple[int, int], canvas: tuple[int, int], fit: str) -> "Placement":
        if fit == "stretch":
            return cls(frame, canvas, canvas, (0, 0))
        height = min(max(round(frame[0] * canvas[1] / frame[1]), 1), canvas[0])
        width = min(max(round(frame[1] * canvas[0] / frame[0]), 1), canvas[1])
        centred = (canvas[0] - height) // 2, (canvas[1] - width) // 2
        return cls(frame, canvas, (height, width), centred if fit == "letterbox" else (0, 0))

    @property
    def region(self) -> tuple[slice, slice]:
        """The rows and columns of the canvas that are not padding."""
        (top, left), (height, width) = self.corner, self.size
        return slice(top, top + height), slice(left, left + width)

    def points_to_frame(self, points: Array) -> Array:
        """[..., 2 or more]: x and y are mapped, and the rest is kept."""
        scale = np.divide(self.frame, self.size)[::-1]
        mapped = (points[..., :2] - self.corner[::-1]) * scale
        return np.concatenate([mapped, points[..., 2:]], -1).astype(np.float32)

    def boxes_to_frame(self, boxes: Array) -> Array:
        """Corners [..., 4] are mapped and clipped. Rotated boxes [..., 5] are not clipped."""
        start, end = self.points_to_frame(boxes[..., :2]), self.points_to_frame(boxes[..., 2:])
        mapped = np.concatenate([start, end], -1)
        limits = np.array(self.frame[::-1] * 2, np.float32)
        return mapped if boxes.shape[-1] == 5 else mapped.clip(0, limits)


def sample(values: Array, positions: Array, axis: int) -> Array:
    """Linear interpolation along an axis on which entry i has its centre at i + 0.5."""
    source = (positions - 0.5).clip(0, values.shape[axis] - 1)
    before = source.astype(int)
    after = np.minimum(before + 1, values.shape[axis] - 1)
    share = (source - before).astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
    return values.take(before, axis) * (1 - share) + values.take(after, axis) * share


def resize(pixels: Array, size: tuple[int, int]) -> Array:
    """Bilinear between pixel centres, without antialiasing, as OpenCV does: [H, W, C] float32."""
    for axis, length in enumerate(size):
        pixels = sample(pixels, (np.arange(length) + 0.5) * pixels.shape[axis] / length, axis)
    return pixels


def prepare(frame: Array, canvas: tuple[int, int], options: Options) -> Array:
    """RGB uint8 [H, W, 3] -> resized, padded and normalised float32 [*canvas, 3]."""
    placed = Placement.of(frame.shape[:2], canvas, options.fit)
    pixels = np.full((*canvas, 3), options.fill, np.float32)
    pixels[placed.region] = resize(frame, placed.size)
    if options.channels == "bgr":
        pixels = pixels[..., ::-1]
    return (pixels - np.array(options.mean, np.float32)) / np.array(options.std, np.float32)
