"""What rides along with a box, the layouts, and static shapes."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from PIL import Image

import onnxpost
from onnxpost import Detector, OnnxpostError, reference
from onnxpost.graphs import Graph
from onnxpost.heads import Head
from onnxpost.inference.layouts import to_padded
from onnxpost.model.structure import all_nodes, declared_shape, metadata_of, rename
from onnxpost.spec.recipe import read_recipe
from tests.support.helpers import (
    KINDS,
    SHAPES,
    boxes_detector,
    constant_detector,
    crowd,
    floats,
    photo_feed,
    session,
)

LAYOUTS = ["padded", "ultralytics", "efficientnms", "flat"]
BOXES = floats([[[0, 0, 10, 10], [20, 20, 30, 40]]] * 3)
SCORES = floats([[[0.5, 0], [0, 0.75]], [[0, 0], [0, 0]], [[0.5, 0], [0, 0]]])


def in_layout(layout):
    model = onnxpost.attach(boxes_detector(2), head="boxes", layout=layout, max_det=3)
    onnx.checker.check_model(model, full_check=True)
    return session(model)(in0=BOXES, in1=SCORES)


def test_flat_layout():
    rows = [[0, 20, 20, 30, 40, 1, 0.75], [0, 0, 0, 10, 10, 0, 0.5], [2, 0, 0, 10, 10, 0, 0.5]]
    assert in_layout("flat")["output"].tolist() == rows


def test_ultralytics_layout():
    rows = [[20, 20, 30, 40, 0.75, 1], [0, 0, 10, 10, 0.5, 0], [0] * 6]
    assert in_layout("ultralytics")["output0"][0].tolist() == rows


def test_efficientnms_layout():
    found = in_layout("efficientnms")
    assert list(found) == ["num_dets", "det_boxes", "det_scores", "det_classes"]
    assert_array_equal(found["num_dets"], np.int32([[2], [0], [1]]), strict=True)
    assert_array_equal(found["det_classes"][0], np.int32([1, 0, -1]), strict=True)


def head_with(*extras, **fields):
    tensors = [{"axes": "BNC", "columns": ["box", "classes", *extras]}]
    return Head.parse({"name": "mine", "tensors": tensors, "num_classes": 1, **fields})


def rows_detector(width, prototypes=False, opset=17):
    """Takes an image of 32 x 48 and, apart from it, the head's tensors."""
    graph = Graph(opset)
    graph.input("pixels", ["B", 3, 32, 48])
    graph.output("out0", graph.input("rows", ["B", "N", width]), ["B", "N", width])
    if prototypes:
        graph.output("out1", graph.input("cells", ["B", 2, 8, 12]), ["B", 2, 8, 12])
    return graph.to_model()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["hard", "soft-gaussian"])
def test_keypoints_stay_with_their_boxes(layout, kind):
    head = head_with("keypoints", keypoints=(2, 2))
    model = onnxpost.attach(rows_detector(9), head=head, nms=kind, layout=layout, max_det=3)
    hit = [[0, 0, 9, 9, 0.5, 1, 2, 3, 4], [20, 0, 29, 9, 0.9, 5, 6, 7, 8]]
    outputs = session(model)(
        pixels=np.zeros((3, 3, 32, 48), "f"), rows=floats([hit, np.zeros((2, 9)), hit])
    )
    keypoints = to_padded(outputs, read_recipe(model), 3)["keypoints"].reshape(3, 12).tolist()
    assert keypoints == [[5, 6, 7, 8, 1, 2, 3, 4, 0, 0, 0, 0], [0] * 12, keypoints[0]]


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("static", [False, True])
def test_masks_are_sampled_and_cropped(opset, static):
    head = head_with("coefficients", coefficients=2)
    model = onnxpost.attach(rows_detector(7, True, opset), head=head, static=static, max_det=4)
    # The first prototype turns positive at x = 24, and the second is positive everywhere.
    cells = np.ones((3, 2, 8, 12), np.float32)
    cells[:, 0] = np.arange(12) - 5.5
    hit = [[10, 4.5, 40, 20, 0.9, 1, 0], [-9, 30, 3.2, 99, 0.8, 0, 1], [60, 0, 70, 9, 0.7, 0, 1]]
    feeds = {"pixels": np.zeros((3, 3, 32, 48), "f"), "cells": cells}
    masks = session(model)(rows=floats([hit, np.zeros((3, 7)), hit]), **feeds)["masks"]
    expected = np.zeros((3, 4 if static else 3, 32, 48), bool)
    expected[::2, 0, 5:20, 24:40] = expected[::2, 1, 30:, :4] = True
    assert_array_equal(masks, expected, strict=True)
    nothing = session(model)(rows=np.zeros((3, 3, 7), "f"), **feeds)["masks"]
    assert nothing.shape == (3, 4 if static else 0, 32, 48)


def test_extras_come_back_in_the_frames_pixels():
    head = head_with("keypoints", "coefficients", keypoints=(1, 3), coefficients=1)
    tensors = [[[[8, 16, 16, 24, 0.9, 8, 12, 0.5, 1]] * 2], np.ones((1, 1, 8, 8))]
    detector = constant_detector(tensors, (1, 3, 32, 32))
    model = onnxpost.attach(detector, head=head, preprocess=True)
    found = session(model)(image=np.zeros((1, 48, 96, 3), np.uint8))
    assert found["keypoints"][0, :2].tolist() == [[[24, 12, 0.5]], [[0, 0, 0]]]
    expected = np.zeros((1, 1, 48, 96), bool)
    expected[..., 24:48, 24:48] = True
    assert_array_equal(found["masks"], expected)
    with pytest.raises(OnnxpostError, match="cannot feed frames"):
        onnxpost.attach(detector, head=head, preprocess=True, layout="ultralytics")


def test_rotated_boxes_are_mapped_but_not_clipped():
    detector = constant_detector([[[[-4, 8, 16, 12, 0.9, 1]] * 2]], (1, 3, 32, 32))
    model = onnxpost.attach(detector, head=head_with("angle"), preprocess=True)
    found = session(model)(image=np.zeros((1, 48, 96, 3), np.uint8))
    assert_allclose(found["boxes"][0, :2], [[-12, 0, 48, 12], [0] * 4])
    assert_allclose(found["angles"][0, :2], [1, 0])
    with pytest.raises(OnnxpostError, match="parallelograms"):
        onnxpost.attach(detector, head=head_with("angle"), preprocess=True, fit="stretch")


@pytest.mark.parametrize("output", ["masks", "keypoints"])
def test_verify_sees_wrong_extras(output):
    head = head_with("keypoints", "coefficients", keypoints=(2, 2), coefficients=2)
    detector = rows_detector(11, prototypes=True)
    model = onnxpost.attach(detector, head=head, max_det=9)
    rename(model.graph, {output: "sound"})
    next(value for value in model.graph.output if value.name == "sound").name = output
    spoil = "Not" if output == "masks" else "Neg"
    model.graph.node.append(helper.make_node(spoil, ["sound"], [output], "spoil"))
    assert output[:-1] in str(onnxpost.verify(detector, model))


def test_a_cap_for_each_level():
    tensors = [{"axes": "BNC", "columns": ["box", "classes"]}]
    head = Head.parse({"name": "mine", "tensors": tensors, "priors": {"strides": [8, 16]}})
    levels = [np.dstack(crowd(seed, anchors=n, classes=1)) for seed, n in ((0, 16), (1, 4))]
    levels[1][..., 4] = 0.01, 0.03, 0.02, 0.04
    options = {"nms": "none", "score": 0, "top_k": 2, "top_k_per": "level"}
    model = onnxpost.attach(constant_detector(levels, (1, 3, 32, 32)), head=head, **options)
    found = session(model)(image=np.zeros((1, 3, 32, 32), "f"))["scores"][0, :5]
    assert_allclose(found, [*np.sort(levels[0][0, :, 4])[:-3:-1], 0.04, 0.03, 0])


@pytest.mark.parametrize("kind", KINDS)
def test_no_shape_of_a_static_graph_depends_on_the_data(kind):
    detector = constant_detector([*crowd(0, batch=2, anchors=2000)], (2, 3, 64, 64))
    options = {"nms": kind, "top_k": 1000 if kind == "matrix" else None}
    model = onnxpost.attach(detector, head="boxes", static=True, preprocess=True, **options)
    operators = {node.op_type for node in all_nodes(model)}
    assert not operators & {"NonZero", "NonMaxSuppression", "Compress", "Unique", "If"}
    assert ("Loop" in operators) == (kind not in ("matrix", "none"))
    assert [declared_shape(v) for v in model.graph.output] == [
        (2, 300, 4),
        (2, 300),
        (2, 300),
        (2,),
    ]
    found = session(model)(image=np.zeros((2, 64, 64, 3), np.uint8))
    expected = reference.nms(*crowd(0, batch=2, anchors=2000), **options)
    assert_allclose(found["scores"], expected["scores"], 1e-4)


def test_the_ultralytics_layout_says_so_in_the_metadata():
    metadata = metadata_of(onnxpost.attach(SHAPES, layout="ultralytics"))
    assert (metadata["end2end"], metadata["task"]) == ("True", "detect")
    assert metadata["names"] == metadata_of(onnx.load(SHAPES))["names"]


@pytest.mark.parametrize("name", ["yolov8n", "yolov8n_seg", "yolo11n_pose", "yolov5n"])
def test_ultralytics_predicts_with_our_model(zoo, tmp_path, name):
    ultralytics = pytest.importorskip("ultralytics")
    # Already 640 high, so that both feed the same pixels.
    photo = Image.open(zoo / "images" / "bus.jpg").resize((480, 640))
    original = zoo / "models" / f"{name}.onnx"
    onnxpost.attach(original, tmp_path / "out.onnx", nms="soft-gaussian", layout="ultralytics")
    (theirs,) = ultralytics.YOLO(tmp_path / "out.onnx")(photo, verbose=False)
    ours = Detector(onnxpost.attach(original, nms="soft-gaussian", verify=False))(photo)
    assert len(theirs.boxes) == len(ours) >= 4
    assert_allclose(theirs.boxes.conf, ours.scores, atol=1e-4)
    assert_allclose(theirs.boxes.xyxy, ours.boxes, atol=0.01)
    assert (theirs.masks is None) == (ours.masks is None)
    if ours.keypoints is not None:
        assert_allclose(theirs.keypoints.data[:3, :5], ours.keypoints[:3, :5], atol=0.01)


def test_masks_equal_ultralytics(zoo):
    torch, theirs = pytest.importorskip("torch"), pytest.importorskip("ultralytics.utils.ops")
    original, photo = zoo / "models" / "yolov8n_seg.onnx", zoo / "images" / "bus.jpg"
    model = onnxpost.attach(original)
    masks = session(model)(**photo_feed(model, photo))["masks"][0]
    raw = session(onnxpost.attach(original, layout="ultralytics"))(**photo_feed(model, photo))
    rows, prototypes = (
        torch.tensor(raw["output0"][0, : len(masks)]),
        torch.tensor(raw["output1"][0]),
    )
    expected = theirs.process_mask(prototypes, rows[:, 6:], rows[:, :4], (640, 640), upsample=True)
    assert masks.sum() > 50_000
    assert (masks != expected.numpy()).sum() <= 3
