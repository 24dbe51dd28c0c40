"""Intersection over union."""

import numpy as np

from onnxpost.reference.arrays import Array, coordinates
from onnxpost.spec.conventions import FARTHEST, TINY


def iou(a: Array, b: Array, plus_one: bool = False) -> Array:
    """`graphs.iou` in NumPy: corners `a` [..., N, 4] and `b` [..., M, 4] give [..., N, M].

    >>> reference.iou(np.array([[0, 0, 10, 10]]), np.array([[0, 0, 10, 5]])).tolist()
    [[0.5]]
    """
    ax1, ay1, ax2, ay2 = coordinates(a).clip(-FARTHEST, FARTHEST)[..., :, None]
    bx1, by1, bx2, by2 = coordinates(b).clip(-FARTHEST, FARTHEST)[..., None, :]

    def area(x1: Array, y1: Array, x2: Array, y2: Array) -> Array:
        return np.maximum(x2 + int(plus_one) - x1, 0) * np.maximum(y2 + int(plus_one) - y1, 0)

    shared = area(
        np.maximum(ax1, bx1), np.maximum(ay1, by1), np.minimum(ax2, bx2), np.minimum(ay2, by2)
    )
    return shared / np.maximum(area(ax1, ay1, ax2, ay2) + area(bx1, by1, bx2, by2) - shared, TINY)
