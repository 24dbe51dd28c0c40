"""QuantizeLinear, DequantizeLinear and the QLinear operators, applied to real values."""

from dataclasses import replace

from onnx import helper

from onnxpost.model.operators import QUANTISED_OPERANDS, RESULT_SCALE_AT
from onnxpost.rewrite.fusing.expressions import (
    Convolution,
    DenseTensor,
    expressions_in,
    expressions_under,
)
from onnxpost.rewrite.fusing.index_map import Columns, IndexMap
from onnxpost.rewrite.fusing.node_view import NodeView
from onnxpost.rewrite.fusing.quantisation import EIGHT_BITS, Quantiser
from onnxpost.rewrite.fusing.rules.moving import concat
from onnxpost.rewrite.fusing.rules.pointwise import elementwise, pointwise
from onnxpost.rewrite.fusing.tensor_info import NotFusableError

_OPERATORS = ("QLinearConcat", "QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu")


def real(view: NodeView, index: int = 0) -> IndexMap:
    """The values that an 8-bit input stands for. Only dense tensors still hold integers."""
    view.quantiser(view.node, index + 1)
    parameters = [view.weights(at).reshape(()) for at in (index + 1, index + 2) if view.has(at)]

    def dequantise(columns: Columns) -> Columns:
        stored = [
            isinstance(expr, DenseTensor) and view.info.dtypes[expr.name] in EIGHT_BITS
            for expr in expressions_in(columns)
        ]
        if any(stored) != all(stored):
            raise NotFusableError("only a part of its input is computed for single cells")
        if not any(stored):
            return columns
        return elementwise(view, "DequantizeLinear", [columns, *parameters], {})

    return view.followed([view.node.input[index]])[0].map_columns(dequantise)


def rounded(view: NodeView, source: IndexMap, quantiser: Quantiser) -> IndexMap:
    """`source` rounded to the values that a quantiser can store."""

    def round_(columns: Columns) -> Columns:
        exprs = expressions_in(columns)
        if all(isinstance(e, Convolution) and e.rounds_to(quantiser) for e in exprs):
            return columns
        if any(isinstance(e, Convolution) and not e.quantisation for e in expressions_under(exprs)):
            raise NotFusableError("it rounds the sums of a float convolution, whose order matters")
        stored = elementwise(view, "QuantizeLinear", [columns, *quantiser.arrays], {})
        return elementwise(view, "DequantizeLinear", [stored, *quantiser.arrays], {})

    return source.map_columns(round_)


def q_linear(view: NodeView) -> list[IndexMap]:
    operands, result = QUANTISED_OPERANDS[view.node.op_type], RESULT_SCALE_AT[view.node.op_type]
    sources = {view.node.input[at]: real(view, at) for at in range(len(view.node.input))[operands]}
    op_type = view.node.op_type.removeprefix("QLinear")
    node = helper.make_node(op_type, view.node.input[operands], view.node.output, **view.attributes)
    rule = concat if op_type == "Concat" else pointwise
    (computed,) = rule(replace(view, node=node, index_maps=sources))
    exprs = expressions_under(expressions_in(*(each.columns for each in computed.segments)))
    if any(isinstance(e, DenseTensor) and not e.is_map and e.name in sources for e in exprs):
        raise NotFusableError("its inputs are not laid out alike")
    return [rounded(view, computed, view.quantiser(view.node, result))]


RULES = dict.fromkeys(_OPERATORS, q_linear) | {
    "DequantizeLinear": lambda view: [real(view)],
    "QuantizeLinear": lambda view: [rounded(view, view.source, view.quantiser(view.node, 1))],
}
