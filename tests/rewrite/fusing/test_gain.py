"""Fusing is done where it pays, on detectors of real size."""

import json

import pytest

from onnxpost.check.verification.timing import Timing
from onnxpost.rewrite.splicing.build import build
from onnxpost.workflows.attach import attach_and_report
from tests.support.helpers import SHAPES, assert_same_detections, photo_feed, session


def test_a_detector_too_small_to_gain_is_spliced_as_it_is():
    fused, unfused = (attach_and_report(SHAPES, fuse=fuse, verify=fuse) for fuse in (True, False))
    assert fused.model.graph == unfused.model.graph
    assert "too little to skip" in fused.fusion.left[-1]


def test_the_command_says_what_it_fused_and_what_that_gains(cli, tmp_path):
    arguments = ("attach", SHAPES, "-o", tmp_path / "out.onnx", "--fuse", "--size", "640,640")
    printed = cli(*arguments).out
    for words in ("of them convolutions", "20×20 map", "ms before", "ms after", "Verified"):
        assert words in printed
    report = json.loads(cli(*arguments, "--json", "--no-verify").out)
    assert report["fusion"]["convolutions"] == 5
    assert report["timing"] is None


@pytest.mark.parametrize(
    ("after", "verdict", "words"),
    [
        ([8, 8, 9, 7, 8, 8, 15], "faster", "0.80 of the time"),  # one turn was disturbed
        ([8, 8, 12, 7, 8, 8, 15], "within noise", "no difference beyond noise"),
        ([9.9] * 7, "within noise", "no difference beyond noise"),
        ([12] * 7, "slower", "1.20 of the time"),
    ],
)
def test_no_gain_is_claimed_within_noise(after, verdict, words):
    timing = Timing.of([[10, each] for each in after], "its input")
    assert timing.verdict == verdict
    assert words in str(timing)


def test_a_square_is_pointed_to_a_fixed_size_first(cli, tmp_path):
    arguments = ("attach", SHAPES, "-o", tmp_path / "out.onnx", "--preprocess", "--no-verify")
    advice = cli(*arguments).out.partition("Faster")[2]
    assert advice.index("--size 96,160") < advice.index("--frame") < advice.index("--fit tight")
    assert "makes the detector dynamic" in " ".join(advice.split())
    assert "--size 160,128 skips" in cli(*arguments, "--frame", "1080,810").out
    assert "skips the padding" not in cli(*arguments, "--size", "192,320").out


@pytest.mark.parametrize(
    ("name", "convolutions"),
    [
        ("yolov8n_seg", 19),
        ("yolov5n", 3),
        ("yolox_nano", 12),
        ("picodet_s", 4),
        ("yolov8n_int8", 0),
    ],
)
def test_a_real_detector_finds_the_same_in_a_photo(zoo, name, convolutions):
    path = zoo / "models" / f"{name}.onnx"
    fused = attach_and_report(path, fuse=True, verify=False)
    unfused = build(fused.prepared.detector, fused.recipe)
    assert fused.fusion.nodes > 0
    assert fused.fusion.convolutions == convolutions
    feeds = photo_feed(fused.model, zoo / "images" / "bus.jpg")
    assert_same_detections(session(fused.model)(**feeds), session(unfused)(**feeds), 1e-3)
