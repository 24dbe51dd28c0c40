"""Say what a model is."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx

from onnxpost.errors import shape_text
from onnxpost.heads import Head
from onnxpost.model.interface import dtype_of
from onnxpost.model.load import ModelSource, load_model
from onnxpost.model.structure import declared_shape, opset_of, required_inputs
from onnxpost.options import TUNABLE_INPUTS
from onnxpost.recipe import Recipe, find_recipe
from onnxpost.splice.host import examine


@dataclass(frozen=True)
class Inspection:
    opset: int
    inputs: list[str]
    outputs: list[str]
    head: str
    num_classes: int
    evidence: Sequence[str] = ()
    command: str | None = None  # the line that attaches to a bare detector
    recipe: Recipe | None = None  # that of a spliced model


def inspect(
    model: ModelSource, *, head: str | Head = "auto", outputs: Sequence[str] | None = None
) -> Inspection:
    """A bare detector's head and the evidence for it, or a spliced model's recipe."""
    loaded = load_model(model)
    graph, recipe = loaded.graph, find_recipe(loaded)
    tunable = [value for value in graph.input if recipe and value.name in TUNABLE_INPUTS.values()]
    interface = (
        opset_of(loaded),
        _signatures(required_inputs(graph) + tunable),
        _signatures(graph.output),
    )
    if recipe is not None:
        return Inspection(*interface, recipe.head.name, recipe.head.width("classes"), recipe=recipe)
    found = examine(loaded, head, outputs).recognition
    path = "MODEL" if isinstance(model, onnx.ModelProto) else str(model)
    words = ["onnxpost", "attach", path, "-o", "detector.onnx", "--head", found.head.name]
    if outputs:
        words += ["--outputs", ",".join(outputs)]
    return Inspection(
        *interface, found.head.name, found.head.width("classes"), found.reasons, shlex.join(words)
    )


def _signatures(values: Iterable[onnx.ValueInfoProto]) -> list[str]:
    return [f"{v.name} {dtype_of(v)} {shape_text(declared_shape(v))}" for v in values]
