"""RoIAlign and RoIPool, over one feature map or a pyramid, at any opset.

Bilinear sampling and averaging are separable, so a region is two MatMuls on its window of the
map. With many channels that is faster than onnxruntime's RoiAlign, which ends at opset 21.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.masks import hat_weights
from onnxpost.spec.conventions import FARTHEST
from onnxpost.spec.style import MOST_SAMPLES, Kernel

Bins: TypeAlias = int | tuple[int, int]
Span = tuple[Value, Value]  # the first and the last cell [R, 1] of each region's window

_FIRST_ALIGNED_OPSET = 16
_LAST_NATIVE_OPSET = 21
_FEWEST_MATMUL_CHANNELS = 48
# A region of exactly a level's size belongs to it, however its area was rounded.
_LEVEL_MARGIN = 2**-1e-6
_NOWHERE = -2.0  # a position that no cell has any weight for


@scoped("roi_levels")
def roi_levels(
    boxes: Value,
    strides: Sequence[float],
    canonical_size: float = 224,
    canonical_stride: float = 16,
) -> Value:
    """Which of the ascending `strides` each box [R, 4] is pooled at: int64 [R].

    It is the last with √area / stride >= `canonical_size` / `canonical_stride`, else the first.

    >>> graphs.roi_levels(Graph().input("boxes", [5, 4]), [4, 8, 16, 32]).shape
    (5,)
    """
    start, end = ops.split(boxes, [2, 2])
    width, height = ops.split(end - start, [1, 1])
    least = np.array(strides[1:] or [np.inf]) * (canonical_size / canonical_stride * _LEVEL_MARGIN)
    passed = (ops.sqrt(width * height) > least).astype(np.float32)
    return ops.reduce_sum(passed, 1).astype(np.int64)


@scoped("roi_align")
def roi_align(
    maps: Value | Sequence[Value],
    boxes: Value,
    strides: float | Sequence[float],
    bins: Bins = 7,
    samples: int = 2,
    aligned: bool = False,
    images: Value | None = None,
    levels: Value | None = None,
    kernel: Kernel = "auto",
) -> Value:
    """The mean of `samples`² bilinear samples in each bin: [B, C, h, w], [R, 4] -> [R, C, *bins].

    Boxes are in input pixels; one that is not finite counts as [0, 0, 0, 0]. `images` [R] says
    which image of the batch each is in (the first), and `levels` [R] on which map (`roi_levels`).
    `samples` = 0 takes one for each cell. Unless `aligned`, cells have their values at their
    top left corners and a region spans one cell at least.

    >>> graph = Graph()
    >>> features, boxes = graph.input("features", [1, 8, 32, 32]), graph.input("boxes", [5, 4])
    >>> graphs.roi_align(features, boxes, strides=16).shape
    (5, 8, 7, 7)
    """
    regions, opset = _Regions(maps, boxes, strides, bins, images, levels), boxes.graph.opset
    native = opset <= _LAST_NATIVE_OPSET and (opset >= _FIRST_ALIGNED_OPSET or not aligned)
    if kernel == "native" and not native:
        raise OnnxpostError(
            f"onnxruntime's RoiAlign ends at opset {_LAST_NATIVE_OPSET} and is aligned from "
            f"{_FIRST_ALIGNED_OPSET}, and this is opset {opset}: leave the kernel at auto"
        )
    few_channels = regions.channels < _FEWEST_MATMUL_CHANNELS
    if kernel == "native" or (kernel == "auto" and native and few_channels):
        return _align_natively(regions, samples, aligned)
    (rows, down), (columns, across) = (_samples(regions, at, samples, aligned) for at in (0, 1))

    def pool(region: Value, window: Value) -> Value:
        vertical, horizontal = down(region, window.size(0)), across(region, window.size(1))
        means = vertical @ window.reshape(0, -1)
        return horizontal @ means.reshape(regions.bins[0], -1, regions.channels)

    return regions.each_window(rows, columns, pool)


@scoped("roi_pool")
def roi_pool(
    maps: Value | Sequence[Value],
    boxes: Value,
    strides: float | Sequence[float],
    bins: Bins = 7,
    images: Value | None = None,
    levels: Value | None = None,
) -> Value:
    """The maximum of the whole cells in each bin, or 0 if it has none. Shapes as in `roi_align`.

    >>> graph = Graph()
    >>> features, boxes = graph.input("features", [1, 8, 32, 32]), graph.input("boxes", [5, 4])
    >>> graphs.roi_pool(features, boxes, strides=16).shape
    (5, 8, 7, 7)
    """
    regions = _Regions(maps, boxes, strides, bins, images, levels)
    (rows, down, y_filled), (columns, across, x_filled) = (_cells(regions, at) for at in (0, 1))

    def pool(region: Value, window: Value) -> Value:
        strips = ops.reduce_max(window[down(region)], 1)
        maxima = ops.reduce_max(strips[:, across(region)], 2)
        return maxima * (y_filled[region][:, None, None] * x_filled[region][:, None])

    return regions.each_window(rows, columns, pool)


class _Regions:
    def __init__(
        self,
        maps: Value | Sequence[Value],
        boxes: Value,
        strides: float | Sequence[float],
        bins: Bins,
        images: Value | None,
        levels: Value | None,
    ) -> None:
        maps = [each.astype(np.float32) for each in ([maps] if isinstance(maps, Value) else maps)]
        strides = strides if isinstance(strides, Sequence) else [strides]
        channels, *others = {each.shape[1] if each.rank == 4 else None for each in maps}
        if channels is None or others or len(maps) != len(strides) or boxes.rank != 2:
            raise OnnxpostError(
                "expected maps [B, C, h, w] of one fixed C, a stride for each, and boxes [R, 4], "
                f"not {maps}, {strides} and {boxes}"
            )
        finite = ops.reduce_sum(boxes * 0, 1, keepdims=True) < 1
        self.boxes = boxes = ops.clip(ops.where(finite, boxes, 0), -FARTHEST, FARTHEST)
        images = ops.full(boxes.graph, [boxes.size()], 0, np.int64) if images is None else images
        self.levels = roi_levels(boxes, strides) if levels is None else levels
        self.maps, self.strides, self.images = maps, strides, images.astype(np.int64)
        self.channels, self.bins = channels, (bins, bins) if isinstance(bins, int) else bins

    def along(self, axis: int) -> tuple[Value, Value, Value]:
        """Down (0) or across (1), in cells: each region's start, end, and map's side, [R, 1]."""
        graph = self.boxes.graph
        scales = graph.constant(np.reciprocal(self.strides, dtype=float))[self.levels][:, None]
        sides = graph.pack([each.size(2 + axis) for each in self.maps]).astype(np.float32)
        start, end = (self.boxes[:, [corner - axis]] * scales for corner in (1, 3))
        return start, end, sides[self.levels][:, None]

    def each_window(
        self, rows: Span, columns: Span, pool: Callable[[Value, Value], Value]
    ) -> Value:
        """Stack `pool(region, window [h, w, C]) -> [*bins, C]`."""
        graph, count = self.boxes.graph, self.boxes.size()
        # Channels last makes a window's rows long runs of memory.
        maps = [each.transpose(0, 2, 3, 1) for each in self.maps]
        starts, lasts = (
            ops.concat([self.images[:, None], y.astype(np.int64), x.astype(np.int64)], 1)
            for y, x in zip(rows, columns, strict=True)
        )
        ends = lasts + 1

        def trip(region: Value) -> list[Value]:
            bounds, level = (starts[region], ends[region]), self.levels[region]

            def cut(first: int, stop: int) -> list[Value]:
                if (middle := (first + stop) // 2) == first:
                    shape = (1, None, None, self.channels)
                    return [graph.op("Slice", maps[first], *bounds, shape=shape)]
                return graph.branch(
                    level < middle, lambda: cut(first, middle), lambda: cut(middle, stop)
                )

            window = cut(0, len(maps))[0].squeeze(0).named("window")
            return [pool(region, window).transpose(2, 0, 1)]

        # A Loop of no trips does not know the shape of what it would have stacked.
        (pooled,) = graph.branch(
            ops.not_empty(self.boxes),
            lambda: graph.loop(trip, [], count),
            lambda: [ops.full(graph, [count, self.channels, *self.bins], 0)],
        )
        return pooled.shaped(self.boxes.shape[0], self.channels, *self.bins)


def _samples(
    regions: _Regions, axis: int, samples: int, aligned: bool
) -> tuple[Span, Callable[[Value, Size], Value]]:
    """RoIAlign along one axis. The function gives each cell's share in each bin: [bins, cells]."""
    graph, bins, (start, end, side) = regions.boxes.graph, regions.bins[axis], regions.along(axis)
    start, end = start - 0.5 * aligned, end - 0.5 * aligned
    step = (end - start if aligned else ops.maximum(end - start, 1)) / bins
    counts = graph.constant(np.full((1, 1), samples))
    if not samples:
        counts = ops.clip(ops.ceil(step), 0, MOST_SAMPLES)
    most = samples or ops.reduce_max(ops.concat([counts, np.ones((1, 1))]), 0).astype(np.int64)
    ranks = ops.arange(graph, most).astype(np.float32)
    within = (ranks + 0.5) * step / ops.maximum(counts, 1)
    points = (start + np.arange(bins) * step)[:, :, None] + within[:, None]
    side = side[:, None]
    on_map = ~((points < -1) | (points > side)) & (ranks < counts)[:, None]
    points = ops.minimum(ops.relu(points), side - 1)
    flat = points.reshape(-1, bins * most)
    first = ops.floor(ops.reduce_min(flat, 1, keepdims=True))
    reached = ops.where(on_map, points, 0).reshape(-1, bins * most)
    last = ops.ceil(ops.reduce_max(reached, 1, keepdims=True))
    positions = ops.where(on_map, points - first[:, None], _NOWHERE)  # [R, bins, samples]
    taken = ops.maximum(counts, 1).astype(np.int64)

    def weights(region: Value, cells: Size) -> Value:
        if samples:
            return ops.reduce_sum(hat_weights(positions[region], cells), 1) / samples
        hats = hat_weights(positions[region][:, : taken[region]], cells)
        return ops.reduce_sum(hats, 1) / taken[region].astype(np.float32)

    return (first, ops.maximum(last, first)), weights


def _cells(regions: _Regions, axis: int) -> tuple[Span, Callable[[Value], Value], Value]:
    """RoIPool along one axis. The last result [R, bins] is 0 for a bin that is off the map."""
    (*corners, side), bins = regions.along(axis), regions.bins[axis]
    start, end = (ops.floor(abs(at) + 0.5) * at.graph.op("Sign", at) for at in corners)
    edges = np.arange(bins + 1) * (ops.maximum(end - start + 1, 1) / bins)
    low = ops.clip(ops.floor(edges[:, :bins]) + start, 0, side)
    high = ops.clip(ops.ceil(edges[:, 1:]) + start, 0, side)
    firsts = ops.minimum(low, side - 1)
    lasts = ops.maximum(high - 1, firsts)
    span = firsts[:, :1], lasts[:, bins - 1 :]
    longest = ops.reduce_max(lasts - firsts + 1, 1, keepdims=True).astype(np.int64)
    firsts, lasts = ((each - span[0])[:, :, None] for each in (firsts, lasts))

    def cells(region: Value) -> Value:
        """[bins, n]: each bin's cells, its last one repeated to fill the row."""
        steps = ops.arange(region.graph, longest[region]).astype(np.float32)
        return ops.minimum(firsts[region] + steps, lasts[region]).astype(np.int64)

    return span, cells, (high > low).astype(np.float32)


def _align_natively(regions: _Regions, samples: int, aligned: bool) -> Value:
    graph, bins = regions.boxes.graph, regions.bins
    rules: dict[str, Any] = {"output_height": bins[0], "output_width": bins[1]}
    if graph.opset >= _FIRST_ALIGNED_OPSET:
        rules["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"

    def pool(level: int, boxes: Value, images: Value) -> Value:
        shape = boxes.shape[0], regions.channels, *bins
        own = rules | {"sampling_ratio": samples, "spatial_scale": 1 / regions.strides[level]}
        return graph.op("RoiAlign", regions.maps[level], boxes, images, shape=shape, **own)

    if len(regions.maps) == 1:
        return pool(0, regions.boxes, regions.images)
    members = [ops.nonzero(regions.levels.equals(level)) for level in range(len(regions.maps))]
    pooled = [pool(i, regions.boxes[own], regions.images[own]) for i, own in enumerate(members)]
    order = ops.concat(members)
    return ops.concat(pooled)[ops.put_along(order, order, ops.arange(graph, order.size()))]
