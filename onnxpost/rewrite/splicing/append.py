"""Appending a built graph to a detector, which keeps its nodes, weights, opset and metadata."""

from collections.abc import Iterable

import onnx
from onnx import helper

from onnxpost.graphs import Graph
from onnxpost.model import structure


def make_room(detector: onnx.GraphProto, wanted: Iterable[str]) -> dict[str, str]:
    """New names for the detector's tensors that have the name of one of our inputs or outputs."""
    taken, renamed = structure.all_names(detector), {}
    tensors = set[str]().union(*map(structure.tensor_names, structure.all_graphs(detector)))
    for name in sorted(tensors.intersection(wanted)):
        renamed[name] = f"raw_{name}"
        while renamed[name] in taken:
            renamed[name] += "_"
    return renamed


def append(detector: onnx.ModelProto, addition: Graph, renamed: dict[str, str]) -> onnx.ModelProto:
    """A copy of the detector, with its tensors `renamed` and the addition's outputs as its own."""
    model = structure.copy_of(detector)
    graph = model.graph
    structure.rename(graph, renamed)
    added = addition.to_graph(taken=structure.all_names(graph))
    _shield(graph, added)
    described = {value.name for value in (*graph.input, *graph.value_info)}
    graph.value_info.extend(value for value in graph.output if value.name not in described)
    # An output of ours that has the name of an input of the detector feeds it.
    fed = {value.name for value in added.output} & {value.name for value in graph.input}
    before = structure.upstream(added, fed)
    # The inputs that we replace stay described, last, so that `restoring` can bring them back.
    graph.value_info.extend(value for value in graph.input if value.name in fed)
    ours = fed | {value.name for value in added.input}
    inputs = [value for value in graph.input if value.name not in ours]
    frames = int(bool(fed))  # our first input then stands for all that are fed
    inputs = [*added.input[:frames], *inputs, *added.input[frames:]]
    for position, node in enumerate(n for n in added.node if before.intersection(n.output)):
        graph.node.insert(position, node)
    graph.node.extend(node for node in added.node if before.isdisjoint(node.output))
    del graph.input[:], graph.output[:]
    graph.input.extend(inputs)
    graph.initializer.extend(added.initializer)
    graph.output.extend(value for value in added.output if value.name not in fed)
    if added.initializer:
        model.ir_version = max(model.ir_version, structure.FIRST_IR_WITH_OPTIONAL_INPUTS)
    return model


def _shield(detector: onnx.GraphProto, added: onnx.GraphProto) -> None:
    """Put a Reshape, which costs nothing, between the detector and subgraphs that read it.

    onnxruntime 1.18 to 1.22 crash on loading a Conv whose only reader is inside a Loop or an If.
    Others crash on moving a DequantizeLinear through that Reshape, so int8 models get an Expand.
    """
    op_type = "Expand" if any(n.op_type == "DequantizeLinear" for n in detector.node) else "Reshape"
    inner = {name for node in added.node for name in {*structure.reads(node)} - {*node.input}}
    taken = structure.all_names(detector) | structure.all_names(added)
    for name in sorted(inner.intersection(structure.producers(detector))):
        same = f"onnxpost/read/{name}"
        while {same, f"{same}/shape"} & taken:
            same += "_"
        structure.rename(added, {name: same})
        added.node.insert(0, helper.make_node("Shape", [name], [f"{same}/shape"], f"{same}/shape"))
        added.node.insert(1, helper.make_node(op_type, [name, f"{same}/shape"], [same], same))
