"""From a frame's pixels to a detector's input, and its coordinates back to the frame."""

from typing import NamedTuple, Unpack

import numpy as np
from PIL import Image

from onnxpost.reference.arrays import Array, sample
from onnxpost.spec.keywords import ImageKeywords, letterbox_options
from onnxpost.spec.options import Options
from onnxpost.spec.pixels import YUV_MATRICES


class Placement(NamedTuple):
    """Where a frame lies on the detector's canvas. Every pair is (y, x)."""

    frame: tuple[int, int]
    canvas: tuple[int, int]
    size: tuple[int, int]  # that the frame is resized to
    corner: tuple[int, int]  # its top and left

    @classmethod
    def of(
        cls,
        frame: tuple[int, int],
        canvas: tuple[int, int],
        fit: str,
        stride: int | None = None,
        rounding: str = "nearest",
    ) -> "Placement":
        """Fit a frame on a canvas. "tight" and "native" choose that, in multiples of `stride`."""
        if fit == "stretch":
            return cls(frame, canvas, canvas, (0, 0))
        whole = round if rounding == "nearest" else int
        height = min(max(whole(frame[0] * canvas[1] / frame[1]), 1), canvas[0])
        width = min(max(whole(frame[1] * canvas[0] / frame[0]), 1), canvas[1])
        height, width = frame if fit == "native" else (height, width)
        if fit in ("tight", "native") and stride:
            canvas = height + -height % stride, width + -width % stride
        centred = (canvas[0] - height) // 2, (canvas[1] - width) // 2
        corner = (0, 0) if fit in ("corner", "native") else centred
        return cls(frame, canvas, (height, width), corner)

    @property
    def region(self) -> tuple[slice, slice]:
        """The rows and columns of the canvas that are not padding."""
        (top, left), (height, width) = self.corner, self.size
        return slice(top, top + height), slice(left, left + width)

    def shows(self, boxes: Array) -> Array:
        """Whether each of the canvas boxes [..., 4 or 5] has any area on the frame."""
        start = np.maximum(boxes[..., :2], self.corner[::-1])
        end = np.minimum(boxes[..., 2:4], np.add(self.corner, self.size)[::-1])
        return np.asarray((end > start).all(-1))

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


def resize(pixels: Array, size: tuple[int, int], interpolation: str = "bilinear") -> Array:
    """[H, W, C] as float32 [*size, C], with the filter of OpenCV or of Pillow but no rounding."""
    if interpolation.startswith("pillow-"):
        kind = Image.Resampling[interpolation.removeprefix("pillow-").upper()]
        planes = map(Image.fromarray, np.moveaxis(pixels, 2, 0).astype(np.float32))
        resized = [np.asarray(plane.resize(size[::-1], kind)) for plane in planes]
        return np.dstack(resized).clip(0, 255)
    along = {"bilinear": _bilinear, "area": _area, "bicubic": _bicubic}[interpolation]
    for axis, length in enumerate(size):
        pixels = along(pixels, np.linspace(0, pixels.shape[axis], length + 1), axis)
    return pixels.clip(0, 255).astype(np.float32, copy=False)


def _bilinear(pixels: Array, edges: Array, axis: int) -> Array:
    return sample(pixels, (edges[:-1] + edges[1:]) / 2, axis)


def _area(pixels: Array, edges: Array, axis: int) -> Array:
    """The mean between two edges, from the sums up to them."""
    sums = np.insert(pixels, 0, 0, axis).cumsum(axis, float)
    return np.asarray(np.diff(sample(sums, edges + 0.5, axis), axis=axis) / edges[1])


def _bicubic(pixels: Array, edges: Array, axis: int) -> Array:
    """Keys' cubic with a = -0.75, over the four nearest pixels."""
    centres = (edges[:-1] + edges[1:] - 1) / 2
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]
    d = abs(taps - centres).astype(np.float32).reshape(4, -1, *[1] * (2 - axis))
    weights = np.where(d < 1, (1.25 * d - 2.25) * d**2 + 1, ((3.75 - 0.75 * d) * d - 6) * d + 3)
    return np.asarray(sum(pixels.take(taps[n], axis, mode="clip") * weights[n] for n in range(4)))


def letterbox(
    frames: Array, size: tuple[int, int], **options: Unpack[ImageKeywords]
) -> dict[str, Array]:
    """`graphs.letterbox` in NumPy: `pixels` [B, 3, *size], and the `offset` and `scale` back.

    >>> boxed = reference.letterbox(np.zeros((1, 20, 40, 3), np.uint8), (10, 10))
    >>> boxed["offset"].tolist(), boxed["scale"].tolist()
    ([0.0, 2.0], [4.0, 4.0])
    """
    chosen, sides = letterbox_options(options), (frames.shape[1], frames.shape[2])
    placed = Placement.of(sides, size, chosen.fit, chosen.stride, chosen.rounding)
    pixels = np.stack([prepare(frame, size, chosen) for frame in frames])
    return {
        "pixels": pixels.transpose(0, 3, 1, 2),
        "offset": np.array(placed.corner[::-1], np.float32),
        "scale": np.divide(placed.frame, placed.size)[::-1].astype(np.float32),
    }


def prepare(rgb: Array, canvas: tuple[int, int], options: Options) -> Array:
    """A picture [H, W, 3] resized, padded and normalised, as float32 [height, width, 3]."""
    return prepare_frame(rgb, canvas, options.for_photos)


def prepare_frame(frame: Array, canvas: tuple[int, int], options: Options) -> Array:
    """Likewise, for a uint8 frame as the options describe it."""
    upright = np.rot90(_three_channels(frame, options), -options.rotate // 90)
    placed = Placement.of(upright.shape[:2], canvas, options.fit, options.stride, options.rounding)
    colours = resize(upright, placed.size, options.interpolation)
    if options.camera.is_yuv:
        rows, black = YUV_MATRICES[options.yuv]
        colours = ((colours - black) @ np.transpose(rows)).clip(0, 255)
    pixels = np.full((*placed.canvas, 3), options.fill_colour, np.float32)
    pixels[placed.region] = colours[..., ::-1] if options.channels == "bgr" else colours
    return (pixels - np.array(options.mean, np.float32)) / np.array(options.std, np.float32)


def _three_channels(frame: Array, options: Options) -> Array:
    """R, G and B, or Y, U and V, for each pixel: [H, W, 3]."""
    pixels, lines = options.pixels, frame.reshape(len(frame), -1)
    rows = len(frame) * 2 // 3 if pixels in ("nv12", "nv21", "i420") else len(frame)
    height, width = options.frame or (rows, frame.shape[1])
    if pixels in ("rgb", "bgr", "rgba"):
        packed = lines[:, : width * len(pixels)].reshape(height, width, -1)
        return packed[..., ::-1] if pixels == "bgr" else packed[..., :3]
    if pixels == "grey":
        return np.dstack([lines[:, :width]] * 3)
    if pixels == "yuyv":
        chroma = [lines[:, start::4].repeat(2, 1) for start in (1, 3)]
        return np.dstack([each[:, :width] for each in (lines[:, ::2], *chroma)])
    if pixels == "i420":
        u, v = lines[height:].reshape(2, height // 2, -1)
    else:
        u, v = (lines[height:, start::2] for start in ((0, 1) if pixels == "nv12" else (1, 0)))
    chroma = [each.repeat(2, 0).repeat(2, 1) for each in (u, v)]
    return np.dstack([each[:, :width] for each in (lines[:height], *chroma)])
