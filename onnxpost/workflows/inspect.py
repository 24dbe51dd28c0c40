"""Say what a model is."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx

from onnxpost.errors import shape_text
from onnxpost.heads import HeadSource
from onnxpost.model.interface import class_names, dtype_of
from onnxpost.model.load import ModelSource, load_model
from onnxpost.model.structure import declared_shape, opset_of, required_inputs
from onnxpost.model.support import added_operators, oldest_onnxruntime
from onnxpost.spec.options import TUNABLE_INPUTS
from onnxpost.spec.recipe import Recipe, find_recipe
from onnxpost.splicing.bare_detector import examine


@dataclass(frozen=True)
class Inspection:
    opset: int
    inputs: list[str]
    outputs: list[str]
    oldest_onnxruntime: str | None  # the first release from 1.15 on that loads it, if known
    names: dict[int, str]  # of the classes, where the metadata has them
    head: str
    num_classes: int
    evidence: Sequence[str] = ()
    command: str | None = None  # the line that attaches to a bare detector
    question: str | None = None  # what only the user can tell, before there is such a line
    recipe: Recipe | None = None  # that of a spliced model
    operators: dict[str, int] = field(default_factory=dict)  # the nodes that onnxpost added


def inspect(
    model: ModelSource, *, head: HeadSource = "auto", outputs: Sequence[str] | None = None
) -> Inspection:
    """A bare detector's head and the evidence for it, or a spliced model's recipe and operators."""
    loaded = load_model(model)
    graph, recipe = loaded.graph, find_recipe(loaded)
    tunable = [value for value in graph.input if recipe and value.name in TUNABLE_INPUTS.values()]
    interface = (
        opset_of(loaded),
        _signatures(required_inputs(graph) + tunable),
        _signatures(graph.output),
        oldest_onnxruntime(loaded),
        class_names(loaded),
    )
    if recipe is not None:
        own, added = recipe.head, added_operators(loaded)
        return Inspection(
            *interface, own.name, own.width("classes"), recipe=recipe, operators=added
        )
    detector = examine(loaded, head, outputs, complete=False)
    found = detector.recognition
    path = "MODEL" if isinstance(model, onnx.ModelProto) else str(model)
    named = str(head) if isinstance(head, str | os.PathLike) and head != "auto" else found.head.name
    words = ["onnxpost", "attach", path, "-o", "detector.onnx", "--head", named]
    if detector.named:
        words += ["--outputs", ",".join(detector.named)]
    command = None if found.question else shlex.join(words)
    return Inspection(
        *interface,
        found.head.name,
        found.head.width("classes"),
        found.reasons,
        command,
        found.question,
    )


def _signatures(values: Iterable[onnx.ValueInfoProto]) -> list[str]:
    return [f"{v.name} {dtype_of(v)} {shape_text(declared_shape(v))}" for v in values]
