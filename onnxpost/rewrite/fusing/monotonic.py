"""The largest score is that of the largest logit, so the prefilter can skip the activation."""

import numpy as np

from onnxpost.graphs import Value
from onnxpost.rewrite.fusing.expressions import Pointwise, expressions_in
from onnxpost.rewrite.fusing.index_map import Columns

_RISING = {"Sigmoid", "Relu", "Exp", "Sqrt", "Tanh", "Softplus", "Clip", "Add", "Sub"}
_RISING_IF_POSITIVE = {"Mul", "Div"}


def split_increasing(columns: Columns) -> tuple[Columns, list[Pointwise]]:
    """Split `columns` into their source and the increasing functions applied to it, in order."""
    steps: list[Pointwise] = []
    while len(exprs := expressions_in(columns)) == 1 and isinstance(step := exprs[0], Pointwise):
        if not _rises(step):
            break
        columns = step.inputs[0][np.vectorize(lambda column: column.index)(columns)]
        steps.insert(0, step)
    return columns, steps


def apply_all(steps: list[Pointwise], value: Value) -> Value:
    graph = value.graph
    for step in steps:
        others = [None if c is None else graph.constant(c, c.dtype) for c in step.operands[1:]]
        value = graph.op(step.op_type, value, *others, **step.attributes)
    return value


def _rises(step: Pointwise) -> bool:
    others = [each for each in step.operands[1:] if each is not None]
    if any(each.ndim for each in others):
        return False
    return step.op_type in _RISING or (step.op_type in _RISING_IF_POSITIVE and float(others[0]) > 0)
