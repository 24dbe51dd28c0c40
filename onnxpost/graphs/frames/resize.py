"""Bilinear resizing of uint8 frames between pixel centres, as OpenCV's INTER_LINEAR does it.

The Resize operator needs the whole frame as floats, and is slow on the CPU. The other ways gather
the few bytes that they need, and leave the arithmetic to matrix products.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import and_, or_
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph
from onnxpost.graphs.core.value import Size, Value, quotient, remainder
from onnxpost.graphs.frames.filters import filtered
from onnxpost.graphs.frames.formats import Frames, Samples
from onnxpost.spec.options import Options

EVEN_RATIOS = (2, 4, 6)  # those of 720p, 1440p and 4K to 640 pixels
BLOCK = 8  # the pixels that `_average` makes at once; twice as many from YUV's narrow planes
_PERIODS = np.arange(8, 33)  # those that `_blend_blocks` can make at once
_NO_PERIOD = 1000
_LONGEST_SPAN = 64  # pixels that it reads for them; its work for each pixel grows with that
# A condition and the planes that it allows. Each is built only inside the branch that needs it.
_Way = tuple[Callable[[], Value | bool], Callable[[], Value]]


# Integers that follow from the frames' size: arrays if that is known, and else Values.
_Integers: TypeAlias = Any


class _Taps(NamedTuple):
    """For each output pixel of an axis, the two input pixels around its centre."""

    pixels: _Integers  # [n, 2]
    shares: Any  # [n, 1, 2], their weights in units of 1 / (2 * n)
    weights: Any  # the same as fractions

    @classmethod
    def along(cls, graph: Graph, frame: Size, length: Size) -> "_Taps":
        # Integers keep the positions exact, also in float16.
        positions = ops.most((2 * _range(graph, length) + 1) * frame - length, 0)
        first = quotient(positions, 2 * length)
        shares = (positions - first * (2 * length))[:, None, None] * [-1, 1]
        shares = (shares + np.array([2, 0]) * length).astype(np.float32)
        weights = shares / (shares[..., :1] + shares[..., 1:])
        return cls(ops.least(first[:, None] + np.arange(2), frame - 1), shares, weights)


def _range(graph: Graph, length: Size) -> _Integers:
    return np.arange(length) if isinstance(length, int) else ops.arange(graph, length)


def resize(
    frames: Frames, size: tuple[Size, Size], finish: Callable[[Value], Value], options: Options
) -> Value:
    """`finish` of the frames' planes [B, C, *size], which are uint8 or float32.

    Unless shapes must be fixed, the quickest of several ways is chosen by the frames' size:
    now if that is known, and else by the graph. Each way calls `finish` itself, so that bytes can
    stay bytes for as long as possible.
    """
    graph, (height, width), (rows, columns) = frames.graph, frames.size, size
    if options.fit == "native":
        return finish(frames.whole())
    if options.interpolation != "bilinear":
        return finish(filtered(frames, size, options.interpolation))
    if options.fixed_shapes and frames.camera.size:
        return finish(frames.whole() if size == frames.size else ops.resize(frames.whole(), *size))
    if options.fixed_shapes:
        return finish(_blend(frames, size, pick_rows=True))
    block = 2 * BLOCK if frames.camera.is_yuv else BLOCK

    def is_ratio(ratio: int) -> Value | bool:
        gaps = height - ratio * rows, width - ratio * columns
        return _all_zero(*gaps, remainder(columns, block) if ratio > 1 else 0)

    def is_odd_ratio() -> Value | bool:
        return _all_zero(*(remainder(a, 2 * b) - b for a, b in zip(frames.size, size, strict=True)))

    # At 3:1, as with 1080p, every sample falls on a pixel. At 2:1, as with 720p, between four.
    ways: list[_Way] = [
        (partial(is_ratio, 1), frames.whole),
        (is_odd_ratio, partial(_pick_all, frames, size)),
    ]
    ways += [(partial(is_ratio, n), partial(_shrink, frames, size, n, block)) for n in EVEN_RATIOS]
    if not frames.camera.is_yuv:
        blocks = partial(_blend_blocks, frames.planes[0], size)
        ways.append((lambda: _period(width, columns) < _NO_PERIOD, blocks))
    ways.append((lambda: height > 2 * rows, partial(_blend, frames, size, pick_rows=True)))
    ways.append((lambda: True, partial(_blend, frames, size, pick_rows=False)))
    if frames.camera.size:
        return finish(next(way for fits, way in ways if fits())())

    def first_that_fits(ways: list[_Way]) -> list[Value]:
        """By halves, since the time to load a graph doubles with each level of If."""
        if len(ways) == 1:
            return [finish(ways[0][1]())]
        halves = ways[: len(ways) // 2], ways[len(ways) // 2 :]
        fits = reduce(or_, (graph.constant(condition(), np.bool_) for condition, _ in halves[0]))
        return graph.branch(fits, *(partial(first_that_fits, half) for half in halves))

    return first_that_fits(ways)[0]


def _all_zero(*integers: Size) -> Value | bool:
    return reduce(and_, (n.equals(0) if isinstance(n, Value) else n == 0 for n in integers))


def _period(width: Size, length: Size) -> Size:
    """After how many output pixels the columns' weights repeat: 13 from 1920 to 416."""
    periods: Any = _PERIODS
    repeats = remainder(periods * width, length) + remainder(periods * 0 + length, periods) < 1
    is_short = (periods * width <= length * _LONGEST_SPAN) & (periods < length) & (width > length)
    each = periods + (~(repeats & is_short)).astype(np.int64) * _NO_PERIOD
    return ops.reduce_min(each, 0, keepdims=True) if isinstance(each, Value) else int(each.min())


def _shrink(frames: Frames, size: tuple[Size, Size], ratio: int, block: int) -> Value:
    """The planes as bytes, where the frames are an even `ratio` times as large."""
    parts = []
    for each in frames.planes:
        ratios = ratio // each.plane.down, ratio // each.plane.across
        if ratios == (1, 1):
            planes = each.whole()
        else:
            planes = _pick(each, size) if ratios[0] % 2 else _average(each, size, ratios, block)
        parts.append(planes)
    if len(parts) == 1:
        return parts[0]
    # With four axes, onnxruntime would join them with their channels last, which is slow.
    return ops.concat([each.reshape(0, 0, -1) for each in parts], 1).reshape(0, 0, *size)


def _middles(graph: Graph, given: Size, length: Size) -> _Integers:
    ratio = quotient(given, length)
    return _range(graph, length) * ratio + quotient(ratio, 2)


def _pick_all(frames: Frames, size: tuple[Size, Size]) -> Value:
    """The middle pixel of each block, where the ratios are odd whole numbers."""
    first, *chroma = frames.planes
    ys, xs = (_middles(frames.graph, *axis) for axis in zip(frames.size, size, strict=True))
    others = [ops.swap_last_axes(each.columns(ys, xs)) for each in chroma]
    return ops.concat([_pick(first, size), *others], 1)


def _pick(samples: Samples, size: tuple[Size, Size]) -> Value:
    """Likewise, for the samples of one plane."""
    graph = samples.data.graph
    rows = samples.rows(_middles(graph, samples.size[0], size[0]))
    # Each output pixel has a short run of bytes of its own, and those are quick to transpose.
    runs = rows.reshape(0, size[0] * size[1], -1).transpose(0, 2, 1)
    middle = quotient(quotient(samples.size[1], size[1]), 2) * samples.step
    return runs[:, np.array(samples.order) + middle].reshape(0, len(samples.order), *size)


def _blend(frames: Frames, size: tuple[Size, Size], pick_rows: bool) -> Value:
    """Interpolate across, then down. `pick_rows` pays where most rows are not needed."""
    graph = frames.graph
    rows, columns = (_Taps.along(graph, *axis) for axis in zip(frames.size, size, strict=True))
    pairs = frames.columns(rows.pixels.reshape(-1) if pick_rows else None, columns.pixels)
    across = (columns.weights @ pairs.astype(np.float32)).reshape(0, 0, 0, -1).transpose(0, 1, 3, 2)
    pairs = across.reshape(0, 0, -1, 2, across.size(3)) if pick_rows else across[:, :, rows.pixels]
    return (rows.weights @ pairs).reshape(0, 0, 0, -1)


def _blend_blocks(samples: Samples, size: tuple[Size, Size]) -> Value:
    """`_blend` where each block of a few output pixels, the period, has the same weights.

    Those are whole numbers over 2 * period, so one integer product reads the frame as it is stored.
    """
    graph, length, planes = samples.data.graph, size[1], len(samples.order)
    period = _period(samples.size[1], length)
    span = quotient(period * samples.size[1], length)
    rows, columns = _Taps.along(graph, samples.size[0], size[0]), _Taps.along(graph, span, period)
    is_tap = abs(columns.pixels[..., None] - _range(graph, span)) < 1
    across = (columns.shares @ is_tap.astype(np.float32)).transpose(2, 1, 0)
    channels = np.eye(samples.step)[:, None, samples.order]
    weights = (across[..., None] * channels).reshape(-1, period * planes).astype(np.int8)
    blocks = samples.rows(rows.pixels.reshape(-1)).reshape(0, -1, span * samples.step)
    pairs = graph.op("MatMulInteger", blocks, graph.constant(weights, np.int8)).astype(np.float32)
    down = rows.weights / (columns.shares[0, 0, 0] + columns.shares[0, 0, 1])
    blended = down @ pairs.reshape(0, -1, 2, length * planes)
    return blended.reshape(0, 0, length, planes).transpose(0, 3, 1, 2)


def _average(
    samples: Samples, size: tuple[Size, Size], ratios: tuple[int, int], block: int
) -> Value:
    """The means of the samples around each pixel's centre, as bytes, by one integer convolution.

    Its channels are the bytes of a block of pixels, so that it reads the frame as it is stored.
    """
    graph, (down, across), planes = samples.data.graph, ratios, len(samples.order)
    ones = np.zeros((block, planes, block, across, samples.step, 2), np.int8)
    for pixel, plane, tap in np.ndindex(block, planes, 2):
        ones[pixel, plane, pixel, (across - tap) // 2, samples.order[plane]] += 1
    weights = ones.reshape(block * planes, -1, 2, 1)
    rows = _range(graph, size[0])[:, None] * down + [down // 2 - 1, down // 2]
    pairs = samples.rows(None if down == 2 else rows.reshape(-1))
    blocks = pairs.reshape(0, 0, -1, weights.shape[1]).transpose(0, 3, 1, 2)
    unscaled = graph.constant(1), graph.constant(0, np.uint8)
    quarters = graph.constant(weights, np.int8), graph.constant(0.25), graph.constant(0, np.int8)
    means = graph.op("QLinearConv", blocks, *unscaled, *quarters, *unscaled, strides=[2, 1])
    return means.transpose(0, 2, 3, 1).reshape(0, 0, -1, planes).transpose(0, 3, 1, 2)
