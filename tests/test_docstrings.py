"""Every public function has a docstring with an example, and the examples run."""

import doctest
import inspect

import numpy as np
import pytest

import onnxpost
from onnxpost import drawing, graphs, reference, scenes, testing
from tests.support.examples import fill_folder

NAMES = {"np": np, "onnxpost": onnxpost, "graphs": graphs, "reference": reference}
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (onnxpost, graphs, reference, testing)
    for name in getattr(module, "__all__", dir(module))
    if callable(getattr(module, name))
} | {"onnxpost.drawing.draw": drawing.draw, "onnxpost.scenes.generate_scene": scenes.generate_scene}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = fill_folder(tmp_path_factory.mktemp("examples"))
    onnxpost.attach(folder / "yolov8n.onnx", folder / "detector.onnx")
    return folder


@pytest.mark.parametrize("name", PUBLIC)
def test_example(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert PUBLIC[name].__doc__
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    names = NAMES | {"Graph": graphs.Graph, name.rpartition(".")[2]: PUBLIC[name]}
    for test in doctest.DocTestFinder().find(PUBLIC[name], globs=names):
        with np.printoptions(linewidth=75, formatter=None):  # importing Ultralytics changes them
            runner.run(test)
    assert runner.failures == 0
    assert runner.tries or not inspect.isfunction(PUBLIC[name]), "it has no example"
