"""Reading the tensors inside a model, by running it."""

from collections.abc import Callable, Collection, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.operators import SHAPE_ONLY
from onnxpost.model.runtime import Session, Tensors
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
    large = input_dependent(model.graph, through_shapes=False).intersection(names)
    weights = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer if t.name in names}
    part = extract(model, computed := sorted(set(names) - set(weights)))
    view = GraphView(part.graph)
    zero, flat = (view.constant(np.array([number], np.int64)) for number in (0, -1))
    # Of a large tensor, the runtime returns only an empty slice and the shape.
    outline = {}
    for name in sorted(large):
        empty = view.add("Slice", view.add("Reshape", name, flat), zero, zero)
        outline[name] = empty, view.add("Shape", name)
    set_outputs(part.graph, [each for name in computed for each in outline.get(name, [name])])
    session = Session(part)

    def run(given: Tensors) -> Tensors:
        found = session(given) | weights
        for name, (empty, shape) in outline.items():
            found[name] = np.broadcast_to(np.zeros((), found[empty].dtype), found[shape])
        return {name: found[name] for name in names}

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
