"""Instance masks: made from prototypes, or pasted from the small masks of Mask R-CNN."""

from collections.abc import Sequence

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.frames.preprocess import Placement
from onnxpost.spec.style import MaskStyle, Paste


def hat_weights(positions: Value, length: Size) -> Value:
    """[..., n] -> [..., n, length]: the bilinear weights that sample a line at these positions."""
    cells = ops.arange(positions.graph, length).astype(np.float32)
    return ops.relu(1 - abs(positions[..., None] - cells))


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
    coefficients, boxes = detections["coefficients"], detections["boxes"]
    cells = prototypes.size(2), prototypes.size(3)
    if not static:
        coefficients, boxes = _in_use(detections["count"], coefficients, boxes)
    logits = coefficients @ prototypes.astype(np.float32).reshape(0, 0, -1)
    logits = logits.reshape(0, 0, *cells)
    pixels = [ops.arange(graph, span.frame).astype(np.float32) for span in spans]

    def positions(axis: int) -> Value:
        """Where the centres of the frame's pixels lie among the prototypes' cells."""
        sizes = (graph.pack([n]) for n in (*spans[axis], placement.canvas[axis], cells[axis]))
        frame, on_canvas, start, canvas, length = (n.astype(np.float32) for n in sizes)
        share = ((pixels[axis] + 0.5) * (on_canvas / frame) + start) / canvas
        return ops.clip(share * length - 0.5, 0, length - 1)

    if not static:
        sides = ops.ceil(boxes[..., [1, 0]]), ops.ceil(boxes[..., [3, 2]])
        return _in_windows(logits, 0, *sides, [positions(0), positions(1)], detections["count"])
    down, across = (hat_weights(positions(axis), cells[axis]) for axis in (0, 1))
    rows = (pixels[0] >= boxes[..., [1]]) & (pixels[0] < boxes[..., [3]])
    columns = (pixels[1] >= boxes[..., [0]]) & (pixels[1] < boxes[..., [2]])
    # On WebGPU, an And of all pixels with a row or a column gives wrong ones.
    strips = (logits @ across.transpose()) * columns.astype(np.float32)[:, :, None]
    return down @ strips > ops.where(rows, 0, np.inf)[..., None]


@scoped("class_masks")
def class_masks(logits: Value, labels: Value) -> Value:
    """Each region's mask for its own class, as probabilities [R, h, w].

    `logits` is [R, K, h, w], or [R, 1, h, w] if the classes share a mask. `labels` is [R].

    >>> graph = Graph()
    >>> logits, labels = graph.input("logits", [5, 81, 28, 28]), graph.input("labels", [5], "int64")
    >>> graphs.class_masks(logits, labels).shape
    (5, 28, 28)
    """
    if logits.shape[1] == 1:
        return ops.sigmoid(logits.squeeze(1))
    own = ops.arange(logits.graph, labels.size()) * logits.size(1) + labels.astype(np.int64)
    return ops.sigmoid(logits.reshape(-1, logits.size(2), logits.size(3))[own])


@scoped("paste_masks")
def paste_masks(
    masks: Value,
    boxes: Value,
    count: Value,
    size: tuple[Size, Size],
    paste: Paste = "torchvision",
    threshold: float = 0.5,
) -> Value:
    """Paste probabilities `masks` [B, K, h, w] into their `boxes` [B, K, 4], which must be finite.

    The result is bool [B, M, *size], where `size` is (height, width) and M is the largest of
    `count` [B]. Masks are sampled bilinearly at pixel centres, with 0 around them. With `paste`
    "torchvision", a box is first snapped to whole pixels, and a pixel is set above `threshold`.
    With "detectron2", it is not snapped, and a pixel is set from `threshold` up.

    >>> graph = Graph()
    >>> masks, boxes = graph.input("masks", [1, 9, 28, 28]), graph.input("boxes", [1, 9, 4])
    >>> graphs.paste_masks(masks, boxes, graph.input("count", [1], "int32"), (480, 640)).dtype
    dtype('bool')
    """
    graph, (masks, boxes) = masks.graph, _in_use(count, masks, boxes)
    cells = graph.pack([masks.size(2), masks.size(3)]).astype(np.float32)
    start, end = boxes[..., [1, 0]], boxes[..., [3, 2]]
    if MaskStyle.parse({"paste": paste}).paste == "torchvision":
        centre, half = (end + start) * 0.5, (end - start) * 0.5 * ((cells + 2) / cells)
        edges = (centre + sign * half for sign in (-1, 1))
        start, end = (edge.astype(np.int64).astype(np.float32) for edge in edges)
        cell = ops.maximum(end - start + 1, 1) / (cells + 2)
        start = start + cell
    else:
        cell = (end - start) / cells
        threshold = float(np.nextafter(np.float32(threshold), -1))
    # Only the pixels within half a cell of the box can be above 0.
    low, high = ops.floor(start - cell * 0.5), ops.ceil(start + cell * (cells + 0.5))
    scale = ops.where(cell > 0, 1 / cell, 0)
    centres = (ops.arange(graph, length).astype(np.float32) + 0.5 for length in size)
    positions = [(x - start[..., [at]]) * scale[..., [at]] - 0.5 for at, x in enumerate(centres)]
    is_real = ops.arange(graph, masks.size(1)) < count.astype(np.int64)[:, None]
    high = ops.where(is_real[..., None] & (cell > 0), high, low)
    return _in_windows(masks, threshold, low, high, positions, count)


def _in_use(count: Value, *padded: Value) -> list[Value]:
    """The rows that any image uses. On WebGPU, the steps before the Scan need one at least."""
    some = ops.maximum(ops.reduce_max(count, 0).astype(np.int64), 1)
    return [x[:, :some] for x in padded]


def _in_windows(
    maps: Value, threshold: float, low: Value, high: Value, positions: Sequence[Value], count: Value
) -> Value:
    """Bool [B, largest count, H, W]: where `maps` [B, M, h, w] are above the threshold.

    Only the pixels from `low` to `high` [B, M, 2] (y, x) are drawn. The rows and the columns of
    pixels sample the maps bilinearly, at the `positions` [..., H] and [..., W]. Whatever can be is
    computed for all masks at once, since each node of `draw` runs for each mask.
    """
    graph, size = maps.graph, maps.graph.pack([each.size(-1) for each in positions])
    frame, cells = (x.astype(np.float32) for x in (size, graph.pack([maps.size(2), maps.size(3)])))
    low, high = ops.clip(low, 0, frame), ops.clip(high, 0, frame)
    thresholds = ops.where(ops.reduce_min(high - low, 2) > 0, threshold, np.inf)
    first = ops.minimum(low, frame - 1)  # a window has one pixel at least
    first, end = first.astype(np.int64), ops.maximum(high, first + 1).astype(np.int64)
    ys, xs = (ops.broadcast_to(x, first.size(0), first.size(1), x.size(-1)) for x in positions)

    def cell_at(pixel: Value) -> Value:
        y, x = ops.take_along(ys, pixel[..., :1], 2), ops.take_along(xs, pixel[..., 1:], 2)
        return ops.clip(ops.concat([y, x], 2), 0, cells - 1)

    first_cell, end_cell = ops.floor(cell_at(first)), ops.ceil(cell_at(end - 1)) + 1

    def along(axis: int, at: Value) -> list[Value]:
        """The arguments of `weights` for each mask."""
        own, lengths = slice(axis, axis + 1), end_cell - first_cell
        return [at - first_cell[..., own], first[..., own], end[..., own], lengths[..., axis]]

    def weights(at: Value, first: Value, end: Value, cells: Value) -> Value:
        steps = graph.op("Range", cells.like(0), cells, cells.like(1), shape=(None,))
        return ops.relu(1 - abs(at[first:end][:, None] - steps))

    def draw(*items: Value) -> Value:
        before, after, own, start, stop, least, *axes = items
        window = graph.op("Slice", own, start, stop, shape=(None, None))
        across = graph.op("Gemm", window, weights(*axes[4:]), transB=1, shape=(None, None))
        return ops.pad(weights(*axes[:4]) @ across > least, [before], [after], False)

    def masks_of(size: Value, *rows: Value) -> Value:
        # A Scan of no items does not know the shape of what it would have stacked.
        return graph.branch(
            ops.not_empty(rows[0]),
            lambda: [graph.scan(draw, *rows)],
            lambda: [ops.full(graph, [0, size[:1], size[1:]], False, np.bool_)],
        )[0]

    items = [first, size - end, maps, first_cell.astype(np.int64), end_cell.astype(np.int64)]
    most = ops.reduce_max(count, 0).astype(np.int64)
    items = [x[:, :most] for x in (*items, thresholds, *along(0, ys), *along(1, xs))]
    return graph.scan(masks_of, ops.broadcast_to(size, first.size(), 2), *items)
