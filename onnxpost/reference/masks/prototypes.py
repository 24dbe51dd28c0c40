"""Masks from prototypes."""

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.frames.preprocess import Placement, sample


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
