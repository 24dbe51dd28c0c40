"""The difference in behaviour."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.check.graphdiff.detections import DetectionDifference
from onnxpost.inference.result import Result
from onnxpost.scenes import generate_scene
from onnxpost.spec.style import load_style
from tests.support.helpers import SHAPES, boxes_detector, floats
from tests.support.mutations import retrained


def result(*rows, **extras):
    table = floats(rows).reshape(-1, 6)
    return Result(table[:, :4], table[:, 4], table[:, 5].astype(np.int32), **extras)


def compared(old, new, **tolerances):
    found = DetectionDifference(**tolerances)
    found.add("a.jpg", old, new)
    return found


def attached(detector=SHAPES, **options):
    return onnxpost.attach(detector, verify=False, **options)


def test_each_kind_of_change():
    kept, moved, rescored, lost = ([x, 0, x + 10, 10, 0.9, 1] for x in (0, 20, 40, 60))
    new = result([60, 0, 70, 10, 0.9, 2], [40, 0, 50, 10, 0.5, 1], [22, 0, 32, 10, 0.9, 1], kept)
    assert str(compared(result(kept, moved, rescored, lost), new)).splitlines() == [
        "1 kept, 1 lost, 1 new, 1 moved, 1 rescored in 1 image",
        "~ moved: class 1 at [20.0, 0.0, 30.0, 10.0] → [22.0, 0.0, 32.0, 10.0] scoring 0.900 "
        "(by 2 px) in a.jpg",
        "~ rescored: class 1 at [40.0, 0.0, 50.0, 10.0] scoring 0.900 → 0.500 in a.jpg",
        "- lost: class 1 at [60.0, 0.0, 70.0, 10.0] scoring 0.900 in a.jpg",
        "+ new: class 2 at [60.0, 0.0, 70.0, 10.0] scoring 0.900 in a.jpg",
    ]


def test_order_never_matters_even_among_duplicates_and_empty_boxes():
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 3, (500, 6))
    assert compared(result(*rows), result(*rng.permutation(rows))).kept == 500
    assert compared(result(*rows), result(*rng.permutation(rows[1:]))).counts["lost"] == 1


def test_a_lost_box_does_not_take_its_neighbour():
    neighbour = [1, 0, 11, 10, 0.5, 0]
    found = compared(result([0, 0, 10, 10, 0.9, 0], neighbour), result(neighbour))
    assert (found.kept, [change.kinds for change in found.changes]) == (1, [["lost"]])


@pytest.mark.parametrize(
    ("name", "before", "after", "kind"),
    [
        ("keypoints", [[[1, 2, 0.5]]], [[[1, 3, 0.5]]], "moved"),
        ("keypoints", [[[1, 2, 0.5]]], [[[1, np.nan, 0.5]]], "moved"),
        ("keypoints", [[[1, 2, 0.5]]], [[[1, 2, 0.6]]], "rescored"),
        ("angles", [0.0], [0.1], "moved"),
        ("masks", [[[True, True]]], [[[True, False]]], "moved"),
    ],
)
def test_extras_count(name, before, after, kind):
    row = [0, 0, 10, 10, 0.9, 0]
    old, new = (result(row, **{name: np.array(values)}) for values in (before, after))
    assert compared(old, old).equal
    assert compared(old, new).counts[kind] == 1
    assert compared(old, result(row)).unlike == [name]


def test_no_detections_are_not_equal():
    assert not compared(result(), result()).equal
    with pytest.raises(OnnxpostError, match="nothing to compare"):
        onnxpost.diff_runs(attached(), attached(), np.full((50, 50, 3), 200, np.uint8))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"layout": "flat"},
        {"tunable": True},
        {"preprocess": True},
        {"standalone": True},
        {"preprocess": True, "pixels": "rgba"},
    ],
)
def test_other_forms_of_one_recipe_behave_alike_without_images(options):
    found = onnxpost.diff_runs(attached(**options), attached())
    assert found.equal, str(found)
    assert found.kept > 300
    assert "synthetic" in str(found)


@pytest.mark.parametrize("detector", [SHAPES, boxes_detector()], ids=["shapes", "no image"])
@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ({"score": 0.25}, {"score": 0.251}, "lost"),
        ({"iou": 0.7}, {"iou": 0.705}, "new"),
        ({"max_det": 300}, {"max_det": 299}, "lost"),
        ({"nms": "soft-gaussian"}, {"nms": "soft-gaussian", "sigma": 0.6}, "rescored"),
    ],
)
def test_a_small_change_of_options_shows_without_images(detector, old, new, kind):
    assert onnxpost.diff_runs(attached(detector, **old), attached(detector, **new)).counts[kind] > 0


def test_other_weights_show_without_images():
    detector = onnx.load(SHAPES)
    tensor = max(detector.graph.initializer, key=lambda each: len(each.raw_data))
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 1.2, tensor.name))
    found = onnxpost.diff_runs(attached(), attached(detector))
    assert found.changes
    assert found.source == "6 generated scenes"


def test_two_bare_detectors():
    photo, detector = generate_scene(0).image, onnx.load(SHAPES)
    assert onnxpost.diff_runs(SHAPES, detector, photo).kept == len(
        onnxpost.Detector(attached())(photo)
    )
    assert onnxpost.diff_runs(SHAPES, retrained(detector, 0.05), photo).counts["moved"]


def test_exchanged_class_names_differ():
    found = onnxpost.diff_runs(attached(), attached(names="square,circle,triangle"))
    assert found
    assert "class names: 0 from 'circle' to 'square', 1 from 'square' to 'circle'" in str(found)


def test_synthetic_outputs_do_not_vouch_for_what_they_skip():
    blind = {"score": 0.9999}
    with pytest.raises(OnnxpostError, match="only photos"):
        onnxpost.diff_runs(attached(**blind), attached(**blind, channels="bgr"))


@pytest.mark.parametrize(
    ("old", "new", "flag"),
    [
        ({"tile": 640}, {"preprocess": True}, "--tile"),
        ({"tile": 640}, {"tile": 640, "overlap": 0.3}, "--overlap"),
        ({"fuse": True}, {"fuse": True, "max_det": 200}, "--max-det"),
    ],
)
def test_scenes_alone_do_not_vouch_for_options_that_they_cannot_try(old, new, flag):
    with pytest.raises(OnnxpostError, match=f"differ in {flag}, which only photos"):
        onnxpost.diff_runs(attached(**old), attached(**new))


def test_scenes_alone_do_not_vouch_for_another_style():
    folder = SHAPES.with_name("shapes_rcnn")
    parts, style = (
        (folder / "backbone.onnx", folder / "box_head.onnx"),
        load_style(folder / "style.toml"),
    )
    styles = style, style.replace(boxes=style.boxes.replace(min_side=8))
    with pytest.raises(OnnxpostError, match="differ in --style, which only photos"):
        onnxpost.diff_runs(*(onnxpost.chain(*parts, style=each, verify=False) for each in styles))


def test_the_command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnxpost.attach(SHAPES, "hard.onnx", verify=False, iou=0.3)
    onnxpost.attach(SHAPES, "soft.onnx", verify=False, nms="soft-gaussian")
    (tmp_path / "photos").mkdir()
    assert "no images in photos" in cli("diff", "hard.onnx", "soft.onnx", "--run", "photos").err
    for seed in range(3):
        Image.fromarray(generate_scene(seed).image).save(f"photos/{seed}.png")
    status, out, _ = cli("diff", "hard.onnx", "hard.onnx", "--run", "photos/0.png")
    assert (status, out[:6]) == (0, "Equal:")
    status, out, _ = cli("diff", "hard.onnx", "soft.onnx", "--run", "photos", "--json")
    report = json.loads(out)
    assert (status, report["equal"], report["images"]) == (1, False, 3)
    assert report["new"] > 0 < report["kept"]
    assert cli("diff", SHAPES, "soft.onnx", "--run", "photos").status == 0
    assert cli("diff", "hard.onnx", "soft.onnx", "--run", "none.png").status == 2
