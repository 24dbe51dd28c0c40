"""The anchors of a region proposal network, and matching them to boxes."""

from collections.abc import Sequence

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry.iou import iou
from onnxpost.spec.style import AnchorStyle


def make_anchors(
    maps: Sequence[Array],
    strides: Sequence[float],
    size: tuple[int, int],
    style: AnchorStyle | None = None,
) -> Array:
    """Corner anchors [N, 4] for maps [B, C, h, w]: by level, then by row, column and shape.

    >>> maps = [np.zeros((1, 8, n, n)) for n in (16, 8, 4, 2, 1)]
    >>> reference.make_anchors(maps, [4, 8, 16, 32, 64], (64, 64))[1].tolist()
    [-16.0, -16.0, 16.0, 16.0]
    """
    style, levels = style or AnchorStyle(), []
    for grid, stride, sizes in zip(maps, strides, style.sizes, strict=True):
        rows, columns = grid.shape[2:]
        down, across = size[0] // rows, size[1] // columns
        steps = (across, down) if style.step == "quotient" else (stride, stride)
        y, x = np.mgrid[:rows, :columns] + style.offset
        centres = np.stack([x, y, x, y], -1) * np.tile(steps, 2)
        roots = np.sqrt(np.array(style.ratios, np.float32))[:, None]
        sides = np.array(sizes, np.float32)
        half_widths, half_heights = 1 / roots * sides / 2, roots * sides / 2
        shapes = np.stack([-half_widths, -half_heights, half_widths, half_heights], -1)
        shapes = (shapes if style.outermost == "ratios" else shapes.swapaxes(0, 1)).reshape(-1, 4)
        shapes = shapes.round() if style.rounded else shapes
        levels.append((centres.reshape(-1, 1, 4).astype(np.float32) + shapes).reshape(-1, 4))
    return np.concatenate(levels)


def match_anchors(
    anchors: Array, boxes: Array, low: float = 0.3, high: float = 0.7, rescue: bool = True
) -> Array:
    """For each anchor, the box that it overlaps most; -1 below `low`, and -2 below `high`.

    >>> anchors = np.float32([[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]])
    >>> reference.match_anchors(anchors, anchors[:1]).tolist()
    [0, -2, -1]
    """
    overlaps, matches = iou(anchors, boxes), np.full(len(anchors), -1)
    column_best = overlaps.max(0, initial=0)
    for index, row in enumerate(overlaps if len(boxes) else ()):
        leads = rescue and ((row == column_best) & (row > 0)).any()
        if leads or row.max() >= high:
            matches[index] = row.argmax()
        elif row.max() >= low:
            matches[index] = -2
    return matches
