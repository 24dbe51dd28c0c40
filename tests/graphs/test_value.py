"""Each operator of a Value equals NumPy's, or raises a TypeError."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxpost import OnnxpostError, graphs, reference
from tests.support.helpers import crowd, evaluate

BINARY = "add sub mul truediv floordiv mod pow lt le gt ge eq ne and_ or_ xor matmul"
TYPES = [np.int32, np.int64, np.float32, np.bool_]
NUMBERS = st.sampled_from([-7, -3, -2, -1, 1, 2, 5])
VECTORS = st.lists(NUMBERS, min_size=3, max_size=3)
ARRAYS = st.builds(np.array, VECTORS, st.sampled_from(TYPES))
X = np.array([-3, 1, 5])


def assert_numpy_or_refused(function, *arrays, opset=17):
    try:
        actual = evaluate(function, *arrays, opset=opset)
    except TypeError:
        return
    expected = function(*arrays)
    assert actual.dtype.kind == expected.dtype.kind
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("name", BINARY.split())
@settings(max_examples=25)
@given(
    ARRAYS, ARRAYS | NUMBERS | st.sampled_from([1.0, 1.5, -0.5, True]), st.sampled_from([11, 17])
)
def test_binary_operators(name, a, b, opset):
    apply = getattr(operator, name)
    if isinstance(b, np.ndarray):
        assert_numpy_or_refused(apply, a, b, opset=opset)
    elif name == "matmul":
        return
    assert_numpy_or_refused(lambda x: apply(x, b), a, opset=opset)
    assert_numpy_or_refused(lambda x: apply(b, x), a, opset=opset)


@pytest.mark.parametrize("apply", [operator.neg, operator.abs, operator.invert])
@pytest.mark.parametrize("dtype", TYPES)
def test_unary_operators(apply, dtype):
    assert_numpy_or_refused(apply, X.astype(dtype))


INDICES = [0, -1, None, [1, 0], [True, False], slice(None), slice(1, None), slice(None, -1, 2)]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(INDICES), min_size=1, max_size=3))
def test_indexing(key):
    assert_numpy_or_refused(lambda x: x[tuple(key)], np.arange(8).reshape(2, 2, 2))


def test_integer_division_rounds_down():
    assert evaluate(lambda x: x // 2, X).tolist() == [-2, 0, 2]
    assert evaluate(lambda x: x % -2, X).tolist() == [-1, -1, -1]
    assert evaluate(lambda x: 7 // x, X).tolist() == [-3, 7, 1]


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x * 1.5, "astype"),
        (lambda x: x < 1.5, "astype"),
        (lambda x: x / 2, "x // y"),
        (lambda x: x == 1, "x.equals"),
        (lambda x: x[x > 0], "nonzero"),
        (lambda x: x + 2**70, "astype"),
    ],
)
def test_a_refusal_says_what_to_write(function, advice):
    with pytest.raises(TypeError, match=advice):
        evaluate(function, X)


@pytest.mark.parametrize("option", [{"layout": "flat"}, {"fuse": True}, {"tunable": True}])
def test_the_nms_functions_refuse_options_of_whole_models(option):
    with pytest.raises(OnnxpostError, match="not an option of the NMS functions"):
        evaluate(lambda *values: graphs.nms(*values, **option), *crowd(0))
    with pytest.raises(OnnxpostError, match="not an option of the NMS functions"):
        reference.nms(*crowd(0), **option)


@pytest.mark.parametrize("index", [4, -5, [0, 4]])
def test_a_known_index_out_of_range_is_refused_as_in_numpy(index):
    with pytest.raises(IndexError, match="out of range"):
        graphs.Graph().input("boxes", ["n", 4])[:, index]


def test_a_misspelt_box_format_is_refused():
    with pytest.raises(OnnxpostError, match="no box format 'xyhw'"):
        reference.convert_boxes(crowd(0)[0], "xyhw", "xyxy")
    with pytest.raises(OnnxpostError, match="no box format 'xyhw'"):
        evaluate(lambda boxes: graphs.convert_boxes(boxes, "xyxy", "xyhw"), crowd(0)[0])
