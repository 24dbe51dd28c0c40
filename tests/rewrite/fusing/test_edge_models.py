"""End-to-end heads and statically quantised detectors."""

import numpy as np
import onnx
import pytest

import onnxpost
from onnxpost.graphs import ops
from onnxpost.model.structure import all_nodes
from onnxpost.model.support import is_ours
from onnxpost.workflows.attach import attach_and_report
from onnxpost.workflows.prepare import prepare
from tests.rewrite.fusing.test_fuse import DENSE_CONVOLUTIONS, fused_like_unfused, noise
from tests.support.fusable import (
    BRANCHES,
    DYNAMIC,
    Net,
    anchor_head,
    distribution_head,
    end_to_end_head,
    however_small,  # noqa: F401
    tower,
)
from tests.support.helpers import assert_same_detections, session


def count(model, *op_types):
    """The nodes of these types that always run."""
    return sum(node.op_type in op_types for node in model.graph.node)


@pytest.mark.parametrize("shape", [(1, 3, 64, 96), DYNAMIC])
def test_an_end_to_end_head_is_fused_through_its_top_k(shape):
    # Far more than k pairs pass the threshold, so the cap decides.
    result = fused_like_unfused(end_to_end_head(Net(shape)), head="yolov10", score=0.05)
    assert count(result.model, "Conv") == DENSE_CONVOLUTIONS
    assert not any(node.name.startswith("net/top_k") for node in result.model.graph.node)
    assert session(result.model)(images=noise(1, 3, 64, 96))["count"] == [50]


def test_tune_measures_an_end_to_end_head_with_its_top_k():
    """Before its TopK, tune could choose best-class, which the fused model then would not be."""
    prepared = prepare(end_to_end_head(Net((1, 3, 96, 96))), {"fuse": True}, "yolov10")
    assert prepared.recipe.head.has("label")


def test_an_end_to_end_head_that_keeps_each_anchors_best_class():
    net = Net()
    table = net.conv(net.maps[0], 5).reshape(1, 5, -1).transpose(0, 2, 1)
    scores = ops.sigmoid(table[..., 2:])
    best, anchors = ops.top_k(ops.reduce_max(scores, 2), 60)
    boxes = ops.concat([table[..., :2] * 9 + 30, table[..., :2] * 9 + 50], 2)
    labels = ops.argmax(scores, 2, keepdims=True).astype(np.float32)
    chosen = ops.take_along(boxes, ops.concat([anchors[..., None]] * 4, 2), 1)
    rows = [chosen, best[..., None], ops.take_along(labels, anchors[..., None], 1)]
    result = fused_like_unfused(net.finish(output0=ops.concat(rows, 2)), head="yolov10")
    assert (result.recipe.options.top_k, result.recipe.options.multi_label) == (60, False)


def test_rows_that_are_not_simply_the_best_are_left_to_the_head():
    net = Net()
    table = net.conv(net.maps[0], 6).reshape(1, 6, -1).transpose(0, 2, 1)
    best, anchors = ops.top_k(ops.reduce_max(ops.sigmoid(table[..., 4:]), 2), 20)
    boxes = ops.concat([table[..., :2] * 9 + 30, table[..., :2] * 9 + 50], 2)
    chosen = ops.take_along(boxes, ops.concat([anchors[..., None]] * 4, 2), 1)
    rows = [chosen, best[..., None] * 0.9, best[..., None] * 0]
    result = fused_like_unfused(net.finish(output0=ops.concat(rows, 2)), head="yolov10")
    assert result.recipe.outputs == ("output0",)


@pytest.mark.parametrize(("axes", "classes"), [("CN", 3), ("N", 1)])
def test_a_head_without_a_batch_axis_and_with_its_anchors_last(axes, classes):
    net = Net()
    start, logits = (net.conv(tower(net, net.maps[0]), n).reshape(n, -1) for n in (2, classes))
    boxes = ops.concat([start * 9 + 30, start * 9 + 50])
    scores = ops.sigmoid(logits if classes > 1 else logits.reshape(-1))
    tensors = [{"axes": "CN", "columns": ["box"]}, {"axes": axes, "columns": ["classes"]}]
    head = onnxpost.Head(name="own", tensors=tensors, box="xyxy")
    result = fused_like_unfused(net.finish(corners=boxes, chances=scores), head=head)
    assert result.fusion.convolutions == 3


def quantised(model, folder, form, activations, per_channel):
    tools = pytest.importorskip("onnxruntime.quantization")

    class Noise(tools.CalibrationDataReader):
        feeds = iter({"images": noise(1, 3, 64, 96, seed=seed)} for seed in range(4))

        def get_next(self):
            return next(self.feeds, None)

    # The quantiser takes weights from initializers only.
    for node in [node for node in model.graph.node if node.op_type == "Constant"]:
        model.graph.initializer.append(node.attribute[0].t)
        model.graph.initializer[-1].name = node.output[0]
        model.graph.node.remove(node)
    onnx.save(model, folder / "float.onnx")
    tools.quantize_static(
        folder / "float.onnx",
        folder / "int8.onnx",
        Noise(),
        quant_format=tools.QuantFormat[form],
        activation_type=tools.QuantType[activations],
        per_channel=per_channel,
        reduce_range=True,  # sums of products then fit 16 bits, as processors without VNNI need
    )
    return onnx.load(folder / "int8.onnx")


@pytest.mark.parametrize(
    ("form", "activations", "per_channel", "branch"),
    [
        ("QDQ", "QUInt8", True, "two 3x3"),
        ("QDQ", "QInt8", False, "grouped"),
        ("QOperator", "QUInt8", True, "residual"),
        ("QOperator", "QUInt8", False, "split and join"),
    ],
)
def test_quantised_box_branches_run_only_around_the_candidates(
    tmp_path, form, activations, per_channel, branch
):
    model = distribution_head(Net(("batch", 3, 64, 96)), BRANCHES[branch])
    model = quantised(model, tmp_path, form, activations, per_channel)
    result = fused_like_unfused(model, [(2, 3, 64, 96)])
    assert count(result.model, "Conv", "QLinearConv") == DENSE_CONVOLUTIONS
    # OpenVINO loads no QLinearConv that has a scale for each channel.
    ours = {node.output[0]: node for node in all_nodes(result.model) if is_ours(node.name)}
    scales = [ours[node.input[4]] for node in ours.values() if node.op_type == "QLinearConv"]
    assert bool(scales) != per_channel
    assert not any(node.attribute[0].t.dims for node in scales)


def test_a_quantised_convolution_that_holds_scores_and_boxes(tmp_path):
    model = quantised(anchor_head(Net()), tmp_path, "QDQ", "QUInt8", True)
    result = attach_and_report(model, head="yolov5", fuse=True, tunable=True)
    assert result.fusion.convolutions == 3
    fused, images = session(result.model), noise(1, 3, 64, 96)
    unfused = session(onnxpost.attach(model, head="yolov5", verify=False))
    assert_same_detections(fused(images=images), unfused(images=images), 1e-3)
    assert fused(images=images, score_threshold=np.array(0.9999, "f"))["count"] == [0]


@pytest.mark.parametrize("fuse", [False, True])
def test_quantised_maps_can_be_read_in_the_loop_over_a_batch(tmp_path, fuse):
    net = Net(("batch", 3, 64, 96))
    maps = {f"out{level}": net.conv(x, 3 * 8, (1, 1)) for level, x in enumerate(net.maps)}
    model = quantised(net.finish(**maps), tmp_path, "QDQ", "QUInt8", True)
    assert attach_and_report(model, head="yolov5-stock", fuse=fuse).verification.ok
