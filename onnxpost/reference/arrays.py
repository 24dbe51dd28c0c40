"""What the reference's files share."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def coordinates(boxes: Array) -> Array:
    """[..., 4] as float32 [4, ...], ready to unpack."""
    return np.moveaxis(np.asarray(boxes, np.float32), -1, 0)


def sample(values: Array, positions: Array, axis: int) -> Array:
    """Linear interpolation along an axis on which entry i has its centre at i + 0.5."""
    source = (positions - 0.5).clip(0, values.shape[axis] - 1)
    before = source.astype(int)
    after = np.minimum(before + 1, values.shape[axis] - 1)
    share = (source - before).astype(np.result_type(values, np.float32))
    share = share.reshape(-1, *[1] * (values.ndim - axis - 1))
    return values.take(before, axis) * (1 - share) + values.take(after, axis) * share


def sigmoid(logits: Array) -> Array:
    return 1 / (1 + np.exp(-logits))


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
