"""RoIAlign and RoIPool, one region at a time."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from onnxpost.reference.arrays import Array, coordinates
from onnxpost.spec.style import MOST_SAMPLES

Bins: TypeAlias = int | tuple[int, int]


@np.errstate(all="ignore")
def roi_levels(
    boxes: Array,
    strides: Sequence[float],
    canonical_size: float = 224,
    canonical_stride: float = 16,
) -> Array:
    """Which of the ascending `strides` each box [R, 4] is pooled at.

    >>> reference.roi_levels(np.float32([[0, 0, 224, 224]]), [4, 8, 16, 32]).tolist()
    [2]
    """
    x1, y1, x2, y2 = coordinates(boxes)
    sides = np.sqrt((x2 - x1) * (y2 - y1)).astype(float)
    wanted = np.log2(canonical_stride * sides / canonical_size) + 1e-6
    return (wanted[:, None] >= np.log2(strides[1:])).sum(1)


def roi_align(
    maps: Array | Sequence[Array],
    boxes: Array,
    strides: float | Sequence[float],
    bins: Bins = 7,
    samples: int = 2,
    aligned: bool = False,
    images: Array | None = None,
    levels: Array | None = None,
) -> Array:
    """The mean of `samples`² samples in each bin: [B, C, h, w], [R, 4] -> [R, C, *bins].

    The arguments are those of `graphs.roi_align`, as arrays.

    >>> ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    >>> reference.roi_align(ramp, np.float32([[0, 0, 2, 2]]), strides=1, bins=1).item()
    5.0
    """

    def points(start: Array, end: Array, count: int) -> Array:
        if aligned:
            start, end = start - 0.5, end - 0.5
        step = (end - start if aligned else np.maximum(end - start, 1)) / count
        taken = samples or min(math.ceil(step), MOST_SAMPLES)
        edges = start + np.arange(count, dtype=np.float32)[:, None] * step
        return edges + (np.arange(taken, dtype=np.float32) + 0.5) * step / taken

    def pool(cells: Array, box: Array, rows: int, columns: int) -> Array:
        ys, xs = points(box[1], box[3], rows), points(box[0], box[2], columns)
        values = _bilinear(cells, ys[:, None, :, None], xs[None, :, None, :])
        return values.sum((3, 4)) / max(ys.shape[1] * xs.shape[1], 1)

    return _each_region(pool, maps, boxes, strides, bins, images, levels)


def roi_pool(
    maps: Array | Sequence[Array],
    boxes: Array,
    strides: float | Sequence[float],
    bins: Bins = 7,
    images: Array | None = None,
    levels: Array | None = None,
) -> Array:
    """The maximum of the whole cells in each bin, or 0 if it has none.

    The arguments are those of `graphs.roi_pool`, as arrays.

    >>> ramp = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    >>> reference.roi_pool(ramp, np.float32([[0, 0, 2, 2]]), strides=1, bins=1).item()
    10.0
    """

    def spans(start: int, end: int, count: int) -> list[slice]:
        step = np.float32(max(end - start + 1, 1)) / count
        edges = np.arange(count + 1, dtype=np.float32) * step
        return [
            slice(max(start + math.floor(edges[i]), 0), max(start + math.ceil(edges[i + 1]), 0))
            for i in range(count)
        ]

    def pool(cells: Array, box: Array, rows: int, columns: int) -> Array:
        x1, y1, x2, y2 = (int(value + math.copysign(0.5, value)) for value in box)
        result = np.zeros((len(cells), rows, columns), np.float32)
        for row, down in enumerate(spans(y1, y2, rows)):
            for column, across in enumerate(spans(x1, x2, columns)):
                if (inside := cells[:, down, across]).size:
                    result[:, row, column] = inside.max((1, 2))
        return result

    return _each_region(pool, maps, boxes, strides, bins, images, levels)


def _each_region(
    pool: Callable[[Array, Array, int, int], Array],
    maps: Array | Sequence[Array],
    boxes: Array,
    strides: float | Sequence[float],
    bins: Bins,
    images: Array | None,
    levels: Array | None,
) -> Array:
    maps = [maps] if isinstance(maps, np.ndarray) else maps
    strides = strides if isinstance(strides, Sequence) else [strides]
    rows, columns = (bins, bins) if isinstance(bins, int) else bins
    boxes = np.where(np.isfinite(boxes).all(1, keepdims=True), boxes, 0).astype(np.float32)
    levels = roi_levels(boxes, strides) if levels is None else levels
    result = np.zeros((len(boxes), maps[0].shape[1], rows, columns), np.float32)
    for index, (box, level) in enumerate(zip(boxes, levels, strict=True)):
        cells = maps[level][0 if images is None else images[index]]
        result[index] = pool(cells, box * np.float32(1 / strides[level]), rows, columns)
    return result


def _bilinear(cells: Array, y: Array, x: Array) -> Array:
    """Cells [C, h, w] at points that broadcast. More than one cell off the map is 0."""
    height, width = cells.shape[1:]
    on_map = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
    y, x = y.clip(0, height - 1), x.clip(0, width - 1)
    top, left = y.astype(int), x.astype(int)
    bottom, right = np.minimum(top + 1, height - 1), np.minimum(left + 1, width - 1)
    down, across = y % 1, x % 1
    upper = cells[:, top, left] * (1 - across) + cells[:, top, right] * across
    lower = cells[:, bottom, left] * (1 - across) + cells[:, bottom, right] * across
    return (upper * (1 - down) + lower * down) * on_map
