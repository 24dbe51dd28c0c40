"""Following the cells from the last dense feature maps to the tensors that the head reads."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from onnxpost.model.operators import MOVING
from onnxpost.model.structure import STANDARD_DOMAINS, opset_of, producers, upstream
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import CannotRewrite
from onnxpost.rewrite.fusing.expressions import EIGHT_BITS, DenseTensor
from onnxpost.rewrite.fusing.index_map import CellGrid, IndexMap, Segment
from onnxpost.rewrite.fusing.node_view import NodeView
from onnxpost.rewrite.fusing.rules import RULES
from onnxpost.rewrite.fusing.tensor_info import TensorInfo, fixed

# Expressions are evaluated by recursion.
_MOST_NODES_IN_A_ROW = 80


@dataclass
class Trace:
    index_maps: dict[str, IndexMap] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)  # where the rules stopped, up to here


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
    model: onnx.ModelProto,
    info: TensorInfo,
    outputs: Iterable[str],
    dense: Collection[str],
    prefiltered: Mapping[str, list[int]],
) -> Trace:
    """Apply the rules to the nodes between the maps `dense` and `outputs`.

    `prefiltered` names convolutions, and those of their channels that are needed at every cell.
    """
    found, opset, depths = Trace(), opset_of(model), dict[str, int]()
    graph = GraphView(model.graph)
    wanted = traceable(model.graph, outputs, dense) & info.from_pixels

    def keep(name: str) -> None:
        if name in wanted and name not in found.index_maps and (index_map := _as_map(name, info)):
            found.index_maps[name] = index_map

    for value in model.graph.input:
        keep(value.name)
    for node in (node for node in model.graph.node if wanted.intersection(node.output)):
        if not any(name in dense for name in node.output):
            # The first obstacle on a path is the cause of those after it.
            reasons = [found.obstacles[name] for name in node.input if name in found.obstacles]
            depth = 1 + max((depths.get(name, 0) for name in node.input), default=0)
            try:
                if depth > _MOST_NODES_IN_A_ROW:
                    raise CannotRewrite(f"it ends a chain of over {_MOST_NODES_IN_A_ROW} nodes")
                results = _apply(NodeView(node, graph, opset, info, found.index_maps, prefiltered))
                found.index_maps.update(zip(node.output, results, strict=True))
                depths.update(dict.fromkeys(node.output, depth))
            except CannotRewrite as error:
                reasons.append(f"{node.op_type} {node.name or node.output[0]}: {error}")
            found.obstacles.update({name: reasons[0] for name in node.output if reasons})
        for name in node.output:
            keep(name)
    return found


def _has_rule(node: onnx.NodeProto) -> bool:
    theirs = node.domain == "com.microsoft" and "Linear" in node.op_type  # from its quantiser
    return node.op_type in RULES and (node.domain in STANDARD_DOMAINS or theirs)


def _apply(view: NodeView) -> list[IndexMap]:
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
    return RULES[view.node.op_type](view)


def _as_map(name: str, info: TensorInfo) -> IndexMap | None:
    """Any float32 or 8-bit tensor [B, C, H, W] can be read cell by cell."""
    if not info.is_map(name) or info.dtypes[name] not in (np.float32, *EIGHT_BITS):
        return None
    shape = info.shapes[name]
    grid, width = CellGrid.of(shape), fixed(shape[1])
    expr = DenseTensor(name, width, grid, grid.map_axes(width), is_map=True)
    return IndexMap((Segment.of_map(grid, expr.columns),))
