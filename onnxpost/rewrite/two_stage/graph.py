"""Calling a box head or a mask head from our graph."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx
from onnx import helper

from onnxpost.graphs import Graph, Value, ops
from onnxpost.graphs.core.emit import Node
from onnxpost.graphs.core.value import quotient
from onnxpost.model.structure import all_graphs, all_names, copy_of, rename, required_inputs
from onnxpost.rewrite.two_stage.part import Part


class ChainGraph(Graph):
    """A Graph in which parts can be called. Their nodes and weights are copied in unchanged."""

    def __init__(self, opset: int) -> None:
        super().__init__(opset)
        self._parts: dict[str, Part] = {}

    def call(self, part: Part, regions: Value) -> list[Value]:
        """The part's outputs as float32, for one region or more."""
        with self.scope(part.role.replace(" ", "_")):
            regions, rows = regions.astype(part.dtype), part.rows
            if rows is None:
                return self._placeholder(part, regions)
            count = self.pack([regions.size()])

            def trip(chunk: Value) -> list[Value]:
                places = (ops.arange(self, rows) + chunk * rows) % count
                return self._placeholder(part, regions[places])

            stacks = self.loop(trip, [], quotient(count + rows - 1, rows))
            return [
                stack.reshape(-1, *sample.shape[1:])[:count]
                for stack, sample in zip(stacks, part.samples, strict=True)
            ]

    def _placeholder(self, part: Part, regions: Value) -> list[Value]:
        """One node, named for the part's role, which `to_graph` replaces by the part."""
        self._parts[part.role] = part
        outputs = [self._value("output", s.dtype, (None, *s.shape[1:])) for s in part.samples]
        self._bodies[-1].nodes.append(Node(part.role, [regions], outputs, {}))
        return [output.astype(np.float32) for output in outputs]

    def to_graph(self, taken: Iterable[str] = ()) -> onnx.GraphProto:
        graph = super().to_graph(taken)
        for body in all_graphs(graph):
            for index in reversed(range(len(body.node))):
                if part := self._parts.get(body.node[index].op_type):
                    call = body.node.pop(index)
                    inner = _prefixed(part.model, f"{call.output[0]}/")
                    graph.initializer.extend(inner.initializer)
                    for offset, node in enumerate(_wired(inner, call.input, call.output)):
                        body.node.insert(index + offset, node)
        return graph


def _prefixed(model: onnx.ModelProto, prefix: str) -> onnx.GraphProto:
    graph = copy_of(model).graph
    rename(graph, {name: prefix + name for name in all_names(graph) if name})
    for index, node in enumerate(node for each in all_graphs(graph) for node in each.node):
        node.name = f"{prefix}{index}_{node.name or node.op_type}"
    return graph


def _wired(
    graph: onnx.GraphProto, inputs: Sequence[str], outputs: Sequence[str]
) -> list[onnx.NodeProto]:
    def link(source: str, target: str) -> onnx.NodeProto:
        return helper.make_node("Identity", [source], [target], f"{target}/link")

    entry = link(inputs[0], required_inputs(graph)[0].name)
    return [entry, *graph.node, *map(link, (value.name for value in graph.output), outputs)]
