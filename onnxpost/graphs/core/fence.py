"""Keeping a detector on Qualcomm's NPU when a Loop or an If follows it.

The QNN provider orders nodes by their listed inputs, and overlooks the tensors that a subgraph
reads from outside. It can then group a node that follows the subgraph with one that precedes it.
onnxruntime rejects such a group, and leaves the whole model to the CPU.
"""

from onnxpost.graphs.core.emit import Body, Call
from onnxpost.graphs.core.value import Edge, Value


def fenced(node: Call, main: Body) -> list[Value]:
    """The node's results, behind a Loop of one trip that lists what the node waits for."""
    given = {value.edge for value in main.inputs}
    waits = {v.edge: v for v in node.reads() if v.known is None and v.edge not in given}
    if waits.keys() <= {value.edge for value in node.inputs if value is not None}:
        return list(node.outputs)
    graph, earlier = node.outputs[0].graph, _ancestors(set(waits), main)
    with graph.scope("fence"):
        samples = [first_entry(value) for edge, value in waits.items() if edge not in earlier]
        # A Loop copies what it carries. A result of unknown size may be large, so it stays outside,
        # and waits for the lengths of a Reshape that changes nothing.
        carried = [graph.op("Shape", x) if None in x.shape else x for x in node.outputs]
        passed = graph.loop(lambda _, *values: values, [*carried, *samples], 1)
        return [
            graph.op("Reshape", x, after, shape=x.shape) if None in x.shape else after
            for x, after in zip(node.outputs, passed, strict=False)
        ]


def _ancestors(edges: set[Edge], main: Body) -> set[Edge]:
    """A runtime may fold a Shape into a constant, so nothing counts as computed from one."""
    found = set[Edge]()
    for node in reversed(main.nodes):
        is_read = any(value.edge in edges or value.edge in found for value in node.outputs)
        if is_read and node.op_type not in ("Shape", "Size"):
            found.update(value.edge for value in node.reads())
    return found


def first_entry(x: Value) -> Value:
    """`x` cut to a length of 1 on each axis."""
    if all(length == 1 for length in x.shape):
        return x
    bounds = (x.graph.pack([bound] * x.rank) for bound in (0, 1))
    return x.graph.op("Slice", x, *bounds, shape=tuple(n and min(n, 1) for n in x.shape))
