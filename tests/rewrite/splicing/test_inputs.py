"""Detectors as exporters leave them: extra inputs, no batch axis, integers, untrue shapes."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper

import onnxpost
from onnxpost import Detector, OnnxpostError, graphs
from onnxpost.graphs import ops
from onnxpost.model.interface import image_input, unknown_inputs
from onnxpost.model.probe import Probe
from onnxpost.model.prune import without_stale_shapes
from onnxpost.model.structure import declared_shape, required_inputs
from tests.support.helpers import SHAPES, floats, session

FRAME = np.full((100, 400, 3), 51, np.uint8)  # on a canvas of 64 by 128: rows 16 to 47
FRACTIONS = floats([[[0.25, 0.25, 0.5, 0.5], [0, 0, 0.1, 0.1]]])
PIXELS = FRACTIONS * floats([128, 64, 128, 64])
IN_FRAME = [100, 0, 200, 50]


def one_box(boxes, extra=(), shape=(1, 3, 64, 128), dtype=np.float32):
    """A detector of one object, whose box is computed from its `extra` input."""
    graph = graphs.Graph()
    graph.input("x", shape, dtype)
    graph.output("b", graph.constant(boxes(graph.input(*extra)) if extra else boxes))
    graph.output("s", graph.constant([[[0.9], [0]]]))
    return graph.to_model()


def attached(detector, **options):
    return onnxpost.attach(detector, head="boxes", fit="letterbox", **options)


def twice(pair):
    return ops.concat([pair, pair], 1).astype(np.float32)[:, None]


def seen_by_detector(model, name):
    model.graph.output.append(helper.make_empty_tensor_value_info(name))
    return session(model)(image=FRAME[None])[name]


@pytest.mark.parametrize("preprocess", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "boxes"),
    [
        ("orig_target_sizes", np.int64, lambda wh: twice(wh) * FRACTIONS),
        ("target_sizes", np.int64, lambda hw: twice(hw[:, [1, 0]]) * FRACTIONS),
        ("im_shape", np.float32, lambda hw: twice(hw[:, [1, 0]]) * FRACTIONS),
        ("scale_factor", np.float32, lambda scale: PIXELS / twice(scale)),
    ],
)
def test_boxes_are_scaled_once(name, dtype, boxes, preprocess):
    model = attached(one_box(boxes, (name, ["n", 2], dtype)), preprocess=preprocess)
    assert len(required_inputs(model.graph)) == (1 if preprocess else 2)
    assert_allclose(Detector(model)(FRAME).boxes, [IN_FRAME], atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "rows"), [(["n", "h", "w"], range(16, 48)), ([1, 1, 8, 8], range(2, 6))]
)
def test_the_mask_is_1_on_the_frame(shape, rows):
    detector = one_box(lambda mask: PIXELS, ("pixel_mask", shape, np.int64))
    mask = seen_by_detector(attached(detector, preprocess=True), "pixel_mask").squeeze()
    assert_array_equal(np.flatnonzero(mask.any(1)), rows)
    assert mask[rows].all()


@pytest.mark.parametrize("preprocess", [False, True])
def test_boxes_of_a_detr_span_the_image_and_not_the_padding(preprocess):
    def boxes(mask):
        positions = mask.graph.op("CumSum", mask, mask.graph.constant(1, np.int64))
        return positions[:, :1, :1].astype(np.float32) * 0 + PIXELS

    model = attached(one_box(boxes, ("pixel_mask", [1, 64, 128], np.int64)), preprocess=preprocess)
    assert_allclose(Detector(model)(FRAME).boxes, [[100, 25, 200, 50]], atol=1e-3)
    assert Detector(model).recipe.options.fit == "corner"


def test_an_input_that_cannot_be_known_stays():
    detector = one_box(lambda shift: shift + PIXELS, ("shift", [1]))
    model = attached(detector, preprocess=True)
    assert unknown_inputs(detector) == ["shift"]
    assert [value.name for value in model.graph.input] == ["image", "shift"]
    with pytest.raises(OnnxpostError, match="takes shift"):
        Detector(model)


@pytest.mark.parametrize(
    ("shape", "dtype", "level"),
    [
        ([3, 64, 128], np.float32, 0.2),
        ([64, 128, 3], np.uint8, 51),
        ([1, 3, 64, 128], np.int8, -77),
    ],
)
def test_images_without_a_batch_axis_and_of_integers(shape, dtype, level):
    detector = one_box(PIXELS, shape=shape, dtype=dtype)
    for preprocess in (False, True):
        model = attached(detector, preprocess=preprocess, fill=51)
        assert_allclose(Detector(model)(FRAME).boxes, [IN_FRAME], atol=1e-3)
    assert_allclose(seen_by_detector(model, "x"), np.full(shape, level, dtype), 1e-6, strict=True)


def pooling(declared, cells=None):
    """It pools by 8. With `cells` it runs only at the size that gives that map."""
    graph = graphs.Graph()
    maps = graph.op("MaxPool", graph.input("x", declared), kernel_shape=[8, 8], strides=[8, 8])
    graph.output("y", maps)
    model = graph.to_model()
    if cells:  # the builder would refuse this Reshape
        model.graph.node[0].output[0] = "maps"
        model.graph.initializer.append(numpy_helper.from_array(np.array([1, 3, *cells]), "cells"))
        model.graph.node.append(helper.make_node("Reshape", ["maps", "cells"], ["y"], "reshape"))
        model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", 1, [1, 3, *cells]))
    return model


@pytest.mark.parametrize("declared", [["b", 3, "h", "w"], [1, 3, 640, 640]])
@pytest.mark.parametrize("size", [None, (288, 288), (512, 512)])
def test_the_only_size_that_runs_is_found(declared, size):
    probe = Probe(pooling(declared, (36, 36)), ["y"], size)
    assert image_input(probe.model).shape[2:] == (288, 288)
    assert probe.stride is None


def test_a_placeholder_size_is_opened():
    probe = Probe(pooling([10, 3, 32, 32]), ["y"], (96, 160))
    assert image_input(probe.model).shape == ("batch", 3, "height", "width")
    assert probe.samples[0].tensors["y"].shape == (1, 3, 12, 20)


def test_stale_inner_shapes_are_dropped():
    stale = onnx.shape_inference.infer_shapes(pooling([1, 3, 640, 640]))
    stale.graph.input[0].CopyFrom(pooling([1, 3, 320, 320]).graph.input[0])
    mended = Probe(stale, ["y"]).model
    onnx.checker.check_model(mended, full_check=True)
    assert 80 not in declared_shape(mended.graph.output[0])


def test_a_size_that_does_not_run_is_refused_with_one_that_does():
    graph = graphs.Graph()
    image = graph.input("x", [1, 3, "h", "w"])
    graph.output("y", image.reshape(1, 3, -1, 32, image.size(3)))
    with pytest.raises(OnnxpostError, match="multiples of 32, as in --size 96,192"):
        Probe(graph.to_model(), ["y"], (100, 200))
    assert Probe(onnx.load(SHAPES), ["output0"]).stride == 32


def test_sparse_weights_do_not_make_the_declared_shapes_stale():
    values = numpy_helper.from_array(np.ones(1, np.float32), "w")
    weights = helper.make_sparse_tensor(
        values, numpy_helper.from_array(np.array([0])), [3, 3, 1, 1]
    )
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, 3, 8, 8]) for n in "xy")
    conv = helper.make_node("Conv", ["x", "w"], ["y"])
    model = helper.make_model(
        helper.make_graph([conv], "g", [x], [y], sparse_initializer=[weights])
    )
    assert without_stale_shapes(model) is model
