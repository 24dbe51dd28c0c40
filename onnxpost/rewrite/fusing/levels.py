"""Evaluating once, for the candidates of all levels, what each level computes in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxpost.graphs import Value, ops
from onnxpost.rewrite.fusing.expressions import (
    Column,
    DenseTensor,
    Expression,
    Grouped,
    Pointwise,
    expressions_in,
)
from onnxpost.rewrite.fusing.index_map import Columns
from onnxpost.rewrite.fusing.targets import Evaluator, SelectedCells


@dataclass(frozen=True, eq=False)
class _ByLevel(Expression):
    """Columns that each level computes for itself."""

    parts: Sequence[Columns]


class AllLevels(Evaluator):
    """Evaluates to rows [n, K] for `anchors`, which are the cells of `levels` one after another."""

    def __init__(self, levels: Sequence[SelectedCells], anchors: Value) -> None:
        super().__init__(anchors.graph)
        self._levels, self._anchors = levels, anchors
        self._merged: dict[tuple[Expression, ...], Expression] = {}

    def merged(self, parts: Sequence[Columns]) -> Columns:
        """The columns that stand for those of each level, which have one shape."""
        places = [[(each.index, each.expr.width) for each in part.flat] for part in parts]
        if any(each != places[0] for each in places):
            flat = [part.ravel() for part in parts]
            return _ByLevel("", parts[0].size, flat).columns.reshape(parts[0].shape)
        columns = [
            Column(self._merge(tuple(each.expr for each in same)), same[0].index)
            for same in zip(*(part.flat for part in parts), strict=True)
        ]
        return np.array(columns).reshape(parts[0].shape)

    def _merge(self, exprs: tuple[Expression, ...]) -> Expression:
        if exprs not in self._merged:
            first = exprs[0]
            result: Expression = _ByLevel("", first.width, [each.columns for each in exprs])
            if all(are_alike(first, each) for each in exprs):
                inputs = map(self.merged, zip(*(each.inputs for each in exprs), strict=True))
                if isinstance(first, Pointwise):
                    operands = [next(inputs) if _is_read(x) else x for x in first.operands]
                    result = replace(first, operands=tuple(operands))
                elif isinstance(first, Grouped):
                    result = replace(first, groups=next(inputs))
            self._merged[exprs] = result
        return self._merged[exprs]

    def leaf(self, expr: Expression) -> Value:
        assert isinstance(expr, _ByLevel)
        sources = expressions_in(*expr.parts)
        tables = [
            self._levels[0].maps.tables[each]
            for each, level in zip(sources, self._levels, strict=False)
            if isinstance(each, DenseTensor) and not each.is_map and each.width == expr.width
            if each.dims == level.grid.varying("HW") and [*each.columns] in map(list, expr.parts)
        ]
        if len(tables) == len(sources) == len(self._levels):  # a grid, which is joined on loading
            return ops.concat(tables)[self._anchors]
        return ops.concat([x.read(part) for x, part in zip(self._levels, expr.parts, strict=True)])


def are_alike(a: Expression, b: Expression) -> bool:
    """Whether two expressions do the same to their inputs, each of which has a row a cell."""
    if any(isinstance(each, DenseTensor) and not each.dims for each in expressions_in(*b.inputs)):
        return False
    if [each.shape for each in a.inputs] != [each.shape for each in b.inputs]:
        return False
    if isinstance(a, Grouped) and isinstance(b, Grouped):
        return _are_equal(a.matrix, b.matrix)
    return (
        isinstance(a, Pointwise)
        and isinstance(b, Pointwise)
        and (a.op_type, a.attributes, len(a.operands)) == (b.op_type, b.attributes, len(b.operands))
        and all(map(_are_equal, a.operands, b.operands))
    )


def _is_read(operand: Columns | None) -> bool:
    return operand is not None and operand.dtype == object


def _are_equal(a: Columns | None, b: Columns | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.dtype == b.dtype and (_is_read(a) or np.array_equal(a, b))
