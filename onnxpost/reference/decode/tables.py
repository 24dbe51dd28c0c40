"""Reading a detector's output as a table of anchors."""

import math

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.spec.head import Axes


def as_table(tensor: Array, axes: Axes, width: int) -> Array:
    """A tensor as [B, N, width]. Maps may stack several anchors of a cell along the channels."""
    if "B" not in axes:
        tensor = tensor[None]
    if not axes.endswith("C"):
        stacked = tensor.reshape(len(tensor), tensor.shape[1] // width, width, *tensor.shape[2:])
        tensor = np.moveaxis(stacked, 2, -1)
    return tensor.reshape(len(tensor), math.prod(tensor.shape[1:]) // width, width)
