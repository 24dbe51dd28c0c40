"""Whether waiting for the candidates pays. Costs are nanoseconds on one core in onnxruntime."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from onnxpost.fusing.expressions import (
    Convolution,
    Everywhere,
    Expression,
    Stored,
    expressions_in,
    expressions_under,
)
from onnxpost.fusing.tensor_info import TensorInfo
from onnxpost.model.structure import all_graphs

NODE = 1200.0  # whatever it computes
PASS = 0.25  # for each number that is copied, or put through a simple operator
_PRODUCT = 0.009  # in a convolution; 15% more in a MatMul
_BLOCK = 16  # a convolution computes its channels in blocks of this many
_NODES_FOR_A_LEVEL, _NODES_FOR_A_WINDOW = 20, 20
_ALIASES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}


def patches_pay(windows: Sequence[Convolution], cells: int) -> bool:
    """Whether these convolutions of a level cost clearly more than it costs to skip them."""
    exprs = expressions_under(windows, _is_whole)
    convolutions = [expr for expr in exprs if isinstance(expr, Convolution)]
    # A map leaves the blocked layout, and in a crowd goes back into it.
    moving = 3 * PASS * sum(expr.width for expr in exprs if _is_whole(expr))
    nodes = _NODES_FOR_A_LEVEL + _NODES_FOR_A_WINDOW * sum(t.reach > 0 for t in convolutions)
    return (sum(map(_dense, convolutions)) - moving) * cells > nodes * NODE


def crowded_share(exprs: Iterable[Expression]) -> float:
    """The share of a level's cells from which it is cheaper to compute these terms at all."""
    visited: dict[tuple[Expression, int], None] = {}
    pending = [(expr, 0) for expr in exprs]
    by_reach, dense = defaultdict[int, float](float), dict[Expression, float]()
    while pending:
        expr, reach = entry = pending.pop()
        if entry not in visited:
            visited[entry] = None
            by_reach[reach] += _by_patches(expr)
            dense[expr] = _dense(expr)
            further = reach + expr.reach if isinstance(expr, Convolution) else reach
            pending += (
                [] if _is_whole(expr) else [(t, further) for t in expressions_in(*expr.inputs)]
            )
    shares = np.linspace(0, 1, 101)
    # Candidates cluster, so their surroundings grow as a window's side does, not as its area.
    sparse = sum(cost * (1 - (1 - shares) ** (2 * reach + 1)) for reach, cost in by_reach.items())
    return float(shares[sparse <= sum(dense.values())].max())


def fusing_pays(
    info: TensorInfo,
    gone: Iterable[onnx.NodeProto],
    exprs: Iterable[Expression],
    fused: onnx.ModelProto,
    unfused: onnx.ModelProto,
) -> bool:
    """Whether, with few candidates, the nodes that are `gone` cost more than those that came."""

    def size(name: str) -> int:
        return int(info.shapes[name][:, 0].prod()) if name in info.shapes else 0

    saved = 0.0
    for node in (node for node in gone if node.op_type not in _ALIASES):
        products = info.shapes[node.input[1]][1:, 0].prod() if node.op_type == "Conv" else 0
        saved += sum(map(size, node.output)) * (PASS + products * _PRODUCT)
    moved = sum(map(size, {expr.name for expr in exprs if isinstance(expr, Stored)}))
    return saved > moved * PASS + (_running(fused) - _running(unfused)) * NODE


def _running(model: onnx.ModelProto) -> int:
    graphs = [graph for graph in all_graphs(model.graph) if "else_branch" not in graph.name]
    return sum(node.op_type != "Constant" for graph in graphs for node in graph.node)


def _is_whole(expr: Expression) -> bool:
    return isinstance(expr, Stored | Everywhere)


def _dense(expr: Expression) -> float:
    """For one cell."""
    if not isinstance(expr, Convolution):
        return expr.width * PASS
    products = expr.weights[0].size * math.ceil(expr.width / _BLOCK) * _BLOCK
    return products * _PRODUCT + 2 * expr.width * PASS


def _by_patches(expr: Expression) -> float:
    """For one cell."""
    if not isinstance(expr, Convolution):
        return 2 * expr.width * PASS
    patch = len(expr.channels) * expr.weights[0, 0].size
    weighing = 2 * PASS if expr.is_depthwise else expr.width * _PRODUCT * 1.15
    return patch * (weighing + PASS * (expr.reach > 0)) + expr.width * PASS
