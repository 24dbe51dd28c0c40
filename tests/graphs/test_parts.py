"""A user's own pipeline from the public builders equals the one that `attach` writes."""

import numpy as np
import pytest

import onnxpost
from compatibility.detectors import photos, shapes_model
from onnxpost import OnnxpostError, graphs, reference
from onnxpost.spec.recipe import read_recipe
from tests.support.helpers import assert_same_detections, evaluate, session

FRAMES = photos()[0][None, :122].repeat(2, 1).repeat(2, 2)


@pytest.mark.parametrize("dynamic", [0, 3])
def test_letterbox_decode_and_nms(dynamic):
    detector = shapes_model(1, "keypoints")
    attached = onnxpost.attach(detector, preprocess=True, verify=False)
    head, expected = read_recipe(attached).head, session(attached)(image=FRAMES)
    boxed = evaluate(lambda x: graphs.letterbox(x, (160, 160)), FRAMES, dynamic=dynamic)
    (rows,) = session(detector)(images=boxed["pixels"]).values()

    def detect(rows):
        decoded = graphs.decode_head(head, [rows])
        return graphs.nms(decoded["boxes"], decoded["scores"]) | {"points": decoded["keypoints"]}

    found = evaluate(detect, rows, dynamic=min(dynamic, 1))
    corners = (found["boxes"].reshape(-1, 2) - boxed["offset"]) * boxed["scale"]
    found["boxes"] = corners.clip(0, (320, 244)).reshape(1, -1, 4).astype("f")
    assert_same_detections(found, expected, atol=1e-3)
    for name, values in reference.letterbox(FRAMES, (160, 160)).items():
        np.testing.assert_allclose(boxed[name], values, atol=1e-5)
    np.testing.assert_allclose(found["points"], reference.decode_head(head, [rows])["keypoints"])


def test_mistakes_are_named():
    graph = graphs.Graph()
    with pytest.raises(OnnxpostError, match="expected uint8 frames"):
        graphs.letterbox(graph.input("x", [1, 3, 8, 8]), (8, 8))
    with pytest.raises(OnnxpostError, match="nms is not an option of letterbox"):
        reference.letterbox(FRAMES, (8, 8), nms="hard")
    with pytest.raises(OnnxpostError, match=r"inspect\(model\).fitted_head"):
        graphs.decode_head("yolov8", [graph.input("rows", [1, 7, 21])])
