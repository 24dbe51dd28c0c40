"""A graph that is indexed by the names of its tensors, for reading it and for adding nodes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxpost.model.operators import MATRIX_PRODUCTS, QUANTISING, RESHAPING, WEIGHTS_AT
from onnxpost.model.structure import all_names, nodes_for, producers, required_inputs, upstream

_LARGEST_FIXED_MATRIX = 256  # exports convert box formats by a product with a small matrix


class GraphView:
    """Reads and edits the protos themselves, so whatever it does not touch keeps its bytes.

    New nodes get free names that start with `prefix`. They go to the end, or `before` a node.
    """

    def __init__(self, graph: onnx.GraphProto, prefix: str = "onnxpost") -> None:
        self.graph, self.made_by, self._prefix = graph, producers(graph), prefix
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._counters = defaultdict[str, Iterator[int]](count)
        self._following = 0  # how many nodes come after the place for new ones

    def origin(self, name: str, through: Collection[str]) -> str:
        """The tensor that `name` comes from, looking past the operators `through`."""
        while name in self.made_by and self.made_by[name].op_type in through:
            name = self.made_by[name].input[0]
        return name

    def source(self, name: str, through: Collection[str] = ()) -> onnx.NodeProto:
        """The node that makes that tensor; an empty node for an input or a weight."""
        return self.made_by.get(self.origin(name, through), onnx.NodeProto())

    def readers(self, name: str) -> list[onnx.NodeProto]:
        return [node for node in self.graph.node if name in node.input]

    def value(
        self, name: str, through: Collection[str] = RESHAPING | QUANTISING
    ) -> NDArray[Any] | None:
        """The values of a constant, as they were before the operators `through`."""
        name = self.origin(name, through)
        stored, node = self._stored.get(name), self.source(name)
        if node.op_type == "Constant":
            stored = helper.get_attribute_value(node.attribute[0])
        if isinstance(stored, onnx.TensorProto):
            return numpy_helper.to_array(stored)
        return np.array(stored) if isinstance(stored, int | float | list) else None

    def scalar(self, inputs: Sequence[str], position: int) -> Any:
        """The number that a node reads at one of its inputs; None unless that is a constant."""
        value = self.value(inputs[position]) if position < len(inputs) else None
        return value.item() if value is not None and value.size == 1 else None

    def is_layer(self, node: onnx.NodeProto) -> bool:
        """Whether a node belongs to the network, and not to the decoding of its outputs."""
        if node.op_type in MATRIX_PRODUCTS:
            weights = self.value(node.input[WEIGHTS_AT[node.op_type]])
            return weights is not None and weights.size > _LARGEST_FIXED_MATRIX
        if node.op_type not in (*WEIGHTS_AT, "RoiAlign"):
            return False
        # YOLOv8 takes the mean of its distributions with a convolution.
        through = RESHAPING | QUANTISING | {"DynamicQuantizeLinear"}
        return "Softmax" not in self.source(node.input[0], through).op_type

    def network(self, names: Iterable[str]) -> set[str]:
        """The tensors up to and including the last layers that `names` depend on."""
        layers = filter(self.is_layer, nodes_for(self.graph, names))
        return upstream(self.graph, [node.output[0] for node in layers])

    def last_nodes(self, names: Iterable[str]) -> list[onnx.NodeProto]:
        """In the graph's order, the last layers before `names` and the nodes after them."""
        layers = {node.output[0] for node in self.graph.node if self.is_layer(node)}
        return nodes_for(self.graph, names, layers)

    def add(self, op_type: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Add a node and return its output. Arrays become constants."""
        return self.append(helper.make_node(op_type, self._names(inputs), [""], **attributes))[0]

    def become(
        self, node: onnx.NodeProto, op_type: str, *inputs: str | NDArray[Any], **attributes: Any
    ) -> None:
        """Make a node another operator, with the same name and outputs."""
        names = self._names(inputs)
        node.CopyFrom(helper.make_node(op_type, names, node.output, node.name, **attributes))

    @contextmanager
    def before(self, node: onnx.NodeProto) -> Iterator[None]:
        """Within this, new nodes go just before `node`, so that it can read them."""
        outputs = [each.output for each in self.graph.node]
        self._following = len(outputs) - outputs.index(node.output)
        yield
        self._following = 0

    def constant(self, values: NDArray[Any]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(values))

    def store(self, values: NDArray[Any]) -> str:
        """Add an initializer. onnxruntime's quantiser takes no other constants."""
        name = self.new_name("weights")
        self._stored[name] = numpy_helper.from_array(values, name)
        self.graph.initializer.append(self._stored[name])
        return name

    def weights(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._stored[name])

    def append(self, node: onnx.NodeProto) -> list[str]:
        """Add a copy of a node, and return the new names of its outputs."""
        twin = onnx.NodeProto()
        twin.CopyFrom(node)
        twin.output[:] = [self.new_name(node.op_type) for _ in node.output]
        twin.name = twin.output[0]
        self.insert(twin)
        return list(twin.output)

    def insert(self, node: onnx.NodeProto) -> None:
        """Add a copy of a node, with the names that it has."""
        self.graph.node.insert(place := len(self.graph.node) - self._following, node)
        self.made_by |= dict.fromkeys(node.output, self.graph.node[place])

    def replace(
        self, node: onnx.NodeProto, results: Iterable[str], by: Iterable[onnx.NodeProto] = ()
    ) -> None:
        """Put copies of the nodes `by` in a node's place, and let `results` be its outputs."""
        with self.before(node):
            for each in (*by, *map(link, results, node.output)):
                self.insert(each)
            del self.graph.node[-self._following]

    def inline(self, node: onnx.NodeProto, body: onnx.GraphProto, arguments: Sequence[str]) -> None:
        """Replace a node by a graph on these inputs, whose last outputs are the node's."""
        entries = map(link, arguments, (value.name for value in required_inputs(body)))
        results = [value.name for value in body.output[-len(node.output) :]]
        self.replace(node, results, [*entries, *body.node])
        self.graph.initializer.extend(body.initializer)
        self._stored |= {tensor.name: tensor for tensor in body.initializer}

    def new_name(self, label: str) -> str:
        """A free name for a tensor or a node."""
        names = (f"{self._prefix}/{label}_{index}" for index in self._counters[label])
        self.taken.add(name := next(name for name in names if name not in self.taken))
        return name

    @cached_property
    def taken(self) -> set[str]:
        return all_names(self.graph)

    def _names(self, inputs: Iterable[str | NDArray[Any]]) -> list[str]:
        return [each if isinstance(each, str) else self.constant(each) for each in inputs]


def link(source: str, target: str) -> onnx.NodeProto:
    """A node that gives a tensor a second name."""
    return helper.make_node("Identity", [source], [target], f"{target}/link")
