"""Reading pixels from frames in the formats that cameras and libraries deliver."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph
from onnxpost.graphs.core.value import Size, Value, quotient
from onnxpost.spec.options import FRAME_INPUT, YUV_FORMATS, PixelFormat

# ITU-R BT.601 in limited range, with OpenCV's coefficients. The rows give R, G and B from Y, U, V.
_FROM_YUV = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]])
_YUV_BLACK = (16, 128, 128)


def frame_input(graph: Graph, pixels: PixelFormat, batch: int | str) -> Value:
    """Declare the uint8 input for frames of any size."""
    height = "frame_height_times_1.5" if pixels in YUV_FORMATS else "frame_height"
    channels = [len(pixels)] if pixels in ("rgb", "bgr", "rgba") else []
    return graph.input(FRAME_INPUT, [batch, height, "frame_width", *channels], np.uint8)


def frames_of(data: Value, pixels: PixelFormat, channels: str = "rgb") -> "Frames":
    """`data` as frames in the format `pixels`, from which planes come in the order `channels`."""
    if pixels in YUV_FORMATS:
        # A graph cannot raise an error of its own, but a runtime names the node that failed.
        rows, columns = quotient(data.size(1), 3) * 3, quotient(data.size(2), 2) * 2
        checked = data.reshape(data.size(0), rows, columns)
        checked.named(f"{pixels}_needs_an_even_height_and_width")
        to_colours = _FROM_YUV[["rgb".index(colour) for colour in channels]]
        return YuvFrames(checked, [0, 1] if pixels == "nv12" else [1, 0], to_colours)
    if pixels == "grey":
        return PackedFrames(data[..., None], [0])
    return PackedFrames(data, [pixels.index(colour) for colour in channels])


@dataclass(frozen=True)
class PackedFrames:
    """[B, H, W, C], of which the channels `order` are wanted."""

    data: Value
    order: list[int]

    @property
    def size(self) -> tuple[Size, Size]:
        return self.data.size(1), self.data.size(2)

    def planes(self) -> Value:
        """All pixels, as [B, wanted channels, H, W]."""
        whole = self.data.transpose(0, 3, 1, 2)
        return whole if self.order == list(range(whole.shape[1] or 0)) else whole[:, self.order]

    def columns(self, ys: Value | None, xs: Value) -> Value:
        """The pixels at the rows `ys` (None: all) and columns `xs`, as [B, C, *xs.shape, rows].

        They are transposed because Gather is fast only on long runs.
        """
        rows = self.data if ys is None else self.data[:, ys]
        indices = xs * self.data.size(3) + np.reshape(self.order, (-1, *[1] * xs.rank))
        return rows.reshape(0, 0, -1).transpose(0, 2, 1)[:, indices]

    def colours(self, planes: Value) -> Value:
        """Planes [B, C, h, w] of these frames as three colours."""
        return ops.concat([planes] * (3 // len(self.order)), 1)

    def crop(self, top: Value, left: Value, bottom: Value, right: Value) -> Value:
        """A window of the frames, in their own format."""
        window = _window(self.data, top, left, bottom, right)
        return window.squeeze(3) if len(self.order) == 1 else window


@dataclass(frozen=True)
class YuvFrames:
    """[B, H * 3 / 2, W]: H rows of Y, then rows of U and V in turn, a pair for 2 by 2 pixels.

    The methods are those of `PackedFrames`. Planes are Y, U and V, so that only the pixels that
    remain after resizing are converted.
    """

    data: Value
    order: list[int]  # of U and V in a pair
    to_colours: NDArray[np.float64]

    @property
    def size(self) -> tuple[Size, Size]:
        return quotient(self.data.size(1), 3) * 2, self.data.size(2)

    @property
    def luma(self) -> PackedFrames:
        return PackedFrames(self.data[:, : self.size[0], :, None], [0])

    @property
    def chroma(self) -> PackedFrames:
        """U and V, at half the height and width."""
        return PackedFrames(self.data[:, self.size[0] :].reshape(0, 0, -1, 2), self.order)

    def planes(self) -> Value:
        return ops.concat([self.luma.planes(), ops.repeat_pixels(self.chroma.planes(), 2)], 1)

    def columns(self, ys: Value | None, xs: Value) -> Value:
        ys = ops.arange(xs.graph, self.size[0]) if ys is None else ys
        pairs = quotient(xs, 2) * 2 + np.reshape(self.order, (2, *[1] * xs.rank))
        luma = self.data[:, ys].transpose(0, 2, 1)[:, xs[None]]
        chroma = self.data[:, quotient(ys, 2) + self.size[0]].transpose(0, 2, 1)[:, pairs]
        return ops.concat([luma, chroma], 1)

    def colours(self, planes: Value) -> Value:
        mixed = self.to_colours @ planes.astype(np.float32).reshape(0, 3, -1)
        colours = ops.clip(mixed - (self.to_colours @ _YUV_BLACK)[:, None], 0, 255)
        return colours.reshape(0, 3, planes.size(2), planes.size(3))

    def crop(self, top: Value, left: Value, bottom: Value, right: Value) -> Value:
        first, last = (quotient(row, 2) + self.size[0] for row in (top, bottom))
        luma = _window(self.data, top, left, bottom, right)
        return ops.concat([luma, _window(self.data, first, left, last, right)], 1)


Frames = PackedFrames | YuvFrames


def _window(data: Value, top: Value, left: Value, bottom: Value, right: Value) -> Value:
    """One Slice, where indexing would copy whole rows first."""
    bounds = data.graph.pack([top, left]), data.graph.pack([bottom, right]), data.graph.pack([1, 2])
    return data.graph.op("Slice", data, *bounds, shape=(data.shape[0], None, None, *data.shape[3:]))
