"""Reading a detector's output as a table of anchors."""

import math

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.spec.head import Axes, Head, Tensor


def head_table(head: Head, tensor: Tensor, array: Array) -> Array:
    """One of a head's tensors as [B, N, width], with a row for each anchor."""
    if head.shared_classes:
        array = array.take(head.unshared(tensor), tensor.axes.index("C"))
    return as_table(array, tensor.axes, head.row_width(tensor))


def as_table(tensor: Array, axes: Axes, width: int) -> Array:
    """A tensor as [B, N, width]. Maps may stack several anchors of a cell along the channels."""
    if "B" not in axes:
        tensor = tensor[None]
    if "C" in axes[:-1]:
        stacked = tensor.reshape(len(tensor), tensor.shape[1] // width, width, *tensor.shape[2:])
        tensor = np.moveaxis(stacked, 2, -1)
    return tensor.reshape(len(tensor), math.prod(tensor.shape[1:]) // width, width)
