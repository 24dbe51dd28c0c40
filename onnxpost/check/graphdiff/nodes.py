"""A model's nodes at every depth, joined by what they read instead of by names.

Constants are no nodes here but part of whatever reads them. So it does not matter whether one is an
initializer or a Constant, which body holds it, or whether its readers share one copy.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import onnx

from onnxpost.check.graphdiff.literals import (
    Literal,
    attribute_literal,
    constant_literal,
    sparse_literal,
    tensor_literal,
    type_text,
    word,
)
from onnxpost.errors import OnnxpostError
from onnxpost.model.structure import FIRST_IR_WITH_OPTIONAL_INPUTS, STANDARD_DOMAINS, all_graphs
from onnxpost.model.support import is_ours

# A model's inputs and outputs go by their names; a body's parameters and results by position.
OPERATOR, INPUT, OUTPUT = "operator", "input", "output"
PARAMETER, RESULT, FUNCTION = "parameter", "result", "function"
ABSENT = Literal("none")
_SAME_ON_EACH_AXIS = {"strides": "1", "dilations": "1", "pads": "0", "output_padding": "0"}


class Wire(NamedTuple):
    source: Node
    slot: int  # which of the source's outputs


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """An operator, a function, or an input or output of the model or of a body."""

    role: str
    op: str
    name: str  # for people only: no comparison reads it
    attributes: dict[str, Literal]  # for an input or an output: its `key` and its `type`
    owner: Node | None = None  # the Loop, If or function that it is in
    branch: str = ""  # which of the owner's bodies
    operands: list[Wire | Literal] = field(default_factory=list)
    members: Sequence[Node] = ()  # the nodes of its own bodies
    defaults: Mapping[str, Literal] = field(default_factory=dict)  # of the attributes it lacks
    readers: list[tuple[Node, int]] = field(default_factory=list)  # and at which operand

    def wires(self) -> list[tuple[int, Wire]]:
        return [(port, each) for port, each in enumerate(self.operands) if isinstance(each, Wire)]

    def literals(self) -> Iterator[Literal]:
        yield from self.attributes.values()
        yield from (each for each in self.operands if isinstance(each, Literal))

    def attribute(self, key: str) -> Literal | None:
        return self.attributes.get(key) or self.defaults.get(key)

    def label(self) -> str:
        """Equal for nodes that differ only in which nodes they read."""
        operands = ["" if isinstance(each, Wire) else each.text for each in self.operands]
        attributes = [f"{key}={value.text}" for key, value in self.attributes.items()]
        return "|".join([self.role, self.op, self.branch, *operands, *attributes])

    @property
    def is_operator(self) -> bool:
        return self.role == OPERATOR

    @property
    def stage(self) -> str | None:
        """The step of onnxpost's that made this operator; None for the detector's."""
        if self.role in (PARAMETER, RESULT):
            return self.owner.stage if self.owner else None
        if self.role != OPERATOR or not is_ours(self.name):
            return None
        _, first, *rest = self.name.split("/")
        return first if rest else "other"


Scope = ChainMap[str, Wire | Literal]


class Reader:
    """`nodes` are those of a model, in no set order, and `constants` its stored tensors.

    `fixed` names the weights that are constants even if they are listed as inputs. An attribute
    at its default is left out, unless `as_written`.
    """

    def __init__(
        self, model: onnx.ModelProto, fixed: Collection[str], as_written: bool = False
    ) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Literal, str] = {}
        self._fixed, self._as_written, self._opset = fixed, as_written, opsets(model).get("opset")
        self._read_graph(model.graph, ChainMap(), None, "")
        for function in model.functions:
            self._read_function(function)

    def _add(self, node: Node) -> Node:
        node.name = str(node.name)  # bytes, if it is not UTF-8
        self.nodes.append(node)
        return node

    def _read_graph(
        self, graph: onnx.GraphProto, outer: Scope, owner: Node | None, branch: str
    ) -> None:
        def port(roles: tuple[str, str], position: int, value: onnx.ValueInfoProto) -> Node:
            role, key = (roles[1], str(position)) if owner else (roles[0], word(value.name))
            attributes = {"key": Literal(key), "type": Literal(type_text(value.type, not owner))}
            return self._add(Node(role, role, value.name, attributes, owner, branch))

        stored = {tensor.name: tensor_literal(tensor) for tensor in graph.initializer}
        stored |= {each.values.name: sparse_literal(each) for each in graph.sparse_initializer}
        scope = outer.new_child()
        inputs = [v for v in graph.input if not (v.name in stored and v.name in self._fixed)]
        for position, value in enumerate(inputs):
            node = port((INPUT, PARAMETER), position, value)
            if value.name in stored:
                node.attributes["default"] = stored.pop(value.name)
            self._define(scope, value.name, Wire(node, 0))
        for name, literal in stored.items():
            self._define(scope, name, literal)
        self._read_nodes(graph.node, scope, owner, branch)
        for position, value in enumerate(graph.output):
            _connect(port((OUTPUT, RESULT), position, value), [value.name], scope)

    def _read_function(self, function: onnx.FunctionProto) -> None:
        key = _operator(function.domain, function.name, function.overload)
        attributes = {f"@{word(name)}": ABSENT for name in function.attribute}
        attributes |= {f"@{word(a.name)}": attribute_literal(a) for a in function.attribute_proto}
        attributes |= {name: Literal(text) for name, text in opsets(function).items()}
        attributes = {"key": Literal(key), **dict(sorted(attributes.items()))}
        owner = self._add(Node(FUNCTION, FUNCTION, key, attributes))
        self._opset = opsets(function).get("opset")

        def port(role: str, position: int, name: str) -> Node:
            return self._add(Node(role, role, name, {"key": Literal(str(position))}, owner, "body"))

        scope: Scope = ChainMap()
        for position, name in enumerate(function.input):
            self._define(scope, name, Wire(port(PARAMETER, position, name), 0))
        self._read_nodes(function.node, scope, owner, "body")
        for position, name in enumerate(function.output):
            _connect(port(RESULT, position, name), [name], scope)

    def _read_nodes(
        self, protos: Sequence[onnx.NodeProto], scope: Scope, owner: Node | None, branch: str
    ) -> None:
        """Every tensor is defined before any is looked up, so the nodes' order is free."""
        operators = []
        for proto in protos:
            op, outputs = _operator(proto.domain, proto.op_type, proto.overload), proto.output[:]
            if op == "Constant" and len(outputs) == len(proto.attribute) == 1:
                self._define(scope, outputs[0], constant_literal(proto.attribute[0]))
                continue
            by_name = sorted(proto.attribute, key=lambda attribute: attribute.name)
            attributes = {word(each.name): attribute_literal(each) for each in by_name}
            if len(outputs) != 1 or not outputs[0]:
                given = [str(slot) if name else ABSENT.text for slot, name in enumerate(outputs)]
                attributes["(outputs)"] = Literal(
                    str(len(given)) if all(outputs) else ",".join(given)
                )
            name = proto.name or next(filter(None, outputs), op)
            node = self._add(Node(OPERATOR, op, name, attributes, owner, branch))
            for slot, name in enumerate(outputs):
                if name:
                    self._define(scope, name, Wire(node, slot))
            operators.append((node, proto))
        for node, proto in operators:
            _connect(node, proto.input[:], scope)
            if self._opset and not self._as_written:
                _drop_defaults(node, int(self._opset))
            for attribute in proto.attribute if node.attributes else ():
                if attribute.HasField("g"):
                    self._read_graph(attribute.g, scope, node, word(attribute.name))
                for index, graph in enumerate(attribute.graphs):
                    self._read_graph(graph, scope, node, f"{word(attribute.name)}[{index}]")

    def _define(self, scope: Scope, name: str, value: Wire | Literal) -> None:
        if name in scope.maps[0]:
            raise OnnxpostError(f"the tensor {name!r} is defined twice. Export the model again")
        scope[name] = value
        if isinstance(value, Literal):
            self.constants.setdefault(value, name)


def _connect(node: Node, names: list[str], scope: Scope) -> None:
    while names and not names[-1]:
        names.pop()
    try:
        node.operands = [scope[name] if name else ABSENT for name in names]
    except KeyError as error:
        raise OnnxpostError(
            f"{node.name!r} reads the tensor {error}, which nothing makes. Export the model again"
        ) from None


def _drop_defaults(node: Node, opset: int) -> None:
    """Those of the schema, and those that the spec states in words for convolutions and pools."""
    defaults = _schema_defaults(node.op, opset)
    if "Conv" in node.op or node.op.endswith("Pool"):
        defaults = defaults.copy()
        for key in node.attributes.keys() & _SAME_ON_EACH_AXIS:
            axes = node.attributes[key].text.count(",") + 1
            defaults[key] = Literal(f"[{','.join(_SAME_ON_EACH_AXIS[key] * axes)}]")
        kernel = node.operands[1] if node.op.startswith("Conv") and node.operands[1:] else None
        if isinstance(kernel, Literal) and kernel.shape:
            defaults["kernel_shape"] = Literal(f"[{','.join(map(str, kernel.shape[2:]))}]")
    node.defaults = defaults
    node.attributes = {k: each for k, each in node.attributes.items() if each != defaults.get(k)}


@cache
def _schema_defaults(op: str, opset: int) -> dict[str, Literal]:
    try:
        attributes = onnx.defs.get_schema(op, opset).attributes.items()
    except (onnx.defs.SchemaError, TypeError):
        return {}
    return {
        key: attribute_literal(a.default_value) for key, a in attributes if a.default_value.type
    }


def fixed_weights(model: onnx.ModelProto) -> set[str]:
    """Those that cannot be fed. Before IR 4 none could, though all were listed as inputs."""
    if model.ir_version >= FIRST_IR_WITH_OPTIONAL_INPUTS:
        inputs = {value.name for value in model.graph.input}
        return {tensor.name for tensor in model.graph.initializer} - inputs
    return {tensor.name for graph in all_graphs(model.graph) for tensor in graph.initializer}


def opsets(holder: onnx.ModelProto | onnx.FunctionProto) -> dict[str, str]:
    def key(domain: str) -> str:
        return "opset" if domain in STANDARD_DOMAINS else f"opset.{word(domain)}"

    return {key(each.domain): str(each.version) for each in holder.opset_import}


def _operator(domain: str, name: str, overload: str) -> str:
    qualified = word(name) if domain in STANDARD_DOMAINS else f"{word(domain)}::{word(name)}"
    return f"{qualified}:{word(overload)}" if overload else qualified
