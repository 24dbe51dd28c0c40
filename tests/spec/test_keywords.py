"""The typed keywords are the fields of `Options`, and a type checker enforces them."""

import os
from pathlib import Path
from typing import get_args

import pytest

import onnxpost
from onnxpost.spec.keywords import OptionKeywords
from onnxpost.spec.layouts import LAYOUTS, LayoutName
from onnxpost.spec.nms_kinds import NMS_KINDS, NmsName

PROGRAM = """\
import onnxpost
from onnxpost import graphs, reference
x = graphs.Graph().input("x", [1, 9, 4])
onnxpost.attach("m", score=0.3, nms="matrix", classes=["car", 2], size=(32, 32))
graphs.soft_nms(x, x, sigma=x, max_det=5)
onnxpost.attach("m", scor=0.3)
onnxpost.attach("m", nms="soft")
onnxpost.chain("a", "b", style="torchvision", score="high")
onnxpost.evaluate("m", "a", "b", maxdet=1)
onnxpost.tune("m", "a", "b", fuze=True)
graphs.nms(x, x, layout="flat")
onnxpost.atach("m")
"""


def test_each_option_is_a_keyword():
    fields = onnxpost.Options.model_fields
    assert OptionKeywords.__annotations__.keys() == {n for n in fields if fields[n].description}
    assert {*get_args(NmsName)} == {*NMS_KINDS}
    assert {*get_args(LayoutName)} == {*LAYOUTS}


def test_mypy_rejects_each_mistake_and_nothing_else(monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(Path(onnxpost.__file__).parents[1])
    report = api.run(["--config-file", os.devnull, "--follow-imports=silent", "-c", PROGRAM])[0]
    wrong = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert wrong == set(range(6, 13)), report


def test_one_mean_or_std_serves_all_channels():
    options = onnxpost.Options.choose({"mean": ["128"], "std": 0.5 * 256})
    assert options.mean == options.std == (128, 128, 128)
