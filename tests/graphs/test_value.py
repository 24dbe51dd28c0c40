"""Operators, methods and the functions of `ops` equal NumPy's, or raise a TypeError."""

import operator

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onnxpost import OnnxpostError, graphs, reference
from onnxpost.graphs import ops
from tests.support.helpers import crowd, evaluate

BINARY = "add sub mul truediv floordiv mod pow lt le gt ge eq ne and_ or_ xor matmul"
TYPES = [np.int32, np.int64, np.float32, np.bool_]
NUMBERS = st.sampled_from([-7, -3, -2, -1, 1, 2, 5])
VECTORS = st.lists(NUMBERS, min_size=3, max_size=3)
ARRAYS = st.builds(np.array, VECTORS, st.sampled_from(TYPES))
X = np.array([-3, 1, 5])


def assert_numpy_or_refused(function, *arrays, opset=17, twin=None, dynamic=0):
    """What the builder knows of the result's type, rank and lengths must be true too."""
    built = []

    def build(*values):
        built.append(function(*values))
        return built[0]

    try:
        actual = evaluate(build, *arrays, opset=opset, dynamic=dynamic)
    except TypeError:
        return False
    with np.errstate(all="ignore"):
        expected = np.asarray((twin or function)(*arrays))
    assert actual.dtype == built[0].dtype
    assert actual.dtype.kind == expected.dtype.kind
    assert actual.shape == expected.shape
    assert all(known in (None, n) for known, n in zip(built[0].shape, actual.shape, strict=True))
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6)
    return True


def _put_along(x, positions, axis):
    copy = x.copy()
    np.put_along_axis(copy, positions, np.take_along_axis(x, positions * 0, axis), axis)
    return copy


def _last(x, axis):
    """Positions for `take_along` and `put_along`, as an array or as a constant."""
    sizes = [1 if at == axis % 3 else n for at, n in enumerate(SHAPE)]
    last = np.full(sizes, SHAPE[axis % 3] - 1)
    return last if isinstance(x, np.ndarray) else x.graph.constant(last, np.int64)


def _same(name, call):
    """A function that NumPy has under this name, called in the same way."""
    return lambda *a: call(getattr(ops, name), *a), lambda *a: call(getattr(np, name), *a)


SHAPE = (2, 1, 3)
# Each gets two tensors of SHAPE, an axis that may be out of range, and a list of small integers.
CALLS = {
    "reshape": [
        lambda x, y, axis, ints: x.reshape(tuple(n or 6 for n in ints)),
        lambda x, y, axis, ints: x.reshape(*(n or -1 for n in ints), 1),
    ],
    "squeeze": [lambda x, *_: x.squeeze(), lambda x, y, axis, _: x.squeeze((axis,))],
    "transpose": [lambda x, *_: x.transpose(), lambda x, y, _, ints: x.transpose([*ints, 0])],
    "astype": [lambda x, y, axis, _: x.astype(TYPES[axis])],
    "take": [lambda x, y, axis, _: x.take([0, -1], axis)],
    "equals": [(lambda x, y, *_: x.equals(y), lambda x, y, *_: x == y)],
    "size": [
        (
            lambda x, y, axis, _: x.graph.pack([x.size(axis)]),
            lambda x, y, axis, _: [x.shape[axis]],
        )
    ],
    **{
        name: [_same(name, lambda f, x, *_: f(x))]
        for name in ("exp", "log", "sqrt", "floor", "ceil", "sort")
    },
    "relu": [(lambda x, *_: ops.relu(x), lambda x, *_: x.clip(0))],
    "sigmoid": [(lambda x, *_: ops.sigmoid(x), lambda x, *_: 1 / (1 + np.exp(-x)))],
    "softmax": [
        (lambda x, *_: ops.softmax(x), lambda x, *_: np.exp(x) / np.exp(x).sum(-1)[..., None])
    ],
    **{
        name: [_same(name, lambda f, x, y, *_: f(x, y)), _same(name, lambda f, x, *_: f(0, x))]
        for name in ("maximum", "minimum")
    },
    "clip": [
        _same("clip", lambda f, x, y, *_: f(x, -2, y)),
        _same("clip", lambda f, x, *_: f(x, -2, 2)),
    ],
    "where": [
        _same("where", lambda f, x, y, *_: f(x.astype(bool)[0], x, y)),
        _same("where", lambda f, x, y, *_: f(x, 1, y)),
    ],
    **{
        f"reduce_{name}": [
            (
                lambda x, y, axis, ints, name=name: getattr(ops, f"reduce_{name}")(
                    x, axis, len(ints) > 1
                ),
                lambda x, y, axis, ints, name=name: getattr(x, name)(axis, keepdims=len(ints) > 1),
            )
        ]
        for name in ("sum", "prod", "mean", "max", "min")
    },
    **{name: [_same(name, lambda f, x, y, axis, _: f(x, axis))] for name in ("any", "argmax")},
    "nonzero": [(lambda x, *_: ops.nonzero(x), lambda x, *_: np.flatnonzero(x))],
    "top_k": [
        (
            lambda x, y, axis, _: ops.top_k(x, 2, axis=axis)[0],
            lambda x, y, axis, _: -np.sort(-x, axis).take(range(min(2, x.shape[axis])), axis),
        )
    ],
    "take_along": [
        (
            lambda x, y, axis, _: ops.take_along(x, _last(x, axis), axis),
            lambda x, y, axis, _: np.take_along_axis(x, _last(x, axis), axis),
        )
    ],
    "put_along": [
        (
            lambda x, y, axis, _: ops.put_along(
                x, _last(x, axis), ops.take_along(x, _last(x, axis) * 0, axis), axis
            ),
            lambda x, y, axis, _: _put_along(x, _last(x, axis), axis),
        )
    ],
    **{
        name: [_same(name, lambda f, x, y, axis, _: f([x, y], axis))]
        for name in ("concat", "stack")
    },
    "split": [
        (
            lambda x, y, axis, _: ops.split(x.shaped(*SHAPE), [1, 2], axis)[1],
            lambda x, y, axis, _: np.split(x, [1], axis)[1],
        )
    ],
    "broadcast_to": [
        (
            lambda x, y, _, ints: ops.broadcast_to(
                x.shaped(*SHAPE), 2, abs(ints[0]) + 1, len(ints)
            ),
            lambda x, y, _, ints: np.broadcast_to(x, (2, abs(ints[0]) + 1, len(ints))),
        )
    ],
    "pad": [
        (
            lambda x, y, _, ints: ops.pad(x, [*map(abs, ints)], [0, 1, 2], 1),
            lambda x, y, _, ints: np.pad(
                x, [*zip(map(abs, ints), [0, 1, 2], strict=True)], constant_values=1
            ),
        )
    ],
    "full": [
        (
            lambda x, *_: ops.full(x.graph, [x.size(), 4], 1, x.dtype),
            lambda x, *_: np.ones((2, 4), x.dtype),
        )
    ],
    "full_like": [_same("full_like", lambda f, x, *_: f(x, 1))],
    "arange": [(lambda x, *_: ops.arange(x.graph, x.size(2)), lambda *_: np.arange(3))],
}
TENSORS = st.lists(NUMBERS | st.just(0), min_size=6, max_size=6).map(lambda n: np.reshape(n, SHAPE))


def test_every_public_method_and_function_is_tried():
    methods = {name for name in vars(graphs.Value) if not name.startswith("_")}
    not_numpys = {"rank", "known", "axis", "like", "named", "tagged", "shaped"}
    assert methods - not_numpys | {*ops.__all__} == {*CALLS}


@pytest.mark.parametrize("name", CALLS)
def test_methods_and_functions(name):
    built = []

    @settings(max_examples=24)
    @example(np.ones(SHAPE), np.ones(SHAPE), np.float32, 2, [2, 1, 3], 0, 17)
    @example(np.ones(SHAPE), np.ones(SHAPE), np.float32, 1, [2, 1], 0, 17)
    @given(
        TENSORS,
        TENSORS,
        st.sampled_from(TYPES),
        st.integers(-4, 3),
        st.lists(st.integers(-1, 3), min_size=1, max_size=3),
        st.sampled_from([0, 0, 1]),
        st.sampled_from([11, 13, 18]),
    )
    def check(x, y, dtype, axis, ints, dynamic, opset):
        for call in CALLS[name]:
            ours, numpys = call if isinstance(call, tuple) else (call, call)
            if name in ("reshape", "squeeze"):  # only a run could show that these do not fit
                dynamic = 0
            built.append(
                assert_numpy_or_refused(
                    lambda x, y, ours=ours: ours(x, y, axis, ints),
                    x.astype(dtype),
                    y.astype(dtype),
                    opset=opset,
                    twin=lambda x, y, numpys=numpys: numpys(x, y, axis, ints),
                    dynamic=dynamic,
                )
            )

    check()
    assert any(built), "it was always refused"


def test_the_traps_of_two_small_programs():
    x = graphs.Graph().input("x", [2, 1, 6])
    assert x.reshape((-1, 4)).shape == (3, 4)
    assert x.squeeze().shape == (2, 6)
    assert ops.maximum(0, x).shape == (x**2).shape == (2, 1, 6)


def test_a_value_never_changes():
    a = graphs.Graph().input("a", ["n", 4])
    assert (a * 1).shaped(7, 4).shape == (7, 4)
    assert a.shape == (None, 4)
    with pytest.raises(AttributeError):
        a.shape = (7, 4)
    with pytest.raises(TypeError, match="use reshape"):
        a.shaped(7, 5)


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


@pytest.mark.parametrize("shape", [[1, 4, 60], [1, 60, 6], [1, 120, 4], [2, 60, 4]])
def test_boxes_that_do_not_fit_the_scores_are_refused(shape):
    graph = graphs.Graph()
    with pytest.raises(OnnxpostError, match=r"expected boxes \[B, N, 4\]"):
        graphs.nms(graph.input("boxes", shape), graph.input("scores", [1, 60, 3]))


def test_a_misspelt_way_of_pasting_is_refused():
    given = np.ones((1, 1, 4, 4), np.float32), np.float32([[[0, 0, 4, 4]]]), np.int32([1])
    with pytest.raises(OnnxpostError, match="paste is 'Torchvision'"):
        reference.paste_masks(*given, (8, 8), "Torchvision")
    with pytest.raises(OnnxpostError, match="paste is 'Torchvision'"):
        evaluate(lambda *values: graphs.paste_masks(*values, (8, 8), "Torchvision"), *given)
