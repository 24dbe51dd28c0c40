"""Following the cells from the last dense feature maps to the tensors that the head reads."""

from collections.abc import Collection, Iterable

import numpy as np
import onnx

from onnxpost.model.operators import MOVING
from onnxpost.model.structure import STANDARD_DOMAINS, opset_of, producers, upstream
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import CannotRewrite
from onnxpost.rewrite.fusing.expressions import EIGHT_BITS, DenseTensor
from onnxpost.rewrite.fusing.index_map import IndexMap
from onnxpost.rewrite.fusing.node_view import NodeView
from onnxpost.rewrite.fusing.rules import RULES
from onnxpost.rewrite.fusing.tensor_info import TensorInfo

# Expressions are evaluated by recursion.
_MOST_NODES_IN_A_ROW = 80


def traceable(
    graph: onnx.GraphProto, outputs: Iterable[str], dense: Collection[str] = ()
) -> set[str]:
    """The tensors that lead to `outputs` through nodes that have a rule."""
    made_by = producers(graph)
    stop = {name for name, node in made_by.items() if not _has_rule(node)}.union(dense)
    names = upstream(graph, outputs, stop)
    return names.union(
        *(filter(None, made_by[name].output) for name in names - stop if name in made_by)
    )


def trace(
    model: onnx.ModelProto, info: TensorInfo, outputs: Iterable[str], dense: Collection[str]
) -> tuple[dict[str, IndexMap], dict[str, str]]:
    """Apply the rules to the nodes between the maps `dense` and `outputs`.

    Returns the tensors' index maps and, for those after a node where the rules stopped, the reason.
    """
    graph, opset = GraphView(model.graph), opset_of(model)
    wanted = traceable(model.graph, outputs, dense) & info.from_pixels
    # Where no rule leads to it, any float32 or 8-bit map can still be read cell by cell.
    index_maps = {
        name: IndexMap.of_map(
            DenseTensor(name, int(info.shapes[name][1, 0]), (), grid).columns, grid
        )
        for name, grid in info.grids.items()
        if name in wanted and info.dtypes[name] in (np.float32, *EIGHT_BITS)
    }
    obstacles, depths = dict[str, str](), dict[str, int]()
    for node in model.graph.node:
        if wanted.isdisjoint(node.output) or any(name in dense for name in node.output):
            continue
        # The first obstacle on a path is the cause of those after it.
        reasons = [obstacles[name] for name in node.input if name in obstacles]
        depth = 1 + max((depths.get(name, 0) for name in node.input), default=0)
        try:
            results = _apply(NodeView(node, graph, opset, info, index_maps), depth)
            index_maps.update(zip(node.output, results, strict=True))
            depths.update(dict.fromkeys(node.output, depth))
        except CannotRewrite as error:
            reasons.append(f"{node.op_type} {node.name or node.output[0]}: {error}")
        obstacles.update({name: reasons[0] for name in node.output if reasons})
    return index_maps, obstacles


def _has_rule(node: onnx.NodeProto) -> bool:
    theirs = node.domain == "com.microsoft" and "Linear" in node.op_type  # from its quantiser
    return node.op_type in RULES and (node.domain in STANDARD_DOMAINS or theirs)


def _apply(view: NodeView, depth: int) -> list[IndexMap]:
    if depth > _MOST_NODES_IN_A_ROW:
        raise CannotRewrite(f"it ends a chain of over {_MOST_NODES_IN_A_ROW} nodes")
    if not _has_rule(view.node):
        raise CannotRewrite("there is no rule for this operator")
    if any(name not in view.info.shapes for name in (*view.node.input, view.name) if name):
        raise CannotRewrite("the rank of a tensor changes with the input")
    if not all(view.shape(output).all() for output in range(len(view.node.output))):
        raise CannotRewrite("it gives an empty tensor")
    # A Cast to or from 8 bits is no quantisation, and integers do not add like their real values.
    keeps_scale = view.node.op_type in MOVING - {"Cast"} or "Linear" in view.node.op_type
    dtypes = {view.info.dtypes[name] for name in (view.name, view.node.input[0])}
    if any(dtype != np.float32 and not (keeps_scale and dtype in EIGHT_BITS) for dtype in dtypes):
        raise CannotRewrite("it does not compute in float32")
    result = RULES[view.node.op_type](view)
    return result if isinstance(result, list) else [result]
