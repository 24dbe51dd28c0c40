"""Removing from a model what nothing reads any more, and shapes that no longer hold."""

import math
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any

import onnx

from onnxpost.model import structure


def freeze(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make constant the weights that an old export lists as inputs, for a caller to replace."""
    inputs = {value.name for value in structure.required_inputs(model.graph)}
    if len(inputs) < len(model.graph.input):
        model = structure.copy_of(model)
        keep(model.graph.input, lambda value: value.name in inputs)
        model.ir_version = max(model.ir_version, structure.FIRST_IR_WITH_OPTIONAL_INPUTS)
    return model


def prune(graph: onnx.GraphProto) -> None:
    needed = structure.upstream(graph, [value.name for value in (*graph.output, *graph.input)])
    keep(graph.node, lambda node: bool(needed.intersection(node.output)))
    keep(graph.initializer, lambda tensor: tensor.name in needed)
    keep(graph.value_info, lambda value: value.name in needed)


def cut_at(model: onnx.ModelProto, outputs: Sequence[str | onnx.ValueInfoProto]) -> None:
    """Make these tensors the outputs, and drop the nodes, inputs and domains left unused."""
    graph = model.graph
    known = {value.name: value for value in (*graph.value_info, *graph.output)}
    structure.set_outputs(graph, [known.get(v, v) if isinstance(v, str) else v for v in outputs])
    needed = structure.upstream(graph, [value.name for value in graph.output])
    keep(graph.input, lambda value: value.name in needed)
    prune(graph)
    domains = {*structure.STANDARD_DOMAINS, *(node.domain for node in structure.all_nodes(model))}
    keep(model.opset_import, lambda each: each.domain in domains)


def without_inner_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that declares the shapes of its inputs, and only the ranks of its outputs."""
    model = structure.copy_of(model)
    for graph in structure.all_graphs(model.graph):
        del graph.value_info[:]
    for value in model.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return model


def without_stale_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, unless its inner shapes do not follow from its inputs.

    That happens when someone edits the input's size by hand. onnxruntime believes those shapes.
    """
    outline = structure.copy_of(model)
    del outline.graph.sparse_initializer[:]  # shape inference refuses a Conv that reads one
    for each in outline.graph.initializer:
        if math.prod(each.dims) > structure.LARGEST_SHAPE_CONSTANT:
            empty = onnx.TensorProto(name=each.name, dims=each.dims, data_type=each.data_type)
            each.CopyFrom(empty)
    try:
        onnx.shape_inference.infer_shapes(outline, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return without_inner_shapes(model)
    return model


def keep(items: MutableSequence[Any], wanted: Callable[[Any], bool]) -> None:
    """Delete the other items in place."""
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]
