"""The overlap of rotated boxes: ProbIoU, from the Bhattacharyya distance of two Gaussians."""

import numpy as np

from onnxpost.reference.arrays import Array, coordinates
from onnxpost.spec.conventions import FARTHEST_ROTATED


@np.errstate(all="ignore")
def rotated_iou(a: Array, b: Array, plus_one: bool = False) -> Array:
    """`graphs.rotated_iou` in NumPy: boxes `a` [..., N, 5] and `b` [..., M, 5] give [..., N, M].

    >>> lying, standing = np.array([[0, 0, 40, 10, 0]]), np.array([[0, 0, 40, 10, np.pi / 2]])
    >>> round(reference.rotated_iou(lying, standing).item(), 2)
    0.27
    """
    ax, ay, axx, ayy, axy, a_determinant = _gaussians(a, plus_one)[..., :, None]
    bx, by, bxx, byy, bxy, b_determinant = _gaussians(b, plus_one)[..., None, :]
    dx, dy, xx, yy, xy = ax - bx, ay - by, (axx + bxx) / 2, (ayy + byy) / 2, (axy + bxy) / 2
    determinant = xx * yy - xy**2
    apart = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / determinant / 8
    unlike = np.log(determinant / np.sqrt(a_determinant * b_determinant)) / 2
    overlap = 1 - np.sqrt((1 - np.exp(-apart - unlike)).clip(0, 1))
    return np.where(a_determinant * b_determinant > 0, overlap, 0).astype(np.float32)


def _gaussians(boxes: Array, plus_one: bool) -> Array:
    """The mean, the covariance and its determinant, of the points of each box."""
    limited = coordinates(boxes).clip(-FARTHEST_ROTATED, FARTHEST_ROTATED)
    x1, y1, x2, y2, angle = limited.astype(float)
    along, across = (np.maximum(side + plus_one, 0) ** 2 / 12 for side in (x2 - x1, y2 - y1))
    cos, sin = np.cos(angle), np.sin(angle)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    xy = (along - across) * cos * sin
    return np.stack([(x1 + x2) / 2, (y1 + y2) / 2, xx, yy, xy, along * across])
