"""Appending a built graph to a host, which keeps its nodes, weights, opset and metadata."""

from collections.abc import Iterable

import onnx
from onnx import helper

from onnxpost.graphs import Graph
from onnxpost.model.structure import (
    FIRST_IR_WITH_OPTIONAL_INPUTS,
    all_graphs,
    all_names,
    copy_of,
    metadata_of,
    producers,
    reads,
    rename,
    tensor_names,
    upstream,
)
from onnxpost.spec.recipe import RECIPE_KEY, Recipe
from onnxpost.splicing.outputs import layout_metadata


def make_room(detector: onnx.GraphProto, wanted: Iterable[str]) -> dict[str, str]:
    """New names for the host's tensors that are called what our inputs and outputs must be."""
    taken, renamed = all_names(detector), {}
    tensors = {name for graph in all_graphs(detector) for name in tensor_names(graph)}
    for name in sorted(tensors.intersection(wanted)):
        renamed[name] = f"raw_{name}"
        while renamed[name] in taken:
            renamed[name] += "_"
    return renamed


def append(
    detector: onnx.ModelProto, postprocessing: Graph, renamed: dict[str, str]
) -> onnx.ModelProto:
    """A copy of the host, with its tensors `renamed` and the tail's outputs for its own."""
    model = copy_of(detector)
    graph = model.graph
    rename(graph, renamed)
    added = postprocessing.to_graph(taken=all_names(graph))
    _shield(graph, added)
    described = {value.name for value in (*graph.input, *graph.value_info)}
    graph.value_info.extend(value for value in graph.output if value.name not in described)
    # An output of ours that has the name of an input of the host feeds it.
    fed = {value.name for value in added.output} & {value.name for value in graph.input}
    before = upstream(added, fed)
    inputs = [value for value in graph.input if value.name not in fed]
    inputs = [*added.input[: len(fed)], *inputs, *added.input[len(fed) :]]
    for position, node in enumerate(n for n in added.node if before.intersection(n.output)):
        graph.node.insert(position, node)
    graph.node.extend(node for node in added.node if before.isdisjoint(node.output))
    del graph.input[:], graph.output[:]
    graph.input.extend(inputs)
    graph.initializer.extend(added.initializer)
    graph.output.extend(value for value in added.output if value.name not in fed)
    if added.initializer:
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_OPTIONAL_INPUTS)
    return model


def _shield(detector: onnx.GraphProto, added: onnx.GraphProto) -> None:
    """Put a Reshape, which costs nothing, between the host's tensors and bodies that read them.

    onnxruntime 1.18 to 1.22 crash on loading a Conv whose only reader is inside a Loop or an If.
    """
    inner = {name for node in added.node for name in reads(node) if name not in node.input}
    taken = all_names(detector) | all_names(added)
    for name in sorted(inner.intersection(producers(detector))):
        same = f"onnxpost/read/{name}"
        while {same, f"{same}/shape"} & taken:
            same += "_"
        rename(added, {name: same})
        added.node.insert(0, helper.make_node("Shape", [name], [f"{same}/shape"], f"{same}/shape"))
        added.node.insert(1, helper.make_node("Reshape", [name, f"{same}/shape"], [same], same))


def stamp(model: onnx.ModelProto, detector: onnx.ModelProto, recipe: Recipe) -> None:
    """Give a model the host's metadata and the recipe."""
    ours = layout_metadata(detector, recipe) | {RECIPE_KEY: recipe.model_dump_json()}
    helper.set_model_props(model, metadata_of(detector) | ours)
