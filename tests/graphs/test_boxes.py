from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from onnxpost import graphs, reference
from tests.support.helpers import crowd, evaluate, floats


@pytest.fixture(params=["reference", 11, 13, 18])
def call(request):
    """Call an operation by name, in the reference or in a graph at some opset."""

    def run(name, *arrays, **settings):
        arrays = [floats(array) for array in arrays]
        if request.param == "reference":
            return getattr(reference, name)(*arrays, **settings)
        function = lambda *values: getattr(graphs, name)(*values, **settings)  # noqa: E731
        return evaluate(function, *arrays, opset=request.param, dynamic=1)

    return run


ONE_BOX = {
    False: {"xyxy": [10, 20, 50, 80], "xywh": [10, 20, 40, 60], "cxcywh": [30, 50, 40, 60]},
    True: {"xyxy": [10, 20, 50, 80], "xywh": [10, 20, 41, 61], "cxcywh": [30, 50, 41, 61]},
}


@pytest.mark.parametrize("plus_one", [False, True])
def test_formats(call, plus_one):
    forms = ONE_BOX[plus_one]
    for source, target in product(forms, repeat=2):
        settings = {"source": source, "target": target, "plus_one": plus_one}
        assert call("convert_boxes", [[forms[source]]], **settings).tolist() == [[forms[target]]]


def test_iou(call):
    others = [[0, 0, 10, 5], [10, 0, 20, 10], [5, 5, 5, 5], [10, 10, 0, 0], [0, 0, 3e38, 3e38]]
    assert_allclose(call("iou", [[0, 0, 10, 10]], others), [[0.5, 0, 0, 0, 0]], atol=1e-30)
    assert_allclose(call("iou", [[0, 0, 10, 10]], others[:2], plus_one=True), [[6 / 11, 1 / 21]])
    assert call("iou", [[5, 5, 5, 5]], [[5, 5, 5, 5]]) == 0
    assert call("iou", np.zeros((0, 4)), others).shape == (0, 5)


def test_iou_of_batches(call):
    a, b = crowd(0, 3, 5)[0], crowd(1, 3, 7)[0]
    expected = [reference.iou(*pair) for pair in zip(a, b, strict=True)]
    assert_allclose(call("iou", a, b), expected, 1e-6)


def test_deltas(call):
    anchor, box, weights = [[0, 0, 10, 20]], [[0, 10, 20, 20]], (10, 10, 5, 5)
    deltas = [[5, 2.5, 5 * np.log(2), 5 * np.log(0.5)]]
    assert_allclose(call("encode_boxes", box, anchor, weights=weights), deltas, 1e-6)
    assert_allclose(call("decode_boxes", deltas, anchor, weights=weights), box, atol=1e-5)


def test_growth_is_clamped(call):
    decoded = call("decode_boxes", [[0, 0, 99, 0]], [[-8, -8, 8, 8]])
    assert_allclose(decoded, [[-500, -8, 500, 8]], 1e-6)
    free = call("decode_boxes", [[0, 0, np.log(100), 0]], [[-8, -8, 8, 8]], clamp=None)
    assert_allclose(free, [[-800, -8, 800, 8]], 1e-6)


def test_plus_one_deltas(call):
    deltas = call("encode_boxes", [[0, 0, 19, 9]], [[0, 0, 9, 9]], plus_one=True)
    assert_allclose(deltas, [[0.5, 0, np.log(2), 0]], 1e-6)
    decoded = call("decode_boxes", deltas, [[0, 0, 9, 9]], plus_one=True)
    assert_allclose(decoded, [[0, 0, 19, 9]], atol=1e-5)


def test_rotated_iou(call):
    square, bar = [0, 0, 12, 12, 0], [0, 0, 40, 2, 0.3]
    others = [[0, 0, 12, 12, 1], [6, 0, 18, 12, 0], [-6, -6, 18, 18, 0], [5, 5, 5, 9, 0]]
    likeness = np.array([1, np.exp(-36 / 12 / 8), 0.8, 0])
    assert_allclose(call("rotated_iou", [square], others), [1 - np.sqrt(1 - likeness)], atol=5e-4)
    assert_allclose(call("rotated_iou", [bar], [[0, 0, 40, 2, 0.3 - np.pi]]), 1, atol=5e-4)


def test_rotated_iou_equals_ultralytics(call):
    torch, metrics = pytest.importorskip("torch"), pytest.importorskip("ultralytics.utils.metrics")
    corners, angles = crowd(0)[0][0] * floats([1, 1, 1.5, 1]), np.linspace(-2, 2, 60)[:, None]
    centred = torch.tensor(np.hstack([reference.convert_boxes(corners, "xyxy", "cxcywh"), angles]))
    rotated = np.hstack([corners, angles])
    expected = metrics.batch_probiou(centred, centred)
    assert_allclose(call("rotated_iou", rotated, rotated), expected, atol=1e-3)
