"""The state of a rewrite: each tensor's axes so far, and the graph that computes new constants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.graphs import Graph, Value
from onnxpost.graphs.core.value import Size
from onnxpost.model.runtime import Tensors
from onnxpost.model.structure import attributes_of
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import Axis, Dims, length, varies
from onnxpost.rewrite.resizing.grids import continued


class Tracer:
    """What the rules read and change, as they go through a model's nodes in order.

    `tensors` come from a run at the `exported` lengths. `graph` computes, from the input's shape
    `dims`, whatever replaces a constant.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        exported: Mapping[str, int],
        dims: Dims,
        model: GraphView,
    ) -> None:
        self.graph, self.tensors, self.exported, self.dims = graph, tensors, exported, dims
        self.new_name = model.new_name
        self.traced: dict[str, list[Axis]] = {}  # the tensors that depend on the pixels
        self.added: dict[Value, str] = {}  # the outputs of `graph`
        self.grids: list[str] = []  # those of them that differ from cell to cell
        self.nodes: list[onnx.NodeProto] = []

    def axes(self, name: str) -> list[Axis]:
        return list(self.traced.get(name) or [(side,) for side in self.tensors[name].shape])

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape as it was exported."""
        return self.tensors[name].shape

    def sizes(self, axes: Sequence[Axis]) -> list[Size]:
        """The lengths of these axes, for any input."""
        return [length(axis, self.dims) for axis in axes]

    def parameter(self, node: onnx.NodeProto, name: str, index: int, default: Any = None) -> Any:
        """An attribute or, in opsets that have moved it there, the constant input `index`."""
        if name in (attributes := attributes_of(node)):
            return attributes[name]
        source = node.input[index] if 0 < index < len(node.input) else ""
        return self.tensors[source].tolist() if source else default

    def name_of(self, value: Value | Sequence[Size]) -> str:
        """The name under which the model's nodes can read a Value, or a vector of lengths."""
        value = value if isinstance(value, Value) else self.graph.pack(value)
        if value.known is not None:
            value = self.graph.op("Identity", value)  # one node for all equal constants
        if value not in self.added:
            self.added[value] = self.new_name("constant")
            self.graph.output(self.added[value], value)
        return self.added[value]

    def become(self, node: onnx.NodeProto, op_type: str, *inputs: Value | Sequence[Size]) -> None:
        """Make a node another operator, which has the same first input and no attributes."""
        del node.attribute[:]
        node.op_type, node.input[1:] = op_type, [*map(self.name_of, inputs)]

    def continue_grid(self, node: onnx.NodeProto, index: int, result: Sequence[Axis]) -> None:
        """Replace a constant input that has a value for each cell of the node's `result`."""
        values: NDArray[Any] = self.tensors[node.input[index]]
        axes = [
            axis if varies(axis) and side == length(axis, self.exported) else (side,)
            for side, axis in zip(values.shape, result[len(result) - values.ndim :], strict=True)
        ]
        if any(map(varies, axes)):
            grid = continued(self.graph, values, axes, self.exported, self.dims)
            self.tensors[self.name_of(grid)] = values
            node.input[index] = self.name_of(grid)
            self.grids += [node.input[index]] if np.ptp(values.astype(float)) else []
