"""Masks from prototypes, and the stacking of masks that are drawn one window at a time."""

from collections.abc import Callable

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.frames.preprocess import Placement, Span


def hat_weights(positions: Value, length: Size) -> Value:
    """[..., n] -> [..., n, length]: the bilinear weights that sample a line at these positions."""
    cells = ops.arange(positions.graph, length).astype(np.float32)
    return ops.relu(1 - abs(positions[..., None] - cells))


def stack_masks(
    count: Value, size: tuple[Size, Size], draw: Callable[[Value, Value], tuple[Value, Size, Size]]
) -> Value:
    """Bool [B, M, *size], M being the largest of `count` [B].

    `draw(image, row)` gives a bool window and its top and left. It is called for every row below
    M, so also for padding, and must stay within `size`.
    """
    graph, batch = count.graph, count.size()
    most = ops.reduce_max(count, 0, keepdims=True).astype(np.int64)

    def mask(image: Value, row: Value) -> Value:
        window, *corner = draw(image, row)
        after = [size[axis] - corner[axis] - window.size(axis) for axis in (0, 1)]
        return ops.pad(window, corner, after)

    def masks_of(image: Value) -> Value:
        return graph.scan(lambda row: mask(image, row), ops.arange(graph, most))

    # A Scan of no items does not know the shape of what it would have stacked.
    (masks,) = graph.branch(
        most > 0,
        lambda: [graph.scan(masks_of, ops.arange(graph, batch))],
        lambda: [ops.full(graph, [batch, most, *size], False, np.bool_)],
    )
    return masks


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
    if not static:
        coefficients = coefficients[:, : ops.reduce_max(detections["count"], 0).astype(np.int64)]
    logits = coefficients @ prototypes.astype(np.float32).reshape(0, 0, -1)

    def positions(pixels: Value, axis: int) -> Value:
        """Where the centres of frame pixels lie among the prototypes' cells."""
        span, length = spans[axis], _float(prototypes, cells[axis])
        frame, on_canvas, start = (_float(prototypes, each) for each in span)
        canvas = ((pixels + 0.5) * (on_canvas / frame) + start) / _float(
            prototypes, placement.canvas[axis]
        )
        return ops.clip(canvas * length - 0.5, 0, length - 1)

    def inside(pixels: Value, boxes: Value, axis: int) -> Value:
        return (pixels >= boxes[..., [1 - axis]]) & (pixels < boxes[..., [3 - axis]])

    if static:
        pixels = [ops.arange(graph, span.frame).astype(np.float32) for span in spans]
        down, across = (hat_weights(positions(pixels[i], i), cells[i]) for i in (0, 1))
        rows, columns = (inside(pixels[i], detections["boxes"], i) for i in (0, 1))
        sampled = down @ (logits.reshape(0, 0, *cells) @ across.transpose())
        return (sampled > 0) & rows[..., None] & columns[:, :, None]

    def draw(image: Value, row: Value) -> tuple[Value, Size, Size]:
        box = detections["boxes"][image, row]
        window = logits.reshape(-1, *cells)[graph.pack([image * logits.size(1) + row])].squeeze(0)
        corner, samplers = [], []
        for axis, span in enumerate(spans):
            start, pixels = _pixels_under(box[[1 - axis]], box[[3 - axis]], span)
            at = positions(pixels, axis)
            first, last = ops.floor(at[:1]), ops.ceil(at[-1:])
            kept = slice(first.astype(np.int64), last.astype(np.int64) + 1)
            window = window[:, kept] if axis else window[kept]
            cropped = inside(pixels, box, axis).astype(np.float32)[:, None]
            samplers.append(hat_weights(at - first, window.size(axis)) * cropped)
            corner.append(start)
        return samplers[0] @ (window @ samplers[1].transpose()) > 0, corner[0], corner[1]

    return stack_masks(detections["count"], (placement.y.frame, placement.x.frame), draw)


def _pixels_under(low: Value, high: Value, span: Span) -> tuple[Value, Value]:
    """The first of the pixels from `low` to `high`, and all of them: one at least."""
    frame = _float(low, span.frame)
    start = ops.clip(ops.ceil(low), 0, frame - 1)
    count = ops.clip(ops.ceil(high), start + 1, frame) - start
    pixels = ops.arange(low.graph, count.astype(np.int64)).astype(np.float32) + start
    return start.astype(np.int64), pixels


def _float(beside: Value, size: Size) -> Value:
    return size.astype(np.float32) if isinstance(size, Value) else beside.graph.constant([size])
