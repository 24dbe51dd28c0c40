"""Every real detector is recognised, verifies, and finds what is in the photos."""

import functools

import numpy as np
import onnx
import pytest

import onnxpost
from onnxpost.reference import iou
from onnxpost.reference.frames.preprocess import Placement
from onnxpost.rewrite.splicing.bare_detector import examine
from onnxpost.spec.recipe import read_recipe
from onnxpost.utils.images import read_image
from tests.support.helpers import assert_same_detections, photo_feed, session

PERSON, BUS = 0, 5


@functools.cache
def detect(zoo, name, photo, **options):
    """The head's name and the detections, the boxes as fractions of the photo."""
    bare = onnx.load(zoo / "models" / f"{name}.onnx")
    del bare.metadata_props[:]  # evidence enough without it
    model = onnxpost.attach(bare, **options)
    recipe, feed = read_recipe(model), photo_feed(model, zoo / "images" / photo)
    found, canvas = session(model)(**feed), next(iter(feed.values())).shape[2:]
    frame = read_image(zoo / "images" / photo).shape[:2]
    *_, size, corner = Placement.of(frame, canvas, recipe.options.fit)
    boxes = found["boxes"][0, : found["count"][0]]
    return recipe.head.name, found, (boxes - corner[::-1] * 2) / (size[::-1] * 2)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("yolov8n_seg", "yolov8-seg"),
        ("yolo11n_pose", "yolov8-pose"),
        ("yolo11n_pose_int8_shared_scale", "yolov8-pose"),
        ("yolov5n", "yolov5"),
        ("yolox_nano", "yolox"),
        ("picodet_s", "picodet"),
        ("nanodet_m", "nanodet"),
    ],
)
def test_all_see_the_people_and_the_bus_where_yolov8_does(zoo, name, head):
    _, theirs, known = detect(zoo, "yolov8n", "bus.jpg", score=0.6)
    recognised, ours, boxes = detect(zoo, name, "bus.jpg")
    assert recognised == head
    assert sorted(theirs["labels"][0, : len(known)]) == [PERSON] * 3 + [BUS]
    for label, overlaps in zip(theirs["labels"][0], iou(known, boxes), strict=False):
        if label == PERSON or "pose" not in name:
            assert overlaps[ours["labels"][0, : len(boxes)] == label].max() > 0.7


@pytest.mark.parametrize(
    ("name", "head"),
    [("ultraface", "ultraface"), ("ultraface_raw", "ultraface-raw"), ("scrfd_500m", "scrfd")],
)
def test_all_see_the_faces_where_yunet_does(zoo, name, head):
    _, theirs, known = detect(zoo, "yunet_dynamic", "faces.jpg", score=0.6)
    recognised, ours, boxes = detect(zoo, name, "faces.jpg")
    assert recognised == head
    assert 44 <= len(boxes) <= len(known) + 2 <= 56
    assert (iou(boxes, known).max(1) > 0.5).mean() > 0.95
    if "keypoints" in ours:  # both are padded at the same scale
        twins = theirs["keypoints"][0, iou(boxes, known).argmax(1)]
        assert abs(ours["keypoints"][0, : len(boxes)] - twins).mean() < 1


@pytest.mark.parametrize(
    ("decoded", "raw", "head", "photo"),
    [
        ("ultraface", "ultraface_raw", "ultraface", "faces.jpg"),
        ("yolov5n", "yolov5n_raw", "yolov5-stock", "bus.jpg"),
    ],
)
def test_raw_heads_equal_their_makers_decoded_exports(zoo, decoded, raw, head, photo):
    ours = detect(zoo, raw, photo, head=head, score=0.05)[1]
    assert_same_detections(ours, detect(zoo, decoded, photo, score=0.05)[1], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "block", "branches"),
    [("yolov8n", 22, (2, 3)), ("yolov8n_seg", 22, (2, 3, 4)), ("yolo11n_pose", 23, (2, 3, 4))],
)
def test_a_cut_yolov8_equals_the_whole(zoo, name, block, branches):
    cuts = [
        f"/model.{block}/cv{branch}.{level}/cv{branch}.{level}.2/Conv_output_0"
        for level in range(3)
        for branch in branches
    ] + ["output1"] * ("seg" in name)
    head, ours, _ = detect(zoo, name, "bus.jpg", outputs=tuple(cuts))
    whole = detect(zoo, name, "bus.jpg")[1]
    assert (head, ours.keys()) == ("yolov8-cut", whole.keys())
    assert_same_detections(ours, whole, atol=1e-3)
    if "keypoints" in whole:
        np.testing.assert_allclose(ours["keypoints"], whole["keypoints"], atol=1e-3)
    if "masks" in whole:
        assert (ours["masks"] != whole["masks"]).mean() < 1e-4 < whole["masks"].mean()


@pytest.mark.parametrize(("name", "grey"), [("yunet_dynamic", False), ("nanodet_m", True)])
def test_a_few_photos_do_not_replace_a_scaling_that_works(zoo, name, grey):
    paths = [*sorted((zoo / "coco" / "images").iterdir())[:2], zoo / "images" / "faces.jpg"]
    photos = [read_image(path)[..., :: 3 if grey else 1] for path in paths]
    model = zoo / "models" / f"{name}.onnx"
    found = onnxpost.inspect(model, head=name.partition("_")[0], images=photos)
    assert found.confirmation.pixels.kind == "convention"


def test_a_familys_network_shows_behind_another_decoding(zoo):
    model = onnx.load(zoo / "peers" / "yolov8n_ultralytics_nms.onnx")
    del model.metadata_props[:]
    assert str(onnxpost.inspect(model).confirmation.fit).endswith("letterbox, as yolov8 has it")


def test_three_levels_of_picodet_are_not_taken_for_nanodet(zoo):
    model = onnx.load(zoo / "models" / "picodet_s.onnx")
    outputs = [each.name for at, each in enumerate(model.graph.output) if at % 4 != 3]
    assert "--head picodet or --head nanodet" in onnxpost.inspect(model, outputs=outputs).question


def test_an_end_to_end_head_needs_a_name_for_each_class(zoo):
    with pytest.raises(onnxpost.OnnxpostError, match="has 2 names, but the model has 80 classes"):
        onnxpost.attach(zoo / "wild" / "yolo26n_int8.onnx", names="person,bus", classes="bus")


@pytest.mark.parametrize(
    ("name", "claimed", "right"),
    [
        ("yolox_nano", "yolov5", "yolox"),
        ("yolov5n", "yolox", "yolov5"),
        ("picodet_s", "scrfd", "picodet"),
    ],
)
def test_a_wrong_name_is_refused(zoo, name, claimed, right):
    with pytest.raises(onnxpost.OnnxpostError, match=f"Use --head {right}$"):
        examine(onnx.load(zoo / "models" / f"{name}.onnx"), claimed)
