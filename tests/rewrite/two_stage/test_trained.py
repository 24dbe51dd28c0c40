"""The small trained Mask R-CNN, from the command line to masks that match the scenes."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

import onnxpost
from onnxpost import reference
from onnxpost.check.verification.checks import chained
from onnxpost.scenes import CLASS_NAMES, generate_scene
from onnxpost.spec.recipe import read_recipe
from tests.support.helpers import SHAPES

FOLDER = SHAPES.with_name("shapes_rcnn")
PARTS = [FOLDER / f"{name}.onnx" for name in ("backbone", "box_head", "mask_head")]
STYLE = FOLDER / "style.toml"


def found_share(scale=1, scenes=15, overlap=0.7, **options):
    """The shares of objects that are found, and of detections that are objects."""
    detector = onnxpost.Detector(onnxpost.chain(*PARTS, style=STYLE, score=0.3, **options))
    hits = objects = detections = 0
    for scene in map(generate_scene, range(scenes)):
        result = detector(scene.image.repeat(scale, 0).repeat(scale, 1))
        ours, theirs = result.masks[:, ::scale, ::scale], scene.masks[:, None]
        mask_overlaps = (ours & theirs).sum((2, 3)) / (ours | theirs).sum((2, 3))
        box_overlaps = reference.iou(scene.boxes * scale, result.boxes)
        same_class = scene.labels[:, None] + 1 == result.labels
        hits += (same_class & (np.minimum(mask_overlaps, box_overlaps) > overlap)).any(1).sum()
        objects, detections = objects + len(scene.labels), detections + len(result)
    return hits / objects, hits / detections


def test_it_finds_the_shapes_and_their_masks():
    recall, precision = found_share(preprocess=True, scale=2)
    assert recall > 0.7 and precision > 0.85


@pytest.mark.parametrize(
    "options",
    [
        {"size": (192, 192), "preprocess": True},
        {"size": (256, 256), "preprocess": True, "fit": "letterbox"},
        {"size": (136, 400), "layout": "efficientnms", "tunable": True},
        {"size": (160, 192), "preprocess": True, "fit": "stretch", "layout": "flat"},
        {"size": (512, 160), "preprocess": True, "fit": "tight", "stride": 32},
        {"agnostic": True, "multi_label": False, "top_k": 50, "plus_one": True, "min_size": 4},
    ],
    ids=str,
)
def test_it_finds_them_at_other_sizes_and_with_other_options(options):
    assert found_share(scenes=8, overlap=0.5, verify=False, **options)[0] > 0.85


@pytest.mark.parametrize("side", [70, 256, 640])
def test_the_strides_do_not_follow_the_size(side):
    model = onnxpost.chain(*PARTS[:2], style=STYLE, size=(side, side), verify=False)
    assert read_recipe(model).chain.rpn_strides == (4, 8, 16, 32)


@pytest.mark.parametrize(("drift", "ok"), [(2e-4, True), (0.05, False)])
def test_the_networks_may_round_otherwise_when_no_stage_is_watched(monkeypatch, drift, ok):
    class Drifting(chained.Session):
        def __call__(self, feeds):
            found = super().__call__(feeds)
            return found | {"scores": found["scores"] + drift * (found["scores"] > 0)}

    monkeypatch.setattr(chained, "Session", Drifting)
    with nullcontext() if ok else pytest.raises(onnxpost.VerificationError, match="optimise"):
        onnxpost.chain(*PARTS[:2], style=STYLE, score=0.001)


def test_expected_detections_expose_a_wrong_style(cli, tmp_path):
    right = onnxpost.Detector(onnxpost.chain(*PARTS[:2], style=STYLE, verify=False))
    rows = ["image,x1,y1,x2,y2,score,label"]
    for seed in range(3):
        Image.fromarray(generate_scene(seed).image).save(photo := tmp_path / f"{seed}.png")
        found = right(photo)
        for box, score, label in zip(found.boxes, found.scores, found.labels, strict=True):
            rows.append(",".join(map(str, [photo.name, *box, score, label])))
    (tmp_path / "own.csv").write_text("\n".join(rows))
    wrong = tmp_path / "wrong.toml"
    wrong.write_text(STYLE.read_text().replace("[10.0, 10.0, 5.0, 5.0]", "[1, 1, 1, 1]"))
    flags = "--images", tmp_path, "--expect", tmp_path / "own.csv", "--no-verify"
    result = cli("chain", *PARTS[:2], "--style", wrong, "-o", tmp_path / "out.onnx", *flags)
    assert "does not give the detections" in result.err and not (tmp_path / "out.onnx").exists()
    result = cli("chain", *PARTS[:2], "--style", STYLE, "-o", tmp_path / "out.onnx", *flags)
    assert result.status == 0 and "detections reproduced" in result.out


def test_soft_nms_finds_more_of_a_crowd():
    assert found_share(nms="soft-gaussian", verify=False)[0] > found_share(verify=False)[0]


def test_the_commands(cli, tmp_path):
    output, photo, scene = tmp_path / "rcnn.onnx", tmp_path / "scene.png", generate_scene(1)
    Image.fromarray(scene.image).save(photo)
    result = cli("chain", *PARTS, "--style", STYLE, "-o", output, "--score", "0.8", "--json")
    report = json.loads(result.out)
    assert report["verification"]["compared"] > 0
    assert report["recipe"]["chain"]["rpn_strides"] == [4, 8, 16, 32]
    assert "torchvision, 4 classes" in cli("inspect", output).out
    result = cli("verify", PARTS[0], output, photo)
    assert result.status == 0 and "from images" in result.out
    assert CLASS_NAMES[scene.labels[-1]] in cli("run", output, photo).out


def test_bad_input_writes_nothing(cli, tmp_path):
    output = tmp_path / "rcnn.onnx"
    result = cli("chain", *PARTS, "--style", "torchvision", "-o", output)
    assert result.status == 2 and "[anchors]" in result.err and not output.exists()
    style = tmp_path / "style.toml"
    style.write_bytes(STYLE.read_bytes())
    result = cli("chain", *PARTS, "--style", style, "-o", style)
    assert result.status == 2 and style.read_bytes() == STYLE.read_bytes()
