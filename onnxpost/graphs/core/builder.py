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
from onnxpost.graphs.core.emit import Body, Emitter, Node, tensor_type
from onnxpost.graphs.core.value import Operand, Shape, Size, Value
from onnxpost.model.structure import LARGEST_SHAPE_CONSTANT

OLDEST_OPSET = 11
PREFIX = "onnxpost"
# The opset from which an operator takes its axes as an input; 18 for the other reductions.
_AXES_AS_INPUT = {"Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}

P = ParamSpec("P")
R = TypeVar("R")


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
        if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
            newest = onnx.defs.onnx_opset_version()
            raise OnnxpostError(f"opset {opset} is not supported: use {OLDEST_OPSET} to {newest}")
        self.opset = opset
        self.tags: dict[str, list[str]] = {}  # the names that `to_graph` gave tagged tensors
        self._bodies = [Body()]
        self._scopes = [PREFIX]
        self._defaults: list[onnx.TensorProto] = []
        self._declared_shapes: dict[str, Sequence[int | str | None]] = {}

    def input(
        self,
        name: str,
        shape: Sequence[int | str | None],
        dtype: DTypeLike = np.float32,
        default: float | None = None,
    ) -> Value:
        """Declare an input. Strings in `shape` name dynamic axes. A default makes it optional."""
        value = self.existing(name, shape, dtype)
        self._bodies[0].inputs.append(value)
        self._declared_shapes[name] = shape
        if default is not None:
            self._defaults.append(numpy_helper.from_array(np.array(default, dtype), name))
        return value

    def existing(
        self, name: str, shape: Sequence[int | str | None], dtype: DTypeLike = np.float32
    ) -> Value:
        """Refer to a tensor of the model that this graph will be appended to."""
        lengths = tuple(length if isinstance(length, int) else None for length in shape)
        return Value(self, np.dtype(dtype), lengths, name, name=name)

    def output(
        self, name: str, value: Value, shape: Sequence[int | str | None] | None = None
    ) -> None:
        """Declare an output; `shape` states lengths and axis names that cannot be inferred."""
        while value.name is not None or value.known is not None:  # the copy may be an output too
            value = self.op("Identity", value)
        value.name = name
        self._bodies[0].outputs.append(value)
        self._declared_shapes[name] = value.shape if shape is None else shape

    def constant(self, contents: Operand, dtype: DTypeLike = np.float32) -> Value:
        """`contents` as a Value. One that is a Value already is returned as it is."""
        if isinstance(contents, Value):
            return contents
        array = np.asarray(contents, dtype)
        return Value(self, array.dtype, array.shape, "constant", self._scope, known=array)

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
        names = ["" if value is None else f"in{index}" for index, value in enumerate(inputs)]
        outputs = [f"out{index}" for index in range(len(shapes))]
        proto = helper.make_node(op_type, names, outputs, **attributes)
        key = (proto.SerializeToString(), *map(_identity, inputs))
        for body in self._bodies:
            if key in body.computed:  # formulas may repeat themselves at no cost
                return list(body.computed[key])
        given = {
            name: value for name, value in zip(names, inputs, strict=True) if value is not None
        }
        types = self._infer(proto, given)
        results = []
        for output, shape in zip(outputs, shapes, strict=True):
            tensor = types[output].tensor_type
            if shape is None:
                if not tensor.HasField("shape"):
                    raise TypeError(f"ONNX cannot infer the rank of {op_type}: pass its shape")
                shape = tuple(
                    dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim
                )
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            results.append(self._value(_snake_case(op_type), dtype, shape))
        self._bodies[-1].nodes.append(Node(op_type, inputs, results, attributes))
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
        trip, going = self._value("trip", np.int64, ()), self._value("going", np.bool_, ())
        states = [self._value(value.label, value.dtype, value.shape) for value in carried]
        with self._body([trip, going, *states]) as body:
            results = list(step(trip, *states))
            go_on = going if condition is None else _scalar(results.pop(0))
            self._return([go_on, *results])
        length = trips if isinstance(trips, int) and condition is None else None
        finals = [self._value(value.label, value.dtype, value.shape) for value in carried] + [
            self._value(value.label, value.dtype, (length, *value.shape))
            for value in results[len(carried) :]
        ]
        first = self.constant(True, np.bool_) if condition is None else _scalar(condition)
        inputs = [_scalar(self.constant(trips, np.int64)), first, *carried]
        self._bodies[-1].nodes.append(Node("Loop", inputs, finals, {"body": body}))
        return finals

    def scan(self, step: Callable[..., Value], *over: Value) -> Value:
        """Stack `step(*items)` along the first axis of `over`, which must not be empty.

        Unlike a Loop, this writes its results in place. OpenVINO loads it only if `step` reads
        nothing but its items and constants, and holds no other Scan outside an If.
        """
        items = [self._value(each.label, each.dtype, each.shape[1:]) for each in over]
        with self._body(items) as body:
            self._return([step(*items)])
        (result,) = body.outputs
        stack = self._value(result.label, result.dtype, (over[0].shape[0], *result.shape))
        attributes = {"body": body, "num_scan_inputs": len(over)}
        self._bodies[-1].nodes.append(Node("Scan", over, [stack], attributes))
        return stack

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]],
    ) -> list[Value]:
        """Run one of two callbacks, whose results agree in type and rank."""
        bodies = {}
        for attribute, callback in (("then_branch", then), ("else_branch", otherwise)):
            with self._body([]) as bodies[attribute]:
                self._return(callback())
        results = []
        for a, b in zip(*(body.outputs for body in bodies.values()), strict=True):
            shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))
            results.append(self._value(a.label, a.dtype, shape))
        self._bodies[-1].nodes.append(Node("If", [condition], results, dict(bodies)))
        return results

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name the nodes made within `onnxpost/.../name/...`."""
        self._scopes.append(name)
        try:
            yield
        finally:
            self._scopes.pop()

    def to_graph(self, taken: Iterable[str] = ()) -> onnx.GraphProto:
        """The nodes that the outputs need, under names that avoid those `taken`."""
        emitter = Emitter({*taken, *self._declared_shapes}, self._declared_shapes)
        graph = emitter.emit(self._bodies[0], PREFIX)
        graph.initializer.extend(self._defaults)
        self.tags = emitter.tags
        return graph

    def to_model(self) -> onnx.ModelProto:
        """A model of its own, at the oldest IR version that holds its opset."""
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model_gen_version(
            self.to_graph(), opset_imports=opsets, producer_name=PREFIX
        )

    @property
    def _scope(self) -> str:
        return "/".join(self._scopes)

    def _value(self, label: str, dtype: DTypeLike, shape: Shape) -> Value:
        return Value(self, np.dtype(dtype), shape, label, self._scope)

    @contextmanager
    def _body(self, inputs: list[Value]) -> Iterator[Body]:
        self._bodies.append(Body(inputs))
        try:
            yield self._bodies[-1]
        finally:
            self._bodies.pop()

    def _return(self, results: Sequence[Value]) -> None:
        """Each output of a subgraph must come from a node of its own inside it."""
        body = self._bodies[-1]
        local = {output for node in body.nodes for output in node.outputs}
        for result in results:
            if result not in local or result in set(body.outputs):
                source, result = result, self._value(result.label, result.dtype, result.shape)
                body.nodes.append(Node("Identity", [source], [result], {}))
            body.outputs.append(result)

    def _infer(self, node: onnx.NodeProto, inputs: dict[str, Value]) -> dict[str, onnx.TypeProto]:
        types = {name: tensor_type(value.dtype, value.shape) for name, value in inputs.items()}
        contents = {
            name: numpy_helper.from_array(value.known, name)
            for name, value in inputs.items()
            if value.known is not None and value.known.size <= LARGEST_SHAPE_CONSTANT
        }
        # GreaterOrEqual and LessOrEqual lack an inference of their own in many versions.
        schema = onnx.defs.get_schema(node.op_type.removesuffix("OrEqual"), self.opset)
        opsets = [helper.make_opsetid("", self.opset)]
        return onnx.shape_inference.infer_node_outputs(
            schema, node, types, contents, opset_imports=opsets
        )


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
    if value is None or value.known is None:
        return value
    return value.dtype, value.shape, value.known.tobytes()


def _scalar(value: Value) -> Value:
    return value.squeeze(*range(value.rank)) if value.rank else value


def _snake_case(op_type: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", op_type).lower()
