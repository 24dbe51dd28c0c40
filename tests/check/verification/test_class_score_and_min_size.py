"""Class thresholds and the least size hold in every kind of model, and `verify` sees faults."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

import onnxpost
from onnxpost.graphs.suppression.candidates import NmsParams
from onnxpost.model.structure import metadata_of
from onnxpost.scenes import generate_scene
from tests.support import parts
from tests.support.helpers import SHAPES, session

BOTH = {"score": 0.5, "class_score": {1: 0.1, 2: 0.8}, "min_size": 20}
MODELS = {
    "default": {},
    "static": {"static": True, "nms": "soft-linear"},
    "tunable": {"tunable": True, "nms": "matrix"},
    "preprocessed": {"preprocess": True, "size": (96, 96), "nms": "soft-gaussian"},
    "fused": {"fuse": True, "preprocess": True, "size": (96, 96)},
    "two-stage": {"preprocess": True, "size": (64, 96), "max_det": 30},
}


def build(model, **options):
    options = MODELS[model] | options | {"verify": False}
    if model == "two-stage":
        return onnxpost.chain(parts.backbone(), parts.box_head(), style="torchvision", **options)
    return onnxpost.attach(SHAPES, **options)


def verify(model, built):
    return onnxpost.verify(parts.backbone() if model == "two-stage" else SHAPES, built)


@pytest.mark.parametrize("model", MODELS)
def test_a_sound_model_passes(model):
    report = verify(model, build(model, **BOTH))
    assert report.ok, report
    assert report.compared > 50


@pytest.mark.parametrize(
    ("model", "built"),
    [
        ("default", {"class_score": {1: 0.1, 2: 0.803}}),
        ("default", {"class_score": {1: 0.099, 2: 0.8}}),
        ("default", {"min_size": 20.5}),
        ("static", {"class_score": {1: 0.101, 2: 0.8}}),
        ("preprocessed", {"min_size": 19.5}),
        ("fused", {"class_score": {1: 0.1, 2: 0.803}}),
        ("fused", {"min_size": 0}),
        ("two-stage", {"class_score": {1: 0.2, 2: 0.8}}),
        ("two-stage", {"min_size": 18}),
    ],
    ids=str,
)
def test_a_model_that_differs_from_its_recipe_fails(model, built):
    faulty = build(model, **BOTH | built)
    helper.set_model_props(faulty, metadata_of(build(model, **BOTH)))
    assert verify(model, faulty).faults


def test_a_prefilter_at_the_common_threshold_fails(monkeypatch):
    monkeypatch.setattr(NmsParams, "lowest", lambda params, _: params.score)
    assert "thresholds of the classes" in str(verify("default", build("default", **BOTH)))


def test_sizes_measured_on_the_canvas_fail(monkeypatch):
    monkeypatch.setattr(
        "onnxpost.rewrite.splicing.build.replace", lambda params, **_: replace(params)
    )
    assert "around the least" in str(verify("preprocessed", build("preprocessed", **BOTH)))


def test_the_least_size_is_in_the_frames_pixels():
    frame = generate_scene(3).image.repeat(3, 0).repeat(3, 1)[None]
    options = {"preprocess": True, "size": (160, 160), "verify": False}

    def shorter_sides(**more):
        found = session(onnxpost.attach(SHAPES, **options, **more))(image=frame)
        boxes = found["boxes"][0, : found["count"][0]]
        return (boxes[:, 2:] - boxes[:, :2]).min(1)

    sides = shorter_sides()
    least = float(np.sort(sides)[:2].mean())
    assert shorter_sides(min_size=least).tolist() == sides[sides >= least].tolist()
