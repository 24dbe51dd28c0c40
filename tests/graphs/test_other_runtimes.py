"""The graphs need no more of a runtime than ONNX promises, and static ones survive float16."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_non_max_suppression, op_topk

import onnxpost
from compatibility import detectors
from onnxpost import graphs, reference
from onnxpost.model.structure import all_graphs, all_nodes
from tests.support.helpers import KINDS, assert_same_detections, crowd, floats, session

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(
        not hasattr(op_non_max_suppression.BoxInfo, "sort_key"),
        reason="the reference evaluator of older onnx releases has faults of its own",
    ),
]


class NonMaxSuppression(op_non_max_suppression.NonMaxSuppression):
    """Lists the boxes backwards, and keeps a score that equals the threshold. ONNX allows both."""

    op_domain = ""

    def _run(self, boxes, scores, most, iou, floor, center_point_box=None):
        (kept,) = super()._run(boxes, scores, most, iou, np.nextafter(floor, -np.inf)[None], 0)
        return (kept[::-1],)


class TopK(op_topk.TopK_11):
    """On the last axis, takes the last of equal values first, as OpenVINO may."""

    op_domain = ""

    def _run(self, x, k, **attributes):
        if attributes["axis"] % x.ndim < x.ndim - 1:
            return super()._run(x, k, **attributes)
        values, positions = super()._run(x[..., ::-1], k, **attributes)
        return values, x.shape[-1] - 1 - positions


class DequantizeLinear(OpRun):
    """The evaluator has none below opset 19."""

    op_domain = ""

    def _run(self, x, scale, zero_point=0, axis=1, **_):
        last = np.moveaxis(x, axis, -1).astype(np.float32)
        return (np.moveaxis((last - zero_point) * scale, -1, axis).astype(np.float32),)


def evaluator(model):
    loaded = ReferenceEvaluator(model, new_ops=[NonMaxSuppression, TopK, DequantizeLinear])
    return lambda **feeds: dict(zip(loaded.output_names, loaded.run(None, feeds), strict=True))


def nms_model(boxes, scores, **options):
    graph = graphs.Graph(19)
    inputs = graph.input("b", boxes.shape), graph.input("s", scores.shape)
    for name, value in graphs.nms(*inputs, **options).items():
        graph.output(name, value)
    return graph.to_model()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_label": True, "top_k": 9, "top_k_per": "class", "max_det": 8},
        {"agnostic": True, "top_k": 25},
        {"static": True, "top_k": 25, "max_det": 8},
    ],
    ids=str,
)
def test_full_and_empty_frames_with_equal_scores(kind, options):
    boxes, scores = crowd(0, anchors=40)
    scores, options = np.round(scores * 8) / 8, options | {"nms": kind, "iou": 0.3}
    run = evaluator(nms_model(boxes, scores, **options))
    assert_same_detections(run(b=boxes, s=scores), reference.nms(boxes, scores, **options))
    assert run(b=boxes, s=scores * 0)["count"].tolist() == [0]


MODELS = {
    "a batch": lambda: (detectors.synthetic(19, 3), {}),
    "keypoints": lambda: (detectors.shapes_on_frames("rgb", "keypoints"), {"preprocess": True}),
    "angles": lambda: (detectors.shapes(1, "angles"), {"tunable": True}),
    "masks": lambda: (detectors.shapes(1, "masks"), {}),
    "static masks": lambda: (detectors.shapes(1, "masks"), {"static": True, "max_det": 12}),
    "fused": lambda: (detectors.shapes(), {"fuse": True}),
    "two-stage": lambda: (
        detectors.two_stage(19, 5),
        {"style": "torchvision", "score": 0.3, "max_det": 5},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_whole_models_on_full_and_empty_frames(name):
    detector, options = MODELS[name]()
    join = onnxpost.chain if detector.heads else onnxpost.attach
    model = join(detector.model, *detector.heads, verify=False, **options)
    run, native = evaluator(model), session(model)
    for frame, is_full in zip(detector.frames, (True, False), strict=False):
        found, expected = run(**frame), native(**frame)
        assert expected["count"].any() == is_full
        for output, right in expected.items():
            assert found[output].shape == right.shape
            assert np.isclose(found[output], right, 1e-3, 1e-2).all() or right.dtype == bool
            assert (found[output] != right).sum() <= right.sum() / 100 or right.dtype != bool


def test_static_masks_are_cropped_without_the_and_that_webgpu_gets_wrong():
    model = onnxpost.attach(detectors.shapes_model(1, "masks"), static=True, max_det=12)
    (last,) = (node for node in model.graph.node if node.output[0] == "masks")
    assert last.op_type == "Greater"


def to_float16(model):
    """Every float32 tensor becomes float16, and nothing is spared or clamped."""

    def convert(tensor):
        if tensor.data_type == TensorProto.FLOAT:
            with np.errstate(over="ignore"):
                halves = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(halves, tensor.name))

    for graph in all_graphs(model.graph):
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT:
                value.type.tensor_type.elem_type = TensorProto.FLOAT16
        for tensor in graph.initializer:
            convert(tensor)
    for attribute in (each for node in all_nodes(model) for each in node.attribute):
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.FLOAT16
        elif attribute.name == "value":
            convert(attribute.t)
    onnx.checker.check_model(model, full_check=True)
    return model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("passing", [20, 600])
def test_static_graphs_in_float16(kind, rotated, passing):
    """Boxes from 4 to 4,000 pixels, each with a near twin, among more anchors than it can count."""
    rng, sides = np.random.default_rng(0), [4, 40, 400, 4000]
    objects = [[0, 0, side, side * tall, 0.5] for side in sides for tall in (0.5, 0.4375)]
    objects += [[7, 7, 7, 7, 0]] * 2
    boxes, scores = np.zeros((1, 5000, 5)), np.zeros((1, 5000, 2))
    anchors = 4000 + rng.permutation(1000)[:passing]
    boxes[0, anchors] = np.resize(objects, (passing, 5))
    scores[0, anchors, 1] = np.r_[np.linspace(0.95, 0.6, 10), np.full(passing - 10, 0.26)]
    boxes, scores = (x.astype(np.float16) for x in (boxes[..., : 4 + rotated], scores))
    options = {
        "nms": kind,
        "static": True,
        "max_det": 12,
        "top_k": 100 if kind == "matrix" else None,
    }
    found = evaluator(to_float16(nms_model(boxes, scores, **options)))(b=boxes, s=scores)
    expected = reference.nms(floats(boxes), floats(scores), **options)
    assert found["scores"].dtype == np.float16
    assert_array_equal(found["anchors"], expected["anchors"])
    assert_allclose(found["scores"], expected["scores"], atol=0.01)
    assert found["count"] == expected["count"] > 5
