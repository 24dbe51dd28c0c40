"""A convolution that keeps the size of its map needs only the cells around each cell."""

from dataclasses import replace

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.model.structure import producers
from onnxpost.rewrite.fusing.expressions import (
    Convolution,
    DenseChannels,
    Grouped,
    expressions_in,
    expressions_under,
)
from onnxpost.rewrite.fusing.index_map import IndexMap, Segment
from onnxpost.rewrite.fusing.node_view import NodeView
from onnxpost.rewrite.fusing.quantisation import EIGHT_BITS, Quantisation, Quantiser
from onnxpost.rewrite.fusing.rules.linear import along
from onnxpost.rewrite.fusing.rules.quantised import real
from onnxpost.rewrite.fusing.tensor_info import NotFusableError


def convolution(view: NodeView) -> list[IndexMap]:
    weights = view.weights(1)
    bias = view.weights(2) if view.has(2) else None
    return _convolve(view, view.source, weights, bias, _quantisation_around(view))


def q_linear_convolution(view: NodeView) -> list[IndexMap]:
    found = _quantisation(view, 3, view.quantiser(view.node, 1), view.quantiser(view.node, 6))
    scales = found.weight_scales
    weights = ((view.weights(3).astype(np.float32) - found.weight_zero).T * scales).T
    bias = view.weights(8) * scales * found.source.scale if view.has(8) else None
    return _convolve(view, real(view), weights, bias, found)


def _convolve(
    view: NodeView,
    source: IndexMap,
    weights: NDArray[np.float32],
    bias: NDArray[np.float32] | None,
    quantisation: Quantisation | None,
) -> list[IndexMap]:
    attributes = view.attributes
    dilations = np.array(attributes.get("dilations", [1] * (weights.ndim - 2)))
    spans = (np.array(weights.shape[2:]) - 1) * dilations
    pads = {
        b"SAME_UPPER": np.r_[spans // 2, spans - spans // 2],
        b"SAME_LOWER": np.r_[spans - spans // 2, spans // 2],
    }.get(attributes.get("auto_pad", b""), np.array(attributes.get("pads", [0, 0] * len(spans))))
    if max(attributes.get("strides", [1])) > 1 or (pads.reshape(2, -1).sum(0) != spans).any():
        raise NotFusableError("it changes the size of the map")

    segment = source.segments[0]
    earlier = expressions_under(expressions_in(segment.columns))
    on_map = source.concat_axis is None and segment.is_map
    if on_map and not any(isinstance(each, Grouped) for each in earlier):
        bias = np.zeros(len(weights), np.float32) if bias is None else bias
        settings = tuple(pads.tolist()), tuple(dilations.tolist()), quantisation
        expr = Convolution(
            view.name, len(weights), segment.columns.ravel(), weights, bias, *settings
        )
        channels = expr.columns
        if prefiltered := view.prefiltered.get(view.name):
            others = np.setdiff1d(range(expr.width), prefiltered).tolist()
            dense = expr.only(prefiltered).columns
            looked_up = DenseChannels(view.name, len(dense), dense, segment.grid)
            channels[prefiltered] = looked_up.columns
            channels[others] = expr.only(others).columns
        return [IndexMap((Segment.of_map(segment.grid, channels),))]
    if spans.any() or quantisation or bias is not None or attributes.get("group", 1) > 1:
        raise NotFusableError("its input is no plain feature map")
    return [along(view, 1, weights.reshape(weights.shape[:2]).T)]


def _quantisation_around(view: NodeView) -> Quantisation | None:
    """That of a Conv between DequantizeLinear and QuantizeLinear nodes, which runs on integers."""
    made_by = producers(view.graph)
    before = [made_by.get(name, onnx.NodeProto()) for name in view.node.input[:2]]
    after = [node for node in view.graph.node if view.name in node.input]
    op_types = [node.op_type for node in (*before, *after)]
    if op_types != ["DequantizeLinear", "DequantizeLinear", "QuantizeLinear"]:
        return None
    source, result = view.quantiser(before[0], 1), view.quantiser(after[0], 1)
    return _quantisation(replace(view, node=before[1]), 0, source, result)


def _quantisation(view: NodeView, index: int, source: Quantiser, result: Quantiser) -> Quantisation:
    """With the weights at input `index`, followed by their scales and zero points."""
    stored, scales = view.weights(index), view.weights(index + 1)
    zeros = view.weights(index + 2) if view.has(index + 2) else np.zeros(1, stored.dtype)
    by_output = scales.size == 1 or (scales.ndim == 1 and not view.attributes.get("axis"))
    if stored.dtype not in EIGHT_BITS or np.ptp(zeros) or not by_output:
        raise NotFusableError("its weights do not have 8 bits and a scale for each output channel")
    return Quantisation(source, result, np.resize(scales, len(stored)), np.array(zeros.flat[0]))


RULES = {"Conv": convolution, "QLinearConv": q_linear_convolution}
