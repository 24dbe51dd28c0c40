"""A convolution that keeps the size of its map needs only the cells around each cell."""

from dataclasses import replace

import numpy as np

from onnxpost.fusing.expressions import (
    Convolution,
    DenseChannels,
    Grouped,
    expressions_in,
    expressions_under,
)
from onnxpost.fusing.index_map import Columns, IndexMap, Segment
from onnxpost.fusing.node_view import NodeView
from onnxpost.fusing.rules.linear import along
from onnxpost.fusing.tensor_info import NotFusableError


def convolution(view: NodeView) -> list[IndexMap]:
    source, weights, attributes = view.source, view.weights(1), view.attributes
    dilations = np.array(attributes.get("dilations", [1] * (weights.ndim - 2)))
    spans = (np.array(weights.shape[2:]) - 1) * dilations
    pads = {
        b"SAME_UPPER": np.r_[spans // 2, spans - spans // 2],
        b"SAME_LOWER": np.r_[spans - spans // 2, spans // 2],
    }.get(attributes.get("auto_pad", b""), np.array(attributes.get("pads", [0, 0] * len(spans))))
    if max(attributes.get("strides", [1])) > 1 or (pads.reshape(2, -1).sum(0) != spans).any():
        raise NotFusableError("it changes the size of the map")

    segment = source.segments[0]
    on_map = source.concat_axis is None and segment.is_map
    if on_map and not any(
        isinstance(t, Grouped) for t in expressions_under(expressions_in(segment.columns))
    ):
        bias = view.weights(2) if view.has(2) else np.zeros(len(weights), np.float32)
        window = tuple(pads.tolist()), tuple(dilations.tolist())
        expr = Convolution(view.name, len(weights), segment.columns.ravel(), weights, bias, *window)
        channels = expr.columns
        if prefiltered := view.prefiltered.get(view.name):
            others = np.setdiff1d(range(expr.width), prefiltered).tolist()
            dense = _some_channels(expr, prefiltered)
            channels[prefiltered] = DenseChannels(
                view.name, len(dense), dense, segment.grid
            ).columns
            channels[others] = _some_channels(expr, others)
        return [IndexMap((Segment.of_map(segment.grid, channels),))]
    if spans.any() or view.has(2) or attributes.get("group", 1) > 1:
        raise NotFusableError("its input is no plain feature map")
    return [along(view, 1, weights.reshape(weights.shape[:2]).T)]


def _some_channels(expr: Convolution, which: list[int]) -> Columns:
    return replace(
        expr, width=len(which), weights=expr.weights[which], bias=expr.bias[which]
    ).columns


RULES = {"Conv": convolution}
