"""A model's nodes at every depth, joined by what they read instead of by names.

Constants are no nodes here but part of whatever reads them. So it does not matter whether one is an
initializer or a Constant, which body holds it, or whether its readers share one copy.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import onnx

from onnxpost.check.graphdiff.literals import Literal, damaged, listed, literal_of, type_text, word
from onnxpost.model.structure import STANDARD_DOMAINS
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
    stage: str | None = None  # the step of onnxpost's that made it; None for the detector's
    operands: list[Wire | Literal] = field(default_factory=list)
    defaults: Mapping[str, Literal] = field(default_factory=dict)  # of the attributes it lacks
    # `arrange` fills in the rest. A wire and a reader each come with the number of the operand.
    wires: Sequence[tuple[int, Wire]] = ()
    readers: list[tuple[Node, int]] = field(default_factory=list)
    members: list[Node] = field(default_factory=list)  # the nodes of its own bodies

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
    def key(self) -> str:
        """Of any but an operator: the name of an input, an output or a function, or a position."""
        return self.attributes["key"].text


Scope = ChainMap[str, Wire | Literal]


class Reader:
    """`nodes` are those of a model, in no set order, and `constants` its stored tensors.

    `fixed` names the weights that are constants even if they are listed as inputs. An attribute
    at its default is left out, unless `as_written`.
    """

    def __init__(self, model: onnx.ModelProto, fixed: set[str], as_written: bool = False) -> None:
        self.nodes, self.constants = list[Node](), dict[Literal, str]()
        self._fixed, self._as_written, self._opset = fixed, as_written, opsets(model).get("opset")
        self._read_graph(model.graph, ChainMap(), None, "")
        for function in model.functions:
            key = _operator(function.domain, function.name, function.overload)
            own = {f"@{word(name)}": ABSENT for name in function.attribute}
            own |= {f"@{word(each.name)}": literal_of(each) for each in function.attribute_proto}
            own |= {name: Literal(text) for name, text in opsets(function).items()}
            attributes = {"key": Literal(key), **dict(sorted(own.items()))}
            self.nodes.append(owner := Node(FUNCTION, FUNCTION, key, attributes))
            self._opset, body = opsets(function).get("opset"), onnx.GraphProto(node=function.node)
            for ports, names in ((body.input, function.input), (body.output, function.output)):
                ports.extend(onnx.ValueInfoProto(name=str(name)) for name in names)
            self._read_graph(body, ChainMap(), owner, "body")

    def _read_graph(
        self, graph: onnx.GraphProto, outer: Scope, owner: Node | None, branch: str
    ) -> None:
        def add(role: str, op: str, name: str, attributes: dict[str, Literal]) -> Node:
            stage, name = owner.stage if owner else None, str(name)  # bytes, if it is not UTF-8
            if role == OPERATOR:
                stage = [*name.split("/")[1:-1], "other"][0] if is_ours(name) else None
            self.nodes.append(Node(role, op, name, attributes, owner, branch, stage))
            return self.nodes[-1]

        def port(role: str, position: int, value: onnx.ValueInfoProto) -> Node:
            attributes = {"key": Literal(str(position) if owner else word(value.name))}
            if not (owner and owner.role == FUNCTION):
                attributes["type"] = Literal(type_text(value.type, axis_names=not owner))
            return add(role, role, value.name, attributes)

        def define(name: str, value: Wire | Literal) -> None:
            if name in scope.maps[0]:
                raise damaged(f"the tensor {name!r} is defined twice")
            scope[name] = value
            if isinstance(value, Literal):
                self.constants.setdefault(value, name)

        stored = {tensor.name: literal_of(tensor) for tensor in graph.initializer}
        stored |= {each.values.name: literal_of(each) for each in graph.sparse_initializer}
        scope, operators = outer.new_child(), []
        inputs = [v for v in graph.input if not (v.name in stored and v.name in self._fixed)]
        for position, value in enumerate(inputs):
            node = port(PARAMETER if owner else INPUT, position, value)
            define(value.name, Wire(node, 0))
            if value.name in stored:
                node.attributes["default"] = stored.pop(value.name)
        for name, literal in stored.items():
            define(name, literal)
        # Every tensor is defined before any is looked up, so the nodes' order is free.
        for proto in graph.node:
            op, outputs = _operator(proto.domain, proto.op_type, proto.overload), proto.output[:]
            if op == "Constant" and len(outputs) == len(proto.attribute) == 1:
                define(outputs[0], literal_of(proto.attribute[0], as_tensor=True))
                continue
            name = proto.name or next(filter(None, outputs), op)
            operators.append((node := add(OPERATOR, op, name, _attributes(proto, outputs)), proto))
            for slot, name in enumerate(outputs):
                if name:
                    define(name, Wire(node, slot))
        for node, proto in operators:
            _connect(node, proto.input[:], scope)
            for attribute in proto.attribute if node.attributes else ():
                if attribute.HasField("g"):
                    self._read_graph(attribute.g, scope, node, word(attribute.name))
                for index, inner in enumerate(attribute.graphs):
                    self._read_graph(inner, scope, node, f"{word(attribute.name)}[{index}]")
            if self._opset and not self._as_written:
                _drop_defaults(node, int(self._opset))
        for position, value in enumerate(graph.output):
            _connect(port(RESULT if owner else OUTPUT, position, value), [value.name], scope)


def _attributes(proto: onnx.NodeProto, outputs: list[str]) -> dict[str, Literal]:
    """By name, and then which outputs it gives, unless that is just one."""
    by_name = sorted(proto.attribute, key=lambda attribute: attribute.name)
    attributes = {word(each.name): literal_of(each) for each in by_name}
    if len(outputs) != 1 or not outputs[0]:
        given = ",".join(str(slot) if name else ABSENT.text for slot, name in enumerate(outputs))
        attributes["(outputs)"] = Literal(str(len(outputs)) if all(outputs) else given)
    return attributes


def _connect(node: Node, names: list[str], scope: Scope) -> None:
    while names and not names[-1]:
        names.pop()
    try:
        node.operands = [scope[name] if name else ABSENT for name in names]
    except KeyError as error:
        raise damaged(f"{node.name!r} reads the tensor {error}, which nothing makes") from None


def _drop_defaults(node: Node, opset: int) -> None:
    """Those of the schema, and those that the spec states in words for convolutions and pools."""
    defaults = _schema_defaults(node.op, opset)
    if "Conv" in node.op or node.op.endswith("Pool"):
        defaults = defaults.copy()
        for key in node.attributes.keys() & _SAME_ON_EACH_AXIS:
            axes = node.attributes[key].text.count(",") + 1
            defaults[key] = Literal(listed(_SAME_ON_EACH_AXIS[key] * axes))
        kernel = node.operands[1] if node.op.startswith("Conv") and node.operands[1:] else None
        if isinstance(kernel, Literal) and kernel.shape:
            defaults["kernel_shape"] = Literal(listed(kernel.shape[2:]))
    node.defaults = defaults
    node.attributes = {k: each for k, each in node.attributes.items() if each != defaults.get(k)}


@cache
def _schema_defaults(op: str, opset: int) -> dict[str, Literal]:
    try:
        attributes = onnx.defs.get_schema(op, opset).attributes.items()
    except (onnx.defs.SchemaError, TypeError):
        return {}
    return {key: literal_of(a.default_value) for key, a in attributes if a.default_value.type}


def spelled(operand: Wire | Literal, name_of: Callable[[Node], str]) -> str:
    if isinstance(operand, Literal):
        return operand.text
    source, slot = operand
    return name_of(source) + (f"[{slot}]" if "(outputs)" in source.attributes else "")


def opsets(holder: onnx.ModelProto | onnx.FunctionProto) -> dict[str, str]:
    versions = {each.domain: str(each.version) for each in holder.opset_import}.items()
    return {"opset" if d in STANDARD_DOMAINS else f"opset.{word(d)}": v for d, v in versions}


@cache
def _operator(domain: str, name: str, overload: str) -> str:
    qualified = word(name) if domain in STANDARD_DOMAINS else f"{word(domain)}::{word(name)}"
    return f"{qualified}:{word(overload)}" if overload else qualified
