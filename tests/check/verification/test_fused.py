"""Verification passes a fused model on real detections, and fails one that is wrong anywhere."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import onnxpost
from onnxpost.model.structure import all_graphs, copy_of
from onnxpost.scenes import generate_scene
from onnxpost.workflows.attach import attach_and_report
from tests.support.fusable import Net, distribution_head, however_small  # noqa: F401
from tests.support.helpers import SHAPES


@pytest.fixture(scope="module")
def pair():
    detector = distribution_head(Net((1, 3, 128, 160)))
    return detector, onnxpost.attach(
        detector, head="yolov8", fuse=True, verify=False, classes=[0, 2]
    )


def spoilt(model, graph_name, node_name, change):
    """A copy with the first constant of this name, in a graph of this name, changed."""
    model = copy_of(model)
    tensor = next(
        node.attribute[0].t
        for graph in all_graphs(model.graph)
        if graph.name.endswith(graph_name)
        for node in graph.node
        if node.op_type == "Constant" and node_name in node.name
    )
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype)))
    return model


def test_a_sound_model_passes(pair):
    report = onnxpost.verify(*pair)
    assert report.ok
    assert report.compared > 300


@pytest.mark.parametrize(
    ("graph_name", "node_name", "change", "fault"),
    [
        ("then_branch", "bias", lambda bias: bias + 0.01, "(patches)"),
        ("else_branch", "bias", lambda bias: bias + 0.01, "(dense)"),
        ("onnxpost", "onnxpost/score", lambda score: score + 0.01, "its score is"),
        ("onnxpost", "onnxpost/iou", lambda iou: iou - 0.01, "its iou is"),
        ("onnxpost", "classes", np.logical_not, "its classes"),
        ("onnxpost", "onnxpost/screen/constant", lambda margin: margin * 1.1, "at score"),
    ],
)
def test_one_wrong_constant_fails(pair, graph_name, node_name, change, fault):
    detector, fused = pair
    report = onnxpost.verify(detector, spoilt(fused, graph_name, node_name, change))
    assert not report.ok
    assert all(fault in each for each in report.faults[:1])
    assert report.faults


def test_wrong_padding_fails_though_only_the_border_shows_it(pair):
    detector, fused = pair
    fused = copy_of(fused)
    nodes = [node for graph in all_graphs(fused.graph)[1:] for node in graph.node]
    constants = [node.attribute[0].t for node in nodes if node.op_type == "Constant"]
    beyond = next(tensor for tensor in constants if tensor.dims == [1, 6])
    beyond.CopyFrom(numpy_helper.from_array(np.full((1, 6), 0.01, np.float32)))
    assert "at anchor 0," in onnxpost.verify(detector, fused).faults[0]


def test_detections_are_compared_where_the_detector_finds_none_at_its_threshold():
    report = attach_and_report(SHAPES, fuse=True, score=0.9999).verification
    assert report.ok
    assert report.compared > 100


def test_the_command_takes_images_and_tells_another_original(cli, tmp_path):
    fused, other, photo = (tmp_path / name for name in ("fused.onnx", "other.onnx", "photo.png"))
    onnxpost.attach(SHAPES, fused, fuse=True, verify=False)
    Image.fromarray(generate_scene(4).image).save(photo)
    result = cli("verify", SHAPES, fused, photo)
    assert result.status == 0
    assert "from images" in result.out

    retrained = onnx.load(SHAPES)
    weights = next(t for t in retrained.graph.initializer if "box_branches.2" in t.name)
    weights.raw_data = (numpy_helper.to_array(weights) * np.float32(1.01)).tobytes()
    onnx.save(retrained, other)
    result = cli("verify", other, fused)
    assert result.status == 1
    assert "right original" in result.out
