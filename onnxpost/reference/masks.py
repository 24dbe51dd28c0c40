"""Instance masks: made from prototypes, or pasted from the small masks of Mask R-CNN."""

import numpy as np

from onnxpost.reference.arrays import Array, sample, sigmoid
from onnxpost.reference.frames.preprocess import Placement
from onnxpost.spec.style import MaskStyle, Paste


def mask_logits(
    coefficients: Array, prototypes: Array, box: Array, placement: Placement
) -> tuple[Array, tuple[slice, slice]]:
    """One detection's logits at the frame pixels inside its box, and where those pixels are."""
    logits, window = np.tensordot(coefficients, prototypes, 1), []
    for axis, (low, high) in enumerate((box[1::2], box[0::2])):
        start, stop = np.ceil([low, high]).clip(0, placement.frame[axis]).astype(int)
        centres = np.arange(start, stop) + 0.5
        on_canvas = centres * placement.size[axis] / placement.frame[axis] + placement.corner[axis]
        logits = sample(logits, on_canvas * logits.shape[axis] / placement.canvas[axis], axis)
        window.append(slice(start, max(start, stop)))
    return logits, (window[0], window[1])


@np.errstate(over="ignore")
def class_masks(logits: Array, labels: Array) -> Array:
    """`graphs.class_masks` in NumPy: `logits` [R, K or 1, h, w] and `labels` [R] give [R, h, w].

    >>> reference.class_masks(np.zeros((1, 3, 1, 2)), np.array([2])).tolist()
    [[[0.5, 0.5]]]
    """
    channels = labels if logits.shape[1] > 1 else 0
    return sigmoid(logits[np.arange(len(logits)), channels])


def paste_masks(
    masks: Array,
    boxes: Array,
    count: Array,
    size: tuple[int, int],
    paste: Paste = "torchvision",
    threshold: float = 0.5,
) -> Array:
    """`graphs.paste_masks` in NumPy: `masks` [B, K, h, w] in `boxes` give bool [B, M, *size].

    >>> masks, boxes = np.ones((1, 1, 28, 28)), np.array([[[2.0, 0, 5, 1]]])
    >>> reference.paste_masks(masks, boxes, np.array([1]), (1, 6), "detectron2").tolist()
    [[[[False, False, True, True, True, False]]]]
    """
    result = np.zeros((len(masks), count.max(), *size), bool)
    style = MaskStyle.parse({"paste": paste})
    exceeds = np.greater if style.paste == "torchvision" else np.greater_equal
    for image, own_count in enumerate(count):
        for row in range(own_count):
            pixels = paste_probabilities(masks[image, row], boxes[image, row], size, paste)
            result[image, row] = exceeds(pixels, threshold)
    return result


def paste_probabilities(mask: Array, box: Array, size: tuple[int, int], paste: Paste) -> Array:
    """One mask's probability at each pixel of an image of (height, width)."""
    result = np.pad(mask, 1)
    for axis, (start, end) in ((1, box[0::2]), (0, box[1::2])):
        cells, centres = mask.shape[axis], np.arange(size[axis]) + 0.5
        if paste == "torchvision":  # stretches the border too, over whole pixels
            centre, half = (end + start) / 2, (end - start) / 2 * np.float32((cells + 2) / cells)
            first, last = int(centre - half), int(centre + half)
            at = (centres - first) / max(last - first + 1, 1) * (cells + 2)
        elif end > start:
            at = (centres - start) / (end - start) * cells + 1
        else:
            at = centres * 0
        result = sample(result, at, axis)
    return result
