"""The state of a rewrite: each tensor's axes so far, and the graph that computes new constants."""

from collections.abc import Sequence

import onnx

from onnxpost.graphs import Graph, Value
from onnxpost.graphs.core.value import Size
from onnxpost.model.interface import ImageInput
from onnxpost.model.prune import prune
from onnxpost.model.runtime import Tensors
from onnxpost.model.structure import copy_of, opset_of
from onnxpost.model.tensors import input_dependent, tensor_reader
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import Axis, length


class Tracer(GraphView):
    """A copy of a model, which the rules read and change as they go through its nodes in order.

    `tensors` come from a run on `feeds`, at the `exported` lengths. `builder` computes, from the
    input's lengths `dims`, whatever replaces a constant.
    """

    def __init__(self, original: onnx.ModelProto, image: ImageInput, feeds: Tensors) -> None:
        self.model, self.image, self.feeds = copy_of(original), image, feeds
        prune(self.model.graph)
        super().__init__(self.model.graph, "resized")
        self.from_pixels = input_dependent(self.graph, through_shapes=False)
        self.nodes = [n for n in self.graph.node if self.from_pixels.intersection(n.output)]
        names = {name for node in self.nodes for name in (*node.input, *node.output) if name}
        self.tensors = tensor_reader(self.model, names | {*feeds})(feeds)
        self.builder = Graph(opset_of(original))
        pixels = self.builder.existing(image.name, [None] * len(image.shape), image.dtype)
        self.exported = {dim: feeds[image.name].shape[at] for dim, at in image.axes.items()}
        self.dims = {dim: pixels.size(at) for dim, at in image.axes.items()}
        self.traced: dict[str, list[Axis]] = {}  # the tensors that depend on the pixels
        self.added: dict[Value, str] = {}  # the outputs of `builder`
        self.grids: list[str] = []  # those of them that differ from cell to cell

    def axes(self, name: str) -> list[Axis]:
        return list(self.traced.get(name) or [(side,) for side in self.shape(name)])

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape as it was exported."""
        return self.tensors[name].shape

    def name_of(self, value: Value | Sequence[Size]) -> str:
        """The name under which the model's nodes can read a Value, or a vector of lengths."""
        value = value if isinstance(value, Value) else self.builder.pack(value)
        if value.known is not None:
            value = self.builder.op("Identity", value)  # one node for all equal constants
        if value not in self.added:
            self.added[value] = self.new_name("constant")
            self.builder.output(self.added[value], value)
        return self.added[value]

    def lengths(self, axes: Sequence[Axis]) -> str:
        """The name of a vector with the lengths of these axes, for any input."""
        return self.name_of([length(axis, self.dims) for axis in axes])
