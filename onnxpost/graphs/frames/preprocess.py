"""From uint8 frames of any size to a detector's input, and its detections back to the frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph, scoped
from onnxpost.graphs.core.value import Size, Value, quotient
from onnxpost.spec.conventions import LUMA
from onnxpost.spec.options import Options

# With more pixels than this for each that is wanted, converting them all costs more than it saves.
_LARGE_FRAME = 8


class Span(NamedTuple):
    """One axis of a frame on the canvas: `frame` pixels become `length`, from `start` on."""

    frame: Size
    length: Size
    start: Size


@dataclass(frozen=True)
class Placement:
    """Where the frames lie on the detector's canvas."""

    graph: Graph
    canvas: tuple[Size, Size]
    y: Span
    x: Span

    @classmethod
    def filling(cls, graph: Graph, canvas: tuple[Size, Size]) -> "Placement":
        """That of frames which are the detector's input already."""
        return cls(graph, canvas, *(Span(side, side, 0) for side in canvas))

    @property
    def scale(self) -> Value:
        """Frame pixels for each canvas pixel, as (x, y)."""
        frame, length = (self._pair(self.x[index], self.y[index]) for index in (0, 1))
        return frame / length

    @property
    def start(self) -> Value:
        return self._pair(self.x.start, self.y.start)

    @property
    def frame(self) -> Value:
        return self._pair(self.x.frame, self.y.frame)

    def to_frame(self, points: Value) -> Value:
        """Canvas coordinates [..., 2] as frame coordinates."""
        return (points - self.start) * self.scale

    def stretched(self) -> "Placement":
        """The same frames, spread over the whole canvas."""
        spans = zip((self.y, self.x), self.canvas, strict=True)
        return Placement(self.graph, self.canvas, *(Span(s.frame, side, 0) for s, side in spans))

    def mask(self, cells: Sequence[int | None]) -> Value:
        """Float32 [h, w]: 1 on the frames and 0 on the padding. None is a cell for each pixel."""
        inside = []
        for span, side, count in zip((self.y, self.x), self.canvas, cells, strict=True):
            pixels = ops.arange(self.graph, count or side)
            pixels = (quotient(pixels * side, count) if count else pixels) - span.start
            inside.append(((pixels > -1) & (pixels < span.length)).astype(np.float32))
        return inside[0][:, None] * inside[1]

    def _pair(self, x: Size, y: Size) -> Value:
        return self.graph.pack([x, y]).astype(np.float32)


@scoped("place")
def place(frames: Value, canvas: tuple[int, int], fit: str) -> Placement:
    """Fit frames [B, H, W, C] on a canvas of (height, width)."""
    graph, sides = frames.graph, (frames.size(1), frames.size(2))
    spans = []
    for axis, room in enumerate(canvas):
        length: Size = room
        if fit != "stretch":
            own, other = (graph.pack([sides[each]]).astype(np.float32) for each in (axis, 1 - axis))
            if_other_fills = graph.op("Round", own * canvas[1 - axis] / other)
            length = ops.clip(if_other_fills, 1, room).astype(np.int64)
        spans.append(
            Span(sides[axis], length, quotient(room - length, 2) if fit == "letterbox" else 0)
        )
    return Placement(graph, canvas, *spans)


@scoped("prepare")
def prepare(frames: Value, placement: Placement, options: Options, grey: bool = False) -> Value:
    """uint8 [B, H, W, C] -> resized, padded and normalised float32 [B, 3 or 1, *canvas]."""
    order = [options.pixels.index(colour) for colour in options.channels]
    graph, y, x = frames.graph, placement.y, placement.x
    rows, columns = _Taps.along(graph, y), _Taps.along(graph, x)

    def on_canvas(planes: Value) -> list[Value]:
        before = [0, 0, y.start, x.start]
        after = [
            room - s.start - s.length for room, s in zip(placement.canvas, (y, x), strict=True)
        ]
        return [_normalise(ops.pad(planes, before, [0, 0, *after], options.fill), options)]

    def planes() -> Value:
        whole = frames.transpose(0, 3, 1, 2)
        return whole if options.pixels == options.channels else whole[:, order]

    def keep() -> list[Value]:
        return on_canvas(planes())

    def pick() -> list[Value]:
        return on_canvas(_pick(frames, rows.first, columns.first, order))

    def resize() -> list[Value]:
        return on_canvas(ops.resize(planes().astype(np.float32), y.length, x.length))

    def blend() -> list[Value]:
        def across(ys: Value) -> Value:
            left, right = (_pick(frames, ys, xs, order) for xs in (columns.first, columns.second))
            return _between(left, right, columns.share)

        return on_canvas(_between(across(rows.first), across(rows.second), rows.share[:, None]))

    # Four ways to the same bilinear result. At 1:1, 3:1 and other odd ratios every sample falls
    # on a pixel, as with VGA and 1080p. Resize is quick, but converts the whole frame first.
    if options.static:
        (pixels,) = blend()
    else:
        off_pixel = ops.reduce_max(ops.concat([rows.share, columns.share]), 0) > 0
        given, wanted = graph.pack([y.frame]) * x.frame, y.length * x.length
        same = graph.pack([y.frame]).equals(y.length) & given.equals(wanted)
        (pixels,) = graph.branch(
            off_pixel,
            lambda: graph.branch(given > _LARGE_FRAME * wanted, blend, resize),
            lambda: graph.branch(same, keep, pick),
        )
    if grey:
        pixels = ops.reduce_sum(pixels * np.reshape(LUMA, (3, 1, 1)), 1, keepdims=True)
    return pixels


def _normalise(planes: Value, options: Options) -> Value:
    gains = np.reciprocal(options.std, dtype=float)
    if planes.dtype == np.uint8 and not any(options.mean) and len({*gains}) == 1:
        # One pass over the pixels, where Cast and Mul take two.
        return planes.graph.op("DequantizeLinear", planes, planes.graph.constant(gains[0]))
    planes = planes.astype(np.float32)
    if any(options.mean):
        planes = planes - np.reshape(options.mean, (3, 1, 1))
    return planes if {*gains} == {1} else planes * gains.reshape(3, 1, 1)


class _Taps(NamedTuple):
    """For each output pixel, the two input pixels around its centre and the second one's share."""

    first: Value
    second: Value
    share: Value

    @classmethod
    def along(cls, graph: Graph, span: Span) -> "_Taps":
        # In units of 1 / (2 * length), which keeps the positions exact.
        unit = graph.pack([2 * span.length])
        centres = (2 * ops.arange(graph, span.length) + 1) * span.frame - span.length
        positions = ops.maximum(centres, 0)
        first = quotient(positions, unit)
        share = (positions - first * unit).astype(np.float32) / unit.astype(np.float32)
        return cls(first, ops.minimum(first + 1, span.frame - 1), share)


def _pick(frames: Value, ys: Value, xs: Value, order: list[int]) -> Value:
    """The pixels at these rows and columns, as planes [B, 3, h, w].

    Gather is fast only on long runs, hence the transpositions.
    """
    channels = frames.size(3)
    columns = frames[:, ys].reshape(0, 0, -1).transpose(0, 2, 1)
    return columns[:, xs * channels + np.reshape(order, (3, 1))].transpose(0, 1, 3, 2)


def _between(a: Value, b: Value, share: Value) -> Value:
    a, b = a.astype(np.float32), b.astype(np.float32)
    return a + (b - a) * share


@scoped("to_frames")
def to_frames(detections: dict[str, Value], placement: Placement) -> dict[str, Value]:
    """Padded detections in the frames' pixels. Boxes are clipped, unless they are rotated."""
    result = dict(detections)
    start, end = (placement.to_frame(corner) for corner in ops.split(detections["boxes"], [2, 2]))
    if "angles" not in detections:
        start, end = (ops.clip(corner, 0, placement.frame) for corner in (start, end))
    is_detection = (detections["scores"] > 0)[..., None]
    result["boxes"] = ops.where(is_detection, ops.concat([start, end], -1), 0)
    if (keypoints := detections.get("keypoints")) is not None:
        parts = [placement.to_frame(keypoints[..., :2])]
        parts += [keypoints[..., 2:]] if keypoints.shape[-1] == 3 else []
        result["keypoints"] = ops.where(is_detection[..., None], ops.concat(parts, -1), 0)
    return result
