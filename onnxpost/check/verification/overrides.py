"""Copies of a fused model in which inner tensors become inputs or outputs."""

from collections.abc import Mapping

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from onnxpost.model.prune import prune
from onnxpost.model.structure import all_nodes, copy_of, set_outputs
from onnxpost.spec.recipe import Recipe


def tagged_nodes(model: onnx.ModelProto, recipe: Recipe, tag: str) -> list[onnx.NodeProto]:
    """The nodes, in any subgraph, whose output has this tag."""
    names = (recipe.tags or {}).get(tag, ())
    return [node for node in all_nodes(model) if node.output and node.output[0] in names]


def with_overrides(
    model: onnx.ModelProto, recipe: Recipe, types: Mapping[str, DTypeLike]
) -> onnx.ModelProto:
    """A copy in which the tensors with these tags are fed, under the names of `override_input`."""
    model = copy_of(model)
    for tag, dtype in types.items():
        name, element = override_input(tag), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        model.graph.input.append(helper.make_tensor_value_info(name, element, None))
        for node in tagged_nodes(model, recipe, tag):
            node.CopyFrom(helper.make_node("Identity", [name], node.output, node.name))
    return model


def override_input(tag: str) -> str:
    """The name of the input that replaces the tensors with this tag."""
    return f"onnxpost/override/{tag}"


def expose(model: onnx.ModelProto, names: list[str]) -> None:
    """Make these the only outputs. If they lie in the loop over images, they come stacked."""
    outputs = names
    for node in model.graph.node:
        body = node.attribute[0].g if node.op_type == "Loop" else None
        if body and any(names[0] in inner.output for inner in body.node):
            del body.output[1:]  # the first is the condition
            body.output.extend(map(helper.make_empty_tensor_value_info, names))
            prune(body)
            node.output[:] = outputs = [f"{name}/stacked" for name in names]
    set_outputs(model.graph, outputs)
    prune(model.graph)
