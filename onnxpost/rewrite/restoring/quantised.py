"""Making the decoding of an int8 detector run in float.

Quantisers treat the decoding like the network, so boxes move in steps of several pixels, and
scores that share a scale with them are rounded to 0. The layers with weights stay in int8.
"""

import math

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.model.operators import GATHERS, MOVING, QUANTISED_OPERANDS, RESULT_SCALE_AT
from onnxpost.model.prune import prune
from onnxpost.model.structure import attributes_of, copy_of, producers, rename
from onnxpost.model.tensors import input_dependent
from onnxpost.model.view import GraphView

_PASSING_ON = {*MOVING, *GATHERS, "ReduceMax", "TopK"} - {"Concat"}


def with_float_decoding(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which nothing after the last layers with weights is quantised.

    Takes QDQ and QOperator files. Returns the model itself if its decoding is in float already.
    """
    quantised = {node.output[0] for node in model.graph.node if node.op_type in RESULT_SCALE_AT}
    if not quantised or quantised.isdisjoint(input_dependent(model.graph, through_shapes=True)):
        return model  # at most its weights are quantised
    result = copy_of(model)
    graph, edit = result.graph, GraphView(result.graph, "restored")
    network = edit.network(value.name for value in graph.output)
    layers = {node.output[0] for node in graph.node if edit.is_layer(node)}
    floats: dict[str, str] = {}  # for each tensor after the network, the one that replaces it
    for node in [node for node in graph.node if node.output[0] not in network]:
        # onnxruntime runs a layer in int8 only while its output is quantised.
        if node.op_type != "QuantizeLinear" or node.input[0] not in layers:
            results = _in_float(edit, node, floats)
            if results and node.op_type in RESULT_SCALE_AT:
                results = [_saturated(edit, results[0], node)]
            floats |= zip(node.output, results, strict=False)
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
    is_undone = node.op_type == "DequantizeLinear" and node.input[0] in floats
    if node.op_type == "QuantizeLinear" or is_undone:
        return [edit.add("Identity", floats.get(node.input[0], node.input[0]))]
    if node.op_type in QUANTISED_OPERANDS:
        places = range(len(node.input))[QUANTISED_OPERANDS[node.op_type]]
        with_scales = (node.input[at : at + 3] for at in places)
        operands = [floats.get(each[0]) or _dequantised(edit, *each) for each in with_scales]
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


def _saturated(edit: GraphView, name: str, quantiser: onnx.NodeProto) -> str:
    """`name` after the Clip or Relu that a quantiser's range stands for.

    Quantisers delete those nodes, since the range does their work. It then starts at 0, or spans a
    whole number. Other ranges only reflect the calibration images.
    """
    parameters = quantiser.input[RESULT_SCALE_AT[quantiser.op_type] :][:2]
    scale, zero, *_ = *(edit.value(name, ()) for name in parameters if name), np.zeros((), np.uint8)
    if scale is None or zero is None or scale.size > 1 or edit.value(name) is not None:
        return name
    limits = np.iinfo(zero.dtype)
    bounds = (np.array([limits.min, limits.max]) - zero.item()) * scale.item()
    is_clip = math.isclose(np.ptp(bounds), round(np.ptp(bounds)), rel_tol=1e-6)
    low, high = _before_rounding(bounds, scale.item()).astype(scale.dtype)
    least, most = _value_range(edit, name)
    # Values that are only passed on may just never have been negative.
    is_relu = bounds[0] == 0 and edit.source(name, ["Identity"]).op_type not in _PASSING_ON
    if least < low and (is_clip or is_relu):
        name = edit.add("Max", name, np.array(low)) if low else edit.add("Relu", name)
    return edit.add("Min", name, np.array(high)) if is_clip and most > high else name


def _value_range(edit: GraphView, name: str) -> tuple[float, float]:
    """Bounds on a tensor's values that hold for any image."""
    name = edit.origin(name, _PASSING_ON)
    node = edit.source(name)
    if (values := edit.value(name, ())) is not None:
        return values.min(initial=0), values.max(initial=0)
    if node.op_type in ("Concat", "Mul", "Min"):
        lows, highs = zip(*(_value_range(edit, each) for each in node.input), strict=True)
        if min(lows) >= 0:
            return 0, math.prod(highs) if node.op_type == "Mul" else max(highs)
    unsigned = {"Sigmoid": 1, "Softmax": 1, "Exp": math.inf, "Relu": math.inf}
    return (0, unsigned[node.op_type]) if node.op_type in unsigned else (-math.inf, math.inf)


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
