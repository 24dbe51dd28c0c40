"""Sliced inference: where the tiles of a frame lie, and the fragments that their edges make."""

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry import iou
from onnxpost.spec import tiles as tiling
from onnxpost.spec.options import Options


def tile_windows(size: tuple[int, int], options: Options) -> Array:
    """Corners [T, 4]: the whole frame, and then its tiles row by row if it has several."""
    (height, width), side = size, options.tile or 0
    step = tiling.tile_step(options)
    ys, xs = ([*range(0, length - side, step), max(length - side, 0)] for length in size)
    tiles = [(x, y, min(x + side, width), min(y + side, height)) for y in ys for x in xs]
    return np.array([(0, 0, width, height), *(tiles if len(tiles) > 1 else [])])


def join_fragments(
    boxes: Array, scores: Array, labels: Array, tiles: Array, windows: Array, options: Options
) -> tuple[Array, Array]:
    """Boxes [n, 4 or 5] in the frame and their scores, after fragments are dealt with.

    `tiles` [n] says in which of `windows` each box was found. A fragment is a box at an inner edge
    of its tile. Of the fragments of one object only the best keeps its score, and if it is upright
    it grows to cover them all. A box that is only a part of an object gets the score 0 too.
    """
    hulls, cut, matches = _fragments(boxes, labels, tiles, windows, options)
    longest = np.float32(tiling.large_side(options)) * np.float32(windows[0].max())
    large = (hulls[:, 2:] - hulls[:, :2]).max(1) > longest
    joined, remaining, groups = boxes.copy(), scores.copy(), np.arange(len(boxes))
    for row in np.flatnonzero((cut | large) & (tiles > 0)).tolist():
        wholes = hulls[(tiles == 0) & large & (scores > tiling.PART_SCORE * scores[row])]
        if (_area(_within(wholes, hulls[row])) > tiling.PART_COVER * _area(hulls[row])).any():
            remaining[row] = 0
    for row, same in matches.items():
        if not cut[same].all() or (large[row] and not len(same)):
            remaining[row] = 0
        groups[np.isin(groups, groups[same[cut[same]]])] = groups[row]
    for group in np.unique(groups[cut]):
        rows = np.flatnonzero(groups == group)
        best = rows[scores[rows].argmax()]
        remaining[rows[rows != best]] = 0
        if boxes.shape[1] == 4:
            joined[best] = *hulls[rows, :2].min(0), *hulls[rows, 2:].max(0)
    return joined, remaining


def join_pairs(
    boxes: Array, scores: Array, labels: Array, tiles: Array, windows: Array, options: Options
) -> tuple[Array, Array]:
    """`join_fragments` in recipes of version 1: a fragment meets only those that it overlaps."""
    hulls, cut, matches = _fragments(boxes, labels, tiles, windows, options)
    joined, remaining = boxes.copy(), scores.copy()
    for row, same in matches.items():
        if any(not cut[other] or (scores[other], row) > (scores[row], other) for other in same):
            remaining[row] = 0
        elif boxes.shape[1] == 4:
            joined[row] = *hulls[[row, *same], :2].min(0), *hulls[[row, *same], 2:].max(0)
    return joined, remaining


def _fragments(
    boxes: Array, labels: Array, tiles: Array, windows: Array, options: Options
) -> tuple[Array, Array, dict[int, Array]]:
    """Upright boxes within their tiles, which are fragments, and the rows of each one's object."""
    own, margin = windows[tiles].astype(np.float32), tiling.EDGE_MARGIN * (options.tile or 0)
    hulls = _within(_upright_hulls(boxes), own)
    at_edge = np.c_[hulls[:, :2] < own[:, :2] + margin, hulls[:, 2:] > own[:, 2:] - margin]
    cut, matches = (at_edge & (own != windows[0])).any(1), {}
    for row in np.flatnonzero(cut).tolist():
        others = np.flatnonzero((labels == labels[row]) & (tiles != tiles[row]))
        mine = np.where(cut[others, None], _within(hulls[row], own[others]), hulls[row])
        theirs = _within(hulls[others], own[row])
        matches[row] = others[iou(mine[:, None], theirs[:, None])[:, 0, 0] > tiling.SAME_OBJECT_IOU]
    return hulls, cut, matches


def _area(boxes: Array) -> Array:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)


def _upright_hulls(boxes: Array) -> Array:
    """The corners [n, 4] of the upright boxes around boxes [n, 4 or 5]."""
    if boxes.shape[1] == 4:
        return boxes
    width, height = (boxes[:, 2:4] - boxes[:, :2]).T
    cos, sin = abs(np.cos(boxes[:, 4])), abs(np.sin(boxes[:, 4]))
    reach = np.c_[width * cos + height * sin, width * sin + height * cos] / 2
    centres = (boxes[:, :2] + boxes[:, 2:4]) / 2
    return np.c_[centres - reach, centres + reach]


def _within(boxes: Array, windows: Array) -> Array:
    starts = np.maximum(boxes[..., :2], windows[..., :2])
    return np.concatenate([starts, np.minimum(boxes[..., 2:], windows[..., 2:])], -1)
