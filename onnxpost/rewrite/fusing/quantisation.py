"""Statically quantised layers.

Expressions hold the real values that 8-bit tensors stand for. Each convolution still runs on
integers, so it rounds exactly as the detector's does.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.graphs import Graph, Value

EIGHT_BITS = (np.int8, np.uint8)


@dataclass(frozen=True)
class Quantiser:
    """real = (stored - zero) * scale, where stored is uint8.

    An int8 tensor has the same real values with a zero point 128 higher. onnxruntime has fast
    kernels on x86-64 only for unsigned activations.
    """

    scale: float
    zero: int

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [np.array(self.scale, np.float32), np.array(self.zero, np.uint8)]

    def values(self, graph: Graph) -> list[Value]:
        return [graph.constant(array, array.dtype) for array in self.arrays]


@dataclass(frozen=True, eq=False)
class Quantisation:
    """How a convolution's input, weights and output are quantised."""

    source: Quantiser
    result: Quantiser
    weight_scales: NDArray[np.float32]  # one for each output channel
    weight_zero: NDArray[Any]  # a scalar of the weights' type

    def convolve(
        self, x: Value, weights: NDArray[np.float32], bias: NDArray[np.float32], **attributes: Any
    ) -> Value:
        """QLinearConv from a real map to a real map, with real `weights` and `bias`."""
        graph, scales, zero = x.graph, self.weight_scales, self.weight_zero
        stored = np.rint(weights / scales[:, None, None, None]) + zero
        sums = np.rint(bias / (scales * np.float32(self.source.scale)))
        source, result = self.source.values(graph), self.result.values(graph)
        inputs = [
            *(graph.op("QuantizeLinear", x, *source), *source),
            graph.constant(stored, zero.dtype).named("weights"),
            *(graph.constant(scales), graph.constant(zero, zero.dtype), *result),
            graph.constant(sums, np.int32).named("bias"),
        ]
        return graph.op("DequantizeLinear", graph.op("QLinearConv", *inputs, **attributes), *result)
