"""The region proposal network: its anchors, their matching to boxes, and its proposals."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph, scoped
from onnxpost.graphs.core.value import Size, Value, quotient, remainder
from onnxpost.graphs.geometry import decode_boxes, iou
from onnxpost.graphs.suppression.hard import native_nms
from onnxpost.spec.style import STYLES, AnchorStyle, ProposalStyle, Style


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


def rpn_proposals(
    objectness: Sequence[Value],
    deltas: Sequence[Value],
    strides: Sequence[float],
    size: tuple[Size, Size],
    style: Style = STYLES["torchvision"],
    bounds: Value | None = None,
) -> dict[str, Value]:
    """The RPN's proposals: `boxes` [B, P, 4], best first and 0 past `count` [B].

    Each level has logits [B, A or 2A, h, w], deltas [B, 4A, h, w] and a stride. Its best `top_k`
    anchors are decoded, clipped and suppressed among themselves. The best P of all levels remain.
    Boxes are clipped to `bounds` (x1, y1, x2, y2), or else to the input's (height, width) `size`.

    >>> graph, sides = Graph(), (16, 8, 4, 2, 1)
    >>> logits = [graph.input(f"logits{n}", [1, 3, n, n]) for n in sides]
    >>> deltas = [graph.input(f"deltas{n}", [1, 12, n, n]) for n in sides]
    >>> graphs.rpn_proposals(logits, deltas, [4, 8, 16, 32, 64], (64, 64))["boxes"].shape
    (1, 1000, 4)
    """
    graph = objectness[0].graph
    check_levels(len(objectness), strides, style.anchors)
    most, bounds = style.proposals.count, whole_input(graph, size) if bounds is None else bounds

    def one_image(image: Size) -> dict[str, Value]:
        kept = [
            _suppress(boxes[image], logits[image], passing[image], style.proposals)
            for boxes, logits, passing in levels
        ]
        boxes, logits = (ops.concat(parts) for parts in zip(*kept, strict=True))
        # TopK needs an entry. This one comes last, and is cut off again.
        best = ops.stable_top_k(ops.concat([logits, [-math.inf]]), most + 1)[1][:-1]
        count = graph.pack([best.size()]).astype(np.int32).squeeze(0)
        return {"boxes": ops.pad_rows(boxes[best], most), "count": count}

    with graph.scope("proposals"):
        # Outside the Loop: onnxruntime 1.20 aborts if only a Loop reads two Convs.
        levels = [
            _best_anchors(objectness[level], deltas[level], level, stride, size, style, bounds)
            for level, stride in enumerate(strides)
        ]
        return ops.for_each_image(graph, objectness[0].size(0), one_image)


@scoped("best_anchors")
def _best_anchors(
    objectness: Value,
    deltas: Value,
    level: int,
    stride: float,
    size: tuple[Size, Size],
    style: Style,
    bounds: Value,
) -> tuple[Value, Value, Value]:
    """One level's `top_k`, best first: boxes [B, k, 4], logits [B, k], and which of them pass."""
    rules, shapes = style.proposals, len(style.anchors.sizes[level]) * len(style.anchors.ratios)
    if deltas.shape[1] != 4 * shapes or objectness.shape[1] not in (shapes, 2 * shapes):
        raise OnnxpostError(f"{objectness} and {deltas} are not for {shapes} anchors a cell")
    logits = _foreground(objectness.astype(np.float32), shapes, rules)
    logits = logits.reshape(0, shapes, -1).transpose(0, 2, 1).reshape(0, -1)
    logits = ops.where(abs(logits) < math.inf, logits, -math.inf)  # NaN would upset TopK
    logits, chosen = ops.top_k(logits, rules.top_k)

    channels = remainder(chosen, shapes)[..., None] * 4 + np.arange(4)
    places = channels * (deltas.size(2) * deltas.size(3)) + quotient(chosen, shapes)[..., None]
    moves = ops.take_along(deltas.reshape(0, -1), places.reshape(0, -1), 1).reshape(0, -1, 4)
    anchors = anchors_at(chosen, deltas, level, stride, size, style.anchors)
    boxes, usable = refine(anchors, moves.astype(np.float32), rules.weights, bounds, rules.min_side)
    floor = math.log(rules.score / (1 - rules.score)) if rules.score else -math.inf
    return boxes, logits, usable & (logits > floor)


@scoped("suppress")
def _suppress(
    boxes: Value, logits: Value, passing: Value, rules: ProposalStyle
) -> tuple[Value, Value]:
    """The boxes [n, 4] and logits [n] that one level of one image keeps."""
    ranks = ops.nonzero(passing)
    order = (rules.top_k - ranks).astype(np.float32)  # scores above 0, which logits need not be
    kept = native_nms(boxes[ranks], order[None], rules.count, boxes.graph.constant(rules.iou))
    # The operator may list them in any order, so they are put back in that of their ranks.
    is_kept = ops.put_along(order * 0, kept[:, 2], order[kept[:, 2]])
    ranks = ranks[ops.nonzero(is_kept)]
    return boxes[ranks], logits[ranks]


def _foreground(logits: Value, shapes: int, rules: ProposalStyle) -> Value:
    """[B, A or 2A, h, w] -> [B, A, h, w]. A softmax of two is the sigmoid of their difference."""
    if logits.shape[1] == shapes:
        return logits
    if rules.background is None:
        raise OnnxpostError(
            "the objectness has two channels for each anchor, and shape cannot tell their order: "
            "in a style's [proposals], set background to first-half, second-half, even or odd"
        )
    first, second = logits[:, ::2], logits[:, 1::2]
    if rules.background.endswith("half"):
        first, second = ops.split(logits, [shapes, shapes], 1)
    return second - first if rules.background in ("first-half", "even") else first - second


@scoped("refine")
def refine(
    boxes: Value, deltas: Value, weights: Sequence[float], bounds: Value, min_side: float
) -> tuple[Value, Value]:
    """Boxes [..., 4] moved by deltas and clipped, and which are finite and large enough."""
    moved = decode_boxes(deltas, boxes, weights)
    clipped = ops.clip(moved, bounds[[0, 1, 0, 1]], bounds[[2, 3, 2, 3]])
    # Clamping and clipping would hide an infinity; adding 0 times it gives NaN.
    return clipped, has_sides(clipped + (moved + deltas) * 0, min_side)


def whole_input(graph: Graph, size: tuple[Size, Size]) -> Value:
    """The bounds x1, y1, x2, y2 of an input of (height, width)."""
    return graph.pack([0, 0, size[1], size[0]]).astype(np.float32)


def has_sides(boxes: Value, least: float = 0) -> Value:
    """For boxes [..., 4], whether both sides are finite, above 0 and at least `least`."""
    start, end = ops.split(boxes, [2, 2])
    sides = end - start
    enough = (sides >= least if least else sides > 0) & (sides < math.inf)
    return enough[..., 0] & enough[..., 1]
