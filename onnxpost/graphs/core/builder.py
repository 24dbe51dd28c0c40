"""Records operators as graph code runs, at one opset, with Loop and If bodies as callbacks."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from onnxpost.errors import OnnxpostError
from onnxpost.graphs.core.emit import Body, Call, Emitter, tensor_type
from onnxpost.graphs.core.fence import fenced
from onnxpost.graphs.core.value import Edge, Operand, Shape, Size, Value
from onnxpost.model.interface import dtype_of
from onnxpost.model.structure import LARGEST_SHAPE_CONSTANT, declared_shape

OLDEST_OPSET = 11
PREFIX = "onnxpost"
# The opset from which an operator takes its axes as an input; 18 for the other reductions.
_AXES_AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}
_REFUSALS = onnx.checker.ValidationError, onnx.shape_inference.InferenceError

P = ParamSpec("P")
R = TypeVar("R")
Declared = Sequence[int | str | None]  # a shape in which strings name dynamic axes


class Graph:
    """A graph under construction: declare inputs, compute with their Values, declare outputs.

    Every node is written for `opset`, which may be 11 or later.

    >>> graph = Graph(opset=17)
    >>> scores = graph.input("scores", ["n"])
    >>> graph.output("confident", scores > 0.5)
    >>> [node.op_type for node in graph.to_model().graph.node]
    ['Constant', 'Greater']
    """

    def __init__(self, opset: int = 17) -> None:
        newest = onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= opset <= newest:
            raise OnnxpostError(f"opset {opset} is not supported: use {OLDEST_OPSET} to {newest}")
        self.opset = opset
        self.tags: dict[str, list[str]] = {}  # the names that `to_graph` gave tagged tensors
        self.inputs: dict[str, Value] = {}  # by name; in `splice`, the model's own too
        self._bodies = [Body()]
        self._is_appended = False
        self._scope = PREFIX
        self._defaults: list[onnx.TensorProto] = []
        self._declared_shapes: dict[str, Declared] = {}

    def input(
        self,
        name: str,
        shape: Declared,
        dtype: DTypeLike = np.float32,
        default: float | None = None,
    ) -> Value:
        """Declare an input. Strings in `shape` name dynamic axes. A default makes it optional."""
        self._declare(name, shape)
        value = self.inputs[name] = self._named(name, shape, dtype)
        self._bodies[0].inputs.append(value)
        if default is not None:
            self._defaults.append(numpy_helper.from_array(np.array(default, dtype), name))
        return value

    def existing(self, name: str, shape: Declared, dtype: DTypeLike = np.float32) -> Value:
        """Refer to a tensor of the model that this graph will be appended to."""
        self._is_appended |= len(self._bodies) == 1
        return self._named(name, shape, dtype)

    def output(self, name: str, value: Value, shape: Declared | None = None) -> None:
        """Declare an output; `shape` states lengths and axis names that cannot be inferred."""
        if len(self._bodies) > 1:
            raise TypeError(f"return {name!r} from the Loop or the If, and then declare it")
        self._check_readable([value])
        value = value if shape is None else value.shaped(*_lengths(shape))
        self._declare(name, value.shape if shape is None else shape)
        while value.edge.name is not None or value.known is not None:  # the copy may be an output
            value = self.op("Identity", value)
        value.edge.name = name
        self._bodies[0].outputs.append(value)

    def constant(self, contents: Operand, dtype: DTypeLike = np.float32) -> Value:
        """`contents` as a Value. One that is a Value already is returned as it is."""
        if isinstance(contents, Value):
            return contents
        array = np.array(contents, dtype)
        return Value(self, array.dtype, array.shape, Edge("constant", self._scope), array)

    def pack(self, sizes: Sequence[Size]) -> Value:
        """Lengths as the int64 vector that Reshape, Expand and Slice take."""
        if not any(isinstance(size, Value) for size in sizes):
            return self.constant(np.array(sizes), np.int64)
        parts = [size if isinstance(size, Value) else self.pack([size]) for size in sizes]
        parts = [part if part.rank else part[None] for part in parts]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def op(
        self, op_type: str, *inputs: Value | None, shape: Shape | None = None, **attributes: Any
    ) -> Value:
        """Any standard operator with one output; `shape` stands in for ONNX's inference."""
        return self.op_with_outputs(op_type, inputs, [shape], **attributes)[0]

    def op_with_outputs(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        shapes: Sequence[Shape | None],
        /,
        **attributes: Any,
    ) -> list[Value]:
        """Any standard operator, with one output for each of `shapes` (None: infer it)."""
        self._check_readable(inputs)
        names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
        outputs = [f"out{index}" for index in range(len(shapes))]
        proto = helper.make_node(op_type, names, outputs, **attributes)
        key = (proto.SerializeToString(), *map(_identity, inputs))
        for body in self._bodies:
            if key in body.computed:  # formulas may repeat themselves at no cost
                return list(body.computed[key])
        types, results = self._infer(proto, inputs), []
        for output, shape in zip(outputs, shapes, strict=True):
            if shape is None and not types[output].tensor_type.HasField("shape"):
                raise TypeError(f"ONNX cannot infer the rank of {op_type}: pass its shape")
            inferred = helper.make_value_info(output, types[output])
            shape = _lengths(declared_shape(inferred)) if shape is None else shape
            label = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", op_type).lower()
            results.append(self._value(label, dtype_of(inferred), shape))
        self._bodies[-1].nodes.append(Call(op_type, inputs, results, attributes))
        self._bodies[-1].computed[key] = results
        return list(results)

    def op_on_axes(self, op_type: str, x: Value, axes: Sequence[int], **attributes: Any) -> Value:
        """An operator whose `axes` are an attribute or an input, depending on the opset."""
        if self.opset >= _AXES_AS_INPUT.get(op_type, 18):
            return self.op(op_type, x, self.pack(axes), **attributes)
        return self.op(op_type, x, axes=axes, **attributes)

    def loop(
        self,
        step: Callable[..., Sequence[Value]],
        carried: Sequence[Value],
        trips: Size,
        condition: Value | None = None,
    ) -> list[Value]:
        """Run `step(trip, *carried)` at most `trips` times.

        `step` returns, in order: whether to go on (only if there is a first `condition`), the next
        carried values, and any values to stack over the trips. The loop returns the last carried
        values, then the stacks. A carried value may change the lengths that its shape has as None.
        """
        with self._body() as body:
            trip, going = self._value("trip", np.int64, ()), self._value("going", np.bool_, ())
            body.inputs = [trip, going, *map(self._like, carried)]
            results = list(step(trip, *body.inputs[2:]))
            go_on = going if condition is None else _scalar(results.pop(0))
            self._return([go_on, *results])
        _check_alike(carried, results[: len(carried)], "the Loop carries", "its step returns")
        length = trips if isinstance(trips, int) and condition is None else None
        stacks = [self._like(value, (length, *value.shape)) for value in results[len(carried) :]]
        first = self.constant(True, np.bool_) if condition is None else _scalar(condition)
        inputs = [_scalar(self.constant(trips, np.int64)), first, *carried]
        return self._add(Call("Loop", inputs, [*map(self._like, carried), *stacks], {"body": body}))

    def scan(self, step: Callable[..., Value], *over: Value) -> Value:
        """Stack `step(*items)` along the first axis of `over`, which must not be empty.

        Unlike a Loop, this writes its results in place. OpenVINO loads it only if `step` reads
        nothing but its items and constants, and holds no other Scan outside an If.
        """
        with self._body() as body:
            body.inputs = [self._like(each, each.shape[1:]) for each in over]
            self._return([step(*body.inputs)])
        stack = self._like(body.outputs[0], (over[0].shape[0], *body.outputs[0].shape))
        attributes = {"body": body, "num_scan_inputs": len(over)}
        return self._add(Call("Scan", over, [stack], attributes))[0]

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]],
    ) -> list[Value]:
        """Run one of two callbacks, whose results agree in type and rank."""
        with self._body() as first:
            self._return(then())
        with self._body() as second:
            self._return(otherwise())
        _check_alike(first.outputs, second.outputs, "one branch returns", "the other")
        results = []
        for a, b in zip(first.outputs, second.outputs, strict=True):
            lengths = zip(a.shape, b.shape, strict=True)
            results.append(self._like(a, tuple(m if m == n else None for m, n in lengths)))
        bodies = {"then_branch": first, "else_branch": second}
        return self._add(Call("If", [_single(condition)], results, bodies))

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name the nodes made within `onnxpost/.../name/...`."""
        outer, self._scope = self._scope, f"{self._scope}/{name}"
        try:
            yield
        finally:
            self._scope = outer

    def to_graph(self, taken: Iterable[str] = ()) -> onnx.GraphProto:
        """The nodes that the outputs need, under names that avoid those `taken`."""
        emitter = Emitter({*taken, *self._declared_shapes}, self._declared_shapes)
        graph = emitter.emit(self._bodies[0], PREFIX)
        graph.initializer.extend(self._defaults)
        self.tags = emitter.tags
        return graph

    def to_model(self) -> onnx.ModelProto:
        """A model of its own, at the oldest IR version that holds its opset."""
        graph, opsets = self.to_graph(), [helper.make_opsetid("", self.opset)]
        model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name=PREFIX)
        try:
            onnx.checker.check_model(model, full_check=True)
        except _REFUSALS as error:
            raise OnnxpostError(f"ONNX's checker refuses this graph: {error}") from None
        return model

    def _declare(self, name: str, shape: Declared) -> None:
        if not name or name in self._declared_shapes or name in self.inputs:
            port = "input" if name in self.inputs else "output"
            raise OnnxpostError(f"the model has an {port} {name!r} already: choose another name")
        self._declared_shapes[name] = shape

    def _named(self, name: str, shape: Declared, dtype: DTypeLike) -> Value:
        edge = Edge(name, body=self._bodies[0], name=name)
        return Value(self, np.dtype(dtype), _lengths(shape), edge)

    def _value(self, label: str, dtype: DTypeLike, shape: Shape) -> Value:
        return Value(self, np.dtype(dtype), shape, Edge(label, self._scope, self._bodies[-1]))

    def _like(self, value: Value, shape: Shape | None = None) -> Value:
        return self._value(value.edge.label, value.dtype, value.shape if shape is None else shape)

    def _check_readable(self, values: Iterable[Value | None]) -> None:
        for value in (each for each in values if each is not None):
            if not isinstance(value, Value):
                raise TypeError(f"{value!r:.40} is no Value: write graph.constant(...) around it")
            if value.graph is not self:
                raise TypeError(f"{value} belongs to another Graph")
            if value.known is None and value.edge.body not in self._bodies:
                raise TypeError(f"{value} exists only inside its Loop or If: return it from there")

    def _add(self, node: Call) -> list[Value]:
        """Record a node that has subgraphs, and give its results."""
        self._check_readable(node.inputs)
        self._bodies[-1].nodes.append(node)
        if self._is_appended and len(self._bodies) == 1:
            return fenced(node, self._bodies[0])
        return list(node.outputs)

    @contextmanager
    def _body(self) -> Iterator[Body]:
        self._bodies.append(Body())
        try:
            yield self._bodies[-1]
        finally:
            self._bodies.pop()

    def _return(self, results: Sequence[Value]) -> None:
        """Each output of a subgraph must come from a node of its own inside it."""
        self._check_readable(results)
        body = self._bodies[-1]
        for result in results:
            ports = [value.edge for value in (*body.inputs, *body.outputs)]
            if result.edge.body is not body or result.edge in ports:
                source, result = result, self._like(result)
                body.nodes.append(Call("Identity", [source], [result], {}))
            body.outputs.append(result)

    def _infer(self, node: onnx.NodeProto, values: Sequence[Value | None]) -> dict[str, Any]:
        inputs = {name: x for name, x in zip(node.input, values, strict=True) if x is not None}
        types = {name: tensor_type(value.dtype, value.shape) for name, value in inputs.items()}
        known = {name: x.known for name, x in inputs.items() if x.known is not None}
        small = [name for name, array in known.items() if array.size <= LARGEST_SHAPE_CONSTANT]
        contents = {name: numpy_helper.from_array(known[name], name) for name in small}
        opsets = [helper.make_opsetid("", self.opset)]
        try:
            # GreaterOrEqual and LessOrEqual lack an inference of their own in many versions.
            schema = onnx.defs.get_schema(node.op_type.removesuffix("OrEqual"), self.opset)
            return onnx.shape_inference.infer_node_outputs(
                schema, node, types, contents, opset_imports=opsets
            )
        except (onnx.defs.SchemaError, *_REFUSALS) as error:
            given = ", ".join(map(repr, inputs.values()))
            raise TypeError(f"{node.op_type} does not take {given}: {error}") from None


def scoped(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Put a function's nodes in the scope `name`. One of its arguments must have a `graph`.

    Users see these names in `onnxpost diff`, so they do not follow the function's own name.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def within_scope(*args: P.args, **kwargs: P.kwargs) -> R:
            graph = next(arg.graph for arg in (*args, *kwargs.values()) if hasattr(arg, "graph"))
            with graph.scope(name):
                return function(*args, **kwargs)

        return within_scope

    return decorate


def _identity(value: Value | None) -> object:
    if value is None:
        return None
    return value.dtype, value.shape, value.edge if value.known is None else value.known.tobytes()


def _lengths(shape: Declared) -> Shape:
    return tuple(None if n is None or isinstance(n, str) else int(n) for n in shape)


def _single(value: Value) -> Value:
    if any(length not in (1, None) for length in value.shape):
        raise TypeError(f"a condition or a count is a single value, and not {value}")
    return value


def _scalar(value: Value) -> Value:
    return _single(value).squeeze(range(value.rank))


def _check_alike(a: Sequence[Value], b: Sequence[Value], first: str, second: str) -> None:
    if [(each.dtype, each.rank) for each in a] != [(each.dtype, each.rank) for each in b]:
        raise TypeError(f"{first} {list(a)} and {second} {list(b)}: make types and ranks agree")
