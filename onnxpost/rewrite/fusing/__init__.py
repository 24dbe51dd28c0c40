"""Fusing: computing the end of a detector only for the anchors that pass the score threshold.

A cell is one position of a feature map. A dense tensor is one that is computed for every cell.

1. `tensor_info` measures the shapes and constants of the detector's last tensors.
2. The `rules` describe each node's output by an `index_map`, which says where each cell's values
   lie in it, and by `expressions`, which say how they are computed.
3. `plan` applies them node by node, and decides by the `costs` which tensors stay dense.
4. `table` gives the post-processing the same interface as for an unfused head, but evaluates the
   expressions only at the candidates' cells (`targets`).
5. The detector's nodes that nothing reads any more are removed.

`end_to_end` comes before all that for heads that end in TopK. `split` takes the same steps on the
nodes after the network, whose outputs are then the only dense maps.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from onnxpost.graphs import Value
from onnxpost.graphs.decode.tables import Table
from onnxpost.graphs.detections import dense_tables
from onnxpost.model.operators import CONVOLUTIONS
from onnxpost.model.prune import freeze, prune
from onnxpost.model.runtime import RuntimeRefusal
from onnxpost.model.structure import declared_shape, inlined, tensor_names
from onnxpost.model.tensors import Watcher
from onnxpost.rewrite.axes import CannotRewrite
from onnxpost.rewrite.fusing.costs import fusing_pays, running_nodes
from onnxpost.rewrite.fusing.index_map import Segment
from onnxpost.rewrite.fusing.plan import Plan, plan
from onnxpost.rewrite.fusing.table import SCOPE, FusedTable, OutputGroup
from onnxpost.rewrite.fusing.targets import Maps
from onnxpost.rewrite.splicing.bare_detector import BareDetector
from onnxpost.rewrite.splicing.build import Received, build
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.spec.recipe import Recipe


@dataclass(frozen=True)
class Fusion:
    """What fusing did to the detector."""

    nodes: int  # those that now run only for the candidates
    convolutions: int  # of them
    left: list[str]  # where it stopped, and why

    def __str__(self) -> str:
        moved = f"{self.nodes} nodes of the detector, {self.convolutions} of them convolutions"
        return f"{moved}, now run only for the candidates" if self.nodes else "nothing"


def fuse(detector: BareDetector, recipe: Recipe) -> tuple[onnx.ModelProto, Fusion]:
    """Splice like `build`, but move the score threshold as far into the detector as is faster.

    Returns the model, which is the unfused one if nothing can be gained, and a report.
    """
    model = freeze(upgrade(detector.model))
    unfused = build(replace(detector, model=model), recipe)
    prune(unfused.graph)  # of an end-to-end head's TopK
    feeds = [sample.feeds for sample in detector.probe.samples]
    try:
        chosen = plan(model := inlined(model), feeds, recipe.head, recipe.outputs)
    except (CannotRewrite, RuntimeRefusal) as error:
        return unfused, Fusion(0, 0, [str(error)])
    fused = build(replace(detector, model=chosen.model), recipe, partial(_tables, chosen, recipe))
    prune(fused.graph)
    kept = tensor_names(fused.graph)
    removed = {name for name in chosen.info.from_pixels if recipe.spliced_name(name) not in kept}
    gone = [node for node in model.graph.node if node.output[0] in removed]
    added = running_nodes(fused.graph) - running_nodes(unfused.graph)
    if not gone or not fusing_pays(chosen.info, gone, chosen.exprs, added):
        cheap = [f"the last {len(gone)} nodes, which cost too little to skip"] if gone else []
        return unfused, Fusion(0, 0, chosen.left + cheap)
    convolutions = sum(node.op_type in CONVOLUTIONS for node in gone)
    return fused, Fusion(len(gone), convolutions, chosen.left)


def for_candidates(
    detector: BareDetector, recipe: Recipe, decoding: onnx.ModelProto
) -> onnx.ModelProto:
    """The post-processing of `split`, which runs as much of `decoding` as it can on candidates."""
    assert recipe.split is not None
    read, is_plain = None, recipe.split.inputs == "float" and not recipe.split.channels_last
    feeds = {value.name: value for value in decoding.graph.input}
    is_fixed = all(isinstance(n, int) for value in feeds.values() for n in declared_shape(value))
    if is_fixed and not recipe.options.fixed_shapes and (decoding.graph.node or not is_plain):
        seen = Watcher(detector.model, [], list(feeds))(detector.probe.samples[0].feeds)
        read = partial(_tables, plan(decoding, [seen], recipe.head, recipe.outputs), recipe)
    post = build(detector, recipe, read, decoding)
    prune(post.graph)
    return post


def _tables(
    chosen: Plan, recipe: Recipe, tensors: Sequence[Value], received: Mapping[str, Received]
) -> list[Table]:
    graph, tables = tensors[0].graph, dense_tables(recipe.head, tensors)
    groups = defaultdict[tuple[int, Hashable], dict[int, list[Segment]]](dict)
    for output, name in enumerate(recipe.outputs):
        if segments := chosen.tables.get(name):
            anchors = tuple((each.grid, len(each.columns), each.adjacent) for each in segments)
            groups[output // len(recipe.head.tensors), anchors][output] = segments
    with graph.scope(SCOPE):
        maps = Maps(graph, chosen, recipe, received)
        for (level, _), outputs in groups.items():
            group = OutputGroup(maps, outputs, level)
            for output in outputs:
                tables[output] = FusedTable(group, output)
    return tables
