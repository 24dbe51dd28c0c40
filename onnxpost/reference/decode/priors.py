"""The priors of a head, level by level."""

import math

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.spec.head import Head


def prior_levels(head: Head, size: tuple[int, int]) -> list[Array]:
    """For each level, float32 [n, 3, 2]: each prior's centre, size and cell step, as (x, y)."""
    priors, (height, width) = head.priors, head.input_size or size
    assert priors is not None
    image, levels = np.array([width, height]), []
    whole = np.array(head.fraction_size(size)[::-1])
    for index, (stride, shapes) in enumerate(priors.levels):
        if priors.sides == "ceil":
            columns, rows = math.ceil(width / stride), math.ceil(height / stride)
        else:
            columns, rows = (math.floor(math.ceil(side / 2) / (stride / 2)) for side in image)
        spread = image / [columns, rows]
        step = {"stride": stride, "spread": spread, "spread-floor": np.floor(spread)}[priors.step]
        cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).reshape(-1, 2)
        offsets = np.array(priors.offsets[index] if priors.offsets else priors.offset)
        level = np.empty((len(cells), len(shapes), 3, 2), np.float32)
        level[:, :, 0] = (cells[:, None] + offsets) * step
        level[:, :, 1] = np.array(shapes) * (whole if priors.relative else 1)
        level[:, :, 2] = step
        if priors.clamp:
            level[:, :, :2] = np.minimum(level[:, :, :2], image)
        levels.append((level.swapaxes(0, 1) if head.prior_by_prior else level).reshape(-1, 3, 2))
    return levels


def prior_boxes(head: Head, size: tuple[int, int]) -> Array:
    """Centres, sizes and steps of all anchors: [3, N, 2], ready to unpack."""
    return np.concatenate(prior_levels(head, size)).swapaxes(0, 1)
