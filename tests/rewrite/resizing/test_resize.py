"""A rewritten export equals an export that was made at the new shape."""

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.model.structure import declared_shape, metadata_of
from onnxpost.rewrite.resizing import resize, rules
from onnxpost.spec.options import Options
from tests.support.fusable import (
    Net,
    anchor_head,
    centres,
    distribution_head,
    end_to_end_head,
    prior_head,
)
from tests.support.helpers import session

EXPORTED = (1, 3, 96, 96)


def noise(*shape):
    return np.random.default_rng(1).random(shape, np.float32)


def assert_equals_export(resized, export, shape):
    onnx.checker.check_model(resized, full_check=True)
    found, expected = (session(model)(images=noise(*shape)) for model in (resized, export))
    for name, values in expected.items():
        assert np.ptp(values) > 0
        np.testing.assert_allclose(found[name], values, 1e-5, 1e-4, strict=True)


def attention(net, x, areas=1):
    """As in YOLO11 or, in several areas, YOLO12."""
    batch, channels, height, width = x.shape
    tokens = x.reshape(batch, channels, -1).transpose(0, 2, 1)
    heads = tokens.reshape(batch * areas, height * width // areas, 2, -1).transpose(0, 2, 1, 3)
    mixed = ops.softmax(heads @ heads.transpose(0, 1, 3, 2)) @ heads
    mixed = mixed.transpose(0, 2, 1, 3).reshape(batch, height, width, channels)
    return mixed.transpose(0, 3, 1, 2)


def shuffled(net, x):
    batch, channels, height, width = x.shape
    groups = x.reshape(batch, 2, channels // 2, height, width).transpose(0, 2, 1, 3, 4)
    return groups.reshape(*x.shape)


def unshuffled(net, x):
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // 2, 2, width // 2, 2).transpose(0, 1, 3, 5, 2, 4)
    return net.conv(blocks.reshape(batch, -1, height // 2, width // 2), 4)


def focus(net, x):
    height, width = x.shape[2:]
    return ops.concat([x[:, :, y:height:2, c:width:2] for y in (0, 1) for c in (0, 1)], 1)


def cropped_by_int32(net, x):
    """As tf2onnx writes a Slice."""
    bounds = (net.graph.constant([n], np.int32) for n in (1, x.shape[2] - 1, 2))
    return net.graph.op("Slice", x, *bounds)


def pooled(net, x):
    return x * net.graph.op("AveragePool", x, kernel_shape=x.shape[2:], strides=x.shape[2:])


def assigned(net, x):
    """x[:, 1:3] = x[:, 1:3] * 2, as PyTorch exports it."""
    places = np.moveaxis(np.indices((x.shape[0], 2, *x.shape[2:])), 0, -1) + np.eye(4, dtype=int)[1]
    return net.graph.op("ScatterND", x, net.graph.constant(places, np.int64), x[:, 1:3] * 2)


def levels_apart(net, x):
    flat = [each.reshape(net.batch, 6, -1) for each in net.maps]
    parts = ops.split(ops.concat(flat, 2) * 2, [each.shape[2] for each in flat], 2)
    return net.conv(parts[1].reshape(*net.maps[1].shape), 2)


def flattened_with_columns(net, x):
    flat = [each.transpose(0, 2, 3, 1).reshape(net.batch, -1) for each in net.maps]
    strides = np.repeat([1, 2, 4], [each.shape[1] // 2 for each in flat])
    return ops.concat(flat, 1).reshape(net.batch, -1, 2) * strides[:, None]


def anchors_after_top_k(net, x):
    _, best = ops.top_k(x[:, :1].reshape(net.batch, -1), 20)
    return centres(net, x).transpose()[best]


BLOCKS = {
    "attention": attention,
    "attention in areas": lambda net, x: attention(net, x, 4),
    "channel shuffle": shuffled,
    "pixel unshuffle": unshuffled,
    "focus": focus,
    "bounds in int32": cropped_by_int32,
    "adaptive pooling": pooled,
    "resize to sizes": lambda net, x: x + ops.resize(net.maps[2], *x.shape[2:]),
    "transposed convolution": lambda net, x: shuffled(
        net, net.graph.op("ConvTranspose", x, net.random(6, 2, 2, 2), strides=[2, 2])
    ),
    "padded and cropped": lambda net, x: shuffled(
        net, ops.pad(x, [0, 0, 1, 1], [0, 0, 1, 1]).shaped(*np.add(x.shape, [0, 0, 2, 2]).tolist())
    )[:, :, 1 : x.shape[2] + 1],
    "constant channels": lambda net, x: ops.concat([x, np.ones((net.batch, 2, *x.shape[2:]))], 1),
    "assignment": assigned,
    "levels split again": levels_apart,
    "levels flattened with their columns": flattened_with_columns,
    "anchors after TopK": anchors_after_top_k,
}


def with_block(block, shape, opset=17):
    net = Net(shape, opset)
    return net.finish(out=block(net, net.maps[0]))


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("name", BLOCKS)
def test_what_exports_bake_in(name, opset):
    export = with_block(BLOCKS[name], EXPORTED, opset)
    resized = resize(export, Options(size=(64, 160), batch=2))
    shape = (2, 3, 64, 160)
    assert_equals_export(resized, with_block(BLOCKS[name], shape, opset), shape)


@pytest.mark.parametrize("make", [distribution_head, anchor_head, prior_head, end_to_end_head])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_head_at_any_size_and_batch(make, batch):
    dynamic = resize(make(Net((batch, *EXPORTED[1:]))), Options(fit="tight", batch="any"))
    assert declared_shape(dynamic.graph.input[0]) == ("batch", 3, "height", "width")
    for shape in [(1, 3, 32, 64), (3, 3, 160, 128)]:  # the first has fewer anchors than TopK's k
        assert_equals_export(dynamic, make(Net(shape)), shape)


def test_a_fixed_result_declares_its_shape_and_computes_no_length():
    export = distribution_head(Net(EXPORTED))
    before = export.SerializeToString()
    first, second = (resize(export, Options(size=(64, 128))) for _ in range(2))
    assert declared_shape(first.graph.output[0]) == (1, 7, 168)
    assert metadata_of(first)["imgsz"] == "[64, 128]"
    assert not {"Shape", "Range"} & {node.op_type for node in first.graph.node}
    assert first.SerializeToString() == second.SerializeToString()
    assert export.SerializeToString() == before
    assert resize(export, Options(size=(96, 96), batch=1)) is export


def test_a_rewritten_export_can_be_rewritten_again():
    model, shape = distribution_head(Net(EXPORTED)), (2, 3, 96, 160)
    for options in ({"size": (64, 128)}, {"fit": "tight"}, {"batch": 2}):
        model = resize(model, Options(**options))
    assert_equals_export(model, distribution_head(Net(shape)), shape)


def test_a_fixed_batch_of_an_export_that_takes_any_size():
    export = distribution_head(Net((1, 3, "height", "width")))
    shape = (2, 3, 96, 64)
    assert_equals_export(resize(export, Options(batch=2)), distribution_head(Net(shape)), shape)


@pytest.mark.parametrize(
    "block",
    [
        lambda net, x: x.reshape(6, -1).transpose(),
        lambda net, x: ops.concat([m.transpose(0, 2, 3, 1).reshape(-1, 6) for m in net.maps]),
    ],
)
def test_an_output_without_a_batch_axis_gets_one(block):
    export, images = with_block(block, EXPORTED), noise(3, *EXPORTED[1:])
    alone = [session(export)(images=image[None])["out"] for image in images]
    found = session(resize(export, Options(batch="any")))(images=images)["out"]
    np.testing.assert_allclose(found, np.stack(alone), 1e-5, strict=True)


def test_a_map_of_one_row_is_not_taken_for_the_batch():
    def flat(net, x):
        return ops.concat([each.transpose(0, 2, 3, 1).reshape(1, -1) for each in net.maps], 1)

    resized = resize(with_block(flat, (1, 3, 32, 64)), Options(size=EXPORTED[2:]))
    assert_equals_export(resized, with_block(flat, EXPORTED), EXPORTED)


def test_priors_that_are_spread_over_a_side_which_the_stride_does_not_divide():
    def spread(shape):
        net = Net(shape)
        x = net.conv(net.image, 1, strides=[32, 32])
        rows = (np.arange(x.shape[2]) + 0.5) / x.shape[2] * shape[2] / 80  # in the export's units
        return net.finish(out=x + rows[:, None])

    resized, shape = resize(spread((1, 3, 80, 64)), Options(size=(144, 64))), (1, 3, 144, 64)
    assert_equals_export(resized, spread(shape), shape)


@pytest.mark.parametrize(
    ("block", "options", "words"),
    [
        (lambda net, x: x + net.random(*x.shape), {}, "Add net/add.*position embedding"),
        (lambda net, x: x.reshape(1, -1) @ net.random(864, 4), {}, "MatMul net/.*dense layer"),
        (lambda net, x: ops.clip(x + np.arange(12) * 8, 0, 96), {}, "Clip net/.*cuts boxes off"),
        (lambda net, x: x[:, :, :3], {}, "Slice net/.*fixed range of cells"),
        (lambda net, x: x[:, :, [1, 5]], {}, "Gather net/.*by their numbers"),
        (lambda net, x: x + x.transpose(0, 1, 3, 2), {}, "does not run.*net/add"),
        (lambda net, x: ops.reduce_max(x, 0), {"batch": 2}, "--batch.*out: it mixes the images"),
        (lambda net, x: x - ops.reduce_max(x, 0, True) / 2, {"batch": 2}, "wrong in a batch"),
        (lambda net, x: net.maps[2], {"size": (100, 96)}, "of 32.*96,96 or --size 128,96"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_by_name(block, options, words):
    with pytest.raises(OnnxpostError, match=words):
        resize(with_block(block, EXPORTED), Options(**{"size": (64, 160)} | options))


def test_a_wrong_rule_does_not_pass_the_proof(monkeypatch):
    def wrong(tracer, node):
        node.attribute.append(helper.make_attribute("alpha", 0.5))
        node.op_type = "Elu"
        return rules.inferred(tracer, node)

    monkeypatch.setitem(rules.RULES, "Sigmoid", wrong)
    with pytest.raises(OnnxpostError, match="wrong at the exported size"):
        resize(distribution_head(Net(EXPORTED)), Options(size=(64, 64)))
