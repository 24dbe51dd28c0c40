"""Reading the tensors inside a model, by running it."""

from collections.abc import Callable, Collection, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.operators import SHAPE_ONLY
from onnxpost.model.runtime import Session, Tensors, output_types
from onnxpost.model.structure import downstream, extract, required_inputs, set_outputs, tensor_names
from onnxpost.model.view import GraphView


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
    large = sorted(input_dependent(model.graph, through_shapes=False).intersection(names))
    weights = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer if t.name in names}
    part = extract(model, computed := sorted(set(names) - set(weights)))
    dtypes, view = output_types(part), GraphView(part.graph)
    shapes = {name: view.add("Shape", name) for name in large}
    set_outputs(part.graph, [shapes.get(name, name) for name in computed])
    session = Session(part)

    def run(feeds: Tensors) -> Tensors:
        found = session(feeds) | weights
        for name, shape in shapes.items():
            found[name] = np.broadcast_to(np.zeros((), dtypes[name]), found.pop(shape))
        return found

    return run


class Watcher:
    """Gives any tensors of a model, as a float32 reader spliced after them sees them.

    That is not always the stored value: onnxruntime skips a rounding to float16 where it can.
    The tensors `as_they_are` come from the same run, in their own types.
    """

    def __init__(
        self, model: onnx.ModelProto, names: Sequence[str], as_they_are: Sequence[str] = ()
    ) -> None:
        known = tensor_names(model.graph)
        for name in names:
            if name not in known:
                similar = get_close_matches(name, known) or [v.name for v in model.graph.output]
                raise OnnxpostError(f"the model has no tensor {name!r}; try {', '.join(similar)}")
        part = extract(model, [*names, *as_they_are])
        view = GraphView(part.graph)
        self._seen = {name: view.add("Cast", name, to=onnx.TensorProto.FLOAT) for name in names}
        set_outputs(part.graph, [*self._seen, *self._seen.values(), *as_they_are])
        self._session, self._as_they_are = Session(part), as_they_are
        self.dtypes: dict[str, np.dtype[Any]] = {}

    def __call__(self, feeds: Tensors) -> Tensors:
        results = self._session(feeds)
        self.dtypes = {name: results[name].dtype for name in self._seen}
        own = {name: results[name] for name in self._as_they_are}
        return own | {name: results[seen] for name, seen in self._seen.items()}
