"""Operators that take each number by itself: activations and the arithmetic of decoding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.rewrite.fusing.expressions import DenseTensor, Pointwise, expressions_in
from onnxpost.rewrite.fusing.index_map import Columns, IndexMap
from onnxpost.rewrite.fusing.node_view import NodeView
from onnxpost.rewrite.fusing.tensor_info import NotFusableError

_UNARY = (
    "Abs Celu Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg Reciprocal Relu "
    "Selu Sigmoid Sin Softplus Softsign Sqrt Tanh"
)
_BROADCASTING = "Add Div Max Min Mul Pow PRelu Sub Sum"


def pointwise(view: NodeView) -> list[IndexMap]:
    parts, segments = view.aligned(view.node.input), []
    for level in zip(*(part.segments for part in parts), strict=True):
        operands = [_constant_if_uniform(view, segment.columns) for segment in level]
        fullest = max(level, key=lambda segment: sum(len(axis.dims) for axis in segment.axes))
        segments.append(
            fullest.with_columns(elementwise(view, view.node.op_type, operands, view.attributes))
        )
    return [IndexMap(tuple(segments), parts[0].concat_axis)]


def clip(view: NodeView) -> list[IndexMap]:
    bounds = [view.weights(index) if view.has(index) else None for index in (1, 2)]
    return [
        view.source.map_columns(lambda columns: elementwise(view, "Clip", [columns, *bounds], {}))
    ]


def batch_normalisation(view: NodeView) -> list[IndexMap]:
    view.source.within_cells(1)
    if len(view.node.output) > 1 or view.attributes.get("training_mode"):
        raise NotFusableError("it is in training mode")
    scale, shift, mean, variance = (
        view.weights(index).astype(float).reshape(-1, *[1] * (view.source.rank - 2))
        for index in range(1, 5)
    )
    gain = scale / np.sqrt(variance + view.attributes.get("epsilon", 1e-5))

    def normalise(columns: Columns) -> Columns:
        scaled = elementwise(view, "Mul", [columns, gain.astype(np.float32)], {})
        return elementwise(view, "Add", [scaled, (shift - mean * gain).astype(np.float32)], {})

    return [view.source.map_columns(normalise)]


def _constant_if_uniform(view: NodeView, columns: Columns) -> NDArray[Any]:
    """The values themselves, where they are constant and the same for every cell."""
    expr = columns.flat[0].expr
    uniform = isinstance(expr, DenseTensor) and not expr.dims and expr.concat_axis is None
    values = view.info.constant(expr.name) if uniform else None
    return columns if values is None else values.reshape(columns.shape)


def elementwise(
    view: NodeView,
    op_type: str,
    operands: Sequence[NDArray[Any] | None],
    attributes: dict[str, Any],
) -> Columns:
    """One expression for each that the first operand reads, which saves concatenating them."""
    shape = np.broadcast_shapes(*(each.shape for each in operands if each is not None))
    first = next(each for each in operands if each is not None and each.dtype == object)
    first = np.broadcast_to(first, shape).ravel()
    results = np.empty(len(first), object)
    for source in expressions_in(first):
        positions = [at for at, column in enumerate(first) if column.expr is source]
        positions.sort(key=lambda at: first[at].index)
        own = tuple(None if each is None else _part(each, shape, positions) for each in operands)
        results[positions] = Pointwise(view.name, len(positions), op_type, attributes, own).columns
    return results.reshape(shape)


def _part(operand: NDArray[Any], shape: tuple[int, ...], positions: list[int]) -> NDArray[Any]:
    part = np.broadcast_to(operand, shape).ravel()[positions]
    return np.array(part[0]) if part.dtype != object and (part == part[0]).all() else part


RULES = dict.fromkeys(f"{_UNARY} {_BROADCASTING}".split(), pointwise) | {
    "Clip": clip,
    "BatchNormalization": batch_normalisation,
}
