"""The assertions and the fixture, as a user's test suite meets them."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxpost
from onnxpost import OnnxpostError
from onnxpost.model.structure import copy_of, opset_of
from onnxpost.rewrite.restoring import restore
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.testing import (
    assert_detections_close,
    assert_graphs_equal,
    assert_host_unchanged,
    assert_matches_snapshot,
)
from tests.rewrite.two_stage.test_chain import chain as chain_of
from tests.support.helpers import SHAPES, boxes_detector, crowd, passthrough, session
from tests.support.mutations import MUTATIONS, chain, disguised, mutated
from tests.support.parts import backbone, box_head


def attached(detector=SHAPES, **options):
    return onnxpost.attach(detector, verify=False, **options)


def test_graphs_equal():
    model = attached(boxes_detector())
    assert_graphs_equal(model, disguised(model, random.Random(0)))
    with pytest.raises(AssertionError, match=r"iou: 0\.7 → 0\.5"):
        assert_graphs_equal(attached(boxes_detector(), iou=0.5), model)


@pytest.mark.parametrize(
    "options", [{}, {"preprocess": True}, {"tunable": True, "layout": "ultralytics"}]
)
def test_detector_unchanged_and_any_change_to_it(options):
    detector, model = onnx.load(SHAPES), attached(**options)
    assert_host_unchanged(detector, model)
    assert_host_unchanged(disguised(detector, random.Random(0)), model)
    assert onnxpost.diff(attached(), model).detector_unchanged
    assert onnxpost.diff(model, attached()).detector_unchanged
    for seed, kind in enumerate(MUTATIONS):
        other = mutated(detector, kind, random.Random(seed))
        with pytest.raises(AssertionError, match="Detector changed"):
            assert_host_unchanged(other.model, model, must_load=False)


def test_detector_unchanged_sees_the_opset_the_input_and_a_missing_detector():
    detector, model = boxes_detector(), attached(boxes_detector())
    newer, wider, crossed = copy_of(model), copy_of(model), copy_of(model)
    newer.opset_import[0].version += 1
    wider.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    crossed.graph.node[0].input[0] = "in1"
    for other in (newer, wider, crossed, attached(detector, standalone=True)):
        with pytest.raises(AssertionError):
            assert_host_unchanged(detector, other)
    with pytest.raises(OnnxpostError, match="original first"):
        assert_host_unchanged(model, detector)


def test_detectors_with_our_names_dead_nodes_and_old_weights_are_unchanged():
    clashing = passthrough([[1, 9, 4], [1, 9, 3]], names=["boxes", "scores"])
    clashing.graph.node[0].name = "onnxpost/select/identity"
    assert_host_unchanged(clashing, attached(clashing))

    detector = boxes_detector(opset=11)
    detector.ir_version = 3
    detector.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.FLOAT, [], [2]))
    detector.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, []))
    detector.graph.node.append(helper.make_node("Mul", ["out1", "w"], ["doubled"], "doubled"))
    detector.graph.output[1].name = "doubled"
    for tunable in (False, True):
        assert_host_unchanged(
            detector, attached(detector, outputs=["out0", "out1"], tunable=tunable)
        )


def test_attaching_leaves_each_kind_of_zoo_detector_unchanged(zoo):
    # An old opset with weights as inputs, dynamic axes, two kinds of int8, and raw maps.
    names = "ultraface yunet_dynamic yolov8n_int8 yolo11n_pose_int8_shared_scale yolov5n_raw"
    for index, name in enumerate(names.split()):
        detector = onnx.load(zoo / f"models/{name}.onnx")
        head = "yolov5-stock" if name == "yolov5n_raw" else "auto"
        model = attached(detector, head=head, nms="soft-gaussian", preprocess=index % 2 == 1)
        if opset_of(detector) < 11:
            with pytest.raises(AssertionError, match="opset: 9 → 11"):
                assert_host_unchanged(detector, model)
        assert_host_unchanged(upgrade(restore(detector).model), model)


def test_fusing_changes_the_detector(zoo):
    detector = zoo / "models" / "yolov8n.onnx"
    with pytest.raises(AssertionError, match="Detector changed"):
        assert_host_unchanged(detector, attached(detector, fuse=True))


def test_a_chain_keeps_its_backbone_and_its_heads_are_the_detector():
    old, new = (chain_of(backbone(), box_head(last=last)) for last in (None, "Neg"))
    assert_host_unchanged(backbone(), old)
    assert onnxpost.diff(old, new).detector_unchanged is False
    assert onnxpost.diff_runs(old, new).changes


def test_a_model_that_does_not_load_fails(tmp_path):
    good, path = attached(), tmp_path / "a.txt"
    inner = (bad := copy_of(good)).graph.node[1].output[0]
    bad.graph.value_info.append(helper.make_tensor_value_info(inner, onnx.TensorProto.INT64, None))
    assert "in onnxruntime: loads → refused (" in str(onnxpost.diff(good, bad))
    for check in (
        lambda: assert_graphs_equal(bad, bad),
        lambda: assert_graphs_equal(good, bad),
        lambda: assert_host_unchanged(SHAPES, bad),
        lambda: assert_matches_snapshot(bad, path, update=True),
    ):
        with pytest.raises(AssertionError, match="cannot load"):
            check()
    assert not path.exists()
    assert_graphs_equal(bad, bad, must_load=False)


def test_detections_close():
    boxes, scores = crowd(0, batch=2)
    run = session(attached(boxes_detector()))
    expected = run(in0=boxes, in1=scores)
    assert_detections_close(run(in0=boxes[:, ::-1] + 0.01, in1=scores[:, ::-1]), expected)
    assert_detections_close(run(in0=boxes + 1, in1=scores), expected, pixels=1.1)
    with pytest.raises(AssertionError, match=r"moved: class .* \(by 1 px\) in image 0"):
        assert_detections_close(run(in0=boxes + 1, in1=scores), expected)
    with pytest.raises(AssertionError, match="2 images, not of 1"):
        assert_detections_close(run(in0=boxes[:1], in1=scores[:1]), expected)
    nothing = run(in0=boxes, in1=scores * 0)
    assert_detections_close(nothing, nothing, allow_empty=True)
    with pytest.raises(AssertionError, match="allow_empty"):
        assert_detections_close(nothing, nothing)
    with pytest.raises(OnnxpostError, match="no detections"):
        assert_detections_close(np.zeros((3, 6)), expected)


def test_a_snapshot_as_git_and_editors_keep_it(tmp_path):
    model, path = attached(boxes_detector()), tmp_path / "model.txt"
    assert_matches_snapshot(model, path, update=True)
    text = path.read_text()
    assert text == onnxpost.dump(model)
    path.write_bytes(text.rstrip().replace("\n", " \r\n").encode("utf-8-sig"))
    assert_matches_snapshot(model, path)
    for contents, message in (("notes", "no snapshot"), (text.replace("t 2", "t 3"), "upgrade")):
        path.write_text(contents)
        with pytest.raises(OnnxpostError, match=message):
            assert_matches_snapshot(model, path, update=True)
        assert path.read_text() == contents


SUITE = """
import sys
import pytest

def test_nothing_heavy_is_loaded():
    assert not {"numpy", "onnx", "pydantic"} & set(sys.modules)

@pytest.mark.parametrize("case", ["a/b", "a:b"])
def test_graph(graph_snapshot, case):
    graph_snapshot("model.onnx", post_processing=True)
    graph_snapshot("model.onnx")
"""


def test_the_fixture(tmp_path):
    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-p", "onnxpost.pytest_plugin", *flags]
        settings = {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONPATH": str(Path(onnxpost.__file__).parents[1]),
            "PYTHONUTF8": "1",
        }
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | settings, capture_output=True, encoding="utf-8"
        ).stdout

    (tmp_path / "test_model.py").write_text(SUITE)
    onnx.save(attached(boxes_detector()), tmp_path / "model.onnx")
    out = run()
    assert "2 failed, 1 passed" in out
    assert "There is no snapshot" in out
    assert "3 passed" in run("--update-graph-snapshots")
    assert len(list((tmp_path / "snapshots" / "test_model").iterdir())) == 4
    onnx.save(attached(boxes_detector(), iou=0.5), tmp_path / "model.onnx")
    out = run()
    assert "2 failed" in out
    assert "+ recipe.options.iou = 0.5" in out
    assert "float32 0.5" in out
    assert "# onnxpost/hard_nms/" in out
    assert "run pytest with --update-graph-snapshots" in out


def test_a_snapshot_shows_one_new_node_among_equal_ones(tmp_path):
    half, path = ["Relu"] * 300, tmp_path / "chain.txt"
    assert_matches_snapshot(chain(half + half), path, update=True)
    with pytest.raises(AssertionError) as failure:
        assert_matches_snapshot(chain([*half, "Neg", *half]), path)
    context = ["  Relu(^)"] * 2
    assert str(failure.value).splitlines()[2:] == [*context, "+ Neg(^)  # t300", *context]
