"""The weekly build of docs/testing.md passes on a retraining, and fails on each break."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxpost import OnnxpostError
from onnxpost.model.structure import metadata_of
from onnxpost.testing import assert_matches_snapshot
from tests.support.helpers import SHAPES
from tests.support.labelled import write_scenes, write_yolo
from tests.support.mutations import retrained, with_tensor

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="the page is for a POSIX shell")
ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/testing.md").read_text("utf-8").partition("## A weekly build")[2]
OPTIONS, SUITE, FIRST_WEEK, EVERY_WEEK = re.findall(r"(?s)```\w+\n(.*?)```", PAGE)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The folder after the first week, and after a second one with a retraining."""
    folder = tmp_path_factory.mktemp("weekly")
    write_yolo(folder / "data/labels", write_scenes(folder / "data", 12))
    (folder / "options.toml").write_text(OPTIONS)
    (folder / "test_detector.py").write_text(SUITE)
    settings = {
        "PATH": os.pathsep.join([os.fspath(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "onnxpost.pytest_plugin",
    }
    shipped, export = [], onnx.load(SHAPES)
    for script, model in ((FIRST_WEEK, export), (EVERY_WEEK, retrained(export))):
        onnx.save(model, folder / "export.onnx")
        subprocess.run(["bash", "-ec", script], cwd=folder, env=os.environ | settings, check=True)
        shipped.append((folder / "shipped.onnx").read_bytes())
    assert shipped[0] != shipped[1]
    return folder


def first(model, op_type):
    return next(node for node in model.graph.node if node.op_type == op_type)


def class_layer_times(factor, model):
    kernel = [node for node in model.graph.node if node.op_type == "Conv"][-1].input[1]
    return with_tensor(model, kernel, lambda values: values * factor)


def shifted_grid(model):
    constants = (node for node in model.graph.node if node.op_type == "Constant")
    half = next(
        n for n in constants if onnx.numpy_helper.to_array(n.attribute[0].t).tolist() == 0.5
    )
    return with_tensor(model, half.output[0], lambda _: 0)


def linear_resize(model):
    next(each for each in first(model, "Resize").attribute if each.name == "mode").s = b"linear"


def renamed_input(model):
    for node in model.graph.node:
        node.input[:] = ["x" if name == "images" else name for name in node.input]
    model.graph.input[0].name = "x"


def exchanged_names(model):
    helper.set_model_props(
        model, metadata_of(model) | {"names": "['square', 'circle', 'triangle']"}
    )


def wrong_type(model):
    name = first(model, "Relu").output[0]
    model.graph.value_info.append(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, None))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (partial(class_layer_times, np.nan), "not finite"),
        (partial(class_layer_times, 0), "all zeros"),
        (partial(class_layer_times, 1000), "far out of scale"),
        (shifted_grid, r"\+ .*float32 0\.0"),
        (linear_resize, 'mode="linear"'),
        (renamed_input, r"\+ input x"),
        (exchanged_names, r"\+ metadata\.names"),
        (wrong_type, "cannot load"),
        (partial(retrained, spread=0.15), "beyond noise"),
    ],
)
def test_each_break_fails(project, monkeypatch, damage, words):
    monkeypatch.chdir(project)
    model = onnx.load("shipped.onnx")
    onnx.save(damage(model) or model, "detector.onnx")
    suite, (snapshot,) = runpy.run_path("test_detector.py"), project.glob("snapshots/*/*.txt")
    with pytest.raises((AssertionError, OnnxpostError), match=words):
        suite["test_only_the_weights_changed"](partial(assert_matches_snapshot, path=snapshot))
        suite["test_it_is_as_accurate_as_the_shipped_model"]()
