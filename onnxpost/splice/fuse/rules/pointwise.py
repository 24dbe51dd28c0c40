"""Operators that take each number by itself: activations and the arithmetic of decoding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxpost.splice.fuse.layout import Columns, Spread
from onnxpost.splice.fuse.site import Site
from onnxpost.splice.fuse.survey import UnprovenError
from onnxpost.splice.fuse.terms import Pointwise, Stored, terms_in

_UNARY = (
    "Abs Celu Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg Reciprocal Relu "
    "Selu Sigmoid Sin Softplus Softsign Sqrt Tanh"
)
_BROADCASTING = "Add Div Max Min Mul Pow PRelu Sub Sum"


def pointwise(site: Site) -> list[Spread]:
    parts, pieces = site.aligned(site.node.input), []
    for level in zip(*(part.pieces for part in parts), strict=True):
        operands = [_constant_if_uniform(site, piece.columns) for piece in level]
        fullest = max(level, key=lambda piece: sum(len(axis.letters) for axis in piece.axes))
        pieces.append(fullest.holding(_apply(site, site.node.op_type, operands, site.attributes)))
    return [Spread(tuple(pieces), parts[0].joint)]


def clip(site: Site) -> list[Spread]:
    bounds = [site.weights(index) if site.has(index) else None for index in (1, 2)]
    return [site.source.each(lambda columns: _apply(site, "Clip", [columns, *bounds], {}))]


def batch_normalisation(site: Site) -> list[Spread]:
    site.source.within_cells(1)
    if len(site.node.output) > 1 or site.attributes.get("training_mode"):
        raise UnprovenError("it is in training mode")
    scale, shift, mean, variance = (
        site.weights(index).astype(float).reshape(-1, *[1] * (site.source.rank - 2))
        for index in range(1, 5)
    )
    gain = scale / np.sqrt(variance + site.attributes.get("epsilon", 1e-5))

    def normalise(columns: Columns) -> Columns:
        scaled = _apply(site, "Mul", [columns, gain.astype(np.float32)], {})
        return _apply(site, "Add", [scaled, (shift - mean * gain).astype(np.float32)], {})

    return [site.source.each(normalise)]


def _constant_if_uniform(site: Site, columns: Columns) -> NDArray[Any]:
    """The values themselves, where they are constant and the same for every cell."""
    term = columns.flat[0].term
    uniform = isinstance(term, Stored) and not term.letters and term.joint is None
    values = site.survey.constant(term.name) if uniform else None
    return columns if values is None else values.reshape(columns.shape)


def _apply(
    site: Site, op_type: str, operands: Sequence[NDArray[Any] | None], attributes: dict[str, Any]
) -> Columns:
    """A term for each term that the first operand reads, so that nothing is joined for it."""
    shape = np.broadcast_shapes(*(each.shape for each in operands if each is not None))
    first = next(each for each in operands if each is not None and each.dtype == object)
    first = np.broadcast_to(first, shape).ravel()
    results = np.empty(len(first), object)
    for source in terms_in(first):
        places = [at for at, column in enumerate(first) if column.term is source]
        places.sort(key=lambda at: first[at].index)
        own = tuple(None if each is None else _part(each, shape, places) for each in operands)
        results[places] = Pointwise(site.name, len(places), op_type, attributes, own).columns
    return results.reshape(shape)


def _part(operand: NDArray[Any], shape: tuple[int, ...], places: list[int]) -> NDArray[Any]:
    part = np.broadcast_to(operand, shape).ravel()[places]
    return np.array(part[0]) if part.dtype != object and (part == part[0]).all() else part


RULES = dict.fromkeys(f"{_UNARY} {_BROADCASTING}".split(), pointwise) | {
    "Clip": clip,
    "BatchNormalization": batch_normalisation,
}
