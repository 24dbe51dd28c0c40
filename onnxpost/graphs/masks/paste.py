"""Pasting the small masks of Mask R-CNN into the image."""

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.masks.prototypes import hat_weights, stack_masks
from onnxpost.spec.style import Paste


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
    graph, most = masks.graph, ops.reduce_max(count, 0).astype(np.int64)
    masks, boxes = masks[:, :most], boxes[:, :most]
    cells = graph.pack([masks.size(3), masks.size(2)]).astype(np.float32)
    start, end = ops.split(boxes, [2, 2])
    if paste == "torchvision":
        centre, half = (end + start) * 0.5, (end - start) * 0.5 * ((cells + 2) / cells)
        start, end = (
            (centre + sign * half).astype(np.int64).astype(np.float32) for sign in (-1, 1)
        )
        cell = ops.maximum(end - start + 1, 1) / (cells + 2)
        start = start + cell
    else:
        cell = (end - start) / cells

    # Only the pixels within half a cell of the box can be above 0.
    frame = graph.pack(size[::-1]).astype(np.float32)
    first = ops.clip(ops.floor(start - cell * 0.5), 0, frame - 1)
    lengths = ops.clip(ops.ceil(start + cell * (cells + 0.5)), first + 1, frame) - first
    scale = ops.where(cell > 0, 1 / cell, 0)
    origin = (first + 0.5 - start) * scale - 0.5
    shown = ops.arange(graph, masks.size(1)) < count.astype(np.int64)[:, None]
    shown = shown & (cell[..., 0] > 0) & (cell[..., 1] > 0)
    thresholds = ops.where(shown, threshold, np.inf)
    first, lengths = first.astype(np.int64)[..., [1, 0]], lengths.astype(np.int64)[..., [1, 0]]

    def draw(mask: Value, least: Value, lengths: Value, scale: Value, origin: Value) -> Value:
        def sampler(axis: int) -> Value:
            pixels = ops.arange(graph, lengths[[1 - axis]]).astype(np.float32)
            return hat_weights(pixels * scale[axis] + origin[axis], mask.size(1 - axis))

        window = sampler(1) @ (mask @ sampler(0).transpose())
        return window > least if paste == "torchvision" else window >= least

    own = masks, thresholds, lengths, scale, origin
    return stack_masks(first, first + lengths, size, draw, *own)
