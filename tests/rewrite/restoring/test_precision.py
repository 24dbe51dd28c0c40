"""Quantised and float16 detectors, converted before `attach` and after it."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxpost
from onnxpost.graphs import Graph
from onnxpost.model.interface import image_input
from onnxpost.rewrite.restoring import restore
from tests.rewrite.restoring.forms import FILTERED, KNOWN, bare, scene, with_nms
from tests.support.helpers import SHAPES, session

FORMATS = {
    "QDQ": {},
    "QOperator": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
    },
}


def feed(seed):
    return image_input(bare()).feed(scene(seed) / 255)


class Scenes(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = map(feed, range(6))

    def get_next(self):
        return next(self.feeds, None)


def quantised(model, folder, **settings):
    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Scenes(), **settings)
    return onnx.load(folder / "int8.onnx")


@pytest.mark.parametrize("form", FORMATS)
def test_the_decoding_runs_in_float_and_the_layers_stay_in_int8(tmp_path, form):
    model = quantised(bare(), tmp_path, **FORMATS[form])
    restored = restore(model).model
    exact, before, after = (
        next(iter(session(each, exact_int8=True)(**feed(9)).values()))[0]
        for each in (bare(), model, restored)
    )
    sure = exact[4:].max(0) > 0.5
    assert sure.sum() > 10
    assert abs(before - exact)[4:, sure].max(0).mean() > 0.2  # they shared the boxes' scale
    assert abs(after - exact)[4:, sure].max(0).mean() < 0.05
    assert abs(after - exact)[:4, sure].mean() < 0.6 * abs(before - exact)[:4, sure].mean()
    weights = [t for t in model.graph.initializer if len(t.dims) == 4 and t.dims[0] > 1]
    assert weights
    assert all(tensor in restored.graph.initializer for tensor in weights)
    assert restore(restored).model is restored
    assert onnxpost.verify(model, onnxpost.attach(model, verify=False, **KNOWN))


def test_a_grid_that_is_quantised_as_the_model_runs_is_read_as_it_is_stored():
    graph, grid = Graph(17), np.arange(160, dtype=np.float32) * 4 + 0.5

    def rounded(x):
        parameters = graph.constant(2.6), graph.constant(0, np.uint8)
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, *parameters), *parameters)

    maps = graph.op("Conv", graph.input("x", [1, 1, 1, 160]), graph.constant(np.ones((1, 1, 1, 1))))
    graph.output("centres", rounded(rounded(maps) + rounded(graph.constant(grid))))
    found = session(restore(graph.to_model()).model)(x=np.zeros((1, 1, 1, 160), np.float32))
    assert found["centres"].ravel().tolist() == grid.tolist()


def test_a_detector_that_quantises_only_constants_is_left_alone():
    graph = Graph(17)
    parameters = graph.constant(0.5), graph.constant(0, np.uint8)
    grid = graph.op("QuantizeLinear", graph.constant(np.arange(4.0)), *parameters)
    maps = graph.op("Conv", graph.input("x", [1, 1, 1, 4]), graph.constant(np.ones((1, 1, 1, 1))))
    graph.output("centres", maps + graph.op("DequantizeLinear", grid, *parameters))
    model = graph.to_model()
    assert restore(model).model is model


def test_a_quantised_detector_with_nms_inside(tmp_path):
    model = with_nms(*FILTERED)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("out", 1, ["n", 6]))
    model = quantised(model, tmp_path)
    found = onnxpost.Detector(onnxpost.attach(model, **KNOWN))(scene())
    expected = onnxpost.Detector(onnxpost.attach(bare(), **KNOWN, score=0.3, iou=0.45))(scene())
    assert sorted(found.labels) == sorted(expected.labels) != []


def test_keypoints_keep_their_scores_under_a_shared_scale(zoo):
    model = onnxpost.attach(zoo / "models" / "yolo11n_pose_int8_shared_scale.onnx", verify=False)
    found = onnxpost.Detector(model)(zoo / "images" / "bus.jpg")
    assert np.median(found.keypoints[0, :, 2]) > 0.9


@pytest.mark.parametrize("change", ["quantised", "converted to float16"])
def test_converting_after_attach_gets_a_clear_message(cli, tmp_path, change):
    model = onnxpost.attach(bare(), **KNOWN, verify=False)
    if change == "quantised":
        quantised(model, tmp_path)
    else:
        onnx.save(convert_float_to_float16(model, keep_io_types=True), tmp_path / "int8.onnx")
    result = cli("inspect", tmp_path / "int8.onnx")
    assert result.status == 2
    assert f"was {change} after" in result.err


@pytest.mark.parametrize("options", [{"preprocess": True}, {"fuse": True}])
def test_converting_before_attach_works(tmp_path, options):
    half = convert_float_to_float16(with_nms(*FILTERED))
    onnxpost.attach(half, tmp_path / "out.onnx", fit="letterbox", **KNOWN, **options)
    assert len(onnxpost.Detector(tmp_path / "out.onnx")(scene()).scores) > 2


@pytest.mark.parametrize("options", [{"batch": 2}, {"tile": 128}])
def test_a_converted_detector_may_have_its_nodes_out_of_order(options):
    half = convert_float_to_float16(onnx.load(SHAPES), keep_io_types=True)
    with pytest.raises(onnx.checker.ValidationError, match="topologically sorted"):
        onnx.checker.check_model(half)
    onnx.checker.check_model(onnxpost.attach(half, **options))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("node", "most"), [("Clip(sum, low, high)", 10), ("Relu(sum)", 21)])
def test_a_clip_that_the_quantiser_folded_into_a_range_is_kept(tmp_path, form, node, most):
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 3, 160, 160] images) => (float[1, 1, 160, 160] out)
        <float[1, 3, 1, 1] w = {{1, 1, 1}}, float shift = {{-0.9}}, float low = {{0}},
         float high = {{1}}, float gain = {{10}}>
        {{ maps = Conv(images, w) sum = Add(maps, shift) cut = {node} out = Mul(cut, gain) }}"""
    settings = FORMATS[form] | {"activation_type": quantization.QuantType.QUInt8}
    model = quantised(onnx.parser.parse_model(text), tmp_path, **settings)
    assert not {"Clip", "Relu"} & {node.op_type for node in model.graph.node}
    ramp = np.broadcast_to(np.linspace(0, 1, 160, dtype="f"), (1, 3, 160, 160))
    before, after = (session(each)(images=ramp)["out"] for each in (model, restore(model).model))
    assert after.min() == before.min() == 0
    assert after.max() == pytest.approx(most, abs=2) and after.max() <= most + 1e-3
