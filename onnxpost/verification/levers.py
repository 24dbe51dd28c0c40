"""Copies of a fused model in which a check can set what is fixed, and see what is hidden."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from onnxpost.graphs.builder import PREFIX
from onnxpost.graphs.emit import tensor_type
from onnxpost.model.structure import all_graphs, copy_of
from onnxpost.splice.fuse.marks import SCOPE
from onnxpost.splice.fuse.prune import prune


def marked(model: onnx.ModelProto, label: str) -> Iterator[onnx.NodeProto]:
    """Our nodes with this label, in any subgraph."""
    pattern = re.compile(rf"{PREFIX}/(.+/{SCOPE}/|select/)?{label}(_\d+)?")
    for graph in all_graphs(model.graph):
        yield from (node for node in graph.node if any(map(pattern.fullmatch, node.output[:1])))


def with_levers(model: onnx.ModelProto, levers: Mapping[str, DTypeLike]) -> onnx.ModelProto:
    """A copy in which the nodes with these labels pass on new inputs, named by `lever`."""
    model = copy_of(model)
    for label, dtype in levers.items():
        kind = tensor_type(np.dtype(dtype), ())
        kind.tensor_type.ClearField("shape")
        model.graph.input.append(helper.make_value_info(lever(label), kind))
        for node in marked(model, label):
            node.CopyFrom(helper.make_node("Identity", [lever(label)], node.output, node.name))
    return model


def lever(label: str) -> str:
    return f"{PREFIX}/lever/{label}"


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
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    prune(model.graph)
