"""A node of the detector with all that a rule needs to know about its inputs and outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.model.structure import attributes_of
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import Axis, CannotRewrite, dims_of, merged, multiple
from onnxpost.rewrite.fusing.expressions import EIGHT_BITS, DenseTensor, Quantiser
from onnxpost.rewrite.fusing.index_map import CellGrid, IndexMap, Segment
from onnxpost.rewrite.fusing.tensor_info import Lengths, TensorInfo


@dataclass(frozen=True)
class NodeView:
    node: onnx.NodeProto
    graph: GraphView
    opset: int
    info: TensorInfo
    index_maps: Mapping[str, IndexMap]
    prefiltered: Mapping[str, list[int]]  # channels of convolutions that every cell needs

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

    def quantiser(self, node: onnx.NodeProto, index: int) -> Quantiser:
        """The scale at input `index` of this node or a neighbour, and the zero point after it."""
        view = replace(self, node=node)
        scale = view.weights(index)
        zero = view.weights(index + 1) if view.has(index + 1) else None
        if zero is None or zero.dtype not in EIGHT_BITS or scale.size > 1:
            raise CannotRewrite("its activations do not have one scale and an 8-bit zero point")
        return Quantiser(scale.item(), zero.item() + 128 * (zero.dtype == np.int8))

    def setting(self, index: int, default: Any = None) -> Any:
        """An input such as axes or bounds, as plain numbers."""
        if not self.has(index):
            return default
        if self.node.input[index] not in self.info.settings:
            raise CannotRewrite("its settings change with the input")
        return self.info.settings[self.node.input[index]].tolist()

    def aligned(self, names: Sequence[str]) -> list[IndexMap]:
        """The index maps of these inputs, in the same segments and with the rank of the output."""
        rank = len(self.shape())
        own = {
            name: index_map.reshaped(_widened(index_map.shape, rank))
            for name in names
            if (index_map := self.index_maps.get(name))
        }
        self.followed(names)
        complete = [index_map for index_map in own.values() if _spans(index_map, self.shape())]
        if not complete:
            raise CannotRewrite("it repeats cells")
        template = max(complete, key=lambda index_map: len(index_map.segments))
        return [
            own[name]
            if name in own and own[name].cell_order == template.cell_order
            else self._as_dense(name, template)
            for name in names
        ]

    def _as_dense(self, name: str, template: IndexMap) -> IndexMap:
        """A dense tensor, such as a grid of anchor points, in the same segments as `template`."""
        shape = _widened(self.info.shapes[name], template.rank)
        repeated = (shape == 1).all(1)
        concat_axis = template.concat_axis
        if concat_axis is not None and repeated[concat_axis]:
            concat_axis = None
        segments, before = [], list[tuple[CellGrid, Axis]]()
        for segment in template.segments:
            axes = tuple(
                axis
                if at == concat_axis or (dims_of(axis) and not repeated[at])
                else merged([int(shape[at, 0])])
                for at, axis in enumerate(segment.axes)
            )
            counts = [*map(multiple, axes)]
            expr = DenseTensor(name, math.prod(counts), segment.grid, axes, concat_axis, (*before,))
            segments.append(Segment(segment.grid, axes, expr.columns.reshape(counts)))
            if concat_axis is not None:
                before.append((segment.grid, axes[concat_axis]))
        if not np.array_equal(IndexMap(tuple(segments), concat_axis).shape, shape):
            raise CannotRewrite("its inputs are not laid out alike")
        return IndexMap(tuple(segments), template.concat_axis)


Rule = Callable[[NodeView], list[IndexMap]]


def _widened(shape: Lengths, rank: int) -> Lengths:
    """With the leading axes that broadcasting adds."""
    return np.pad(shape, ((rank - len(shape), 0), (0, 0)), constant_values=1)


def _spans(index_map: IndexMap, shape: Lengths) -> bool:
    """Whether this shape has as many cells as `index_map`, and no other varying axis."""
    return all(
        (own == length).all() or not (index_map.crosses_cells(axis) or (length != length[0]).any())
        for axis, (own, length) in enumerate(zip(index_map.shape, shape, strict=True))
    )
