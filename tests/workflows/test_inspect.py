import json
import shlex
from collections import Counter

import onnx
import pytest
from onnx import parser

import onnxpost
from onnxpost.model.structure import all_nodes
from onnxpost.model.support import oldest_onnxruntime
from tests.support import parts
from tests.support.helpers import SHAPES
from tests.support.networks import fitted, network


def operators_of(model):
    return Counter(node.op_type for node in all_nodes(model))


@pytest.mark.parametrize("nms", ["hard", "soft-gaussian"])
def test_added_operators_are_what_the_detector_lacks(nms):
    spliced = onnxpost.attach(SHAPES, nms=nms, verify=False)
    added = onnxpost.inspect(spliced).operators
    assert added == operators_of(spliced) - operators_of(onnx.load(SHAPES))
    assert "Conv" not in added


def test_inspect_prints_operators_runtime_and_names(cli, tmp_path):
    onnxpost.attach(SHAPES, path := tmp_path / "spliced.onnx", verify=False)
    assert "onnxruntime 1.15 or later" in (text := cli("inspect", path).out)
    assert "NonMaxSuppression" in text.partition("Added")[2]
    assert json.loads(cli("inspect", path, "--json").out)["names"]["2"] == "triangle"


@pytest.mark.parametrize(
    ("ir", "opsets", "operator", "release"),
    [
        (7, '"": 11', "Neg", "1.15"),
        (9, '"": 19', "Neg", "1.15"),
        (9, '"": 20', "Neg", "1.17"),
        (10, '"": 17', "Neg", "1.18"),
        (8, '"": 17, "ai.onnx.ml": 5', "Neg", "1.18"),
        (10, '"": 21', "QLinearMatMul", "1.20"),
        (10, '"": 22', "Neg", "1.21"),
        (9, '"": 19', "DeformConv", "1.25"),
        (14, '"": 17', "Neg", "1.32"),
        (8, '"": 16', "RoiAlign", "1.15"),
        (10, '"": 22', "RoiAlign", None),
        (10, '"": 99', "Neg", None),
        (8, '"": 17, "mmcv": 1', "mmcv.Neg", None),
    ],
)
def test_oldest_onnxruntime(ir, opsets, operator, release):
    header = f"<ir_version: {ir}, opset_import: [{opsets}]>"
    model = parser.parse_model(f"{header} g (float[1] x) => (float[1] y) {{ y = {operator}(x) }}")
    assert oldest_onnxruntime(model) == release


def test_the_attach_line_keeps_a_head_file(tmp_path):
    (path := tmp_path / "mine.toml").write_text('extends = "yolov8"')
    assert shlex.split(onnxpost.inspect(SHAPES, head=path).command)[-1] == str(path)


def test_a_head_that_needs_anchors_gets_the_question_in_place_of_a_line(cli, tmp_path):
    onnx.save(network(fitted("yolov5-stock")), tmp_path / "raw.onnx")
    result = cli("inspect", tmp_path / "raw.onnx")
    assert result.status == 0
    assert "--head yolov5-stock" in result.out
    assert "onnxpost attach" not in result.out


def test_a_chain_shows_its_stages_and_only_our_operators(cli, tmp_path):
    networks, path = (parts.backbone(), parts.box_head(), parts.mask_head()), tmp_path / "a.onnx"
    onnxpost.chain(*networks, style="torchvision", output=path, size=(64, 96), verify=False)
    text = cli("inspect", path).out
    assert "Proposals" in text
    assert "RoiAlign" in text.partition("Added")[2]
    assert "ConvTranspose" not in text
