"""The canonical form of a model, which does not depend on inner names or the order of nodes."""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

import onnx

from onnxpost.check.graphdiff.literals import Literal, quote, word
from onnxpost.check.graphdiff.nodes import ABSENT, INPUT, OUTPUT, Node, Reader, Wire, opsets
from onnxpost.check.graphdiff.order import arrange
from onnxpost.check.graphdiff.weights import mark_weights
from onnxpost.errors import OnnxpostError
from onnxpost.model.structure import FIRST_IR_WITH_OPTIONAL_INPUTS, all_graphs, metadata_of
from onnxpost.spec.head import Head
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import RECIPE_KEY, Recipe

# Format 1 kept attributes at their defaults, could not leave out weights, and left the detector's
# inputs and class names out of the post-processing.
FORMAT_VERSION = 2
_ANY_NAME = ("metadata.", "opset.", "recipe.chain.", "recipe.names.", "recipe.head.defaults.")
_READ_BY_APPS = ("names", "imgsz", "stride", "batch", "task", "kpt_shape", "end2end")
_DESCRIPTIONS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
_TENSOR_NAMES_IN_RECIPE = ("outputs", "renamed", "tags")
# A field to ignore need not be in these models, if it could be in another.
_POSSIBLE = ["weights", "ir_version", "opset", "weights_as_inputs", *_DESCRIPTIONS]
_POSSIBLE += [f"recipe.{name}" for name in Recipe.model_fields.keys() - {"head", "options"}]
_POSSIBLE += [f"recipe.options.{name}" for name in Options.model_fields]
_POSSIBLE += [f"recipe.head.{name}" for name in Head.model_fields]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's collector would walk a large graph again and again as it grows, freeing nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CanonicalModel:
    """`ignore` holds patterns of fields to leave out, such as "metadata.date", and "weights".

    `rival` is the model that this one will be compared with, and `version` that of the format.
    """

    @collector_paused()
    def __init__(
        self,
        model: onnx.ModelProto,
        rival: onnx.ModelProto | None = None,
        ignore: Sequence[str] = (),
        version: int = FORMAT_VERSION,
    ) -> None:
        # That weights can be fed in only one of the models is one change, and not one for each.
        fixed = _fixed_weights(model) | _fixed_weights(rival or model)
        patterns = [ignore] if isinstance(ignore, str) else ignore
        self.fields = dict(_fields(model, fixed))  # opsets, metadata, the recipe and the like
        known = [*self.fields, *dict(_fields(rival or model, fixed)), *_POSSIBLE]
        for pattern in patterns:
            forms = pattern, f"metadata.{pattern}"
            ignored = {key for key in known for form in forms if fnmatchcase(key, form)}
            if not (ignored or pattern.startswith(_ANY_NAME)):
                raise OnnxpostError(
                    f"there is no field {pattern!r} to ignore: give weights, or a field as the "
                    "report names it, such as metadata.date, 'producer_*' or 'recipe.*', but no "
                    "attribute"
                )
            self.fields = {key: text for key, text in self.fields.items() if key not in ignored}
        reader = Reader(model, fixed, as_written=version == 1)
        self.version, self.spliced = version, RECIPE_KEY in metadata_of(model)
        self.nodes, self.constants = arrange(reader.nodes), reader.constants
        # The inputs, then the outputs, as the model orders them.
        self.ports = [node for node in reader.nodes if node.role in (INPUT, OUTPUT)]
        unused = self.constants.keys() - {each for node in self.nodes for each in node.literals()}
        self.unused = sorted(unused, key=lambda literal: literal.text)
        if version > 1 and "weights" in patterns:
            mark_weights(self.nodes, hide=True)
            self.nodes = arrange(self.nodes)  # values order dead nodes

    def keep_post_processing(self) -> None:
        """Keep our nodes, and all that an app sees: the inputs, the outputs and the class names.

        What passes between our nodes and the detector becomes inputs and outputs too.
        """
        if not any(node.stage for node in self.nodes):
            raise OnnxpostError(
                "this model has no nodes of onnxpost's: give one that `onnxpost attach` wrote, or "
                "ask for the whole model"
            )
        kept = {node: None for node in self.nodes if node.stage or node.role == OUTPUT}
        if self.version == 1:
            own = [p for p in self.ports if p in kept or any(n in kept for n, _ in p.readers)]
        else:  # old exports list their weights as inputs
            mark_weights(self.nodes)
            own = [p for p in self.ports if not p.attributes.get("default", ABSENT).trained]
        entries, exits = dict[Wire, Node](), dict[Wire, Node]()
        for node in self.nodes:
            for port, wire in node.wires:
                if node in kept and wire.source not in kept and wire.source.role != INPUT:
                    entry = entries.setdefault(wire, _port(INPUT, f"from_detector_{len(entries)}"))
                    node.operands[port] = Wire(entry, 0)
                elif node not in kept and wire.source in kept:
                    exits.setdefault(wire, _port(OUTPUT, f"to_detector_{len(exits)}", wire))
        self.ports, self.unused = [*entries.values(), *own, *exits.values()], []
        self.nodes = arrange(list(kept | dict.fromkeys(self.ports)))
        shown = {"opset", *(f"metadata.{key}" for key in _READ_BY_APPS if self.version > 1)}
        shown |= {key for key in self.fields if key.startswith("recipe.")}
        self.fields = {key: text for key, text in self.fields.items() if key in shown}


def _port(role: str, name: str, *reads: Wire) -> Node:
    return Node(role, role, name, {"key": Literal(name)}, operands=[*reads])


def _fixed_weights(model: onnx.ModelProto) -> set[str]:
    """Those that cannot be fed. Before IR 4 none could, though all were listed as inputs."""
    if model.ir_version >= FIRST_IR_WITH_OPTIONAL_INPUTS:
        inputs = {value.name for value in model.graph.input}
        return {tensor.name for tensor in model.graph.initializer} - inputs
    return {tensor.name for graph in all_graphs(model.graph) for tensor in graph.initializer}


def _fields(model: onnx.ModelProto, fixed: set[str]) -> Iterator[tuple[str, str]]:
    yield "ir_version", str(model.ir_version)
    yield from sorted(opsets(model).items())
    stored = {tensor.name for tensor in model.graph.initializer}
    if fed := (stored & fixed) - _fixed_weights(model):
        yield "weights_as_inputs", ", ".join(sorted(map(word, fed)))
    for name in _DESCRIPTIONS:
        if value := getattr(model, name):
            yield name, str(value) if isinstance(value, int) else quote(value)
    for key, text in sorted(metadata_of(model).items(), key=lambda entry: word(entry[0])):
        # The recipe as it is stored, so that no later release fills in or refuses anything.
        recipe = None
        with suppress(ValueError, RecursionError):
            recipe = key == RECIPE_KEY and json.loads(text)
        if recipe and isinstance(recipe, dict):
            kept = {k: v for k, v in recipe.items() if k not in _TENSOR_NAMES_IN_RECIPE}
            yield from _flatten("recipe", kept)
        else:
            yield f"metadata.{word(key)}", quote(text)


def _flatten(key: str, data: Any) -> Iterator[tuple[str, str]]:
    if isinstance(data, dict) and data:
        for name in sorted(data):
            yield from _flatten(f"{key}.{word(name)}", data[name])
    else:
        yield key, json.dumps(data, sort_keys=True, separators=(",", ":"))
