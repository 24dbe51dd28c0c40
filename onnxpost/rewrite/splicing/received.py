"""The inputs of a post-processing that stands alone: a network's outputs, as an NPU gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpost.graphs import Graph, Value
from onnxpost.graphs.decode.tables import DenseTable
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.split import Split, quantisation_inputs


@dataclass(frozen=True)
class Received:
    stored: Value
    quantisation: tuple[Value, ...]  # the scale and the zero point, if it holds integers
    channels_last: bool
    dtype: np.dtype[Any]  # in the detector

    @property
    def whole(self) -> Value:
        """The tensor as the detector has it."""
        x = self.stored.transpose(0, 3, 1, 2) if self.channels_last else self.stored
        if self.quantisation:
            x = x.graph.op("DequantizeLinear", x, *self.quantisation)
        return x.astype(self.dtype)

    def cells(self, channels: int) -> DenseTable:
        """A feature map as a table, which converts only what is read from it."""
        axes: Any = "BHWC" if self.channels_last else "BCHW"
        return DenseTable(self.stored, axes, channels, self.quantisation)


def receive(
    graph: Graph, recipe: Recipe, name: str, shape: Sequence[int | str | None], dtype: np.dtype[Any]
) -> Received:
    """Declare the inputs for one of the detector's tensors."""
    split = recipe.split or Split()
    port = split.tensors.get(name, recipe.spliced_name(name))
    is_last, in_8_bits = split.is_channels_last(len(shape)), split.is_quantised(dtype.kind)
    shape = [shape[0], *shape[2:], shape[1]] if is_last else shape
    stored = graph.input(port, shape, split.inputs if in_8_bits else dtype)
    scalars = zip(quantisation_inputs(port), (np.dtype(np.float32), stored.dtype), strict=True)
    quantisation = tuple(graph.input(each, (), kind) for each, kind in scalars if in_8_bits)
    received = Received(stored, quantisation, is_last, dtype)
    if port != recipe.spliced_name(name):
        with graph.scope("receive"):
            graph.output(recipe.spliced_name(name), received.whole)
    return received
