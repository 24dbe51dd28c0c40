"""Small detectors, and ways to run them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from onnxpost import graphs
from onnxpost.model.interface import image_input
from onnxpost.reference.frames.preprocess import prepare
from onnxpost.spec.nms_kinds import NMS_KINDS
from onnxpost.spec.recipe import read_recipe
from onnxpost.utils.images import read_image

SHAPES = Path(__file__).parents[2] / "models" / "shapes.onnx"
KINDS = list(NMS_KINDS)


def session(model, exact_int8=False):
    """Plain onnxruntime, as an app would use it. Its int8 sums saturate on x86 without VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_int8)))
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    loaded = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in loaded.get_outputs()]
    return lambda **feeds: dict(zip(names, loaded.run(None, feeds), strict=True))


def _newest_opset():
    for opset in range(onnx.defs.onnx_opset_version(), 11, -1):
        graph = graphs.Graph(opset)
        graph.output("y", -graph.input("x", [1]))
        try:
            session(graph.to_model())
        except Exception:
            continue
        return opset
    return 11


OPSETS = list(range(11, _newest_opset() + 1))


def evaluate(function, *arrays, opset=17, dynamic=0):
    """Run graph code on arrays, whose first `dynamic` axes are left unknown while building."""
    graph = graphs.Graph(opset)
    feeds = {f"input{index}": np.asarray(array) for index, array in enumerate(arrays)}
    inputs = [
        graph.input(name, [None] * dynamic + list(array.shape[dynamic:]), array.dtype)
        for name, array in feeds.items()
    ]
    result = function(*inputs)
    for name, value in result.items() if isinstance(result, dict) else [("result", result)]:
        graph.output(name, value)
    model = graph.to_model()
    onnx.checker.check_model(model, full_check=True)
    outputs = session(model)(**feeds)
    return outputs if isinstance(result, dict) else outputs["result"]


def floats(values):
    return np.array(values, np.float32)


def passthrough(shapes, opset=17, dtype=np.float32, names=None):
    """A model that returns its inputs in0, in1, ... as its outputs."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    names = names or [f"out{index}" for index in range(len(shapes))]
    graph = helper.make_graph(
        [helper.make_node("Identity", [f"in{i}"], [n], f"pass{i}") for i, n in enumerate(names)],
        "detector",
        [helper.make_tensor_value_info(f"in{i}", element, s) for i, s in enumerate(shapes)],
        [helper.make_tensor_value_info(n, element, s) for n, s in zip(names, shapes, strict=True)],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


def boxes_detector(classes=3, **settings):
    return passthrough([["B", "N", 4], ["B", "N", classes]], **settings)


def crowd(seed, batch=1, anchors=60, classes=3):
    """Overlapping boxes [B, N, 4] and their scores [B, N, C]."""
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 60, (batch, anchors, 2))
    boxes = np.concatenate([starts, starts + rng.uniform(20, 40, starts.shape)], -1)
    return floats(boxes), floats(rng.random((batch, anchors, classes)) ** 2)


def assert_same_detections(actual, expected, atol=1e-5):
    assert expected["count"].sum() > 0, "a comparison of no detections proves nothing"
    for name in ("count", "labels"):
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)
    for name in ("scores", "boxes"):
        np.testing.assert_allclose(actual[name], expected[name], 1e-5, atol, strict=True)


def photo_feed(spliced, path):
    """A photo as the input of a spliced model, prepared as its recipe says."""
    image = image_input(spliced)
    return image.feed(prepare(read_image(path), image.size, read_recipe(spliced).options))


def constant_detector(outputs, shape=(1, 3, 640, 640), dtype=np.float32, opset=17):
    """A model that takes `image` and always gives these arrays, as out0, out1, ..."""
    graph = graphs.Graph(opset)
    graph.input("image", shape, dtype)
    for index, array in enumerate(outputs):
        graph.output(f"out{index}", graph.constant(array))
    return graph.to_model()
