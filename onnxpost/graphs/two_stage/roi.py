"""RoIAlign and RoIPool, over one feature map or a pyramid, at any opset.

Bilinear sampling and averaging are separable, so a region is two MatMuls on its window of the
map. With many channels that is faster than onnxruntime's RoiAlign, which ends at opset 21.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.masks.prototypes import hat_weights
from onnxpost.spec.conventions import FARTHEST
from onnxpost.spec.style import MOST_SAMPLES, Kernel

Bins: TypeAlias = int | tuple[int, int]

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
    regions = _Regions.of(maps, boxes, strides, images, levels)
    shape, opset = _pair(bins), boxes.graph.opset
    native = opset <= _LAST_NATIVE_OPSET and (opset >= _FIRST_ALIGNED_OPSET or not aligned)
    if kernel == "native" and not native:
        raise OnnxpostError(
            f"onnxruntime's RoiAlign ends at opset {_LAST_NATIVE_OPSET} and is aligned from "
            f"{_FIRST_ALIGNED_OPSET}, and this is opset {opset}: leave the kernel at auto"
        )
    few_channels = regions.channels < _FEWEST_MATMUL_CHANNELS
    if kernel == "native" or (kernel == "auto" and native and few_channels):
        return _align_natively(regions, shape, samples, aligned)
    y, x = (_Samples.along(regions, axis, shape[axis], samples, aligned) for axis in (0, 1))

    def pool(region: Value, window: Value) -> Value:
        down, across = y.weights(region, window.size(0)), x.weights(region, window.size(1))
        rows = down @ window.reshape(0, -1)
        return across @ rows.reshape(shape[0], -1, regions.channels)

    return regions.each_window(y.span, x.span, shape, pool)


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
    regions, shape = _Regions.of(maps, boxes, strides, images, levels), _pair(bins)
    y, x = (_Cells.along(regions, axis, shape[axis]) for axis in (0, 1))

    def pool(region: Value, window: Value) -> Value:
        rows = ops.reduce_max(window[y.of(region)], 1)
        maxima = ops.reduce_max(rows[:, x.of(region)], 2)
        return maxima * (y.filled[region][:, None, None] * x.filled[region][:, None])

    return regions.each_window(y.span, x.span, shape, pool)


@dataclass(frozen=True)
class _Regions:
    maps: Sequence[Value]
    strides: Sequence[float]
    channels: int
    boxes: Value
    images: Value
    levels: Value

    @classmethod
    def of(
        cls,
        maps: Value | Sequence[Value],
        boxes: Value,
        strides: float | Sequence[float],
        images: Value | None,
        levels: Value | None,
    ) -> "_Regions":
        maps = [each.astype(np.float32) for each in ([maps] if isinstance(maps, Value) else maps)]
        strides = strides if isinstance(strides, Sequence) else [strides]
        channels, *others = {each.shape[1] if each.rank == 4 else None for each in maps}
        if channels is None or others or len(maps) != len(strides) or boxes.rank != 2:
            raise OnnxpostError(
                "expected maps [B, C, h, w] of one fixed C, a stride for each, and boxes [R, 4], "
                f"not {maps}, {strides} and {boxes}"
            )
        finite = ops.reduce_sum(boxes * 0, 1, keepdims=True) < 1
        boxes = ops.clip(ops.where(finite, boxes, 0), -FARTHEST, FARTHEST)
        images = ops.full(boxes.graph, [boxes.size()], 0, np.int64) if images is None else images
        levels = roi_levels(boxes, strides) if levels is None else levels
        return cls(maps, strides, channels, boxes, images.astype(np.int64), levels)

    def along(self, axis: int) -> tuple[Value, Value, Value]:
        """Down (0) or across (1), in cells: each region's start, end, and map's side, [R, 1]."""
        graph = self.boxes.graph
        scales = graph.constant(np.reciprocal(self.strides, dtype=float))[self.levels][:, None]
        sides = graph.pack([each.size(2 + axis) for each in self.maps]).astype(np.float32)
        start, end = (self.boxes[:, [corner - axis]] * scales for corner in (1, 3))
        return start, end, sides[self.levels][:, None]

    def each_window(
        self,
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
        bins: tuple[int, int],
        pool: Callable[[Value, Value], Value],
    ) -> Value:
        """Stack `pool(region, window [h, w, C]) -> [*bins, C]`; spans are first and last cells."""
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
            lambda: [ops.full(graph, [count, self.channels, *bins], 0)],
        )
        return pooled.shaped(self.boxes.shape[0], self.channels, *bins)


@dataclass(frozen=True)
class _Samples:
    """Where RoIAlign samples along one axis."""

    span: tuple[Value, Value]
    positions: Value  # [R, bins, samples], from the window's first cell
    counts: Value | int  # [R, 1] where they adapt

    @classmethod
    def along(
        cls, regions: _Regions, axis: int, bins: int, samples: int, aligned: bool
    ) -> "_Samples":
        graph, (start, end, side) = regions.boxes.graph, regions.along(axis)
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
        last = ops.ceil(
            ops.reduce_max(ops.where(on_map, points, 0).reshape(-1, bins * most), 1, keepdims=True)
        )
        positions = ops.where(on_map, points - first[:, None], _NOWHERE)
        own_counts = samples or ops.maximum(counts, 1).astype(np.int64)
        return cls((first, ops.maximum(last, first)), positions, own_counts)

    def weights(self, region: Value, length: Value | int) -> Value:
        """[bins, length]: each cell's share in each bin."""
        positions, count = self.positions[region], self.counts
        if isinstance(count, int):
            return ops.reduce_sum(hat_weights(positions, length), 1) / count
        hats = hat_weights(positions[:, : count[region]], length)
        return ops.reduce_sum(hats, 1) / count[region].astype(np.float32)


@dataclass(frozen=True)
class _Cells:
    """Which cells RoIPool's bins hold along one axis."""

    span: tuple[Value, Value]
    firsts: Value  # [R, bins, 1], from the window's first cell
    lasts: Value
    longest: Value  # [R, 1]
    filled: Value  # [R, bins], 0 for a bin off the map

    @classmethod
    def along(cls, regions: _Regions, axis: int, bins: int) -> "_Cells":
        *corners, side = regions.along(axis)
        start, end = (ops.floor(abs(at) + 0.5) * at.graph.op("Sign", at) for at in corners)
        edges = np.arange(bins + 1) * (ops.maximum(end - start + 1, 1) / bins)
        low = ops.clip(ops.floor(edges[:, :bins]) + start, 0, side)
        high = ops.clip(ops.ceil(edges[:, 1:]) + start, 0, side)
        firsts = ops.minimum(low, side - 1)
        lasts = ops.maximum(high - 1, firsts)
        origin = firsts[:, :1]
        return cls(
            (origin, lasts[:, bins - 1 :]),
            (firsts - origin)[:, :, None],
            (lasts - origin)[:, :, None],
            ops.reduce_max(lasts - firsts + 1, 1, keepdims=True).astype(np.int64),
            (high > low).astype(np.float32),
        )

    def of(self, region: Value) -> Value:
        """[bins, n]: each bin's cells, its last one repeated to fill the row."""
        steps = ops.arange(region.graph, self.longest[region]).astype(np.float32)
        return ops.minimum(self.firsts[region] + steps, self.lasts[region]).astype(np.int64)


def _align_natively(regions: _Regions, bins: tuple[int, int], samples: int, aligned: bool) -> Value:
    graph = regions.boxes.graph
    settings = {"output_height": bins[0], "output_width": bins[1], "sampling_ratio": samples}
    modes = {"coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel"}

    def pool(level: int, boxes: Value, images: Value) -> Value:
        return graph.op(
            "RoiAlign",
            *(regions.maps[level], boxes, images),
            shape=(boxes.shape[0], regions.channels, *bins),
            spatial_scale=1 / regions.strides[level],
            **settings,
            **(modes if graph.opset >= _FIRST_ALIGNED_OPSET else {}),
        )

    if len(regions.maps) == 1:
        return pool(0, regions.boxes, regions.images)
    members = [ops.nonzero(regions.levels.equals(level)) for level in range(len(regions.maps))]
    pooled = [pool(i, regions.boxes[own], regions.images[own]) for i, own in enumerate(members)]
    order = ops.concat(members)
    return ops.concat(pooled)[ops.put_along(order, order, ops.arange(graph, order.size()))]


def _pair(bins: Bins) -> tuple[int, int]:
    return (bins, bins) if isinstance(bins, int) else bins
