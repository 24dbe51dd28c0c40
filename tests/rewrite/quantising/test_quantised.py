"""The QDQ form of small networks, against the float network and against plain arithmetic."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from onnxpost.heads import HEADS
from onnxpost.model.view import GraphView
from onnxpost.rewrite.quantising import quantised
from onnxpost.rewrite.quantising.calibration import calibrations
from onnxpost.rewrite.quantising.layers import ready_to_quantise
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import Recipe
from tests.support.helpers import session

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 1, 3, 16, 24)).astype(np.float32) / 255


def small_network(side=3, pad=1, gain=12):
    """SiLU, a hard swish, an upsampling and a Concat, and then logits."""
    rng, shape = np.random.default_rng(1), PIXELS.shape[1:]
    graph = helper.make_graph([], "net", [helper.make_tensor_value_info("x", 1, shape)], [])
    view = GraphView(graph, "net")

    def number(value):
        return view.store(np.array(value, np.float32))

    def conv(x, inputs, side=1, pad=0, stride=1, gain=1):
        weights = rng.normal(0, gain / side / inputs**0.5, (8, inputs, side, side))
        stored = number(weights), number(rng.normal(0, 0.3, 8))
        return view.add("Conv", x, *stored, pads=[pad] * 4, strides=[stride] * 2)

    x = conv("x", 3, side, pad, 2, gain=gain)
    fine = view.add("Mul", x, view.add("Sigmoid", x))
    x = conv(fine, 8, 3, 1, 2)
    gate = view.add("Clip", view.add("Add", x, number(3)), number(0), number(6))
    x = view.add("Div", view.add("Mul", x, gate), number(6))
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = view.add("Resize", x, number([]), number([1, 1, 2, 2]), mode="nearest", **nearest)
    x = conv(view.add("Concat", x, fine, axis=1), 16, gain=0.3)
    graph.node.append(helper.make_node("Sigmoid", [x], ["y"]))
    graph.output.append(helper.make_tensor_value_info("y", 1, [1, 8, 8, 12]))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 12)], ir_version=8)


def in_int8(model, float_layers=(), **options):
    recipe = Recipe(head=HEADS["yolov8"], outputs=("y",), options=Options(**options))
    ready = ready_to_quantise(model, recipe)
    found = calibrations(ready, ready, recipe, [{"x": x} for x in PIXELS])[-1]  # of all photos
    return quantised(model, ready, recipe, found.replace(float_layers=float_layers)), found


def outputs(model):
    run = session(model)
    return np.array([run(x=x)["y"] for x in PIXELS])


def test_it_is_standard_qdq_and_close_to_float():
    model, _ = in_int8(original := small_network())
    onnx.checker.check_model(model, full_check=True)
    assert [each.domain for each in model.opset_import] == [""]
    assert not {"Div", "HardSigmoid"} & {node.op_type for node in model.graph.node}
    view = GraphView(model.graph)
    assert view.source("y").op_type == "Sigmoid"  # the decoding is not rounded
    assert 0 < abs(outputs(model) - outputs(original)).mean() < 0.01
    assert outputs(original).std() > 0.1


def test_no_pair_of_products_can_saturate_16_bits():
    model, _ = in_int8(small_network(), fuse=True)
    weights = [numpy_helper.to_array(t) for t in model.graph.initializer if len(t.dims) == 4]
    assert [each.dtype for each in weights] == [np.int8] * 3
    assert 2 * 255 * max(int(abs(each).max()) for each in weights) < 2**15


def test_ranges_suit_what_reads_them():
    ranges = in_int8(original := small_network())[1].ranges
    nodes = {node.op_type: node for node in reversed(original.graph.node)}
    assert ranges["x"] == (0, 1)
    assert ranges[nodes["Conv"].output[0]][0] == -6.3
    assert len({ranges[name] for name in (*nodes["Concat"].input, *nodes["Concat"].output)}) == 1


def test_the_bias_makes_up_for_rounded_weights():
    model, _ = in_int8(original := small_network())

    def mean_outputs(model):
        view = GraphView(model.graph)
        conv = next(node for node in model.graph.node if node.op_type == "Conv")
        weights, bias = (view.value(name).T.astype(float) for name in conv.input[1:])
        scales = [view.source(name).input[1:2] for name in conv.input[1:]]
        gains = [view.value(each[0]) if each else 1 for each in scales]
        sums = (weights * gains[0]).sum((0, 1)).T @ PIXELS.mean((0, 1, 3, 4))
        return sums + bias * gains[1]

    assert abs(mean_outputs(model) - mean_outputs(original)).max() < 0.004


@pytest.mark.parametrize(("side", "pad"), [(3, 1), (6, 2), (7, 3)])
def test_the_quicker_kernels_change_no_value(side, pad):
    original = small_network(side, pad, gain=40)
    plain, quick = (in_int8(original, fuse=fuse)[0] for fuse in (False, True))
    assert {"Resize", "HardSigmoid"} <= {node.op_type for node in plain.graph.node}
    assert not {"Resize", "HardSigmoid"} & {node.op_type for node in quick.graph.node}
    assert abs(outputs(plain) - outputs(original)).mean() < 0.02
    assert [16, 12, side] in [t.dims[:3] for t in quick.graph.initializer]
    assert np.array_equal(outputs(plain), outputs(quick))


def test_onnxruntime_leaves_a_float_layer_in_float(tmp_path):
    original = small_network()
    view = GraphView(original.graph)
    x = view.source("y").input[0]
    for _ in range(2):  # with no activation between them
        middle, x = x, view.add("Conv", x, view.store(np.ones((8, 8, 1, 1), np.float32)))
    original.graph.output[0].name = x
    original.graph.output.append(helper.make_tensor_value_info("y", 1, None))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    model, _ = in_int8(original, [middle])
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    kinds = [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node]
    assert (kinds.count("QLinearConv"), kinds.count("Conv")) == (4, 1)
