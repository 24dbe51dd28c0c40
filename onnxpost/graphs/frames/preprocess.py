"""From uint8 frames of any size to a detector's input, and its detections back to the frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Unpack

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph, scoped
from onnxpost.graphs.core.value import Size, Value, quotient, remainder
from onnxpost.graphs.frames.formats import Frames
from onnxpost.graphs.frames.resize import resize
from onnxpost.graphs.suppression.slots import where_scored
from onnxpost.spec.conventions import LUMA
from onnxpost.spec.keywords import ImageKeywords, letterbox_options
from onnxpost.spec.options import Options

_BRIGHTEST = 255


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
        return self.frame / self._floats[2:4]

    @property
    def start(self) -> Value:
        return self._floats[4:6]

    @property
    def frame(self) -> Value:
        return self._floats[:2]

    @property
    def region(self) -> Value:
        """The corners [4] of the frames on the canvas."""
        return self._floats[4:]

    def to_frame(self, points: Value) -> Value:
        """Canvas coordinates [..., 2] as frame coordinates."""
        return (points - self.start) * self.scale

    def boxes_to_frame(self, boxes: Value, rotated: bool = False) -> Value:
        """The corners [..., 4] of canvas boxes in the frame: clipped, unless they are rotated."""
        corners = map(self.to_frame, ops.split(boxes[..., :4], [2, 2]))
        rotated = rotated or boxes.shape[-1] == 5
        return ops.concat([at if rotated else ops.clip(at, 0, self.frame) for at in corners], -1)

    @scoped("to_frames")
    def detections_to_frame(self, detections: dict[str, Value]) -> dict[str, Value]:
        """The detections with their boxes and keypoints in the frame's pixels."""
        mapped = {"boxes": self.boxes_to_frame(detections["boxes"], "angles" in detections)}
        if (keypoints := detections.get("keypoints")) is not None:
            parts = [self.to_frame(keypoints[..., :2])]
            parts += [keypoints[..., 2:]] if keypoints.shape[-1] == 3 else []
            mapped["keypoints"] = ops.concat(parts, -1)
        return detections | mapped

    def stretched(self) -> "Placement":
        """The same frames, stretched over the whole canvas."""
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

    @property
    def _floats(self) -> Value:
        """In one tensor, since the older WebGPU build can mix up several of one shape."""
        x, y = self.x, self.y
        pairs = [*zip(x, y, strict=True), (x.start + x.length, y.start + y.length)]
        return self.graph.pack([side for pair in pairs for side in pair]).astype(np.float32)


def place(
    graph: Graph, sides: tuple[Size, Size], canvas: tuple[int, int], options: Options
) -> Placement:
    """Fit frames of these `sides` on a canvas, which `--fit tight` trims. Both are (y, x)."""
    spans, rooms = [], list[Size]()
    for axis, most in enumerate(canvas):
        length: Size = sides[axis] if options.fit == "native" else most
        room: Size = most
        if options.fit not in ("stretch", "native"):
            divide = quotient if options.rounding == "down" else _rounded_quotient
            scaled = divide(sides[axis] * canvas[1 - axis], sides[1 - axis])
            length = ops.least(ops.most(scaled, 1), most)
        if options.follows_frame and (stride := options.stride):
            room = quotient(length + (stride - 1), stride) * stride
        start = quotient(room - length, 2) if options.fit in ("letterbox", "tight") else 0
        spans.append(Span(sides[axis], length, start))
        rooms.append(room)
    return Placement(graph, (rooms[0], rooms[1]), *spans)


def _rounded_quotient(a: Size, b: Size) -> Size:
    """Python's round(a / b), with halves going to the even side, in integers alone."""
    return quotient(2 * a + b - 1 + remainder(quotient(a, b), 2), 2 * b)


@scoped("letterbox")
def letterbox(
    frames: Value, size: tuple[int, int], **options: Unpack[ImageKeywords]
) -> dict[str, Value]:
    """Resize, pad and normalise uint8 RGB `frames` [B, H, W, 3] for an input of (height, width).

    The result has `pixels` [B, 3, height, width], and `offset` and `scale` [2], both as x and y.
    A point of `pixels` lies at (point - offset) * scale in the frames.

    >>> frames = Graph().input("frames", [1, 1080, 1920, 3], "uint8")
    >>> graphs.letterbox(frames, (384, 640), fill=0)["pixels"].shape
    (1, 3, 384, 640)
    """
    if frames.dtype != np.uint8 or frames.shape[3:] != (3,):
        raise OnnxpostError(f"expected uint8 frames [B, H, W, 3], not {frames}")
    known = None if None in frames.shape[1:3] else frames.shape[1:3]
    chosen = letterbox_options(options).replace(frame=known)
    source = Frames(frames, chosen.camera, chosen.channels)
    placement = place(frames.graph, source.size, size, chosen)
    pixels = prepare(source, placement, chosen).reshape(0, 3, *placement.canvas)
    return {"pixels": pixels, "offset": placement.start, "scale": placement.scale}


@scoped("prepare")
def prepare(frames: Frames, placement: Placement, options: Options, grey: bool = False) -> Value:
    """The frames resized, padded and normalised, as float32 [B, 3 or 1, *canvas]."""
    spans = placement.y, placement.x
    before = [0, 0, *(span.start for span in spans)]
    after = [0, 0, *(n - s.start - s.length for n, s in zip(placement.canvas, spans, strict=True))]

    mean, std, fill = options.mean, options.std, options.fill_colour
    level, *others = {*((np.array(fill) - mean) / std).tolist()}

    def on_canvas(planes: Value) -> Value:
        planes = frames.colours(planes)
        if options.fit == "stretch":
            return _normalise(planes, mean, std)
        if not (others or planes.dtype == np.uint8 or options.frame):
            return ops.pad(_normalise(planes, mean, std), before, after, level)
        if isinstance(options.fill, int):  # bytes are quicker to pad
            padded, shift = ops.pad(planes, before, after, options.fill), list(mean)
        else:  # Pad takes one value for all channels, so each is shifted until its fill is 0
            padded = ops.pad(_normalise(planes, fill, (1, 1, 1)), before, after)
            shift = np.subtract(mean, fill).tolist()
        pixels = _normalise(padded, shift, std)
        # On Qualcomm's NPU, a convolution that reads a Pad directly finds garbage in the padding.
        return ops.maximum(pixels, -_BRIGHTEST) if pixels is padded else pixels

    def as_bytes(planes: Value) -> Value:
        if (planes := frames.colours(planes)).dtype != np.uint8:
            planes = graph.op("QuantizeLinear", planes, graph.constant(1), zero)
        return ops.pad(planes, before, after, fill[0])

    graph, size = frames.graph, frames.camera.turned((spans[0].length, spans[1].length))
    if options.feeds_bytes:  # onnxruntime cancels this against the detector's QuantizeLinear
        zero, step = graph.constant(0, np.uint8), graph.constant(1 / std[0])
        pixels = graph.op("DequantizeLinear", resize(frames, size, as_bytes, options), step, zero)
    else:
        pixels = resize(frames, size, on_canvas, options)
    if grey:
        pixels = ops.reduce_sum(pixels * np.reshape(LUMA, (3, 1, 1)), 1, keepdims=True)
    return pixels


def _normalise(planes: Value, mean: Sequence[float], std: Sequence[float]) -> Value:
    gains = np.reciprocal(std, dtype=float)
    if planes.dtype == np.uint8 and not any(mean) and planes.graph.opset >= 13:
        # One pass over the pixels, where Cast and Mul take two. With one gain for all channels,
        # the older WebGPU build would repeat pixels.
        return planes.graph.op("DequantizeLinear", planes, planes.graph.constant(gains), axis=1)
    planes = planes.astype(np.float32)
    if any(mean):
        planes = planes - np.reshape(mean, (3, 1, 1))
    return planes if {*gains} == {1} else planes * gains.reshape(3, 1, 1)


def to_frames(detections: dict[str, Value], placement: Placement) -> dict[str, Value]:
    """`detections_to_frame` for padded detections, whose padding stays 0."""
    mapped = placement.detections_to_frame(detections)
    with placement.graph.scope("to_frames"):
        for name in sorted(mapped.keys() & {"boxes", "keypoints"}):
            mapped[name] = where_scored(mapped["scores"], mapped[name])
    return mapped
