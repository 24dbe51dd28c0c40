"""The anchors of a region proposal network, and matching them to boxes."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value, quotient, remainder
from onnxpost.graphs.geometry.iou import iou
from onnxpost.spec.style import AnchorStyle


def make_anchors(
    maps: Sequence[Value],
    strides: Sequence[float],
    size: tuple[Size, Size],
    style: AnchorStyle | None = None,
) -> Value:
    """Corner anchors [N, 4] for maps [B, C, h, w] of an input of (height, width).

    They go by level, then by row, column and shape. `style` has sizes for each level.

    >>> graph = Graph()
    >>> maps = [graph.input(f"map{n}", [1, 8, n, n]) for n in (16, 8, 4, 2, 1)]
    >>> graphs.make_anchors(maps, [4, 8, 16, 32, 64], (64, 64)).shape
    (1023, 4)
    """
    style, graph = style or AnchorStyle(), maps[0].graph
    check_levels(len(maps), strides, style)
    levels = []
    for level, (grid, stride) in enumerate(zip(maps, strides, strict=True)):
        count = grid.size(2) * grid.size(3) * len(style.sizes[level]) * len(style.ratios)
        levels.append(anchors_at(ops.arange(graph, count), grid, level, stride, size, style))
    return ops.concat(levels)


def check_levels(levels: int, strides: Sequence[float], style: AnchorStyle) -> None:
    if not levels == len(strides) == len(style.sizes):
        raise OnnxpostError(
            f"there are {levels} levels, {len(strides)} strides and {len(style.sizes)} lists of "
            "anchor sizes: give one of each for every level"
        )


@scoped("anchors_at")
def anchors_at(
    indices: Value,
    grid: Value,
    level: int,
    stride: float,
    size: tuple[Size, Size],
    style: AnchorStyle,
) -> Value:
    """[..., 4]: only these anchors of one level, whose map is `grid`."""
    graph, shapes = indices.graph, _shapes(style.sizes[level], style)
    cells, columns = quotient(indices, len(shapes)), grid.size(3)
    places = ops.stack([remainder(cells, columns), quotient(cells, columns)], -1)
    step = graph.constant(stride)
    if style.step == "quotient":
        sides = graph.pack([columns, grid.size(2)])
        step = quotient(graph.pack(size[::-1]), sides).astype(np.float32)
    centres = (places.astype(np.float32) + style.offset) * step
    corners = ops.concat([centres, centres], -1)
    return corners + graph.constant(shapes)[remainder(indices, len(shapes))]


def _shapes(sizes: Sequence[float], style: AnchorStyle) -> np.ndarray:
    """The anchors of a cell whose centre is the origin."""
    if style.outermost == "ratios":
        ratios, sides = np.array([*product(style.ratios, sizes)], np.float32).T
    else:
        sides, ratios = np.array([*product(sizes, style.ratios)], np.float32).T
    half = np.stack([1 / np.sqrt(ratios) * sides, np.sqrt(ratios) * sides], 1) / 2
    corners = np.hstack([-half, half])
    return corners.round() if style.rounded else corners


@scoped("match_anchors")
def match_anchors(
    anchors: Value, boxes: Value, low: float = 0.3, high: float = 0.7, rescue: bool = True
) -> Value:
    """For each anchor [N, 4], the first of the boxes [M, 4] that it overlaps most: int64 [N].

    It is -1 (background) where that IoU < `low`, and -2 (ignored) where `low` <= IoU < `high`.
    With `rescue`, the anchors that overlap a box best, and at all, are matched whatever their IoU.

    >>> graph = Graph()
    >>> graphs.match_anchors(graph.input("anchors", [9, 4]), graph.input("boxes", ["m", 4])).shape
    (9,)
    """
    if low > high:
        raise OnnxpostError(f"low is {low} and high {high}: low must not be above high")
    graph, overlaps = anchors.graph, iou(anchors, boxes)

    def matched() -> list[Value]:
        best, owners = ops.reduce_max(overlaps, 1), ops.argmax(overlaps, 1)
        accepted = best >= high
        if rescue:
            leads = overlaps.equals(ops.reduce_max(overlaps, 0, keepdims=True))
            accepted = accepted | (ops.reduce_max(overlaps * leads.astype(np.float32), 1) > 0)
        return [ops.where(accepted, owners, (best < low).astype(np.int64) - 2)]

    return graph.branch(
        ops.not_empty(overlaps), matched, lambda: [ops.full(graph, [anchors.size()], -1, np.int64)]
    )[0]
