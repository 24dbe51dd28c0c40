"""A node of the host as a rule sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from onnxpost.splice.fuse.layout import Axis, Grid, Piece, Spread
from onnxpost.splice.fuse.survey import Lengths, Survey, UnprovenError
from onnxpost.splice.fuse.terms import Stored


@dataclass(frozen=True)
class Site:
    node: onnx.NodeProto
    opset: int
    survey: Survey
    spreads: Mapping[str, Spread]
    screened: Mapping[str, list[int]]  # channels of convolutions that every cell needs

    @property
    def name(self) -> str:
        return self.node.output[0]

    @property
    def attributes(self) -> dict[str, Any]:
        return {each.name: helper.get_attribute_value(each) for each in self.node.attribute}

    @property
    def source(self) -> Spread:
        """The first input."""
        return self.followed(self.node.input[:1])[0]

    def followed(self, names: Sequence[str]) -> list[Spread]:
        """Those of these inputs whose cells are known: at least one."""
        if not (found := [self.spreads[name] for name in names if name in self.spreads]):
            raise UnprovenError("it reads no float32 feature map")
        return found

    def shape(self, output: int = 0) -> Lengths:
        return self.survey.shapes[self.node.output[output]]

    def has(self, index: int) -> bool:
        return any(self.node.input[index : index + 1])

    def weights(self, index: int) -> NDArray[Any]:
        if (values := self.survey.constant(self.node.input[index])) is None:
            raise UnprovenError("its weights are not constant")
        return values

    def setting(self, index: int, default: Any = None) -> Any:
        """An input such as axes or bounds, as plain numbers."""
        if not self.has(index):
            return default
        if self.node.input[index] not in self.survey.settings:
            raise UnprovenError("its settings change with the input")
        return self.survey.settings[self.node.input[index]].tolist()

    def aligned(self, names: Sequence[str]) -> list[Spread]:
        """These inputs cut into the same pieces, with the rank of the output."""
        rank = len(self.shape())
        own = {
            name: spread.reshaped(_widened(spread.shape, rank))
            for name in names
            if (spread := self.spreads.get(name))
        }
        self.followed(names)
        whole = [spread for spread in own.values() if _spans(spread, self.shape())]
        if not whole:
            raise UnprovenError("it repeats cells")
        lead = max(whole, key=lambda spread: len(spread.pieces))
        return [
            own[name] if name in own and own[name].cut == lead.cut else self._stored(name, lead)
            for name in names
        ]

    def _stored(self, name: str, lead: Spread) -> Spread:
        """A tensor that stays whole, such as a grid of anchor points, cut as `lead` is."""
        shape = _widened(self.survey.shapes[name], lead.rank)
        repeated = (shape == 1).all(1)
        joint = None if lead.joint is None or repeated[lead.joint] else lead.joint
        pieces, before = [], list[tuple[Grid, str, int]]()
        for piece in lead.pieces:
            axes = tuple(Axis() if one else a for a, one in zip(piece.axes, repeated, strict=True))
            counts = tuple(
                piece.columns.shape[at] if axis.letters or at == joint else int(shape[at, 0])
                for at, axis in enumerate(axes)
            )
            term = Stored(name, int(np.prod(counts)), piece.grid, axes, counts, joint, (*before,))
            pieces.append(Piece(piece.grid, axes, term.columns.reshape(counts)))
            if joint is not None:
                before.append((piece.grid, axes[joint].letters, counts[joint]))
        if not np.array_equal(Spread(tuple(pieces), joint).shape, shape):
            raise UnprovenError("its inputs are not laid out alike")
        return Spread(tuple(pieces), lead.joint)


Rule = Callable[[Site], list[Spread]]


def _widened(shape: Lengths, rank: int) -> Lengths:
    """With the leading axes that broadcasting adds."""
    return np.pad(shape, ((rank - len(shape), 0), (0, 0)), constant_values=1)


def _spans(spread: Spread, shape: Lengths) -> bool:
    """Whether a result of this shape has as many cells as `spread`, and no other varying axis."""
    return all(
        (own == length).all() or not (spread.crosses_cells(axis) or (length != length[0]).any())
        for axis, (own, length) in enumerate(zip(spread.shape, shape, strict=True))
    )
