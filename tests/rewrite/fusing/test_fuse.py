"""A fused model finds what the unfused one finds, and leaves alone what it cannot prove equal."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxpost
from onnxpost.check.verification.checks.fused import override_input, tagged_nodes, with_overrides
from onnxpost.graphs import ops
from onnxpost.rewrite.fusing.table import FEW
from onnxpost.scenes import generate_scene
from onnxpost.spec.recipe import read_recipe
from onnxpost.workflows.attach import attach_and_report
from tests.rewrite.restoring.forms import KNOWN
from tests.support.fusable import (
    BRANCHES,
    CHANNELS,
    DYNAMIC,
    Net,
    anchor_head,
    distribution_head,
    however_small,  # noqa: F401
    prior_head,
    tower,
)
from tests.support.helpers import (
    KINDS,
    OPSETS,
    SHAPES,
    assert_same_detections,
    boxes_detector,
    session,
)

# Those of the three levels' backbones, class towers and class outputs.
DENSE_CONVOLUTIONS = 3 * 4


def noise(*shape, seed=1):
    return np.random.default_rng(seed).random(shape, np.float32)


def convolutions(model):
    """Those that always run."""
    return sum(node.op_type == "Conv" for node in model.graph.node)


def fused_like_unfused(detector, shapes=((1, 3, 64, 96),), head="yolov8", **options):
    """Attach, which verifies, then compare with the unfused model on inputs that it never saw."""
    result = attach_and_report(detector, head=head, fuse=True, **options)
    onnx.checker.check_model(result.model, full_check=True)
    fused = session(result.model)
    unfused = session(onnxpost.attach(detector, head=head, verify=False, **options))
    for shape in shapes:
        images = noise(*shape)
        assert_same_detections(fused(images=images), unfused(images=images), atol=1e-3)
    return result


@pytest.mark.parametrize("name", BRANCHES)
def test_a_box_branch_runs_only_around_the_candidates(name):
    result = fused_like_unfused(distribution_head(Net(), BRANCHES[name]))
    assert result.fusion.left == []
    assert convolutions(result.model) == DENSE_CONVOLUTIONS


@pytest.mark.parametrize(
    ("opset", "expectation"), [(11, "conv"), (12, "sum"), (13, "matmul"), (OPSETS[-1], "sum")]
)
def test_exporters_spell_one_head_in_many_ways(opset, expectation):
    result = fused_like_unfused(distribution_head(Net(opset=opset), expectation=expectation))
    assert convolutions(result.model) == DENSE_CONVOLUTIONS
    assert "Softmax" not in {n.op_type for n in result.model.graph.node if n.name.startswith("net")}


ANY_SHAPE = [(1, 3, 32, 32), (5, 3, 96, 32), (2, 3, 70, 203)]


@pytest.mark.parametrize("joined", [False, True])
def test_any_batch_and_size_even_where_the_grid_reads_the_box_maps_shape(joined):
    result = fused_like_unfused(
        distribution_head(Net(DYNAMIC), joined=joined), ANY_SHAPE, score=0.05
    )
    assert convolutions(result.model) == DENSE_CONVOLUTIONS


@pytest.mark.parametrize("shape", [(3, 3, 64, 64), (1, 3, 32, 32), (1, 3, 32, 96), (2, 3, 96, 32)])
def test_a_fixed_batch_and_maps_of_one_row_column_or_cell(shape):
    result = fused_like_unfused(distribution_head(Net(shape)), [shape], score=0.05)
    assert convolutions(result.model) == DENSE_CONVOLUTIONS


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("make", "head"), [(anchor_head, "yolov5"), (prior_head, "boxes")])
def test_several_anchors_in_a_cell(make, head, dynamic):
    detector = make(Net(DYNAMIC) if dynamic else Net())
    shapes = ANY_SHAPE if dynamic else [(1, 3, 64, 96)]
    result = fused_like_unfused(detector, shapes, head, score=0.4)
    assert (result.fusion.convolutions, result.fusion.left) == (3, [])


def squeeze_and_excite(net, x):
    x = tower(net, x)
    return net.conv(ops.sigmoid(net.graph.op("GlobalAveragePool", x)) * x, CHANNELS)


def pooled(net, x):
    return net.conv(net.graph.op("MaxPool", tower(net, x), kernel_shape=[3, 3], pads=[1] * 4), 5)


def mirrored(net, x):
    x = tower(net, x)
    return net.conv(x[:, :, list(range(x.shape[2]))[::-1]], 5)


def shrunk(net, x):
    return net.conv(net.conv(net.conv(x, 5, pads=[2] * 4), 5, pads=[0] * 4), 5)


def endless(net, x):
    x = tower(net, x)
    for _ in range(250):
        x = -x
    return x


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"branch": endless}, "Neg .*chain"),
        ({"branch": squeeze_and_excite}, "GlobalAveragePool .*no rule"),
        ({"branch": pooled}, "MaxPool .*no rule"),
        ({"branch": mirrored}, "Gather .*across cells"),
        ({"branch": shrunk}, "Conv .*changes the size"),
        ({"after": lambda sides: sides + ops.softmax(sides)}, "Softmax .*across cells"),
        ({"after": lambda sides: sides.astype(np.float16).astype(np.float32)}, "Cast .*float32"),
    ],
)
def test_what_is_not_proven_is_left_and_named(parts, reason):
    result = fused_like_unfused(distribution_head(Net(), **parts))
    assert any(re.match(reason, line) for line in result.fusion.left), result.fusion.left
    assert result.fusion.nodes > 0
    assert convolutions(result.model) > DENSE_CONVOLUTIONS


def test_a_square_map_that_is_transposed_is_not_mistaken_for_itself():
    def crossed(net, x):
        return net.conv((y := tower(net, x)) + y.transpose(0, 1, 3, 2), 5)

    shape = (1, 3, 64, 64)
    fused_like_unfused(distribution_head(Net(shape), crossed), [shape])


def test_a_slice_that_cuts_cells_only_from_a_larger_input():
    def cropped(net, x):
        return net.conv(tower(net, x)[:, :, -100:], 5)

    result = attach_and_report(distribution_head(Net(DYNAMIC), cropped), head="yolov8", fuse=True)
    assert re.match("Slice .*larger input", result.fusion.left[0])


def test_a_falling_function_of_the_logits_is_not_screened_as_a_rising_one():
    net = Net()
    logits = ops.concat([net.conv(x, 3).reshape(1, 3, -1) for x in net.maps], 2)
    boxes = ops.concat([net.conv(x, 4).reshape(1, 4, -1) for x in net.maps], 2)
    detector = net.finish(output0=ops.concat([abs(boxes) * 30, ops.sigmoid(logits * -2)], 1))
    assert fused_like_unfused(detector, score=0.7).fusion.convolutions == 3


def test_an_empty_slice_is_no_obstacle():
    detector = distribution_head(Net(), after=lambda sides: ops.concat([sides, sides[:, 4:]], 1))
    assert convolutions(fused_like_unfused(detector).model) == DENSE_CONVOLUTIONS


def test_a_head_inside_a_local_function():
    detector = distribution_head(Net())
    nodes, opsets = list(detector.graph.node), list(detector.opset_import)
    detector.functions.append(
        helper.make_function("own", "Net", ["images"], ["output0"], nodes, opsets)
    )
    detector.opset_import.append(helper.make_opsetid("own", 1))
    del detector.graph.node[:]
    detector.graph.node.append(
        helper.make_node("Net", ["images"], ["output0"], "net", domain="own")
    )
    assert convolutions(fused_like_unfused(detector).model) == DENSE_CONVOLUTIONS


def test_a_detector_without_feature_maps_is_spliced_as_it_is():
    result = attach_and_report(boxes_detector(), head="boxes", fuse=True)
    assert result.verification.ok
    assert "nothing" in str(result.fusion)
    assert "no float32 feature map" in result.fusion.left[0]


def test_weights_that_are_listed_as_inputs_become_constant():
    detector = onnx.load(SHAPES)
    for tensor in detector.graph.initializer:
        detector.graph.input.append(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
    fused = onnxpost.attach(detector, fuse=True)
    assert [value.name for value in fused.graph.input] == ["images"]
    assert convolutions(fused) == convolutions(detector) - 6


def test_a_nan_pixel_spoils_only_what_it_spoils_unfused():
    detector, images = distribution_head(Net((1, 3, 128, 128))), noise(1, 3, 128, 128)
    images[0, :, :2, :2] = np.nan
    fused, unfused = (
        onnxpost.attach(detector, head="yolov8", fuse=f, verify=False) for f in (True, False)
    )
    assert_same_detections(session(fused)(images=images), session(unfused)(images=images), 1e-3)


def scenes(*seeds):
    return np.stack([generate_scene(seed).image for seed in seeds]).transpose(
        0, 3, 1, 2
    ) / np.float32(255)


@pytest.mark.parametrize("kind", KINDS)
def test_tunable_thresholds_and_an_empty_image_in_the_batch(kind):
    fused, unfused = (
        session(onnxpost.attach(SHAPES, nms=kind, tunable=True, fuse=fuse, verify=fuse))
        for fuse in (True, False)
    )
    images = scenes(1, 2, 3)
    images[1] = 0.8
    for feeds in ({}, *({"score_threshold": np.array(t, np.float32)} for t in (0.01, 0.8))):
        expected = unfused(images=images, **feeds)
        assert_same_detections(fused(images=images, **feeds), expected, 1e-3)
    assert expected["count"][1] == 0


@pytest.mark.parametrize("layout", ["ultralytics", "efficientnms", "flat"])
def test_layouts_and_preprocessing(layout):
    frames = layout != "ultralytics"  # whose predictor prepares images itself
    options = {"layout": layout, "preprocess": frames, "size": (96, 224), "fit": "letterbox"}
    result = attach_and_report(SHAPES, head="yolov8", fuse=True, **KNOWN, **options)
    assert result.verification.ok
    assert result.fusion.convolutions == 6


def test_few_candidates_take_patches_and_a_crowd_the_dense_form():
    model = onnxpost.attach(
        distribution_head(Net((1, 3, 320, 320))),
        head="yolov8",
        fuse=True,
        tunable=True,
        verify=False,
    )
    finest = tagged_nodes(model, read_recipe(model), FEW)[0].output[0]
    model.graph.output.append(helper.make_empty_tensor_value_info(finest))
    run, images = session(model), noise(1, 3, 320, 320)
    few = run(images=images, score_threshold=run(images=images)["scores"][0, 9, ...])
    assert few["count"] > 0
    assert few[finest]
    assert not run(images=images, score_threshold=np.zeros((), np.float32))[finest]


def test_the_dense_form_takes_an_image_without_candidates():
    model = onnxpost.attach(SHAPES, fuse=True, verify=False)
    run = session(with_overrides(model, read_recipe(model), {FEW: bool}))
    blank = np.full((1, 3, 64, 64), 0.8, np.float32)
    assert run(images=blank, **{override_input(FEW): np.array([False])})["count"] == 0


def test_the_same_input_gives_the_same_bytes_and_is_not_changed():
    detector = onnx.load(SHAPES)
    first, second = (onnxpost.attach(detector, fuse=True, verify=False) for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()
    assert detector == onnx.load(SHAPES)


@pytest.mark.parametrize("flag", ["--standalone", "--static"])
def test_what_cannot_be_fused_is_refused(cli, tmp_path, flag):
    result = cli("attach", SHAPES, "-o", tmp_path / "out.onnx", "--fuse", flag)
    assert result.status == 2
    assert flag in result.err
    assert not list(tmp_path.iterdir())
