"""The small trained Mask R-CNN, from the command line to masks that match the scenes."""

import json

import pytest
from PIL import Image

import onnxpost
from onnxpost import reference
from onnxpost.scenes import CLASS_NAMES, generate_scene
from tests.support.helpers import SHAPES

FOLDER = SHAPES.with_name("shapes_rcnn")
PARTS = [FOLDER / f"{name}.onnx" for name in ("backbone", "box_head", "mask_head")]
STYLE = FOLDER / "style.toml"


def found_share(scale=1, **options):
    """The shares of objects that are found, and of detections that are objects."""
    detector = onnxpost.Detector(onnxpost.chain(*PARTS, style=STYLE, score=0.3, **options))
    hits = objects = detections = 0
    for scene in map(generate_scene, range(25)):
        result = detector(scene.image.repeat(scale, 0).repeat(scale, 1))
        ours, theirs = result.masks[:, ::scale, ::scale], scene.masks[:, None]
        mask_overlaps = (ours & theirs).sum((2, 3)) / (ours | theirs).sum((2, 3))
        box_overlaps = reference.iou(scene.boxes * scale, result.boxes)
        same_class = scene.labels[:, None] + 1 == result.labels
        hits += (same_class & (mask_overlaps > 0.7) & (box_overlaps > 0.7)).any(1).sum()
        objects, detections = objects + len(scene.labels), detections + len(result)
    return hits / objects, hits / detections


@pytest.mark.parametrize("settings", [{}, {"preprocess": True, "scale": 2}], ids=str)
def test_it_finds_the_shapes_and_their_masks(settings):
    recall, precision = found_share(**settings)
    assert recall > 0.7 and precision > 0.85


def test_soft_nms_finds_more_of_a_crowd():
    assert found_share(nms="soft-gaussian")[0] > found_share(verify=False)[0]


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
