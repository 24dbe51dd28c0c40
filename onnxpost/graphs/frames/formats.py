"""Reading pixels from frames in the formats that cameras and libraries deliver."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph
from onnxpost.graphs.core.value import Size, Value, quotient
from onnxpost.spec.options import FRAME_INPUT
from onnxpost.spec.pixels import YUV_MATRICES, Camera, Plane

Indices: TypeAlias = Any  # a Value or an array


def frame_input(graph: Graph, camera: Camera, batch: int | str) -> Value:
    """Declare the uint8 input for the camera's frames."""
    return graph.input(FRAME_INPUT, [batch, *camera.declared_shape], np.uint8)


@dataclass(frozen=True)
class Samples:
    """One plane of each frame, of whose bytes in a sample those at `order` are wanted."""

    plane: Plane
    data: Value  # [B, rows, bytes in a row], with other planes' rows and with padding
    first_row: Size
    size: tuple[Size, Size]  # in samples
    order: list[int]
    camera: Camera

    @property
    def step(self) -> int:
        """The bytes in a sample."""
        return len(self.plane.sample)

    def rows(self, ys: Indices | None = None) -> Value:
        """[B, n, bytes in a row]: the rows of samples `ys`, or all of them."""
        rows = self.data if ys is None else self.data[:, ys + self.first_row]
        if ys is None and self.camera.is_stacked:
            rows = rows[:, self.first_row : self.first_row + self.size[0]]
        return rows[..., : self.size[1] * self.step] if self.camera.pitch else rows

    def whole(self) -> Value:
        """[B, C, *size]."""
        planes = self.rows().reshape(0, 0, -1, self.step).transpose(0, 3, 1, 2)
        return planes if self.order == [*range(self.step)] else planes[:, self.order]

    def columns(self, ys: Indices | None, xs: Indices) -> Value:
        """The pixels at the rows `ys` (None: all) and columns `xs`, as [B, C, *xs.shape, rows].

        They are transposed because Gather is fast only on long runs.
        """
        if ys is None and self.plane.down > 1:
            ys = ops.arange(self.data.graph, self.size[0] * self.plane.down)
        rows = self.rows(None if ys is None else quotient(ys, self.plane.down))
        wanted = np.reshape(self.order, (-1, *[1] * len(xs.shape)))
        return rows.transpose(0, 2, 1)[:, quotient(xs, self.plane.across) * self.step + wanted]


class Frames:
    """A batch of the camera's frames, from which colours come in the order `channels`.

    YUV stays YUV until `colours`, so that only the pixels that remain after resizing are converted.
    """

    def __init__(self, data: Value, camera: Camera, channels: str = "rgb") -> None:
        self.graph, self.camera, self._channels = data.graph, camera, channels
        first, last = camera.planes[0], camera.planes[-1]
        rows, width = data.size(1), data.size(2)
        height = quotient(rows, 3) * 2 if camera.is_stacked else rows
        if camera.is_yuv and camera.size is None:
            # A graph cannot raise an error of its own, but a runtime names the node that failed.
            batch, even = data.size(0), quotient(width, 2) * 2
            data = data.reshape(batch, *camera.shape(height, even, quotient))
            data.named(f"{camera.pixels}_needs_an_even_{'height_and_' * (last.down > 1)}width")
        height, width = camera.size or (height, width)
        self.size: tuple[Size, Size] = height, width  # as they come, before they are turned
        pitch = camera.pitch or width * len(first.sample)
        wanted = "yuv" if "y" in first.sample else channels

        def samples(plane: Plane) -> Samples:
            shorter = len(first.sample) * plane.across // len(plane.sample)  # than the first's rows
            lines = (0, -1, quotient(pitch, shorter)) if shorter > 1 else (0, 0, -1)
            rows = data.reshape(*lines)
            start = quotient(height * (plane.start * shorter), 4) if plane.start else 0
            size = quotient(height, plane.down), quotient(width, plane.across)
            order = [plane.sample.index(letter) for letter in wanted if letter in plane.sample]
            return Samples(plane, rows, start, size, order, camera)

        self.planes = [*map(samples, camera.planes)]

    def whole(self) -> Value:
        """All pixels, as [B, C, *size]."""
        each = [ops.repeat_pixels(p.whole(), p.plane.down, p.plane.across) for p in self.planes]
        return ops.concat(each, 1)

    def columns(self, ys: Indices | None, xs: Indices) -> Value:
        """See `Samples.columns`."""
        return ops.concat([plane.columns(ys, xs) for plane in self.planes], 1)

    def colours(self, planes: Value) -> Value:
        """Planes [B, C, h, w] of these frames, upright and as three colours."""
        # onnx2tf confuses the axes of planes that are turned before they are converted.
        planes = self._from_yuv(planes) if self.camera.is_yuv else planes
        planes = _turned(planes, self.camera.rotate) if self.camera.rotate else planes
        return ops.concat([planes] * 3, 1) if self.camera.pixels == "grey" else planes

    def _from_yuv(self, planes: Value) -> Value:
        rows, black = YUV_MATRICES[self.camera.yuv]
        matrix = np.array([rows["rgb".index(colour)] for colour in self._channels])
        flat, graph = planes.reshape(0, 3, -1), self.graph
        if planes.dtype == np.uint8 and graph.opset >= 13:  # fewer passes, and the result in bytes
            levels = graph.constant([1, 1, 1]), graph.constant(black, np.uint8)
            mixed = matrix @ graph.op("DequantizeLinear", flat, *levels, axis=1)
            unscaled = graph.constant(1), graph.constant(0, np.uint8)
            colours = graph.op("QuantizeLinear", mixed, *unscaled)
        else:
            colours = ops.clip(matrix @ flat.astype(np.float32) - (matrix @ black)[:, None], 0, 255)
        return colours.reshape(0, 3, planes.size(2), planes.size(3))

    def crop(self, top: Value, left: Value, bottom: Value, right: Value) -> Value:
        """A window of the upright frames, as the camera would give it without a pitch."""
        height, width = self.camera.turned(self.size)
        for _ in range(self.camera.rotate // 90):  # back, anticlockwise
            top, left, bottom, right = width - right, top, width - left, bottom
            height, width = width, height
        parts = []
        for each in self.planes if self.camera.is_stacked else self.planes[:1]:
            corners, (_, down, across, _) = [], each.plane
            for y, x in ((top, left), (bottom, right)):
                place = quotient(y, down) + each.first_row, quotient(x, across) * each.step
                corners.append(self.graph.pack(place))
            # One Slice, where indexing would copy whole rows first.
            inputs = each.data, *corners, self.graph.pack([1, 2])
            window = self.graph.op("Slice", *inputs, shape=(each.data.shape[0], None, None))
            parts.append(window.reshape(0, -1))
        shape = self.camera._replace(pitch=None).shape(bottom - top, right - left, quotient)
        return ops.concat(parts, 1).reshape(0, *shape)


def _turned(planes: Value, degrees: int) -> Value:
    """[B, C, h, w], clockwise. Only the order of whole rows is ever reversed, which is quick."""
    # With four axes, onnxruntime would merge these Transposes with earlier ones into a slow one.
    stack = planes.reshape(-1, planes.size(2), planes.size(3))
    for step in {90: "ft", 180: "ftft", 270: "tf"}[degrees]:  # flip, transpose
        rows = stack.size(1)
        backwards = rows - 1 - ops.arange(planes.graph, rows)
        stack = stack[:, backwards] if step == "f" else stack.transpose(0, 2, 1)
    return stack.reshape(planes.size(0), planes.size(1), stack.size(1), stack.size(2))
