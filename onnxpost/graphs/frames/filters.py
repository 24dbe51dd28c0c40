"""Resizing with the filters that read more than two pixels along an axis: OpenCV's and Pillow's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph
from onnxpost.graphs.core.value import Size, Value, quotient
from onnxpost.graphs.frames.formats import Frames

_BLOCK = 8  # output pixels that share their reading of the frame


def _triangle(distance: Value, scale: Value) -> Value:
    return ops.relu(1 - distance)


def _overlap(distance: Value, scale: Value) -> Value:
    """Of two pixels, in lengths of the longer."""
    shorter = ops.minimum(scale, 1 / scale)
    return ops.clip((1 + shorter) / 2 - distance, 0, shorter)


def _cubic(slope: float, distance: Value, scale: Value) -> Value:
    near, far = ops.minimum(distance, 1), ops.clip(distance, 1, 2)
    return ((slope + 2) * near - (slope + 3)) * near**2 + 1 + slope * (far - 1) * (far - 2) ** 2


def _lanczos(distance: Value, scale: Value) -> Value:
    angle = ops.clip(distance, 1e-6, 3) * np.pi
    return angle.graph.op("Sin", angle) * angle.graph.op("Sin", angle / 3) / angle**2


class _Filter(NamedTuple):
    weight: Callable[[Value, Value], Value]
    radius: int
    antialiases: bool = True  # it then widens as it shrinks, and ends at the frame's edges


_FILTERS = {
    "area": _Filter(_overlap, 1),
    "bicubic": _Filter(partial(_cubic, -0.75), 2, antialiases=False),
    "pillow-bilinear": _Filter(_triangle, 1),
    "pillow-bicubic": _Filter(partial(_cubic, -0.5), 2),
    "pillow-lanczos": _Filter(_lanczos, 3),
}


def filtered(frames: Frames, size: tuple[Size, Size], interpolation: str) -> Value:
    """The frames' planes as float32 [B, C, *size]."""
    band = partial(_band, frames.graph, _FILTERS[interpolation])
    (ys, down), (xs, across) = map(band, frames.size, size)
    planes = across @ frames.columns(None, xs).astype(np.float32)
    planes = planes.reshape(0, 0, -1, planes.size(-1))[:, :, : size[1]].transpose(0, 1, 3, 2)
    planes = (down @ planes[:, :, ys]).reshape(0, 0, -1, size[1])
    return ops.clip(planes[:, :, : size[0]], 0, 255)


def _band(graph: Graph, kind: _Filter, frame: Size, length: Size) -> tuple[Value, Value]:
    """The pixels [n, span] that each block of an axis reads, and their weights [n, block, span]."""
    # Positions count in 1 / (2 * length) of a frame's pixel, so that they are exact integers.
    unit = 2 * (ops.most(frame, length) if kind.antialiases else length)
    outputs = ops.arange(graph, quotient(length + _BLOCK - 1, _BLOCK) * _BLOCK).reshape(-1, _BLOCK)
    centres = (2 * ops.minimum(outputs, length - 1) + 1) * frame
    span = quotient((_BLOCK - 1) * frame + kind.radius * unit, length) + 2
    firsts = (centres[:, :1] - kind.radius * unit + length) // (2 * length)
    pixels = firsts + ops.arange(graph, span)
    offsets = abs(((2 * pixels + 1) * length)[:, None] - centres[..., None])
    sides = graph.pack([frame, length, unit]).astype(np.float32)
    weights = kind.weight(offsets.astype(np.float32) / sides[2], sides[0] / sides[1])
    inside = ops.clip(pixels, 0, frame - 1)
    if kind.antialiases:
        weights = weights * inside.equals(pixels).astype(np.float32)[:, None]
    return inside, weights / ops.reduce_sum(weights, -1, keepdims=True)
