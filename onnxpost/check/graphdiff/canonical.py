"""The canonical form of a model, which does not depend on inner names or the order of nodes."""

import gc
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import onnx

from onnxpost.check.graphdiff.literals import Literal, quote, word
from onnxpost.check.graphdiff.nodes import INPUT, OUTPUT, Node, Reader, Wire, fixed_weights, opsets
from onnxpost.check.graphdiff.order import arrange
from onnxpost.errors import OnnxpostError
from onnxpost.model.structure import metadata_of
from onnxpost.spec.recipe import RECIPE_KEY

_DESCRIPTIONS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
_TENSOR_NAMES_IN_RECIPE = ("outputs", "renamed", "tags")


@dataclass(frozen=True)
class CanonicalModel:
    fields: dict[str, str]  # opsets, metadata, the recipe and the like
    nodes: list[Node]  # in canonical order
    ports: list[Node]  # the inputs, then the outputs, as the model orders them
    constants: dict[Literal, str]  # each with one of its names
    spliced: bool

    def unused_constants(self) -> list[Literal]:
        used = {literal for node in self.nodes for literal in node.literals()}
        return sorted(self.constants.keys() - used, key=lambda literal: literal.text)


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


@collector_paused()
def canonical_models(*models: onnx.ModelProto, ignore: Sequence[str] = ()) -> list[CanonicalModel]:
    """`ignore` holds patterns of fields to leave out, such as "metadata.date" or "producer_*"."""
    # That weights can be fed in only one of the models is one change, and not one for each.
    fixed = set[str]().union(*map(fixed_weights, models))
    return [_canonical(model, fixed, ignore) for model in models]


def _canonical(model: onnx.ModelProto, fixed: set[str], ignore: Sequence[str]) -> CanonicalModel:
    patterns = [ignore] if isinstance(ignore, str) else ignore
    fields = {
        key: text
        for key, text in _fields(model, fixed)
        if not any(fnmatchcase(key, p) or fnmatchcase(key, f"metadata.{p}") for p in patterns)
    }
    reader = Reader(model, fixed)
    ports = [node for node in reader.nodes if node.role in (INPUT, OUTPUT)]
    spliced = RECIPE_KEY in metadata_of(model)
    return CanonicalModel(fields, arrange(reader.nodes), ports, reader.constants, spliced)


def only_post_processing(whole: CanonicalModel) -> CanonicalModel:
    """Our nodes alone. What passes between them and the detector becomes inputs and outputs.

    It takes the nodes of `whole`, which is of no use afterwards.
    """
    if not any(node.stage for node in whole.nodes):
        raise OnnxpostError(
            "this model has no nodes of onnxpost's: give one that `onnxpost attach` wrote, or ask "
            "for the whole model"
        )
    kept = {node: None for node in whole.nodes if node.stage or node.role == OUTPUT}
    entries: dict[Wire, Node] = {}
    exits: dict[Wire, Node] = {}
    for node in whole.nodes:
        for port, wire in node.wires():
            if node in kept and wire.source not in kept and wire.source.role != INPUT:
                if wire not in entries:
                    entries[wire] = _port(INPUT, f"from_detector_{len(entries)}")
                node.operands[port] = Wire(entries[wire], 0)
            elif node not in kept and wire.source in kept and wire not in exits:
                exits[wire] = _port(OUTPUT, f"to_detector_{len(exits)}")
                exits[wire].operands = [wire]
    own = [p for p in whole.ports if p in kept or any(reader in kept for reader, _ in p.readers)]
    ports = [*entries.values(), *own, *exits.values()]
    fields = {k: v for k, v in whole.fields.items() if k == "opset" or k.startswith("recipe.")}
    nodes = arrange(list(kept | dict.fromkeys(ports)))
    return replace(whole, fields=fields, nodes=nodes, ports=ports, constants={})


def _port(role: str, name: str) -> Node:
    return Node(role, role, name, {"key": Literal(name)})


def _fields(model: onnx.ModelProto, fixed: set[str]) -> Iterator[tuple[str, str]]:
    yield "ir_version", str(model.ir_version)
    yield from sorted(opsets(model).items())
    stored = {tensor.name for tensor in model.graph.initializer}
    if fed := (stored & fixed) - fixed_weights(model):
        yield "weights_as_inputs", ", ".join(sorted(map(word, fed)))
    for name in _DESCRIPTIONS:
        if value := getattr(model, name):
            yield name, str(value) if isinstance(value, int) else quote(value)
    for key, text in sorted(metadata_of(model).items(), key=lambda entry: word(entry[0])):
        if key == RECIPE_KEY and (recipe := _as_table(text)):
            kept = {k: v for k, v in recipe.items() if k not in _TENSOR_NAMES_IN_RECIPE}
            yield from _flatten("recipe", kept)
        else:
            yield f"metadata.{word(key)}", quote(text)


def _as_table(text: str) -> dict[str, Any]:
    """The recipe as it is stored, so that no later release fills in or refuses anything."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


def _flatten(key: str, data: Any) -> Iterator[tuple[str, str]]:
    if isinstance(data, dict) and data:
        for name in sorted(data):
            yield from _flatten(f"{key}.{word(name)}", data[name])
    else:
        yield key, json.dumps(data, sort_keys=True, separators=(",", ":"))
