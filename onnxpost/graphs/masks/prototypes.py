"""Masks from prototypes, and the stacking of masks that are drawn one window at a time."""

from collections.abc import Callable

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.frames.preprocess import Placement


def hat_weights(positions: Value, length: Size) -> Value:
    """[..., n] -> [..., n, length]: the bilinear weights that sample a line at these positions."""
    cells = ops.arange(positions.graph, length).astype(np.float32)
    return ops.relu(1 - abs(positions[..., None] - cells))


def stack_masks(
    first: Value, end: Value, size: tuple[Size, Size], draw: Callable[..., Value], *own: Value
) -> Value:
    """Bool [B, M, *size], set only in windows from the pixels `first` to `end` [B, M, 2] (y, x).

    `draw` is given one mask's part of each tensor of `own` [B, M, ...], and gives its bool window.
    A window has one pixel at least, and lies within `size`.
    """
    graph = first.graph
    frame = graph.pack(size)

    def mask(before: Value, after: Value, *items: Value) -> Value:
        return ops.pad(draw(*items), [before], [after], False)

    def masks_of(frame: Value, *rows: Value) -> Value:
        # A Scan of no items does not know the shape of what it would have stacked.
        return graph.branch(
            ops.not_empty(rows[0]),
            lambda: [graph.scan(mask, *rows)],
            lambda: [ops.full(graph, [0, frame[:1], frame[1:]], False, np.bool_)],
        )[0]

    frames = ops.broadcast_to(frame, first.size(), 2)
    return graph.scan(masks_of, frames, first, frame - end, *own)


@scoped("prototype_masks")
def prototype_masks(
    detections: dict[str, Value], prototypes: Value, placement: Placement, static: bool = False
) -> Value:
    """Bool [B, M, H, W] in the frame's pixels, in which the detections' boxes must be too.

    Coefficients [B, K, C] times prototypes [B, C, h, w], which cover the canvas, are sampled
    bilinearly at each pixel's centre. A pixel (x, y) is set if that is above 0, x1 <= x < x2 and
    y1 <= y < y2. M is the largest count, or K in a static graph.
    """
    graph, spans = prototypes.graph, (placement.y, placement.x)
    coefficients, cells = detections["coefficients"], (prototypes.size(2), prototypes.size(3))
    boxes = detections["boxes"]
    if not static:
        most = ops.reduce_max(detections["count"], 0).astype(np.int64)
        some = ops.maximum(most, 1)  # on WebGPU, the steps before the Scan need a row
        coefficients, boxes = coefficients[:, :some], boxes[:, :some]
    logits = coefficients @ prototypes.astype(np.float32).reshape(0, 0, -1)
    logits = logits.reshape(0, 0, *cells)
    pixels = [ops.arange(graph, span.frame).astype(np.float32) for span in spans]

    def positions(axis: int) -> Value:
        """Where the centres of the frame's pixels lie among the prototypes' cells."""
        sizes = (*spans[axis], placement.canvas[axis], cells[axis])
        frame, on_canvas, start, canvas, length = (_float(prototypes, each) for each in sizes)
        share = ((pixels[axis] + 0.5) * (on_canvas / frame) + start) / canvas
        return ops.clip(share * length - 0.5, 0, length - 1)

    if not static:
        return _windows(logits, boxes, positions(0), positions(1), most)
    down, across = (hat_weights(positions(axis), cells[axis]) for axis in (0, 1))
    rows, columns = (
        (pixels[axis] >= boxes[..., [1 - axis]]) & (pixels[axis] < boxes[..., [3 - axis]])
        for axis in (0, 1)
    )
    return (down @ (logits @ across.transpose()) > 0) & rows[..., None] & columns[:, :, None]


def _windows(logits: Value, boxes: Value, ys: Value, xs: Value, most: Value) -> Value:
    """Samples `logits` [B, M, h, w] at rows `ys` [H] and columns `xs` [W], only inside the boxes.

    It gives the first `most` masks. Whatever can be is computed for all masks at once, since each
    node of `draw` runs for each mask.
    """
    graph, size = logits.graph, (ys.size(), xs.size())
    frame = graph.pack(size).astype(np.float32)
    low, high = (ops.clip(ops.ceil(boxes[..., yx]), 0, frame) for yx in ([1, 0], [3, 2]))
    thresholds = ops.where(ops.reduce_min(high - low, 2) > 0, 0, np.inf)
    first = ops.minimum(low, frame - 1)
    first, end = first.astype(np.int64), ops.maximum(high, first + 1).astype(np.int64)

    def cell_at(pixel: Value) -> Value:
        return ops.concat([ys[pixel[..., :1]], xs[pixel[..., 1:]]], 2)

    first_cell, end_cell = ops.floor(cell_at(first)), ops.ceil(cell_at(end - 1)) + 1
    cells = end_cell - first_cell

    def along(axis: int, at: Value) -> list[Value]:
        """The arguments of `weights` for each mask."""
        own = slice(axis, axis + 1)
        return [at - first_cell[..., own], first[..., own], end[..., own], cells[..., axis]]

    def weights(at: Value, first: Value, end: Value, cells: Value) -> Value:
        steps = graph.op("Range", cells.like(0), cells, cells.like(1), shape=(None,))
        return ops.relu(1 - abs(at[first:end][:, None] - steps))

    def draw(logits: Value, start: Value, stop: Value, threshold: Value, *axes: Value) -> Value:
        window = graph.op("Slice", logits, start, stop, shape=(None, None))
        across = graph.op("Gemm", window, weights(*axes[4:]), transB=1, shape=(None, None))
        return weights(*axes[:4]) @ across > threshold

    own = logits, first_cell.astype(np.int64), end_cell.astype(np.int64), thresholds
    first, end, *items = (x[:, :most] for x in (first, end, *own, *along(0, ys), *along(1, xs)))
    return stack_masks(first, end, size, draw, *items)


def _float(beside: Value, size: Size) -> Value:
    return size.astype(np.float32) if isinstance(size, Value) else beside.graph.constant([size])
