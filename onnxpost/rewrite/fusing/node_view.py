"""A node of the detector with all that a rule needs to know about its inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.model.structure import attributes_of
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import CannotRewrite, length
from onnxpost.rewrite.fusing.expressions import EIGHT_BITS, Quantiser
from onnxpost.rewrite.fusing.index_map import IndexMap
from onnxpost.rewrite.fusing.tensor_info import Lengths, TensorInfo


@dataclass(frozen=True)
class NodeView:
    node: onnx.NodeProto
    graph: GraphView
    opset: int
    info: TensorInfo
    index_maps: Mapping[str, IndexMap]

    @property
    def name(self) -> str:
        return self.node.output[0]

    @property
    def attributes(self) -> dict[str, Any]:
        return attributes_of(self.node)

    @property
    def source(self) -> IndexMap:
        """The first input."""
        return self.followed(self.node.input[:1])[0]

    def followed(self, names: Sequence[str]) -> list[IndexMap]:
        """The index maps of those of these inputs that have one. At least one must."""
        if not (found := [self.index_maps[name] for name in names if name in self.index_maps]):
            raise CannotRewrite("it reads no float32 feature map")
        return found

    def shape(self, output: int = 0) -> Lengths:
        return self.info.shapes[self.node.output[output]]

    def has(self, index: int) -> bool:
        return any(self.node.input[index : index + 1])

    def weights(self, index: int) -> NDArray[Any]:
        if (values := self.info.constant(self.node.input[index])) is None:
            raise CannotRewrite("its weights are not constant")
        return values

    def quantiser(self, index: int) -> Quantiser:
        """The scale at input `index`, and the zero point after it."""
        scale, zero = self.weights(index), self.weights(index + 1) if self.has(index + 1) else None
        if zero is None or zero.dtype not in EIGHT_BITS or scale.size > 1:
            raise CannotRewrite("its activations do not have one scale and an 8-bit zero point")
        unsigned = zero.item() + 128 * (zero.dtype == np.int8)
        return Quantiser(np.array(scale.item(), np.float32), np.array(unsigned, np.uint8))

    def setting(self, index: int, default: Any = None) -> Any:
        """An input such as axes or bounds, as plain numbers."""
        if not self.has(index):
            return default
        if (values := self.info.setting(self.node.input[index])) is None:
            raise CannotRewrite("its settings change with the input")
        return values.tolist()

    def aligned(self) -> tuple[IndexMap, list[NDArray[Any]]]:
        """The input that has the output's cells, and the columns of each input at those cells."""
        fullest = max(self.followed(self.node.input), key=self._count_cells)
        for at, lengths in enumerate(self.shape(), -len(self.shape())):
            axis = fullest.cells.get(at, (int(lengths[0]),))
            if (lengths != length(axis, self.info.dims)).any():
                raise CannotRewrite("it repeats cells")
        return fullest, [
            own.columns
            if (own := self.index_maps.get(name)) and own.cells == fullest.cells
            else fullest.of_dense(name, self.info.shapes[name])
            for name in self.node.input
        ]

    def _count_cells(self, index_map: IndexMap) -> float:
        size = length(sum(index_map.axes, ()), self.info.dims)
        return float(np.max(size)) / index_map.columns.size
