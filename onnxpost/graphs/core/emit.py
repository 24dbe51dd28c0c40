"""Turns recorded nodes into ONNX protos: drops what is unused and gives unique, stable names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxpost.graphs.core.value import Edge, Value


@dataclass
class Call:
    op_type: str
    inputs: Sequence[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]

    def reads(self) -> list[Value]:
        """Its inputs, and then what its subgraphs read from outside them."""
        inner: list[Value] = []
        for body in (each for each in self.attributes.values() if isinstance(each, Body)):
            read = (value for node in body.needed_nodes() for value in node.reads())
            inner += [value for value in read if value.edge.body is not body]
        return [value for value in (*self.inputs, *inner) if value is not None]


@dataclass(eq=False)
class Body:
    """The main graph, or the inside of a Loop or an If."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Call] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    computed: dict[object, list[Value]] = field(default_factory=dict)

    def needed_nodes(self) -> list[Call]:
        """Those that the outputs depend on."""
        needed, kept = {value.edge for value in self.outputs}, []
        for node in reversed(self.nodes):
            if any(value.edge in needed for value in node.outputs):
                kept.append(node)
                needed.update(value.edge for value in node.reads())
        return kept[::-1]


def tensor_type(dtype: np.dtype[Any], shape: Sequence[int | str | None]) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


class Emitter:
    """Names are unique through all subgraphs: an inner name would silently hide an outer one."""

    def __init__(self, taken: set[str], shapes: Mapping[str, Sequence[int | str | None]]) -> None:
        self._taken = taken
        self._shapes = shapes
        self._names: dict[Edge, str] = {}
        self._uses = Counter[str]()
        self.tags: dict[str, list[str]] = {}

    def emit(self, body: Body, name: str) -> onnx.GraphProto:
        graph = onnx.GraphProto(name=name)
        graph.input.extend(map(self._describe, body.inputs))
        constants: dict[object, str] = {}
        for node in body.needed_nodes():
            inputs = [self._read(value, graph, constants) for value in node.inputs]
            first = node.outputs[0].edge
            if first.name is None and len(node.outputs) == 1:
                node_name = self._name(first)
            else:
                label = first.label if len(node.outputs) == 1 else node.op_type.lower()
                node_name = self._unique(f"{first.scope}/{label}")
            attributes = {
                key: self.emit(value, f"{node_name}/{key}") if isinstance(value, Body) else value
                for key, value in node.attributes.items()
            }
            outputs = [self._name(value.edge) for value in node.outputs]
            proto = helper.make_node(node.op_type, inputs, outputs, node_name, **attributes)
            graph.node.append(proto)
        graph.output.extend(map(self._describe, body.outputs))
        return graph

    def _read(self, value: Value | None, graph: onnx.GraphProto, made: dict[object, str]) -> str:
        """A constant becomes a node, which every IR version takes, in the body that reads it."""
        if value is None:
            return ""
        if value.known is None:
            return self._name(value.edge)
        key = (value.edge.label, value.dtype, value.shape, value.known.tobytes())
        if key not in made:
            name = made[key] = self._new_name(value.edge)
            tensor = numpy_helper.from_array(value.known)
            graph.node.append(helper.make_node("Constant", [], [name], name, value=tensor))
        return made[key]

    def _describe(self, value: Value) -> onnx.ValueInfoProto:
        name = self._name(value.edge)
        shape = self._shapes.get(name, value.shape)
        return helper.make_value_info(name, tensor_type(value.dtype, shape))

    def _name(self, edge: Edge) -> str:
        if edge not in self._names:
            self._names[edge] = edge.name or self._new_name(edge)
        return self._names[edge]

    def _new_name(self, edge: Edge) -> str:
        name = self._unique(f"{edge.scope}/{edge.label}")
        if edge.tag:
            self.tags.setdefault(edge.tag, []).append(name)
        return name

    def _unique(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem] + 1}"
        self._taken.add(name)
        return name
