"""Estimates of whether sparse evaluation is faster, in nanoseconds on one onnxruntime thread."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from onnxpost.model.operators import ALIASING, CONVOLUTIONS, WEIGHTS_AT
from onnxpost.rewrite.fusing import expressions
from onnxpost.rewrite.fusing.expressions import Convolution, DenseTensor, Expression
from onnxpost.rewrite.fusing.tensor_info import TensorInfo

NODE = 1200.0  # whatever it computes
PASS = 0.25  # for each number that is copied, or put through a simple operator
_PRODUCT = 0.009  # in a convolution; 15% more in a MatMul
_BLOCK = 16  # a convolution computes its channels in blocks of this many
_NODES_FOR_A_LEVEL, _NODES_FOR_A_KERNEL = 20, 20


def patches_pay(windows: Sequence[Expression], cells: int) -> bool:
    """Whether these convolutions of a level cost clearly more than it costs to skip them."""
    exprs = expressions.under(windows)
    saved = sum(_dense_cost(expr) for expr in exprs if isinstance(expr, Convolution))
    # A map is converted from onnxruntime's NCHWc format, and back for the dense fallback.
    moving = 3 * PASS * sum(expr.width for expr in exprs if isinstance(expr, DenseTensor))
    nodes = _NODES_FOR_A_LEVEL + _NODES_FOR_A_KERNEL * sum(expr.radius > 0 for expr in exprs)
    return (saved - moving) * cells > nodes * NODE


def break_even_share(exprs: Sequence[Expression]) -> float:
    """The share of a level's cells above which these expressions are faster dense than sparse."""
    shares, sparse = np.linspace(0, 1, 101), np.zeros(101)
    seen, pending = set(), [(expr, 0) for expr in exprs]
    while pending:
        if (entry := pending.pop()) not in seen:
            seen.add(entry)
            expr, radius = entry
            # Candidates cluster, so their surroundings grow as a window's side, not as its area.
            sparse += _sparse_cost(expr) * (1 - (1 - shares) ** (2 * radius + 1))
            pending += [(each, radius + expr.radius) for each in expressions.of(*expr.inputs)]
    return float(shares[sparse <= sum(map(_dense_cost, expressions.under(exprs)))].max())


def fusing_pays(
    info: TensorInfo, gone: Iterable[onnx.NodeProto], exprs: Iterable[Expression], added: int
) -> bool:
    """Whether, with few candidates, the nodes that are `gone` cost more than the `added` ones."""

    def size(name: str) -> int:
        return int(info.shapes[name][:, 0].prod()) if name in info.shapes else 0

    saved = 0.0
    for node in (node for node in gone if node.op_type not in ALIASING):
        weights = node.op_type in CONVOLUTIONS and WEIGHTS_AT[node.op_type]
        products = info.shapes[node.input[weights]][1:, 0].prod() if weights else 0
        saved += sum(map(size, node.output)) * (PASS + products * _PRODUCT)
    moved = sum(map(size, {expr.name for expr in exprs if isinstance(expr, DenseTensor)}))
    return saved > moved * PASS + added * NODE


def running_nodes(graph: onnx.GraphProto) -> int:
    """How many nodes run if each If takes its first branch, as it does for few candidates."""
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    bodies = [a.g for node in nodes for a in node.attribute if a.name in ("then_branch", "body")]
    return len(nodes) + sum(map(running_nodes, bodies))


def _product_cost(expr: Convolution) -> float:
    return _PRODUCT / 3 if expr.quantisation else _PRODUCT


def _dense_cost(expr: Expression) -> float:
    """The cost of one cell, when all are computed."""
    if not isinstance(expr, Convolution):
        return expr.width * PASS
    products = expr.weights[0].size * math.ceil(expr.width / _BLOCK) * _BLOCK
    return products * _product_cost(expr) + 2 * expr.width * PASS


def _sparse_cost(expr: Expression) -> float:
    """The cost of one cell, when only some are computed."""
    if not isinstance(expr, Convolution):
        return 2 * expr.width * PASS
    patch = len(expr.inputs[0]) * expr.weights[0, 0].size
    weighing = 2 * PASS if expr.is_elementwise else expr.width * _product_cost(expr) * 1.15
    return patch * (weighing + PASS * (expr.radius > 0)) + expr.width * PASS
