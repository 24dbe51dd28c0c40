"""Sliced inference: where the tiles of a frame lie, and merging what was found in them."""

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph, scoped
from onnxpost.graphs.core.value import Size, Value, quotient
from onnxpost.graphs.detections import Detections, pad, suppress
from onnxpost.graphs.geometry import overlap, sides, with_angles
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams
from onnxpost.spec import tiles as tiling
from onnxpost.spec.conventions import FARTHEST
from onnxpost.spec.options import Options

# Times these, every coordinate of a box grows outwards, so that Min intersects and Max unites.
_OUTWARDS = [-1, -1, 1, 1]


def tile_windows(graph: Graph, size: tuple[Size, Size], options: Options) -> Value:
    """Int64 corners [T, 4]: the whole frame, and then its tiles row by row if it has several.

    The last tile of a row or a column is moved back to end at the frame's edge.
    """
    assert options.tile is not None
    step, starts = tiling.tile_step(options), []
    for length in size:
        last = ops.maximum(graph.pack([length]) - options.tile, 0)
        regular = ops.arange(graph, quotient(last + step - 1, step) + 1) * step
        starts.append(ops.minimum(regular, last))
    ys, xs = starts
    corners = (ys[:, None, None] * [0, 1, 0, 1] + xs[:, None] * [1, 0, 1, 0]).reshape(-1, 4)
    whole = graph.pack([0, 0, size[1], size[0]])[None]
    tiles = ops.minimum(corners + np.array([0, 0, 1, 1]) * options.tile, whole[:, [2, 3, 2, 3]])
    count = graph.pack([tiles.size()])
    return ops.concat([whole, tiles])[: count + (count > 1).astype(np.int64)]


@scoped("merge")
def merge_tiles(windows: Value, found: Detections, params: NmsParams, classes: int) -> Detections:
    """One frame's padded detections, from those [T, K, ...] of each window, in its own pixels."""
    graph, most, windows = windows.graph, params.options.max_det, windows.astype(np.float32)
    # The first row always counts, if only with the score 0: WebGPU cannot reduce an empty tensor.
    scores = found["scores"].reshape(-1)
    places = ops.nonzero((scores > 0) | ops.arange(graph, scores.size()).equals(0))
    rows = {
        name: each.reshape(-1, *(each.size(n) for n in range(2, each.rank)))[places]
        for name, each in found.items()
    }
    tiles, labels = quotient(places, most), rows.pop("labels").astype(np.int64)
    origins = windows[tiles][:, :2]
    boxes = with_angles(rows.pop("boxes") + ops.concat([origins] * 2, 1), rows)
    boxes, scores = _join_fragments(boxes, rows.pop("scores"), labels, tiles, windows, params)
    numbers = ops.arange(graph, scores.size())
    candidates = Candidates(boxes, numbers * classes + labels, scores, classes)
    kept = suppress(candidates.where(scores > 0), params)
    if (keypoints := rows.get("keypoints")) is not None:
        shift = ops.pad(origins, [0, 0], [0, keypoints.size(2) - 2])
        rows["keypoints"] = (keypoints + shift[:, None]).shaped(*keypoints.shape)
    extras = {name: ops.pad_rows(values[kept.rows], most) for name, values in rows.items()}
    return {name: value[None] for name, value in (pad(kept, most, numbers) | extras).items()}


@scoped("join")
def _join_fragments(
    boxes: Value, scores: Value, labels: Value, tiles: Value, windows: Value, params: NmsParams
) -> list[Value]:
    """The boxes and scores, with the score 0 for each box that shows only a part of an object.

    Of the fragments of one object, the best may stay, and grows to cover the others.
    """
    graph, margin = boxes.graph, tiling.EDGE_MARGIN * (params.options.tile or 0)
    hulls, limits = _upright_hulls(boxes) * _OUTWARDS, windows * _OUTWARDS
    is_cut = ops.any((hulls > limits[tiles] - margin) & (limits < limits[:1])[tiles], -1)
    hulls = ops.minimum(hulls, limits[tiles])
    longest = ops.reduce_max(windows[:1], 1) * tiling.large_side(params.options)
    is_large = ops.any(hulls[:, 2:] + hulls[:, :2] > longest, -1)
    # Larger for a better box, and equal for no two, so that Max also finds the best fragment.
    best_first = ops.stable_top_k(scores, scores.size())[1]
    ranks = ops.put_along(scores, best_first, -ops.arange(graph, scores.size()).astype(np.float32))

    def one_tile(tile: Value, own: Value, groups: Value, remaining: Value) -> list[Value]:
        # Only the boxes that reach into this tile are compared, so the cost is linear in tiles.
        is_outside = ops.any(hulls + limits[tile][[2, 3, 0, 1]] < 0, -1)
        near = ops.nonzero(~is_outside | tiles.equals(tile))
        mine, theirs, cut = hulls[own][:, None], hulls[near], is_cut[near]
        # A whole box must explain all of a fragment. Two fragments agree where both tiles see.
        seen = ops.minimum(mine, ops.where(cut[:, None], limits[tiles[near]], FARTHEST))
        pair = sides(seen * _OUTWARDS), sides(ops.minimum(theirs, limits[tile]) * _OUTWARDS)
        same = (overlap(*pair).squeeze(2) > tiling.SAME_OBJECT_IOU) & ~tiles[near].equals(tile)
        same = same & labels[own][:, None].equals(labels[near]) & is_cut[own][:, None]
        covered = _area(ops.minimum(mine, theirs)) > _area(mine) * tiling.PART_COVER
        covered = covered & (scores[near] > scores[own][:, None] * tiling.PART_SCORE)
        is_part = ops.any((same & ~cut) | (covered & (is_large & tiles.equals(0))[near]), -1)
        is_part = is_part | (is_cut[own] & is_large[own] & ~ops.any(same, -1))
        linked = ops.where((same & cut)[..., None], groups[near], groups[own][:, None])
        united = ops.maximum(ops.reduce_max(linked, 1), groups[own])
        return [
            graph.op("ScatterND", groups, own[:, None], united),
            ops.put_along(remaining, own, ops.where(is_part, 0, scores[own])),
        ]

    def if_any_is_in_doubt(tile: Value, *state: Value) -> list[Value]:
        own = ops.nonzero((is_cut | is_large) & tiles.equals(tile) & (tile > 0))
        return graph.branch(ops.not_empty(own), lambda: one_tile(tile, own, *state), lambda: state)

    def all_tiles(_: Value, groups: Value, remaining: Value) -> list[Value]:
        """Each pass takes a group's hull and best rank at least one tile further."""
        grown, remaining = graph.loop(if_any_is_in_doubt, [groups, remaining], windows.size())
        return [ops.any((grown > groups).reshape(1, -1), -1), grown, remaining]

    first = [ops.concat([hulls, ranks[:, None]], 1), scores]
    groups, remaining = graph.loop(all_tiles, first, scores.size(), graph.constant(True, np.bool_))
    if boxes.shape[1] == 4:  # rotated boxes have no union
        boxes = ops.where(is_cut[:, None], groups[:, :4] * _OUTWARDS, boxes)
    return [boxes, ops.where(groups[:, 4] > ranks, 0, remaining)]


def _area(hulls: Value) -> Value:
    lengths = ops.relu(hulls[..., 2:] + hulls[..., :2])
    return lengths[..., 0] * lengths[..., 1]


def _upright_hulls(boxes: Value) -> Value:
    """The corners [n, 4] of the upright boxes around boxes [n, 4 or 5]."""
    if boxes.shape[1] == 4:
        return boxes
    start, end, angle = ops.split(boxes, [2, 2, 1])
    centres, halves = (start + end) / 2, (end - start) / 2
    cos, sin = (abs(boxes.graph.op(name, angle)) for name in ("Cos", "Sin"))
    reach = halves * cos + halves[:, [1, 0]] * sin
    return ops.concat([centres - reach, centres + reach], 1)
