"""From the maps of a region proposal network to the proposals."""

from collections.abc import Sequence

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry.boxes import decode_boxes
from onnxpost.reference.geometry.iou import iou
from onnxpost.reference.two_stage.anchors import make_anchors
from onnxpost.spec.style import STYLES, Style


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
