"""Following the cells from the last maps that stay whole to the tensors that the head reads."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from onnxpost.model.structure import STANDARD_DOMAINS, opset_of, producers, upstream
from onnxpost.splice.fuse.layout import Grid, Piece, Spread
from onnxpost.splice.fuse.rules import RULES
from onnxpost.splice.fuse.site import Site
from onnxpost.splice.fuse.survey import Survey, UnprovenError, fixed
from onnxpost.splice.fuse.terms import Stored

# Terms are evaluated by recursion.
_MOST_NODES_IN_A_ROW = 80


@dataclass
class Trace:
    spreads: dict[str, Spread] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)  # where the rules stopped, up to here


def within_reach(
    graph: onnx.GraphProto, outputs: Iterable[str], whole: Collection[str] = ()
) -> set[str]:
    """The tensors that lead to `outputs` through nodes that have a rule."""
    made_by = producers(graph)
    stop = {name for name, node in made_by.items() if not _has_rule(node)}.union(whole)
    names = upstream(graph, outputs, stop)
    return names.union(
        *(filter(None, made_by[name].output) for name in names - stop if name in made_by)
    )


def trace(
    model: onnx.ModelProto,
    survey: Survey,
    outputs: Iterable[str],
    whole: Collection[str],
    screened: Mapping[str, list[int]],
) -> Trace:
    """Apply the rules to the nodes between the maps `whole` and `outputs`.

    `screened` names convolutions, and those of their channels that are needed at every cell.
    """
    found, opset, depths = Trace(), opset_of(model), dict[str, int]()
    wanted = within_reach(model.graph, outputs, whole) & survey.from_pixels

    def keep(name: str) -> None:
        if name in wanted and name not in found.spreads and (spread := _as_map(name, survey)):
            found.spreads[name] = spread

    for value in model.graph.input:
        keep(value.name)
    for node in (node for node in model.graph.node if wanted.intersection(node.output)):
        if not any(name in whole for name in node.output):
            # The first obstacle on a path is the cause of those after it.
            reasons = [found.obstacles[name] for name in node.input if name in found.obstacles]
            depth = 1 + max((depths.get(name, 0) for name in node.input), default=0)
            try:
                if depth > _MOST_NODES_IN_A_ROW:
                    raise UnprovenError(f"it ends a chain of over {_MOST_NODES_IN_A_ROW} nodes")
                results = _apply(Site(node, opset, survey, found.spreads, screened))
                found.spreads.update(zip(node.output, results, strict=True))
                depths.update(dict.fromkeys(node.output, depth))
            except UnprovenError as error:
                reasons.append(f"{node.op_type} {node.name or node.output[0]}: {error}")
            found.obstacles.update({name: reasons[0] for name in node.output if reasons})
        for name in node.output:
            keep(name)
    return found


def _has_rule(node: onnx.NodeProto) -> bool:
    return node.op_type in RULES and node.domain in STANDARD_DOMAINS


def _apply(site: Site) -> list[Spread]:
    if not _has_rule(site.node):
        raise UnprovenError("there is no rule for this operator")
    if any(name not in site.survey.shapes for name in (*site.node.input, site.name) if name):
        raise UnprovenError("the rank of a tensor changes with the input")
    if not all(site.shape(output).all() for output in range(len(site.node.output))):
        raise UnprovenError("it gives an empty tensor")
    if site.survey.dtypes[site.name] != np.float32:
        raise UnprovenError("it does not compute in float32")
    return RULES[site.node.op_type](site)


def _as_map(name: str, survey: Survey) -> Spread | None:
    """Any float32 tensor [B, C, H, W] can be read cell by cell."""
    if not survey.is_map(name) or survey.dtypes[name] != np.float32:
        return None
    shape = survey.shapes[name]
    grid, width = Grid.of(shape), fixed(shape[1])
    axes = Piece.of_map(grid, np.empty(width)).axes
    term = Stored(name, width, grid, axes, (1, width, 1, 1), is_map=True)
    return Spread((Piece.of_map(grid, term.columns),))
