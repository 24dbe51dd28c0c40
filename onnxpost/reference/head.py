"""From a head's tensors to boxes and scores, for every anchor."""

from collections.abc import Sequence

import numpy as np

from onnxpost.heads.spec import Axes, Column, Head
from onnxpost.reference.arrays import Array
from onnxpost.reference.boxes import convert_boxes


def as_table(tensor: Array, axes: Axes, width: int) -> Array:
    """A tensor as [B, N, width]."""
    if "B" not in axes:
        tensor = tensor[None]
    if not axes.endswith("C"):
        # Maps may stack several anchors of a cell along the channels.
        stacked = tensor.reshape(len(tensor), tensor.shape[1] // width, width, *tensor.shape[2:])
        tensor = np.moveaxis(stacked, 2, -1)
    return tensor.reshape(len(tensor), np.prod(tensor.shape[1:-1]), width)


def read_columns(head: Head, tensors: Sequence[Array]) -> dict[Column, Array]:
    """Each group of columns as float32 [B, N, width], over all levels."""
    parts: dict[Column, list[Array]] = {}
    for level in head.by_level(tensors):
        for tensor, array in level:
            table = as_table(np.asarray(array, np.float32), tensor.axes, head.row_width(tensor))
            for column, span in head.spans(tensor).items():
                parts.setdefault(column, []).append(table[..., span])
    return {column: np.concatenate(levels, 1) for column, levels in parts.items()}


@np.errstate(all="ignore")
def decode(head: Head, tensors: Sequence[Array], size: tuple[int, int]) -> tuple[Array, Array]:
    """Corner boxes [B, N, 4] and class scores [B, N, C], for an input of (height, width)."""
    columns = read_columns(head, tensors)
    scores = columns["classes"] * columns.get("objectness", 1)
    return convert_boxes(columns["box"], head.box, "xyxy"), scores


def decode_extras(head: Head, tensors: Sequence[Array], size: tuple[int, int]) -> dict[str, Array]:
    """Of keypoints [B, N, P, 2 or 3], angles [B, N] and coefficients [B, N, C], the head's."""
    columns, extras = read_columns(head, tensors), {}
    if head.keypoints:
        extras["keypoints"] = columns["keypoints"].reshape(
            *columns["box"].shape[:2], *head.keypoints
        )
    if head.has("angle"):
        extras["angles"] = columns["angle"][..., 0]
    if head.has("coefficients"):
        extras["coefficients"] = columns["coefficients"]
    return extras


def levels_of(head: Head, tensors: Sequence[Array], size: tuple[int, int]) -> Array:
    """The level of the pyramid that each anchor lies on: [N]."""
    firsts = [level[0] for level in head.by_level(tensors)]
    counts = [as_table(array, t.axes, head.row_width(t)).shape[1] for t, array in firsts]
    return np.repeat(np.arange(len(counts)), counts)
