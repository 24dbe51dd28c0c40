"""Files that earlier releases wrote or read open whole. They are never regenerated."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxpost
from onnxpost.model.structure import declared_shape, metadata_of
from onnxpost.rewrite.restoring import restore
from onnxpost.scenes import generate_scene
from onnxpost.spec.recipe import RECIPE_KEY, read_recipe
from onnxpost.testing import assert_detections_close, assert_matches_snapshot
from tests.support import parts


@pytest.fixture
def stored():
    """The files of format version 1. Its neighbours hold later ones."""
    return Path(__file__).parent / "stored/1"


def holds(opened, written):
    """Whether everything that was written is still there; later fields may be beside it."""
    if isinstance(written, dict):
        return all(holds(opened[key], value) for key, value in written.items())
    return opened == written


def test_a_spliced_model(stored):
    model = onnx.load(stored / "spliced.onnx")
    written = json.loads(metadata_of(model)[RECIPE_KEY])
    assert holds(read_recipe(model).model_dump(mode="json"), written)
    assert onnxpost.verify(stored / "detector.onnx", model)


def test_a_head_file(stored):
    again = onnxpost.attach(stored / "detector.onnx", head=stored / "head.toml")
    assert read_recipe(again).head == read_recipe(onnx.load(stored / "spliced.onnx")).head


def test_a_chains_recipe_and_its_style_file(stored):
    text, model = (stored / "chain.json").read_text(), onnx.ModelProto()
    helper.set_model_props(model, {RECIPE_KEY: text})
    assert holds(read_recipe(model).model_dump(mode="json"), json.loads(text))
    networks = parts.backbone(), parts.box_head(widths=(5, 16))
    again = onnxpost.chain(*networks, style=stored / "style.toml", verify=False)
    assert read_recipe(again).chain.style.proposals == read_recipe(model).chain.style.proposals
    assert read_recipe(again).chain.style.boxes == read_recipe(model).chain.style.boxes


def test_a_snapshot(stored):
    assert_matches_snapshot(stored / "spliced.onnx", stored / "snapshot.txt")


@pytest.mark.parametrize(
    "name", ["fused", "static", "chained", "0.2/tiled", "0.2/nv21", "0.2/tight", "../2/portable"]
)
def test_models_verify_and_detect_as_they_did(stored, name):
    model = stored / f"{name}.onnx"
    assert onnxpost.verify(stored / f"{'backbone' if name == 'chained' else 'network'}.onnx", model)
    then = json.loads(model.with_name("detections.json").read_text())[model.stem]
    frame = generate_scene(0).image[:100]
    now = onnxpost.Detector(model)(frame[:96, :, 1] if name == "0.2/nv21" else frame)
    expected = onnxpost.Result(*(np.array(then[key]) for key in ("boxes", "scores", "labels")))
    assert_detections_close(replace(now, masks=None), expected)


@pytest.mark.parametrize("name", ["static", "ultralytics"])
def test_the_detector_comes_back_with_its_own_input_and_metadata(stored, name):
    original = onnx.load(stored / "network.onnx")
    detector = restore(onnx.load(stored / f"{name}.onnx")).model
    assert metadata_of(detector) == metadata_of(original) == {"imgsz": "[64, 96]"}
    assert detector.graph.node == original.graph.node
    (image,) = detector.graph.input
    assert (image.name, declared_shape(image)[1:]) == ("images", (3, 128, 160))


def test_an_nv21_model_of_0_2_keeps_its_colours(stored):
    assert read_recipe(onnx.load(stored / "0.2/nv21.onnx")).options.yuv == "bt601"
    again = onnxpost.attach(
        stored / "network.onnx", head="yolov8", options=stored / "0.2/nv21.onnx"
    )
    assert read_recipe(again).options.yuv == "bt601"


def test_a_stored_calibration_gives_the_same_int8_detector(stored):
    assert onnxpost.verify(stored / "network.onnx", stored / "../2/int8.onnx")
