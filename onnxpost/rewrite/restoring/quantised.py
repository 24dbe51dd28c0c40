"""Making the decoding of an int8 detector run in float.

Quantisers treat the decoding like the network, so boxes move in steps of several pixels, and
scores that share a scale with them are rounded to 0. The layers with weights stay in int8.
"""

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.model.operators import MOVING, QUANTISED_OPERANDS, QUANTISING, RESULT_SCALE_AT
from onnxpost.model.prune import prune
from onnxpost.model.structure import (
    attributes_of,
    copy_of,
    downstream,
    producers,
    rename,
    required_inputs,
)
from onnxpost.model.view import GraphView


def with_float_decoding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which nothing after the last layers with weights is quantised.

    Takes QDQ and QOperator files. Returns the model itself if its decoding is in float already.
    """
    quantised = {node.output[0] for node in model.graph.node if node.op_type in RESULT_SCALE_AT}
    inputs = (value.name for value in required_inputs(model.graph))
    if not quantised or quantised.isdisjoint(downstream(model.graph, inputs)):  # or weights alone
        return model
    result = copy_of(model)
    graph, edit = result.graph, GraphView(result.graph, "restored")
    network = edit.network(value.name for value in graph.output)
    layers = {node.output[0] for node in graph.node if edit.is_layer(node)}
    floats: dict[str, str] = {}  # for each tensor after the network, the one that replaces it
    for node in [node for node in graph.node if node.output[0] not in network]:
        # onnxruntime runs a layer in int8 only while its output is quantised.
        if node.op_type != "QuantizeLinear" or node.input[0] not in layers:
            floats |= zip(node.output, _in_float(edit, node, floats), strict=False)
    for value in graph.output:
        source = edit.source(value.name, MOVING - {"Cast"})
        if (at := RESULT_SCALE_AT.get(source.op_type)) is not None:  # an integer output
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
            scaled = [value.name, *source.input[at : at + 2]]
            floats[value.name] = floats.get(value.name) or edit.add("DequantizeLinear", *scaled)
    if floats.keys().isdisjoint(value.name for value in graph.output):
        return model
    for value in graph.output:
        value.name = floats.get(value.name, value.name)
    prune(graph)
    # The new tensors take the names of those that they replace, so that --outputs finds them.
    still_there = producers(graph)
    rename(graph, {new: old for old, new in floats.items() if old not in still_there})
    return result


def _in_float(edit: GraphView, node: onnx.NodeProto, floats: dict[str, str]) -> list[str]:
    """The outputs of a node's float equivalent; none if it is to stay as it is."""
    if node.op_type == "QuantizeLinear" or (node.op_type in QUANTISING and node.input[0] in floats):
        return [edit.add("Identity", floats.get(node.input[0], node.input[0]))]
    if node.op_type in QUANTISED_OPERANDS:
        operands = [
            floats.get(node.input[at]) or _dequantised(edit, *node.input[at : at + 3])
            for at in range(len(node.input))[QUANTISED_OPERANDS[node.op_type]]
        ]
        attributes = {key: value for key, value in attributes_of(node).items() if key != "opset"}
        return [edit.add(node.op_type.removeprefix("QLinear"), *operands, **attributes)]
    if floats.keys().isdisjoint(node.input):
        return []
    twin = onnx.NodeProto()
    twin.CopyFrom(node)
    for position, name in enumerate(node.input):
        source = edit.source(name)
        is_stored = source.op_type == "DequantizeLinear" and edit.value(name) is not None
        if is_stored and name not in floats:
            name = _dequantised(edit, *source.input)
        twin.input[position] = floats.get(name, name)
    return edit.append(twin)


def _dequantised(edit: GraphView, *inputs: str) -> str:
    """The float form of an integer tensor, given with its scale and any zero point."""
    values = [edit.value(name, ()) for name in inputs if name]
    stored, scale, *zero = [each for each in values if each is not None] + [np.zeros(1)] * 2
    if any(each is None for each in values) or scale.size > 1:
        return edit.add("DequantizeLinear", *inputs)
    rounded = (stored.astype(np.float64) - zero[0].item()) * scale.item()
    return edit.constant(_before_rounding(rounded, scale.item()).astype(scale.dtype))


def _before_rounding(values: NDArray[np.float64], step: float) -> NDArray[np.float64]:
    """Strides, anchors and cells' corners are whole numbers, and cells' centres lie between."""
    for offset in (0, 0.5) if step < 1 else ():
        exact = np.round(values - offset) + offset
        if (abs(exact - values) <= step * 0.501).all():
            return exact
    return values
