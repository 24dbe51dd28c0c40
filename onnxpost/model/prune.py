"""Removing from a model what nothing reads any more."""

from collections.abc import Callable, MutableSequence
from typing import Any

import onnx

from onnxpost.model.structure import (
    FIRST_IR_WITH_OPTIONAL_INPUTS,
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


def keep(items: MutableSequence[Any], wanted: Callable[[Any], bool]) -> None:
    """Delete the other items in place."""
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]
