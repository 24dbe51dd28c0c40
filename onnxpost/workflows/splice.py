"""Append a graph of the user's own to a model."""

from collections.abc import Callable, Mapping

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph, Value
from onnxpost.model.interface import dtype_of
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Session
from onnxpost.model.save import fits_one_file, save_model
from onnxpost.model.structure import declared_shape, opset_of
from onnxpost.rewrite.splicing.append import append, make_room
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.spec.options import TUNABLE_INPUTS
from onnxpost.utils.files import PathLike, check_destinations


def splice(
    model: ModelSource,
    build: Callable[[dict[str, Value]], Mapping[str, Value]],
    output: PathLike | None = None,
) -> onnx.ModelProto:
    """Append a graph of your own to a model, and return the result.

    Args:
        model: A path or a ModelProto. It can be a bare detector, or one that `attach` wrote.
        build: Gets the model's outputs as `Value`s by name, and returns the new outputs by name.
            `value.graph.inputs` has the model's inputs, and `value.graph.input` declares another.
        output: Where to write the result, if anywhere.

    >>> best = lambda found: {"best": graphs.ops.reduce_max(found["scores"], 1)}
    >>> [each.name for each in onnxpost.splice("detector.onnx", best).graph.output]
    ['best']
    """
    check_destinations([output], files_of(model))
    base = upgrade(load_model(model))
    probe = Probe(base, [value.name for value in base.graph.output])
    base, graph = probe.model, Graph(opset_of(base))
    shapes = {value.name: _true_shape(value, probe) for value in base.graph.output}
    given = {name: graph.existing(name, shape, probe.dtype(name)) for name, shape in shapes.items()}
    weights = {tensor.name for tensor in base.graph.initializer} - {*TUNABLE_INPUTS.values()}
    for each in (each for each in base.graph.input if each.name not in weights):
        graph.inputs[each.name] = graph.existing(each.name, declared_shape(each), dtype_of(each))
    results = build(dict(given))
    pairs = results.items() if isinstance(results, Mapping) else ()
    ours = (isinstance(value, Value) and value.graph is graph for _, value in pairs)
    if not (pairs and all(ours) and all(isinstance(name, str) and name for name in results)):
        wanted = "a dict of names and Values, which it has computed from its argument"
        raise OnnxpostError(f"build must return {wanted}")
    for name, value in results.items():
        graph.output(name, value, shapes[name] if given.get(name) is value else None)

    added = graph.to_graph()
    inputs, outputs = ([value.name for value in each] for each in (added.input, added.output))
    renamed = make_room(base.graph, inputs + outputs)
    for name, value in given.items():
        value.edge.name = renamed.get(name, name)
    spliced = append(base, graph, renamed)
    Session(spliced)  # which raises if onnxruntime does not load it
    if fits_one_file(spliced):  # the checker takes a larger model only from a file
        try:
            onnx.checker.check_model(spliced)
        except onnx.checker.ValidationError as error:
            raise OnnxpostError(f"ONNX's checker refuses the spliced model: {error}") from None
    if output is not None:
        save_model(spliced, output)
    return spliced


def _true_shape(value: onnx.ValueInfoProto, probe: Probe) -> list[int | str | None]:
    """The declared shape. A length that a run contradicts, or that is not declared, is open."""
    seen, declared = probe.shape(value.name), declared_shape(value)
    if len(seen) != len(declared):
        return [None] * len(seen)
    pairs = zip(declared, seen, strict=True)
    return [stated if isinstance(stated, str) or stated == real else None for stated, real in pairs]
