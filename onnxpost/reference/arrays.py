"""What the reference's files share."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def coordinates(boxes: Array) -> Array:
    """[..., 4] as float32 [4, ...], ready to unpack."""
    return np.moveaxis(np.asarray(boxes, np.float32), -1, 0)


def sigmoid(logits: Array) -> Array:
    return 1 / (1 + np.exp(-logits))


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
