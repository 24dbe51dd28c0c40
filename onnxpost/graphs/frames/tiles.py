"""Sliced inference: where the tiles of a frame lie, and merging what was found in them."""

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph, scoped
from onnxpost.graphs.core.value import Size, Value, quotient
from onnxpost.graphs.detections import Detections, pad, suppress
from onnxpost.graphs.geometry.iou import extents, overlap, sides
from onnxpost.graphs.geometry.rotated import with_angles
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams
from onnxpost.spec.conventions import FARTHEST
from onnxpost.spec.options import Options
from onnxpost.spec.tiles import EDGE_MARGIN, SAME_OBJECT_IOU, tile_step

# Times these, every coordinate of a box grows outwards, so that Min intersects and Max unites.
_OUTWARDS = [-1, -1, 1, 1]


def tile_windows(graph: Graph, size: tuple[Size, Size], options: Options) -> Value:
    """Int64 corners [T, 4]: the whole frame, and then its tiles row by row if it has several.

    The last tile of a row or a column is moved back to end at the frame's edge.
    """
    assert options.tile is not None
    step, starts = tile_step(options), []
    for length in size:
        last = ops.maximum(graph.pack([length]) - options.tile, 0)
        starts.append(
            ops.minimum(ops.arange(graph, quotient(last + step - 1, step) + 1) * step, last)
        )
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
    places = ops.nonzero(found["scores"] > 0)
    rows = {
        name: each.reshape(-1, *(each.size(n) for n in range(2, each.rank)))[places]
        for name, each in found.items()
    }
    tiles, labels = quotient(places, most), rows.pop("labels").astype(np.int64)
    origins = windows[tiles][:, :2]
    boxes = with_angles(rows.pop("boxes") + ops.concat([origins] * 2, 1), rows)
    boxes, scores = _join_fragments(boxes, rows.pop("scores"), labels, tiles, windows, params)
    numbers = ops.arange(graph, scores.size())
    kept = suppress(
        Candidates(boxes, numbers * classes + labels, scores, classes).where(scores > 0), params
    )
    if (keypoints := rows.get("keypoints")) is not None:
        shift = ops.pad(origins, [0, 0], [0, keypoints.size(2) - 2])
        rows["keypoints"] = (keypoints + shift[:, None]).shaped(*keypoints.shape)
    extras = {name: ops.pad_rows(values[kept.rows], most) for name, values in rows.items()}
    return {name: value[None] for name, value in (pad(kept, most, numbers) | extras).items()}


@scoped("fragments")
def _join_fragments(
    boxes: Value, scores: Value, labels: Value, tiles: Value, windows: Value, params: NmsParams
) -> list[Value]:
    """The boxes and scores without the fragments that a whole box or a better fragment explains.

    Those get the score 0. A fragment that stays grows to cover the other fragments of its object.
    """
    graph, margin = boxes.graph, EDGE_MARGIN * (params.options.tile or 0)
    hulls, limits = _upright_hulls(boxes) * _OUTWARDS, windows * _OUTWARDS
    at_inner_edge = (hulls > limits[tiles] - margin) & (limits < limits[:1])[tiles]
    is_cut = _any(at_inner_edge)
    hulls = ops.minimum(hulls, limits[tiles])

    def one_tile(tile: Value, boxes: Value, remaining: Value) -> list[Value]:
        own = ops.nonzero(is_cut & tiles.equals(tile))
        # Only the boxes that reach into this tile are compared, so the cost is linear in tiles.
        near = ops.nonzero(~_any(hulls + limits[tile][[2, 3, 0, 1]] < 0))
        mine, theirs, cut = hulls[own][:, None], hulls[near], is_cut[near]
        # A whole box must explain all of a fragment. Two fragments agree where both tiles see.
        seen = ops.minimum(mine, ops.where(cut[:, None], limits[tiles[near]], FARTHEST))
        pair = (
            sides(extents(x * _OUTWARDS, False)) for x in (seen, ops.minimum(theirs, limits[tile]))
        )
        same = (overlap(*pair).squeeze(2) > SAME_OBJECT_IOU) & ~tiles[near].equals(tile)
        same = same & labels[own][:, None].equals(labels[near])
        score, other = scores[own][:, None], scores[near]
        better = ~cut | (other > score) | (other.equals(score) & (near < own[:, None]))
        remaining = ops.put_along(remaining, own, ops.where(_any(same & better), 0, scores[own]))
        if boxes.shape[1] == 4:  # rotated boxes have no union
            parts = ops.concat([mine, ops.where(same[..., None], theirs, mine)], 1)
            united = ops.reduce_max(parts, 1) * _OUTWARDS
            boxes = graph.op("ScatterND", boxes, own[:, None], united)
        return [boxes, remaining]

    def if_any_is_cut(tile: Value, *state: Value) -> list[Value]:
        wanted = ops.not_empty(ops.nonzero(is_cut & tiles.equals(tile)))
        return graph.branch(wanted, lambda: one_tile(tile, *state), lambda: state)

    return graph.loop(if_any_is_cut, [boxes, scores], windows.size())


def _upright_hulls(boxes: Value) -> Value:
    """The corners [n, 4] of the upright boxes around boxes [n, 4 or 5]."""
    if boxes.shape[1] == 4:
        return boxes
    start, end, angle = ops.split(boxes, [2, 2, 1])
    centres, halves = (start + end) / 2, (end - start) / 2
    cos, sin = (abs(boxes.graph.op(name, angle)) for name in ("Cos", "Sin"))
    reach = halves * cos + halves[:, [1, 0]] * sin
    return ops.concat([centres - reach, centres + reach], 1)


def _any(conditions: Value) -> Value:
    """Along the last axis."""
    return ops.reduce_sum(conditions.astype(np.float32), -1) > 0
