"""Fusing: computing the end of a detector only for the anchors that pass the score threshold.

`survey` measures the host's tensors. `trace` follows the cells of its last feature maps through the
`rules`, which gives each number that the head reads as one of the `terms`. `plan` decides what
stays whole. A fused `table` then evaluates the terms at the candidates, and `prune` removes the
nodes that this leaves unread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx

from onnxpost.graphs import Value
from onnxpost.graphs.detections import dense_tables
from onnxpost.graphs.tables import Table
from onnxpost.heads import Head
from onnxpost.recipe import Recipe
from onnxpost.splice.fuse.maps import Maps
from onnxpost.splice.fuse.marks import SCOPE
from onnxpost.splice.fuse.places import AllCells
from onnxpost.splice.fuse.plan import plan
from onnxpost.splice.fuse.prune import freeze, prune
from onnxpost.splice.fuse.survey import UnprovenError, survey
from onnxpost.splice.fuse.table import FusedTable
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
            return "nothing: no node of the detector can wait for the threshold"
        return (
            f"{self.nodes} nodes of the detector, {self.convolutions} of them convolutions, now "
            "run only for the candidates"
        )


def fuse(host: Host, recipe: Recipe) -> tuple[onnx.ModelProto, Fusion]:
    """What `build` makes, with as much of the host behind the threshold as can be proven equal."""
    model = freeze(upgrade(host.model))
    try:
        names = within_reach(model.graph, recipe.outputs)
        found = survey(model, names, [sample.feeds for sample in host.probe.samples])
    except UnprovenError as error:
        return build(host, recipe), Fusion(0, 0, [str(error)])
    chosen = plan(model, found, recipe.head, recipe.outputs)

    def read(head: Head, tensors: Sequence[Value]) -> list[Table]:
        graph, dense = tensors[0].graph, dense_tables(head, tensors)
        with graph.scope(SCOPE):
            maps = Maps(graph, found, chosen.terms, recipe.spliced_name)
            for term in (term for term in chosen.terms if isinstance(term, Everywhere)):
                maps.tables[term] = AllCells(maps, term.grid).read(term.source)
            return [
                FusedTable(maps, chosen.tables[name], index // len(head.tensors), index)
                if name in chosen.tables
                else table
                for index, (name, table) in enumerate(zip(recipe.outputs, dense, strict=False))
            ]

    fused = build(replace(host, model=chosen.model), recipe, read)
    prune(fused.graph)
    kept = {name for node in fused.graph.node for name in node.output}
    gone = [
        node
        for node in model.graph.node
        if node.output[0] in found.from_pixels and recipe.spliced_name(node.output[0]) not in kept
    ]
    return fused, Fusion(len(gone), sum(node.op_type == "Conv" for node in gone), chosen.left)
