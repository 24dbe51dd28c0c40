"""`attach --int8` on the bundled detector. It is too small to gain, so the times are made up."""

import hashlib
import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.check.evaluation.agreement import Agreement
from onnxpost.check.evaluation.search import Estimate
from onnxpost.check.verification.timing import Timing
from onnxpost.model.structure import all_nodes, copy_of
from onnxpost.reference import iou
from onnxpost.scenes import CLASS_NAMES, generate_scene
from onnxpost.workflows import quantise
from onnxpost.workflows.attach import attach_and_report
from tests.support.helpers import SHAPES

SCENES = [generate_scene(seed) for seed in range(12)]
PHOTOS = [scene.image for scene in SCENES]
KNOWN = {"head": "yolov8", "size": (160, 160), "int8": True}


@pytest.fixture(autouse=True)
def half_the_time(monkeypatch):
    monkeypatch.setattr(quantise, "in_turns", lambda *_: Timing(2, 1, "faster", ""))


def recall(model):
    """Of the drawn objects, in scenes that quantising did not see."""
    detector, hits = onnxpost.Detector(model), []
    for scene in map(generate_scene, range(100, 110)):
        found = detector(Image.fromarray(scene.image))
        right = (iou(scene.boxes, found.boxes) > 0.6) & (scene.labels[:, None] == found.labels)
        hits += right.any(1).tolist()
    return np.mean(hits)


def with_weights(change):
    """The bundled detector, after `change` has edited the weights of its first two layers."""
    model = onnx.load(SHAPES)
    names = [name for n in model.graph.node if n.op_type == "Conv" for name in n.input[1:]][:3]
    stored = [next(t for t in model.graph.initializer if t.name == name) for name in names]
    change(*(arrays := [numpy_helper.to_array(tensor).copy() for tensor in stored]))
    for tensor, array in zip(stored, arrays, strict=True):
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model


def one_loud_channel(weights, bias, next_weights):
    """The same detector in float. In 8 bits, one channel leaves the others no steps."""
    weights[0] *= 4096
    bias[0] *= 4096
    next_weights[:, 0] /= 4096


@pytest.mark.parametrize(
    "options",
    [
        {"fuse": True, "preprocess": True},
        {"portable": True, "top_k": 128, "frame": (160, 160), "pixels": "nv12"},
        {"tile": 128},
    ],
)
def test_it_detects_and_verifies_without_the_photos(options):
    model = onnxpost.attach(SHAPES, images=PHOTOS, verify=False, **KNOWN, **options)
    assert "QuantizeLinear" in {node.op_type for node in all_nodes(model)}
    assert recall(model) > 0.85
    assert onnxpost.verify(SHAPES, model).ok


def test_the_same_photos_give_the_same_bytes_and_the_model_can_be_used_again():
    model = onnxpost.attach(SHAPES, images=PHOTOS, **KNOWN)
    shuffled = [*PHOTOS[::-1], PHOTOS[3]]
    assert model == onnxpost.attach(SHAPES, images=shuffled, verify=False, **KNOWN)
    assert not onnxpost.verify(with_weights(lambda weights, *_: weights.fill(0.1)), model).ok

    again = attach_and_report(model, nms="soft-gaussian")
    assert recall(again.model) > 0.85
    assert "int8" not in " ".join(again.prepared.restored.notes)
    with pytest.raises(OnnxpostError, match="quantised already"):
        onnxpost.attach(model, images=PHOTOS, int8=True)
    stripped = copy_of(model)
    next(each for each in stripped.metadata_props if "calibration" in each.key).value = "{}"
    with pytest.raises(OnnxpostError, match="lost or damaged"):
        onnxpost.verify(SHAPES, stripped)


def test_the_layers_that_would_ruin_it_stay_in_float():
    model = with_weights(one_loud_channel)
    made = attach_and_report(model, images=PHOTOS, **KNOWN)
    first, second, *_ = (node.output[0] for node in model.graph.node if node.op_type == "Conv")
    assert {*made.quantisation.float_layers} == {first, second}
    assert recall(made.model) > 0.85
    assert onnxpost.verify(model, made.model).ok


def test_labels_through_the_command(cli, tmp_path):
    for index, scene in enumerate(SCENES):
        Image.fromarray(scene.image).save(tmp_path / f"{index}.png")
        low, high = np.split(scene.boxes.clip(0, 160) / 160, 2, 1)
        rows = np.c_[scene.labels, (low + high) / 2, high - low]
        np.savetxt(tmp_path / f"{index}.txt", rows, "%d %f %f %f %f")
    (tmp_path / "classes.txt").write_text("\n".join(CLASS_NAMES))
    flags = "--int8", "--size", "160,160", "--images", tmp_path, "--labels", tmp_path, "--json"
    result = cli("attach", SHAPES, "-o", tmp_path / "out.onnx", "--no-verify", *flags)
    assert result.status == 0, result.err
    report = json.loads(result.out)
    assert report["recipe"]["options"]["int8"]
    assert report["quantisation"]["photos"] == [6, 6]
    assert 0 < abs(report["quantisation"]["ap_change"]["value"]) < 0.1


@pytest.mark.parametrize(
    ("agreement", "lost", "ap", "accurate"),
    [
        (0.9, 7, None, True),
        (0.9, 8, None, False),
        (0.8, 0, None, False),
        (0.8, 0, (-0.002, -0.008, 0.004), True),
        (0.5, 0, (-0.002, -0.008, 0.004), False),
        (0.9, 0, (-0.03, -0.04, -0.02), False),
        (0.9, 0, (-0.03, -0.06, 0.0), True),
        (0.8, 0, (0.0, -0.03, 0.03), False),
    ],
)
def test_ap_decides_where_it_can_tell(agreement, lost, ap, accurate):
    report = quantise.Quantisation(
        1, (), (1, 1), Agreement(agreement, 100, lost), ap and Estimate(*ap)
    )
    assert report.accurate == accurate


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give --images 10 or more"),
        ({"images": PHOTOS[:4] * 3}, "10 or more different ones.*not 4"),
        ({"images": [np.full((160, 160, 3), 200 + n, np.uint8) for n in range(10)]}, "only 0 obj"),
        ({"images": PHOTOS, "standalone": True}, "--int8 rewrites the detector"),
        ({"images": PHOTOS}, r"(?s)both accurate and faster.*agreement.*0\.90 of the time"),
    ],
)
def test_refusals(options, message, monkeypatch, tmp_path):
    monkeypatch.setattr(quantise, "in_turns", lambda *_: Timing(10, 9, "faster", ""))
    with pytest.raises(OnnxpostError, match=message):
        onnxpost.attach(SHAPES, tmp_path / "out.onnx", **KNOWN, **options)
    assert not list(tmp_path.iterdir())


def test_labels_without_an_object_in_the_held_out_photos(tmp_path):
    for index, photo in enumerate(
        sorted(PHOTOS, key=lambda p: hashlib.sha256(p.tobytes()).digest())
    ):
        Image.fromarray(photo).save(tmp_path / f"{index}.png")
    (tmp_path / "0.txt").write_text("0 0.5 0.5 0.2 0.2")  # the first in this order calibrates
    with pytest.raises(OnnxpostError, match="too low to show a loss"):
        onnxpost.attach(SHAPES, labels=tmp_path, **KNOWN)
