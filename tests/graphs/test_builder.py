import numpy as np
import pytest

from onnxpost import OnnxpostError, graphs
from onnxpost.graphs import Graph, ops
from onnxpost.model.structure import all_graphs, tensor_names
from tests.support.helpers import OPSETS, evaluate, floats

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
S = np.s_


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize(
    "key",
    [S[0], S[:, 1:], S[..., -1], S[None, :, None, 1], S[..., None], S[:, [2, 0]], S[1, ::2, :3]],
)
def test_indexing_is_numpys(key, opset):
    result = evaluate(lambda x: x[key], X, opset=opset, dynamic=2)
    np.testing.assert_array_equal(result, X[key], strict=True)


@pytest.mark.parametrize("opset", OPSETS)
def test_operators_whose_signatures_changed(opset):
    def formulas(x):
        integers = x.astype(np.int64)
        return {
            "sum": ops.reduce_sum(x, -1),
            "max": ops.reduce_max(x, 1, keepdims=True),
            "split": ops.split(x, [1, 3])[1],
            "at_least": x >= 5,
            "clipped": ops.clip(integers, 3, 9),
            "softmax": ops.softmax(x),
            "top": ops.top_k(x, 99)[0],
        }

    result = evaluate(formulas, X, opset=opset, dynamic=3)
    expected = {
        "sum": X.sum(-1),
        "max": X.max(1, keepdims=True),
        "split": X[..., 1:],
        "at_least": X >= 5,
        "clipped": X.clip(3, 9),
        "softmax": np.exp(X) / np.exp(X).sum(-1, keepdims=True),
        "top": X[..., ::-1],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(result[name], values, 1e-6)


def test_group_order_does_not_depend_on_how_a_runtime_breaks_ties(monkeypatch):
    def last_first(x):  # a valid sort, which puts equal values in the opposite order
        backwards = x.size() - 1 - ops.arange(x.graph, x.size())
        return backwards[ops.top_k(x[backwards], x.size(), largest=False)[1]]

    monkeypatch.setattr(ops, "argsort", last_first)
    groups = np.array([2, 0, 2, 1, 0, 2], np.int64)
    assert evaluate(ops.group_order, groups, dynamic=1).tolist() == [1, 4, 3, 0, 2, 5]


def test_loop_carries_stacks_and_stops():
    def doubling(x):
        step = lambda trip, value: [value * 2 < 20, value * 2, trip]  # noqa: E731
        last, trips = x.graph.loop(step, [x], 100, x < 20)
        return {"last": last, "trips": trips}

    result = evaluate(doubling, floats(3))
    assert (result["last"], result["trips"].tolist()) == (24, [0, 1, 2])


@pytest.mark.parametrize(("x", "expected"), [(2, 2), (-2, 7)])
def test_branch_may_return_outer_values_and_constants(x, expected):
    def choose(x):
        return x.graph.branch(x > 0, lambda: [x], lambda: [x.like(7)])[0]

    assert evaluate(choose, floats(x)) == expected


def soft_nms_graph(taken=()):
    graph = Graph(11)
    found = graphs.soft_nms(graph.input("b", ["B", "N", 4]), graph.input("s", ["B", "N", 3]))
    graph.output("scores", found["scores"])
    return graph.to_graph(taken)


def test_names_are_unique_meaningful_and_repeatable():
    graph = soft_nms_graph()
    nodes = [node.name for each in all_graphs(graph) for node in each.node]
    tensors = [name for each in all_graphs(graph) for name in tensor_names(each)]
    assert len(set(nodes)) == len(nodes)
    assert len(set(tensors)) == len(tensors)
    assert "onnxpost/soft_nms/overlap" in nodes
    assert graph == soft_nms_graph()
    again = {node.name for each in all_graphs(soft_nms_graph(nodes)) for node in each.node}
    assert not again.intersection(nodes)


def test_unused_and_repeated_work_is_not_emitted():
    graph = Graph()
    x = graph.input("x", [2])
    ops.exp(x)
    graph.output("y", ops.relu(x) + ops.relu(x))
    assert [node.op_type for node in graph.to_graph().node] == ["Relu", "Add"]


def test_misuse_is_named():
    with pytest.raises(OnnxpostError, match="opset 10"):
        Graph(10)
    with pytest.raises(TypeError, match="branch"):
        bool(Graph().input("x", []) > 0)


def test_a_wrong_model_is_refused_where_the_mistake_is_made():
    graph, leaked = Graph(), []
    x = graph.input("x", [2])
    with pytest.raises(OnnxpostError, match="has an input 'x' already"):
        graph.output("x", x + 1)
    with pytest.raises(TypeError, match="another Graph"):
        x + Graph().input("y", [2])
    with pytest.raises(TypeError, match="another Graph"):
        graph.output("y", Graph().input("y", [2]))
    graph.loop(lambda trip, value: leaked.append(value + 1) or leaked, [x], 3)
    for use in (lambda: leaked[0] * 2, lambda: graph.output("y", leaked[0])):
        with pytest.raises(TypeError, match="only inside its Loop"):
            use()
    with pytest.raises(TypeError, match="make types and ranks agree"):
        graph.loop(lambda trip, value: [value[None]], [x], 3)
    with pytest.raises(TypeError, match="make types and ranks agree"):
        graph.branch(x[0] > 0, lambda: [x], lambda: [x > 0])
    with pytest.raises(TypeError, match="a single value"):
        graph.branch(x > 0, lambda: [x], lambda: [x])


def test_the_checker_runs_on_what_is_built():
    graph = Graph()
    graph.output("y", graph.op("Relu", graph.input("x", [2]), shape=(3,)))
    with pytest.raises(OnnxpostError, match="checker refuses"):
        graph.to_model()
