"""Adding nodes to a detector's graph, and finding where its network ends."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxpost.model.structure import all_names, constant_value, nodes_for, producers, upstream

Array = NDArray[Any]
# These only rearrange the values of their first input, or of all inputs in the case of Concat.
RESHAPING = {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}
MOVING = RESHAPING | {"Concat", "Slice", "Split", "Gather", "Expand", "Tile"}
QUANTISING = {"QuantizeLinear", "DequantizeLinear"}
_LAYERS = {"Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "Gemm", "QGemm", "RoiAlign"}
_PRODUCTS = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3}  # where the weights are
_LARGEST_FIXED_MATRIX = 256  # exports convert box formats by a product with a small matrix


class Editor:
    """Edits a graph in place. New nodes go to the end, under names that are free."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.made_by, self._taken = graph, producers(graph), all_names(graph)
        self._stored = {tensor.name: tensor for tensor in graph.initializer}

    def add(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        """Append a node and return its output. Arrays become constants."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        return self.append(helper.make_node(op_type, names, [""], **attributes))[0]

    def append(self, node: onnx.NodeProto) -> list[str]:
        """Append a copy of a node, and return the new names of its outputs."""
        self.graph.node.append(node)
        node = self.graph.node[-1]
        node.output[:] = [self._name(node.op_type) for _ in node.output]
        node.name = node.output[0]
        self.made_by |= dict.fromkeys(node.output, node)
        return list(node.output)

    def constant(self, values: Array) -> str:
        return self.add("Constant", value=numpy_helper.from_array(values))

    def origin(self, name: str, through: Collection[str]) -> str:
        """The tensor that `name` comes from, looking past the operators `through`."""
        while name in self.made_by and self.made_by[name].op_type in through:
            name = self.made_by[name].input[0]
        return name

    def source(self, name: str, through: Collection[str] = ()) -> onnx.NodeProto:
        """The node that makes that tensor; an empty node for an input or a weight."""
        return self.made_by.get(self.origin(name, through), onnx.NodeProto())

    def value(self, name: str, through: Collection[str] = RESHAPING | QUANTISING) -> Array | None:
        """The values of a constant, which may have been reshaped, cast or quantised since."""
        name = self.origin(name, through)
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        node = self.source(name)
        alone = onnx.GraphProto(node=[node] if node.op_type == "Constant" else [])
        return constant_value(alone, name)

    def scalar(self, inputs: Sequence[str], position: int) -> Any:
        """The number that a node reads at one of its inputs; None unless that is a constant."""
        value = self.value(inputs[position]) if position < len(inputs) else None
        return value.item() if value is not None and value.size == 1 else None

    def is_layer(self, node: onnx.NodeProto) -> bool:
        """Whether a node belongs to the network, and not to the decoding of its outputs."""
        if node.op_type not in {*_LAYERS, *_PRODUCTS}:
            return False
        if node.op_type in _PRODUCTS:
            weights = self.value(node.input[_PRODUCTS[node.op_type]])
            return weights is not None and weights.size > _LARGEST_FIXED_MATRIX
        # YOLOv8 takes the mean of its distributions with a convolution.
        return "Softmax" not in self.source(node.input[0], RESHAPING | QUANTISING).op_type

    def network(self, names: Iterable[str]) -> set[str]:
        """The tensors up to and including the last layers with weights that `names` depend on."""
        layers = filter(self.is_layer, nodes_for(self.graph, names))
        return upstream(self.graph, [node.output[0] for node in layers])

    def _name(self, op_type: str) -> str:
        count = 0
        while (name := f"restored/{op_type}_{count}") in self._taken:
            count += 1
        self._taken.add(name)
        return name
