"""Bilinear resizing of uint8 frames between pixel centres, as OpenCV's INTER_LINEAR does it.

The Resize operator would need the whole frame as floats, and is slow on the CPU. These functions
gather the few bytes that they need, and leave the arithmetic to matrix products.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph
from onnxpost.graphs.core.value import Size, Value, quotient
from onnxpost.graphs.frames.formats import Frames, PackedFrames

EVEN_RATIOS = (2, 4, 6)  # those of 720p, 1440p and 4K to 640 pixels
BLOCK = 8  # the pixels that `_average` makes at once; twice as many from YUV's narrow planes
_PERIODS = np.arange(8, 33)  # those that `_blend_blocks` can make at once
_LONGEST_SPAN = 64  # pixels that it reads for them; its work for each pixel grows with that
# A condition and the planes that it allows. Each is built only inside the branch that needs it.
_Way = tuple[Callable[[], Value], Callable[[], Value]]


class _Taps(NamedTuple):
    """For each output pixel of an axis, the two input pixels around its centre."""

    pixels: Value  # [n, 2]
    share: Value  # [n], the weight of the second

    @classmethod
    def along(cls, graph: Graph, frame: Size, length: Size) -> "_Taps":
        # Integers in units of 1 / (2 * length) keep the positions exact, also in float16.
        unit = graph.pack([2 * length])
        positions = ops.maximum((2 * ops.arange(graph, length) + 1) * frame - length, 0)
        first = quotient(positions, unit)
        share = (positions - first * unit).astype(np.float32) / unit.astype(np.float32)
        return cls(ops.minimum(first[:, None] + np.arange(2), frame - 1), share)

    @property
    def weights(self) -> Value:
        """[n, 1, 2]."""
        return self.share[:, None, None] * [-1, 1] + [1, 0]


def resize(
    frames: Frames, size: tuple[Size, Size], finish: Callable[[Value], Value], static: bool = False
) -> Value:
    """`finish` of the frames' planes [B, C, *size], which are uint8 or float32.

    Unless `static`, the graph chooses the quickest of several ways by the frames' size. Each way
    calls `finish` itself, so that bytes can stay bytes for as long as possible.
    """
    graph = frames.data.graph
    if static:
        return finish(_blend(frames, size, pick_rows=True))
    given, wanted = graph.pack(frames.size), graph.pack(size)
    height, width, rows, columns = (graph.pack([side]) for side in (*frames.size, *size))
    block = BLOCK if isinstance(frames, PackedFrames) else 2 * BLOCK

    def is_ratio(ratio: int) -> Value:
        return _all_zero(ops.concat([given - ratio * wanted, columns % block]))

    # At 3:1, as with 1080p, every sample falls on a pixel. At 2:1, as with 720p, between four.
    ways: list[_Way] = [
        (lambda: _all_zero(given - wanted), frames.planes),
        (lambda: _all_zero(given % (2 * wanted) - wanted), partial(_pick, frames, size)),
    ]
    ways += [(partial(is_ratio, n), partial(_shrink, frames, size, n, block)) for n in EVEN_RATIOS]
    if isinstance(frames, PackedFrames):
        repeats = partial(_repeats, width, columns)
        ways.append(
            (lambda: ops.reduce_max(repeats(), 0) > 0, partial(_blend_blocks, frames, size))
        )
    ways.append((lambda: height > 2 * rows, partial(_blend, frames, size, pick_rows=True)))
    ways.append((lambda: height > 0, partial(_blend, frames, size, pick_rows=False)))

    def first_that_fits(ways: list[_Way]) -> list[Value]:
        """By halves, since the time to load a graph doubles with each level of If."""
        if len(ways) == 1:
            return [finish(ways[0][1]())]
        halves = ways[: len(ways) // 2], ways[len(ways) // 2 :]
        fits = reduce(or_, (condition() for condition, _ in halves[0]))
        return graph.branch(fits, *(partial(first_that_fits, half) for half in halves))

    return first_that_fits(ways)[0]


def _all_zero(integers: Value) -> Value:
    return ops.reduce_sum(abs(integers), 0).equals(0)


def _repeats(width: Value, length: Value) -> Value:
    """1 for each of the periods after which the columns' weights repeat: 13 from 1920 to 416."""
    periods = width.like(_PERIODS)
    repeats = (periods * width % length + length % periods).equals(0)
    is_short = (periods < length) & (periods * width <= length * _LONGEST_SPAN)
    return (repeats & is_short & (width > length)).astype(np.float32)


def _shrink(frames: Frames, size: tuple[Size, Size], ratio: int, block: int) -> Value:
    """The planes as bytes, where the frames are `ratio` times as large. For YUV it must be even."""
    if not isinstance(frames, PackedFrames):
        # Without the Reshape, onnxruntime would join them with their channels last, which is slow.
        luma = _shrink(frames.luma, size, ratio, block).reshape(0, 1, *size)
        return ops.concat([luma, _shrink(frames.chroma, size, ratio // 2, block)], 1)
    if ratio == 1:
        return frames.planes()
    return _pick(frames, size) if ratio % 2 else _average(frames, size, ratio, block)


def _pick(frames: Frames, size: tuple[Size, Size]) -> Value:
    """The middle pixel of each block, where the ratios are odd whole numbers."""
    graph = frames.data.graph
    down, across = (quotient(graph.pack([a]), b) for a, b in zip(frames.size, size, strict=True))
    ys = ops.arange(graph, size[0]) * down + quotient(down, 2)
    if not isinstance(frames, PackedFrames):
        xs = ops.arange(graph, size[1]) * across + quotient(across, 2)
        return ops.swap_last_axes(frames.columns(ys, xs))
    # Each output pixel has a short run of bytes of its own, and those are quick to transpose.
    runs = frames.data[:, ys].reshape(0, size[0] * size[1], -1).transpose(0, 2, 1)
    middle = quotient(across, 2) * frames.data.size(3) + frames.order
    return runs[:, middle].reshape(0, len(frames.order), *size)


def _blend(frames: Frames, size: tuple[Size, Size], pick_rows: bool) -> Value:
    """Interpolate across, then down. `pick_rows` pays where most rows are not needed."""
    graph = frames.data.graph
    rows, columns = (_Taps.along(graph, *axis) for axis in zip(frames.size, size, strict=True))
    pairs = frames.columns(rows.pixels.reshape(-1) if pick_rows else None, columns.pixels)
    across = (columns.weights @ pairs.astype(np.float32)).reshape(0, 0, 0, -1).transpose(0, 1, 3, 2)
    pairs = across.reshape(0, 0, -1, 2, across.size(3)) if pick_rows else across[:, :, rows.pixels]
    return (rows.weights @ pairs).reshape(0, 0, 0, -1)


def _blend_blocks(frames: PackedFrames, size: tuple[Size, Size]) -> Value:
    """`_blend` where each block of a few output pixels, the period, has the same weights.

    Those are whole numbers over 2 * period, so one integer product reads the frame as it is stored.
    """
    graph, length, planes = frames.data.graph, size[1], len(frames.order)
    repeats = _repeats(graph.pack([frames.size[1]]), graph.pack([length]))
    period = ops.argmax(repeats, 0, keepdims=True) + _PERIODS[0]
    span, unit = quotient(period * frames.size[1], length), (2 * period).astype(np.float32)
    rows, columns = _Taps.along(graph, frames.size[0], size[0]), _Taps.along(graph, span, period)
    is_tap = columns.pixels[..., None].equals(ops.arange(graph, span)).astype(np.float32)
    across = graph.op("Round", columns.weights @ is_tap * unit).transpose(2, 1, 0)
    channels = np.eye(frames.data.shape[3] or 1)[:, None, frames.order]
    weights = (across[..., None] * channels).reshape(-1, period * planes).astype(np.int8)
    blocks = frames.data[:, rows.pixels.reshape(-1)].reshape(0, -1, weights.size(0))
    pairs = graph.op("MatMulInteger", blocks, weights).astype(np.float32)
    blended = (rows.weights / unit) @ pairs.reshape(0, -1, 2, length * planes)
    return blended.reshape(0, 0, length, planes).transpose(0, 3, 1, 2)


def _average(frames: PackedFrames, size: tuple[Size, Size], ratio: int, block: int) -> Value:
    """The means of 2 by 2 pixels, rounded to bytes, by one integer convolution.

    Its channels are the bytes of a block of pixels, so that it reads the frame as it is stored.
    """
    graph, channels = frames.data.graph, frames.data.shape[3] or 1
    ones = np.zeros((block, len(frames.order), block, ratio, channels, 2), np.int8)
    for pixel, plane in np.ndindex(ones.shape[:2]):
        ones[pixel, plane, pixel, ratio // 2 - 1 : ratio // 2 + 1, frames.order[plane]] = 1
    weights = ones.reshape(block * len(frames.order), -1, 2, 1)
    rows = ops.arange(graph, size[0])[:, None] * ratio + [ratio // 2 - 1, ratio // 2]
    pairs = frames.data if ratio == 2 else frames.data[:, rows.reshape(-1)]
    blocks = pairs.reshape(0, 0, -1, weights.shape[1]).transpose(0, 3, 1, 2)
    unscaled = graph.constant(1), graph.constant(0, np.uint8)
    quarters = graph.constant(weights, np.int8), graph.constant(0.25), graph.constant(0, np.int8)
    means = graph.op("QLinearConv", blocks, *unscaled, *quarters, *unscaled, strides=[2, 1])
    return means.transpose(0, 2, 3, 1).reshape(0, 0, -1, len(frames.order)).transpose(0, 3, 1, 2)
