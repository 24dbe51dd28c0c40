"""The C++ example finds what Python finds. `.ci/cpp` builds it, and runs these tests."""

import json
import os
import subprocess

import numpy as np
import pytest

import onnxpost
from onnxpost.inference.frames import from_rgb
from onnxpost.scenes import generate_scene
from tests.support.helpers import SHAPES

pytestmark = pytest.mark.skipif("ONNXPOST_CPP" not in os.environ, reason="run .ci/cpp")
NAMES = ["círculo", 'a "square"', "it's a \\ triangle"]


def detect(model, frames):
    return subprocess.run([os.environ["ONNXPOST_CPP"], model], input=frames, capture_output=True)


@pytest.mark.parametrize("options", [{}, {"pixels": "i420", "nms": "soft-gaussian"}])
def test_named_detections_in_raw_frames(tmp_path, options):
    onnxpost.attach(SHAPES, tmp_path / "d.onnx", frame=(200, 320), names=NAMES, **options)
    detector = onnxpost.Detector(tmp_path / "d.onnx")
    pictures = [generate_scene(seed, 320).image[:200] for seed in range(3)]
    pictures.insert(1, np.zeros_like(pictures[0]))
    frames = [from_rgb(each, detector.prepare.camera) for each in pictures]
    done = detect(tmp_path / "d.onnx", np.stack(frames).tobytes())
    assert done.returncode == 0, done.stderr
    printed, results = [*map(json.loads, done.stdout.splitlines())], detector(frames)
    named = [(at, NAMES[label]) for at, each in enumerate(results) for label in each.labels]
    assert [(each["frame"], each["name"]) for each in printed] == named
    assert {name for _, name in named} == set(NAMES)
    for key, field in (("box", "boxes"), ("score", "scores")):
        wanted = np.concatenate([getattr(each, field) for each in results])
        np.testing.assert_allclose([each[key] for each in printed], wanted, atol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frame": (20, 30)}, b"takes 1800 bytes a frame"), ({"preprocess": True}, b"--frame")],
)
def test_frames_that_do_not_fit_are_refused(tmp_path, options, message):
    onnxpost.attach(SHAPES, tmp_path / "d.onnx", verify=False, **options)
    done = detect(tmp_path / "d.onnx", bytes(2000))
    assert (done.returncode, message in done.stderr) == (2, True)
