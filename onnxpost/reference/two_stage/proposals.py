"""The region proposal network: its anchors, their matching to boxes, and its proposals."""

from collections.abc import Sequence

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry import decode_boxes, iou
from onnxpost.spec.style import STYLES, AnchorStyle, Style


def make_anchors(
    maps: Sequence[Array],
    strides: Sequence[float],
    size: tuple[int, int],
    style: AnchorStyle | None = None,
) -> Array:
    """Corner anchors [N, 4] for maps [B, C, h, w]: by level, then by row, column and shape.

    >>> maps = [np.zeros((1, 8, n, n)) for n in (16, 8, 4, 2, 1)]
    >>> reference.make_anchors(maps, [4, 8, 16, 32, 64], (64, 64))[1].tolist()
    [-16.0, -16.0, 16.0, 16.0]
    """
    style, levels = style or AnchorStyle(), []
    for grid, stride, sizes in zip(maps, strides, style.sizes, strict=True):
        rows, columns = grid.shape[2:]
        down, across = size[0] // rows, size[1] // columns
        steps = (across, down) if style.step == "quotient" else (stride, stride)
        y, x = np.mgrid[:rows, :columns] + style.offset
        centres = np.stack([x, y, x, y], -1) * np.tile(steps, 2)
        roots = np.sqrt(np.array(style.ratios, np.float32))[:, None]
        sides = np.array(sizes, np.float32)
        half_widths, half_heights = 1 / roots * sides / 2, roots * sides / 2
        shapes = np.stack([-half_widths, -half_heights, half_widths, half_heights], -1)
        shapes = (shapes if style.outermost == "ratios" else shapes.swapaxes(0, 1)).reshape(-1, 4)
        shapes = shapes.round() if style.rounded else shapes
        levels.append((centres.reshape(-1, 1, 4).astype(np.float32) + shapes).reshape(-1, 4))
    return np.concatenate(levels)


def match_anchors(
    anchors: Array, boxes: Array, low: float = 0.3, high: float = 0.7, rescue: bool = True
) -> Array:
    """For each anchor, the box that it overlaps most; -1 below `low`, and -2 below `high`.

    >>> anchors = np.float32([[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]])
    >>> reference.match_anchors(anchors, anchors[:1]).tolist()
    [0, -2, -1]
    """
    overlaps, matches = iou(anchors, boxes), np.full(len(anchors), -1)
    column_best = overlaps.max(0, initial=0)
    for index, row in enumerate(overlaps if len(boxes) else ()):
        leads = rescue and ((row == column_best) & (row > 0)).any()
        if leads or row.max() >= high:
            matches[index] = row.argmax()
        elif row.max() >= low:
            matches[index] = -2
    return matches


def rpn_proposals(
    objectness: Sequence[Array],
    deltas: Sequence[Array],
    strides: Sequence[float],
    size: tuple[int, int],
    style: Style = STYLES["torchvision"],
    bounds: Array | None = None,
) -> dict[str, Array]:
    """`boxes` [B, P, 4], best first and 0 past `count` [B], from each level's maps.

    The arguments are those of `graphs.rpn_proposals`, as arrays.

    >>> logits = [np.ones((1, 3, n, n), np.float32) for n in (16, 8, 4, 2, 1)]
    >>> deltas = [np.zeros((1, 12, n, n), np.float32) for n in (16, 8, 4, 2, 1)]
    >>> reference.rpn_proposals(logits, deltas, [4, 8, 16, 32, 64], (64, 64))["boxes"][0, 0]
    array([ 0.,  0., 23., 11.], dtype=float32)
    """
    bounds = whole_input(size) if bounds is None else bounds
    rules, batch = style.proposals, len(deltas[0])
    result, count = np.zeros((batch, rules.count, 4), np.float32), np.zeros(batch, np.int32)
    for image in range(batch):
        boxes, levels = rank(objectness, deltas, image, strides, size, style, bounds)
        alive = has_sides(boxes, rules.min_side)
        for index, box in enumerate(boxes):
            if alive[index] and count[image] < rules.count:
                result[image, count[image]] = box
                count[image] += 1
                alive &= (levels != levels[index]) | (iou(box[None], boxes)[0] <= rules.iou)
    return {"boxes": result, "count": count}


@np.errstate(all="ignore")
def rank(
    objectness: Sequence[Array],
    deltas: Sequence[Array],
    image: int,
    strides: Sequence[float],
    size: tuple[int, int],
    style: Style,
    bounds: Array,
) -> tuple[Array, Array]:
    """The boxes of one image that reach suppression, best first, and the level of each."""
    rules, parts, first = style.proposals, [], 0
    all_anchors = make_anchors(deltas, strides, size, style.anchors)
    for level, maps in enumerate(zip(objectness, deltas, strict=True)):
        logits, moves = (each[image].astype(np.float32).transpose(1, 2, 0) for each in maps)
        if 4 * logits.shape[2] != moves.shape[2]:
            assert rules.background is not None, "two channels an anchor need a background"
            halves, pairs = np.split(logits, 2, 2), [logits[..., ::2], logits[..., 1::2]]
            orders = {"first-half": halves, "second-half": halves[::-1], "even": pairs}
            background, foreground = orders.get(rules.background, pairs[::-1])
            logits = foreground - background
        logits = np.where(np.isfinite(logits), logits, -np.inf).ravel()
        best = np.argsort(-logits, kind="stable")[: rules.top_k]
        best = best[logits[best] > np.float32(np.log(rules.score / (1 - rules.score)))]
        boxes = refine(all_anchors[first + best], moves.reshape(-1, 4)[best], rules.weights, bounds)
        parts.append((boxes, logits[best], np.full(len(best), level)))
        first += len(logits)
    boxes, logits, levels = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(-logits, kind="stable")
    return boxes[order], levels[order]


@np.errstate(all="ignore")
def refine(boxes: Array, deltas: Array, weights: Sequence[float], bounds: Array) -> Array:
    """Boxes moved by deltas and clipped to `bounds`; empty where anything is not finite."""
    moved = decode_boxes(deltas, boxes, weights)
    finite = (np.isfinite(moved) & np.isfinite(deltas)).all(-1, keepdims=True)
    return np.where(finite, moved.clip(np.tile(bounds[:2], 2), np.tile(bounds[2:], 2)), 0)


def whole_input(size: tuple[int, int]) -> Array:
    """The bounds x1, y1, x2, y2 of an input of (height, width)."""
    return np.array([0, 0, *size[::-1]], np.float32)


@np.errstate(all="ignore")
def has_sides(boxes: Array, least: float = 0) -> Array:
    """For boxes [..., 4], whether both sides are finite, above 0 and at least `least`."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return (np.isfinite(sides) & (sides > 0) & (sides >= least)).all(-1)
