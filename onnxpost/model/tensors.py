"""Learning the shapes, types and constants inside a model, by running it."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import SHAPE_ONLY, downstream, extract, required_inputs, set_outputs


def input_dependent(graph: onnx.GraphProto, through_shapes: bool) -> set[str]:
    """The tensors that depend on the inputs' values or, if `through_shapes`, on their shapes."""
    sources = [value.name for value in required_inputs(graph)]
    sources += [node.output[0] for node in graph.node if node.op_type.startswith("Random")]
    return downstream(graph, sources, () if through_shapes else SHAPE_ONLY)


def tensor_reader(model: onnx.ModelProto, names: Collection[str]) -> Callable[[Tensors], Tensors]:
    """A function from the model's feeds to these tensors.

    Those that depend on the inputs' values have their true shape and type, but hold zeros that
    take no memory.
    """
    large = input_dependent(model.graph, through_shapes=False).intersection(names)
    weights = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer if t.name in names}
    session = Session(_watching(model, sorted(set(names) - set(weights)), large))

    def run(given: Tensors) -> Tensors:
        found = session(given) | weights

        def blank(name: str) -> NDArray[Any]:
            zero = np.zeros((), found[f"onnxpost/type/{name}"].dtype)
            return np.broadcast_to(zero, found[f"onnxpost/shape/{name}"])

        return {name: blank(name) if name in large else found[name] for name in names}

    return run


def _watching(model: onnx.ModelProto, names: list[str], large: set[str]) -> onnx.ModelProto:
    """A model that returns these tensors; of the `large`, only the shape and an empty slice."""
    part = extract(model, names)
    graph, outputs = part.graph, []

    def add(op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        graph.node.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def constant(number: int) -> str:
        tensor = numpy_helper.from_array(np.array([number], np.int64))
        return add("Constant", [], f"onnxpost/{number}", value=tensor)

    zero, flat = constant(0), constant(-1)
    for name in names:
        if name in large:
            values = add("Reshape", [name, flat], f"onnxpost/flat/{name}")
            outputs.append(add("Slice", [values, zero, zero], f"onnxpost/type/{name}"))
        outputs.append(add("Shape", [name], f"onnxpost/shape/{name}") if name in large else name)
    set_outputs(graph, outputs)
    return part
