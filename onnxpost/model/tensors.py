"""Reading the tensors inside a model, by running it."""

from collections.abc import Callable, Collection, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.operators import SHAPE_ONLY
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import (
    downstream,
    extract,
    required_inputs,
    set_outputs,
    tensor_names,
)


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


class Watcher:
    """Gives any tensors of a model, as a float32 reader spliced after them sees them.

    That is not always the stored value: onnxruntime skips a rounding to float16 where it can.
    """

    def __init__(self, model: onnx.ModelProto, names: Sequence[str]) -> None:
        known = tensor_names(model.graph)
        for name in names:
            if name not in known:
                similar = get_close_matches(name, known) or [v.name for v in model.graph.output]
                raise OnnxpostError(f"the model has no tensor {name!r}; try {', '.join(similar)}")
        self._seen = {name: f"onnxpost/seen/{name}" for name in names}
        self._session = Session(self._with_readers(model))
        self.dtypes: dict[str, np.dtype[Any]] = {}

    def _with_readers(self, model: onnx.ModelProto) -> onnx.ModelProto:
        part = extract(model, list(self._seen))
        for name, seen in self._seen.items():
            cast = helper.make_node("Cast", [name], [seen], seen, to=onnx.TensorProto.FLOAT)
            part.graph.node.append(cast)
            part.graph.output.append(helper.make_empty_tensor_value_info(seen))
        return part

    def __call__(self, feeds: Tensors) -> Tensors:
        results = self._session(feeds)
        self.dtypes = {name: results[name].dtype for name in self._seen}
        return {name: results[seen] for name, seen in self._seen.items()}
