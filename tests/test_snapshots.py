"""Our own graphs, and the text that holds them.

After a deliberate change: pytest tests/test_snapshots.py --update-graph-snapshots
"""

import random
from pathlib import Path

import onnx
import pytest
from onnx import helper

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.testing import assert_matches_snapshot
from tests.check.graphdiff.test_diff import adding, edited
from tests.support.helpers import SHAPES, boxes_detector
from tests.support.mutations import disguised


@pytest.mark.parametrize(
    ("name", "options"),
    [("hard", {"preprocess": True}), ("soft-gaussian", {})],
)
def test_our_graphs(graph_snapshot, name, options):
    model = onnxpost.attach(SHAPES, nms=name, verify=False, **options)
    graph_snapshot(model, name, post_processing=True, ignore=["recipe.*"])


# Users have stored this format. It is never updated: a new one gets a new number.
FORMAT_1 = """\
onnxpost graph, format 1

ir_version = 8
opset = 17
opset.local = 1
producer_name = "test"
metadata.date = "monday"

input x float32[N,4]
input bias float32[4] default=float32[4] [1.0,2.0,3.0,4.0]

%add_9e2 = Add($x, $bias)
%leakyrelu_406 = LeakyRelu(%add_9e2, alpha=0.25)
%sub_509 = Sub(%leakyrelu_406, %add_9e2)
%loop_d64 = Loop(int64 3, none, %sub_509)
  body:
    parameter 0 %arg0 int64[]
    parameter 1 %arg1 bool[]
    parameter 2 %arg2 float32[?,4]
    %if_679 = If(%arg1)
      else_branch:
        %max_098 = Max(%arg2, %leakyrelu_406)
        result 0 float32[?,4] = %max_098
      then_branch:
        %mul_f74 = Mul(%arg2, float32 0.5)
        result 0 float32[?,4] = %mul_f74
    result 0 bool[] = %arg1
    result 1 float32[?,4] = %if_679
%split_07e = Split(%sub_509, axis=1, (outputs)=2)
%scale_c3e = local::Scale(%split_07e[0], by=2.0)

output y float32[N,4] = %loop_d64
output z float32[N,2] = %scale_c3e

function local::Scale @by=none opset=16
  body:
    parameter 0 %arg0_2
    Exp(%arg0_2)
    %div_de5 = Div(^, @by)
    result 0 = %div_de5

unused float32[9] #ab9c5f1bce35b274
"""


def test_each_format_stays_as_it_is(tmp_path):
    assert onnxpost.dump(edited()) == FORMAT_1.replace("format 1", "format 2")
    (path := tmp_path / "a.txt").write_text(FORMAT_1)
    assert_matches_snapshot(edited(), path, must_load=False)
    with pytest.raises(AssertionError, match=r"\+ .*alpha=0\.3"):
        assert_matches_snapshot(edited("0.25", "0.3"), path, must_load=False)
    assert_matches_snapshot(edited(), path, must_load=False, update=True)
    assert path.read_text() == onnxpost.dump(edited())


@pytest.mark.parametrize("post_processing", [False, True])
def test_a_snapshot_of_format_1_is_compared_in_that_format(post_processing):
    """Release 0.2 wrote these, when "weights" left nothing out."""
    folder = Path(__file__).parent / "stored/1"
    path = folder / f"fused-snapshot{'-post-processing' * post_processing}.txt"
    options = {"post_processing": post_processing, "ignore": ["weights"]}
    assert_matches_snapshot(folder / "fused.onnx", path, **options)


def test_numbers_have_one_spelling():
    values = [0.1, -0.0, 1e-7, 16777216, 1e18, float("inf"), float("nan")]
    for element, text in (
        (onnx.TensorProto.FLOAT, "float32[7] [0.1,-0.0,1e-07,16777216.0,1e+18,inf,nan]"),
        (onnx.TensorProto.DOUBLE, "float64[7] [0.1,-0.0,1e-07,16777216.0,1e+18,inf,nan]"),
    ):
        model = adding(0)
        model.graph.initializer[0].CopyFrom(helper.make_tensor("c0", element, [7], values))
        assert text in onnxpost.dump(model)


def test_the_post_processing_does_not_depend_on_the_detector():
    def text(detector):
        return onnxpost.dump(onnxpost.attach(detector, verify=False), post_processing=True)

    longer = boxes_detector()
    longer.graph.node.insert(0, helper.make_node("Abs", ["in1"], ["positive"], "abs"))
    longer.graph.node[-1].input[0] = "positive"
    assert text(disguised(longer, random.Random(0))) == text(boxes_detector())
    with pytest.raises(OnnxpostError, match="no nodes of onnxpost's"):
        onnxpost.dump(longer, post_processing=True)


def test_the_post_processing_covers_the_inputs_and_the_class_names():
    model = onnxpost.attach(SHAPES, verify=False)
    text = onnxpost.dump(model, post_processing=True)
    assert "\ninput images float32[batch,3,height,width]\n" in text
    assert "\nmetadata.names = \"{0: 'circle', 1: 'square', 2: 'triangle'}\"\n" in text


def test_the_command_prints_plain_ascii(cli, tmp_path):
    model = edited("monday", "lundi é")
    model.graph.node[0].name = "\x1b[2J\n"
    onnx.save(model, tmp_path / "model.onnx")
    status, out, _ = cli("dump", tmp_path / "model.onnx", "--names")
    assert status == 0
    assert out.isascii()
    assert r"# \u001b[2J\n" in out
    assert r'metadata.date = "lundi \u00e9"' in out
    assert "date" not in cli("dump", tmp_path / "model.onnx", "--ignore", "date").out
