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
    def of(
        cls, frame: tuple[int, int], canvas: tuple[int, int], fit: str, stride: int | None = None
    ) -> "Placement":
        """Fit a frame on a canvas. The fit "tight" trims the canvas to multiples of `stride`."""
        if fit == "stretch":
            return cls(frame, canvas, canvas, (0, 0))
        height = min(max(round(frame[0] * canvas[1] / frame[1]), 1), canvas[0])
        width = min(max(round(frame[1] * canvas[0] / frame[0]), 1), canvas[1])
        if fit == "tight" and stride:
            canvas = height + -height % stride, width + -width % stride
        centred = (canvas[0] - height) // 2, (canvas[1] - width) // 2
        return cls(frame, canvas, (height, width), (0, 0) if fit == "corner" else centred)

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
    """A uint8 frame resized, padded and normalised, as float32 [height, width, 3].

    The frame is RGB [H, W, 3], or else has two axes and is in the format `options.pixels`.
    """
    is_yuv = frame.ndim == 2 and options.pixels != "grey"
    if frame.ndim == 2:
        frame = _yuv_planes(frame, options.pixels) if is_yuv else np.dstack([frame] * 3)
    placed = Placement.of(frame.shape[:2], canvas, options.fit, options.stride)
    resized = resize(frame, placed.size)
    colours = _yuv_to_rgb(resized) if is_yuv else resized
    pixels = np.full((*placed.canvas, 3), options.fill_colour, np.float32)
    pixels[placed.region] = colours[..., ::-1] if options.channels == "bgr" else colours
    return (pixels - np.array(options.mean, np.float32)) / np.array(options.std, np.float32)


def _yuv_planes(frame: Array, pixels: str) -> Array:
    """NV12 or NV21 [H * 3 / 2, W] as Y, U and V for each pixel, [H, W, 3]."""
    height = len(frame) * 2 // 3
    chroma = frame[height:].reshape(height // 2, -1, 2).repeat(2, 0).repeat(2, 1)
    return np.dstack([frame[:height], chroma if pixels == "nv12" else chroma[..., ::-1]])


def _yuv_to_rgb(yuv: Array) -> Array:
    """ITU-R BT.601 in limited range."""
    y, u, v = 1.164 * (yuv[..., 0] - 16), yuv[..., 1] - 128, yuv[..., 2] - 128
    return np.dstack([y + 1.596 * v, y - 0.391 * u - 0.813 * v, y + 2.018 * u]).clip(0, 255)
