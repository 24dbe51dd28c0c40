"""Real detectors on real photos, against other people's implementations."""

import numpy as np
import pytest

import onnxpost
from onnxpost import graphs, reference
from tests.support.helpers import evaluate, photo_feed, session

PERSON, BUS = 0, 5


@pytest.mark.parametrize("name", ["yolov8n", "yolov8n_dynamic", "yolov8n_int8", "yolov5n"])
def test_the_bus_and_the_people(zoo, name):
    original, photo = zoo / "models" / f"{name}.onnx", zoo / "images" / "bus.jpg"
    model = onnxpost.attach(original, nms="soft-gaussian")
    labels = session(model)(**photo_feed(model, photo))["labels"][0].tolist()
    assert BUS in labels
    assert labels.count(PERSON) >= 3
    report = onnxpost.verify(original, model, [photo])
    assert report.ok
    assert report.compared_in_images >= 4


def test_hard_nms_equals_ultralytics(zoo):
    model = onnxpost.attach(zoo / "models" / "yolov8n.onnx")
    ours, theirs = session(model), session(zoo / "peers" / "yolov8n_ultralytics_nms.onnx")
    compared = 0
    for photo in sorted((zoo / "coco" / "images").iterdir()):
        feed = photo_feed(model, photo)
        found, rows = ours(**feed), theirs(**feed)["output0"][0]
        count = found["count"][0]
        assert count == (rows[:, 4] > 0).sum(), photo
        np.testing.assert_allclose(found["boxes"][0], rows[:, :4], atol=1e-3)
        np.testing.assert_allclose(found["scores"][0], rows[:, 4], atol=1e-6)
        np.testing.assert_array_equal(found["labels"][0, :count], rows[:count, 5])
        compared += count
    assert compared > 1000


def test_soft_nms_equals_opencv(zoo):
    cv2 = pytest.importorskip("cv2")
    original = zoo / "models" / "yolov8n.onnx"
    model, bare, compared = onnxpost.attach(original, verify=False), session(original), 0
    methods = {
        "linear": cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR,
        "gaussian": cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN,
    }
    for photo in sorted((zoo / "coco" / "images").iterdir())[::4]:
        head = bare(**photo_feed(model, photo))["output0"].transpose(0, 2, 1)
        boxes, scores = (
            reference.convert_boxes(head[..., :4], "cxcywh", "xyxy").round(),
            head[..., 4:],
        )
        rectangles = reference.convert_boxes(boxes[0], "xyxy", "xywh").astype(int)
        for decay, method in methods.items():
            options = {"decay": decay, "score": 0.01, "iou": 0.4321, "multi_label": True}
            build = lambda b, s, o=options: graphs.soft_nms(b, s, max_det=3000, **o)  # noqa: E731
            found = evaluate(build, boxes, scores)
            for label in np.flatnonzero(scores[0].max(0) > 0.01):
                passes = scores[0, :, label] > 0.01
                expected, _ = cv2.dnn.softNMSBoxes(
                    rectangles[passes], scores[0, passes, label], 0.01, 0.4321, 0, 0.5, method
                )
                ours = found["scores"][found["labels"] == label]
                np.testing.assert_allclose(ours, np.ravel(expected), 1e-4)
                compared += len(ours)
    assert compared > 2000
