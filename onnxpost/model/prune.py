"""Removing from a model what nothing reads any more."""

from collections.abc import Callable, MutableSequence, Sequence
from typing import Any

import onnx

from onnxpost.model.structure import (
    FIRST_IR_WITH_OPTIONAL_INPUTS,
    STANDARD_DOMAINS,
    all_nodes,
    copy_of,
    required_inputs,
    upstream,
)


def freeze(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make constant the weights that an old export lists as inputs, for a caller to replace."""
    inputs = {value.name for value in required_inputs(model.graph)}
    if len(inputs) < len(model.graph.input):
        model = copy_of(model)
        keep(model.graph.input, lambda value: value.name in inputs)
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_OPTIONAL_INPUTS)
    return model


def prune(graph: onnx.GraphProto) -> None:
    needed = upstream(graph, [value.name for value in (*graph.output, *graph.input)])
    keep(graph.node, lambda node: bool(needed.intersection(node.output)))
    keep(graph.initializer, lambda tensor: tensor.name in needed)
    keep(graph.value_info, lambda value: value.name in needed)


def cut_at(model: onnx.ModelProto, outputs: Sequence[str]) -> None:
    """Make these tensors the outputs, and drop the nodes, inputs and domains left unused."""
    graph = model.graph
    known = {value.name: value for value in (*graph.value_info, *graph.output)}
    ends = [known.get(name, onnx.helper.make_empty_tensor_value_info(name)) for name in outputs]
    del graph.output[:]
    graph.output.extend(ends)
    needed = upstream(graph, outputs)
    keep(graph.input, lambda value: value.name in needed)
    prune(graph)
    domains = {*STANDARD_DOMAINS, *(node.domain for node in all_nodes(model))}
    keep(model.opset_import, lambda each: each.domain in domains)


def keep(items: MutableSequence[Any], wanted: Callable[[Any], bool]) -> None:
    """Delete the other items in place."""
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]
