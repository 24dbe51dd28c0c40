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

from onnxpost.graphs import Value
from onnxpost.graphs.detections import dense_tables
from onnxpost.graphs.tables import Table
from onnxpost.heads import Head
from onnxpost.model.runtime import RuntimeRefusal
from onnxpost.model.structure import inlined, tensor_names
from onnxpost.recipe import Recipe
from onnxpost.splice.fuse.costs import fusing_pays
from onnxpost.splice.fuse.layout import Spread
from onnxpost.splice.fuse.maps import Maps
from onnxpost.splice.fuse.marks import SCOPE
from onnxpost.splice.fuse.places import AllCells
from onnxpost.splice.fuse.plan import Plan, plan
from onnxpost.splice.fuse.prune import freeze, prune
from onnxpost.splice.fuse.survey import Survey, UnprovenError, survey
from onnxpost.splice.fuse.table import Bundle, FusedTable
from onnxpost.splice.fuse.terms import Everywhere
from onnxpost.splice.fuse.trace import within_reach
from onnxpost.splice.host import Host
from onnxpost.splice.tail import build
from onnxpost.splice.upgrade import upgrade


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


def fuse(host: Host, recipe: Recipe) -> tuple[onnx.ModelProto, Fusion]:
    """What `build` makes, with as much of the host behind the threshold as is equal and faster."""
    model = freeze(upgrade(host.model))
    unfused = build(replace(host, model=model), recipe)
    model = inlined(model)
    try:
        names = within_reach(model.graph, recipe.outputs)
        feeds = [sample.feeds for sample in host.probe.samples]
        found = survey(model, names, feeds, recipe.options.size)
    except (UnprovenError, RuntimeRefusal) as error:
        return unfused, Fusion(0, 0, [str(error)])
    chosen = plan(model, found, recipe.head, recipe.outputs)
    fused = build(replace(host, model=chosen.model), recipe, partial(_read, chosen, found, recipe))
    prune(fused.graph)
    kept = tensor_names(fused.graph)
    gone = [
        node
        for node in model.graph.node
        if node.output[0] in found.from_pixels
        and node.output[0] in names
        and recipe.spliced_name(node.output[0]) not in kept
    ]
    if not gone or not fusing_pays(found, gone, chosen.terms, fused, unfused):
        cheap = [f"the last {len(gone)} nodes, which cost too little to skip"] if gone else []
        return unfused, Fusion(0, 0, chosen.left + cheap)
    return fused, Fusion(len(gone), sum(node.op_type == "Conv" for node in gone), chosen.left)


def _read(
    chosen: Plan, found: Survey, recipe: Recipe, head: Head, tensors: Sequence[Value]
) -> list[Table]:
    graph, tables = tensors[0].graph, dense_tables(head, tensors)
    alike = defaultdict[tuple[int, Hashable], dict[int, Spread]](dict)
    for output, name in enumerate(recipe.outputs):
        if spread := chosen.tables.get(name):
            anchors = tuple(piece.columns.shape[1] for piece in spread.pieces)
            alike[output // len(head.tensors), (spread.cut, anchors)][output] = spread
    with graph.scope(SCOPE):
        maps = Maps(graph, found, chosen.terms, recipe.spliced_name)
        for term in (term for term in chosen.terms if isinstance(term, Everywhere)):
            maps.tables[term] = AllCells(maps, term.grid).read(term.source)
        for (level, _), spreads in alike.items():
            bundle = Bundle(maps, spreads, level)
            for output in spreads:
                tables[output] = FusedTable(bundle, output)
    return tables
