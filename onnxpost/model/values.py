"""What the values of a detector's tensor can be: probabilities, corners, fractions of the image.

Each test takes rows from many anchors, most of which show the background.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def are_probabilities(values: NDArray[Any]) -> bool:
    """Whether all lie from 0 to 1, but for the rounding of a quantiser. NaN does not count."""
    return not ((values < -1e-3) | (values > 1.01)).any()


def are_corners(boxes: NDArray[Any]) -> bool:
    """Whether [N, 4] are x1, y1, x2, y2. Sizes would often be smaller than their centres."""
    return _ordered_share(boxes) > 0.97


def may_be_corners(boxes: NDArray[Any]) -> bool:
    """No box is trained on the background, so some corners may be in the wrong order there."""
    return _ordered_share(boxes) >= 0.7


def are_fractions(coordinates: NDArray[Any]) -> bool:
    """Whether they count the image's side as 1, and not its pixels."""
    return bool(np.median(abs(coordinates)) < 1.5)


def follow(points: NDArray[Any], places: NDArray[Any]) -> bool:
    """Whether both columns of `points` [N, 2] grow with a column of `places` [N, 2]."""
    return bool((np.corrcoef(points.T, places.T)[:2, 2:].max(1) > 0.7).all())


def _ordered_share(boxes: NDArray[Any]) -> float:
    return float((boxes[:, 2:4] >= boxes[:, :2]).all(1).mean())
