"""Whether waiting for the candidates pays. Costs are nanoseconds on one core in onnxruntime."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from onnxpost.model.structure import all_graphs
from onnxpost.splice.fuse.survey import Survey
from onnxpost.splice.fuse.terms import Convolution, Everywhere, Stored, Term, terms_in, terms_under

NODE = 1200.0  # whatever it computes
PASS = 0.25  # for each number that is copied, or put through a simple operator
_PRODUCT = 0.009  # in a convolution; 15% more in a MatMul
_BLOCK = 16  # a convolution computes its channels in blocks of this many
_NODES_FOR_A_LEVEL, _NODES_FOR_A_WINDOW = 20, 20
_ALIASES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}


def patches_pay(windows: Sequence[Convolution], cells: int) -> bool:
    """Whether these convolutions of a level cost clearly more than it costs to skip them."""
    terms = terms_under(windows, _is_whole)
    convolutions = [term for term in terms if isinstance(term, Convolution)]
    # A map leaves the blocked layout, and in a crowd goes back into it.
    moving = 3 * PASS * sum(term.width for term in terms if _is_whole(term))
    nodes = _NODES_FOR_A_LEVEL + _NODES_FOR_A_WINDOW * sum(t.reach > 0 for t in convolutions)
    return (sum(map(_dense, convolutions)) - moving) * cells > nodes * NODE


def crowded_share(terms: Iterable[Term]) -> float:
    """The share of a level's cells from which it is cheaper to compute these terms at all."""
    visited: dict[tuple[Term, int], None] = {}
    pending = [(term, 0) for term in terms]
    by_reach, dense = defaultdict[int, float](float), dict[Term, float]()
    while pending:
        term, reach = entry = pending.pop()
        if entry not in visited:
            visited[entry] = None
            by_reach[reach] += _by_patches(term)
            dense[term] = _dense(term)
            further = reach + term.reach if isinstance(term, Convolution) else reach
            pending += [] if _is_whole(term) else [(t, further) for t in terms_in(*term.inputs)]
    shares = np.linspace(0, 1, 101)
    # Candidates cluster, so their surroundings grow as a window's side does, not as its area.
    sparse = sum(cost * (1 - (1 - shares) ** (2 * reach + 1)) for reach, cost in by_reach.items())
    return float(shares[sparse <= sum(dense.values())].max())


def fusing_pays(
    survey: Survey,
    gone: Iterable[onnx.NodeProto],
    terms: Iterable[Term],
    fused: onnx.ModelProto,
    unfused: onnx.ModelProto,
) -> bool:
    """Whether, with few candidates, the nodes that are `gone` cost more than those that came."""

    def size(name: str) -> int:
        return int(survey.shapes[name][:, 0].prod()) if name in survey.shapes else 0

    saved = 0.0
    for node in (node for node in gone if node.op_type not in _ALIASES):
        products = survey.shapes[node.input[1]][1:, 0].prod() if node.op_type == "Conv" else 0
        saved += sum(map(size, node.output)) * (PASS + products * _PRODUCT)
    moved = sum(map(size, {term.name for term in terms if isinstance(term, Stored)}))
    return saved > moved * PASS + (_running(fused) - _running(unfused)) * NODE


def _running(model: onnx.ModelProto) -> int:
    graphs = [graph for graph in all_graphs(model.graph) if "else_branch" not in graph.name]
    return sum(node.op_type != "Constant" for graph in graphs for node in graph.node)


def _is_whole(term: Term) -> bool:
    return isinstance(term, Stored | Everywhere)


def _dense(term: Term) -> float:
    """For one cell."""
    if not isinstance(term, Convolution):
        return term.width * PASS
    products = term.weights[0].size * math.ceil(term.width / _BLOCK) * _BLOCK
    return products * _PRODUCT + 2 * term.width * PASS


def _by_patches(term: Term) -> float:
    """For one cell."""
    if not isinstance(term, Convolution):
        return 2 * term.width * PASS
    patch = len(term.channels) * term.weights[0, 0].size
    weighing = 2 * PASS if term.is_depthwise else term.width * _PRODUCT * 1.15
    return patch * (weighing + PASS * (term.reach > 0)) + term.width * PASS
