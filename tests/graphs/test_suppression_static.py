"""A static model gives the default model's detections, in shapes that no data changes."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxpost
from onnxpost import OnnxpostError, graphs, reference
from onnxpost.model.structure import all_graphs, all_nodes
from onnxpost.utils.images import read_image
from tests.support.helpers import (
    KINDS,
    assert_same_detections,
    crowd,
    evaluate,
    passthrough,
    session,
)

DETECTOR = passthrough([[1, 9, 8400]])


def attach(**options):
    return onnxpost.attach(DETECTOR, head="yolov8", static=True, verify=False, **options)


@pytest.mark.parametrize("kind", ["hard", "soft-linear", "soft-gaussian"])
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(
    ("passing", "equal"), [(100, 0), (3000, 0), (3000, 2500)], ids=["few", "best", "all"]
)
def test_no_candidate_is_lost(kind, multi_label, passing, equal):
    """One case for each attempt. In the last, the best candidates all have the same box."""
    boxes, scores = crowd(1, batch=2, anchors=3000, classes=5)
    scores[1, passing:] = scores[0, 50:] = 0
    scores[1] *= 0.9
    boxes[1, :equal], scores[1, :equal] = [0, 0, 50, 50], scores[1, :equal] / 10 + 0.9
    options = {"nms": kind, "max_det": 60, "multi_label": multi_label, "sigma": 0.1}
    found = evaluate(lambda b, s: graphs.nms(b, s, static=True, **options), boxes, scores)
    assert_same_detections(found, reference.nms(boxes, scores, **options))
    assert found["anchors"].max() >= equal


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("score", [0.3, 0.93])
def test_a_cap_for_each_level(multi_label, score):
    shapes = [[1, 64 + 3, side, side] for side in (20, 10, 5)]
    detector, rng = passthrough(shapes), np.random.default_rng(0)
    feeds = {f"in{i}": rng.normal(size=shape).astype("f") * 1.5 for i, shape in enumerate(shapes)}
    head = onnxpost.Head.parse(
        {
            "name": "maps",
            "num_classes": 3,
            "box": "distances",
            "bins": 16,
            "activation": "sigmoid",
            "input_size": (160, 160),
            "priors": {"strides": (8, 16, 32)},
            "tensors": [{"axes": "BCHW", "columns": ("box", "classes")}],
        }
    )
    options = {"top_k": 4, "top_k_per": "level", "multi_label": multi_label, "score": score}
    default, static = (
        session(onnxpost.attach(detector, head=head, static=each, verify=False, **options))(**feeds)
        for each in (False, True)
    )
    assert_same_detections(static, default, atol=1e-4)
    assert 4 < static["count"][0] <= 12


@pytest.mark.parametrize("kind", KINDS)
def test_every_shape_is_known_and_it_loads_without_a_warning(kind, capfd):
    model = attach(nms=kind, top_k=100 if kind == "matrix" else None, multi_label=True)
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    for graph in all_graphs(inferred.graph):
        for value in (*graph.input, *graph.output):
            assert all(dim.dim_value for dim in value.type.tensor_type.shape.dim), value.name
    operators = {node.op_type for node in all_nodes(model)}
    assert not operators & {"If", "NonZero", "NonMaxSuppression", "Compress", "Scan"}
    assert ("Loop" in operators) == (kind not in ("matrix", "none"))
    onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert not capfd.readouterr().err


def test_matrix_nms_needs_a_cap_that_it_can_hold():
    with pytest.raises(OnnxpostError, match="--top-k 1000"):
        attach(nms="matrix")
    with pytest.raises(OnnxpostError, match="allows 15,000: lower --top-k"):
        attach(nms="matrix", top_k=3000, top_k_per="class")


def test_two_hundred_faces(zoo):
    frame = np.tile(read_image(zoo / "images" / "faces.jpg"), (1, 2, 2, 1))
    options = {"head": "yunet", "preprocess": True, "size": (1248, 2048), "verify": False}
    default, static = (
        session(onnxpost.attach(zoo / "models" / "yunet_dynamic.onnx", static=each, **options))(
            image=frame
        )
        for each in (False, True)
    )
    assert_same_detections(static, default, atol=0.01)
    assert static["count"][0] > 200
