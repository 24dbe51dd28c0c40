"""A node of the host as a rule sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from onnxpost.fusing.expressions import Stored
from onnxpost.fusing.index_map import Axis, Grid, IndexMap, Piece
from onnxpost.fusing.tensor_info import Lengths, TensorInfo, UnprovenError


@dataclass(frozen=True)
class NodeView:
    node: onnx.NodeProto
    opset: int
    info: TensorInfo
    index_maps: Mapping[str, IndexMap]
    prefiltered: Mapping[str, list[int]]  # channels of convolutions that every cell needs

    @property
    def name(self) -> str:
        return self.node.output[0]

    @property
    def attributes(self) -> dict[str, Any]:
        return {each.name: helper.get_attribute_value(each) for each in self.node.attribute}

    @property
    def source(self) -> IndexMap:
        """The first input."""
        return self.followed(self.node.input[:1])[0]

    def followed(self, names: Sequence[str]) -> list[IndexMap]:
        """Those of these inputs whose cells are known: at least one."""
        if not (found := [self.index_maps[name] for name in names if name in self.index_maps]):
            raise UnprovenError("it reads no float32 feature map")
        return found

    def shape(self, output: int = 0) -> Lengths:
        return self.info.shapes[self.node.output[output]]

    def has(self, index: int) -> bool:
        return any(self.node.input[index : index + 1])

    def weights(self, index: int) -> NDArray[Any]:
        if (values := self.info.constant(self.node.input[index])) is None:
            raise UnprovenError("its weights are not constant")
        return values

    def setting(self, index: int, default: Any = None) -> Any:
        """An input such as axes or bounds, as plain numbers."""
        if not self.has(index):
            return default
        if self.node.input[index] not in self.info.settings:
            raise UnprovenError("its settings change with the input")
        return self.info.settings[self.node.input[index]].tolist()

    def aligned(self, names: Sequence[str]) -> list[IndexMap]:
        """These inputs cut into the same pieces, with the rank of the output."""
        rank = len(self.shape())
        own = {
            name: index_map.reshaped(_widened(index_map.shape, rank))
            for name in names
            if (index_map := self.index_maps.get(name))
        }
        self.followed(names)
        whole = [index_map for index_map in own.values() if _spans(index_map, self.shape())]
        if not whole:
            raise UnprovenError("it repeats cells")
        lead = max(whole, key=lambda index_map: len(index_map.pieces))
        return [
            own[name] if name in own and own[name].cut == lead.cut else self._stored(name, lead)
            for name in names
        ]

    def _stored(self, name: str, lead: IndexMap) -> IndexMap:
        """A tensor that stays whole, such as a grid of anchor points, cut as `lead` is."""
        shape = _widened(self.info.shapes[name], lead.rank)
        repeated = (shape == 1).all(1)
        joint = None if lead.joint is None or repeated[lead.joint] else lead.joint
        pieces, before = [], list[tuple[Grid, str, int]]()
        for piece in lead.pieces:
            axes = tuple(Axis() if one else a for a, one in zip(piece.axes, repeated, strict=True))
            counts = tuple(
                piece.columns.shape[at] if axis.letters or at == joint else int(shape[at, 0])
                for at, axis in enumerate(axes)
            )
            expr = Stored(name, int(np.prod(counts)), piece.grid, axes, counts, joint, (*before,))
            pieces.append(Piece(piece.grid, axes, expr.columns.reshape(counts)))
            if joint is not None:
                before.append((piece.grid, axes[joint].letters, counts[joint]))
        if not np.array_equal(IndexMap(tuple(pieces), joint).shape, shape):
            raise UnprovenError("its inputs are not laid out alike")
        return IndexMap(tuple(pieces), lead.joint)


Rule = Callable[[NodeView], list[IndexMap]]


def _widened(shape: Lengths, rank: int) -> Lengths:
    """With the leading axes that broadcasting adds."""
    return np.pad(shape, ((rank - len(shape), 0), (0, 0)), constant_values=1)


def _spans(index_map: IndexMap, shape: Lengths) -> bool:
    """Whether a result of this shape has as many cells as `spread`, and no other varying axis."""
    return all(
        (own == length).all() or not (index_map.crosses_cells(axis) or (length != length[0]).any())
        for axis, (own, length) in enumerate(zip(index_map.shape, shape, strict=True))
    )
