"""A dynamic export reads the shapes of maps that fusing removes. Redirect it to maps that stay."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxpost.model.structure import copy_of, producers
from onnxpost.rewrite.fusing.index_map import Grid
from onnxpost.rewrite.fusing.tensor_info import TensorInfo


def redirect_shapes(
    model: onnx.ModelProto, info: TensorInfo, dense: Collection[str]
) -> onnx.ModelProto:
    """A copy in which Shape reads a map of `dense` where an earlier one has the same cells."""
    made_by, nodes = producers(model.graph), list[onnx.NodeProto]()

    def grid(name: str) -> Grid | None:
        return Grid.of(info.shapes[name]) if info.is_map(name) else None

    for node in model.graph.node:
        name = source = node.input[0] if node.op_type == "Shape" else ""
        while source not in dense and source in made_by and grid(name):
            inputs = made_by[source].input
            source = next((each for each in inputs if grid(each) == grid(name)), "")
        moved = source != name and source in dense
        nodes += _shape_like(node, source, int(info.shapes[name][1, 0])) if moved else [node]
    model = copy_of(model)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def _shape_like(node: onnx.NodeProto, source: str, channels: int) -> list[onnx.NodeProto]:
    """The Shape `node` of a tensor that differs from `source` only in its channels."""
    nodes = []

    def add(op_type: str, label: str, *inputs: str, **attributes: Any) -> str:
        name = f"onnxpost/fuse/{node.output[0]}/{label}"
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def constant(label: str, values: list[int]) -> str:
        return add("Constant", label, value=numpy_helper.from_array(np.array(values, np.int64)))

    span = {attribute.name: attribute.i for attribute in node.attribute}
    positions = [0, 4, 2, 3][span.get("start") : span.get("end")]
    lengths = add("Shape", "shape", source), constant("channels", [channels])
    inputs = add("Concat", "lengths", *lengths, axis=0), constant("places", positions)
    return [*nodes, helper.make_node("Gather", inputs, node.output, node.name)]
