"""Fusing: computing the end of a detector only for the anchors that pass the score threshold.

`survey` measures the host's tensors. `trace` follows the cells of its last feature maps through the
`rules`, which gives each number that the head reads as one of the `terms`. `plan` decides what
stays whole, by their `costs`. A fused `table` then evaluates the terms at the candidates, `level`
by level, and `prune` removes the nodes that this leaves unread.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from onnxpost.fusing.costs import fusing_pays
from onnxpost.fusing.expressions import Everywhere
from onnxpost.fusing.index_map import IndexMap
from onnxpost.fusing.maps import Maps
from onnxpost.fusing.plan import Plan, plan
from onnxpost.fusing.table import Bundle, FusedTable
from onnxpost.fusing.tags import SCOPE
from onnxpost.fusing.targets import AllCells
from onnxpost.fusing.tensor_info import TensorInfo, UnprovenError, measure_tensors
from onnxpost.fusing.trace import within_reach
from onnxpost.graphs import Value
from onnxpost.graphs.decode.tables import Table
from onnxpost.graphs.detections import dense_tables
from onnxpost.heads import Head
from onnxpost.model.prune import freeze, prune
from onnxpost.model.runtime import RuntimeRefusal
from onnxpost.model.structure import inlined, tensor_names
from onnxpost.spec.recipe import Recipe
from onnxpost.splicing.bare_detector import BareDetector
from onnxpost.splicing.build import build
from onnxpost.splicing.upgrade import upgrade


@dataclass(frozen=True)
class Fusion:
    """What fusing did to the host."""

    nodes: int  # those that now run only for the candidates
    convolutions: int  # of them
    left: list[str]  # where it stopped, and why

    def __str__(self) -> str:
        if not self.nodes:
            return "nothing"
        return (
            f"{self.nodes} nodes of the detector, {self.convolutions} of them convolutions, now "
            "run only for the candidates"
        )


def fuse(detector: BareDetector, recipe: Recipe) -> tuple[onnx.ModelProto, Fusion]:
    """What `build` makes, with as much of the host behind the threshold as is equal and faster."""
    model = freeze(upgrade(detector.model))
    unfused = build(replace(detector, model=model), recipe)
    model = inlined(model)
    try:
        names = within_reach(model.graph, recipe.outputs)
        feeds = [sample.feeds for sample in detector.probe.samples]
        found = measure_tensors(model, names, feeds, recipe.options.size)
    except (UnprovenError, RuntimeRefusal) as error:
        return unfused, Fusion(0, 0, [str(error)])
    chosen = plan(model, found, recipe.head, recipe.outputs)
    fused = build(
        replace(detector, model=chosen.model), recipe, partial(_read, chosen, found, recipe)
    )
    prune(fused.graph)
    kept = tensor_names(fused.graph)
    gone = [
        node
        for node in model.graph.node
        if node.output[0] in found.from_pixels
        and node.output[0] in names
        and recipe.spliced_name(node.output[0]) not in kept
    ]
    if not gone or not fusing_pays(found, gone, chosen.exprs, fused, unfused):
        cheap = [f"the last {len(gone)} nodes, which cost too little to skip"] if gone else []
        return unfused, Fusion(0, 0, chosen.left + cheap)
    return fused, Fusion(len(gone), sum(node.op_type == "Conv" for node in gone), chosen.left)


def _read(
    chosen: Plan, found: TensorInfo, recipe: Recipe, head: Head, tensors: Sequence[Value]
) -> list[Table]:
    graph, tables = tensors[0].graph, dense_tables(head, tensors)
    alike = defaultdict[tuple[int, Hashable], dict[int, IndexMap]](dict)
    for output, name in enumerate(recipe.outputs):
        if index_map := chosen.tables.get(name):
            anchors = tuple(piece.columns.shape[1] for piece in index_map.pieces)
            alike[output // len(head.tensors), (index_map.cut, anchors)][output] = index_map
    with graph.scope(SCOPE):
        maps = Maps(graph, found, chosen.exprs, recipe.spliced_name)
        for expr in (expr for expr in chosen.exprs if isinstance(expr, Everywhere)):
            maps.tables[expr] = AllCells(maps, expr.grid).read(expr.source)
        for (level, _), index_maps in alike.items():
            bundle = Bundle(maps, index_maps, level)
            for output in index_maps:
                tables[output] = FusedTable(bundle, output)
    return tables
