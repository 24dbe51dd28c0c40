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
from onnxpost.check.graphdiff.nodes import (
    ABSENT,
    INPUT,
    OUTPUT,
    Node,
    Reader,
    Wire,
    fixed_weights,
    opsets,
)
from onnxpost.check.graphdiff.order import arrange
from onnxpost.check.graphdiff.weights import mark_weights
from onnxpost.errors import OnnxpostError
from onnxpost.model.structure import metadata_of
from onnxpost.spec.head import Head
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import RECIPE_KEY, Recipe

# Format 1 kept attributes at their defaults, could not leave out weights, and left the detector's
# inputs and class names out of the post-processing.
FORMAT_VERSION = 2
_WEIGHTS = "weights"
_ANY_NAME = ("metadata.", "opset.", "recipe.chain.", "recipe.names.", "recipe.head.defaults.")
_READ_BY_APPS = ("names", "imgsz", "stride", "batch", "task", "kpt_shape", "end2end")
_DESCRIPTIONS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
_TENSOR_NAMES_IN_RECIPE = ("outputs", "renamed", "tags")


@dataclass(frozen=True)
class CanonicalModel:
    fields: dict[str, str]  # opsets, metadata, the recipe and the like
    nodes: list[Node]  # in canonical order
    ports: list[Node]  # the inputs, then the outputs, as the model orders them
    constants: dict[Literal, str]  # each with one of its names
    unused: list[Literal]  # the constants that nothing reads
    spliced: bool
    version: int  # of the format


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
def canonical_models(
    *models: onnx.ModelProto, ignore: Sequence[str] = (), version: int = FORMAT_VERSION
) -> list[CanonicalModel]:
    """`ignore` holds patterns of fields to leave out, such as "metadata.date", and "weights"."""
    # That weights can be fed in only one of the models is one change, and not one for each.
    fixed = set[str]().union(*map(fixed_weights, models))
    patterns = [ignore] if isinstance(ignore, str) else ignore
    fields = [dict(_fields(model, fixed)) for model in models]
    for pattern in patterns:
        _check_pattern(pattern, [key for own in fields for key in own])
    canonical = []
    for model, own in zip(models, fields, strict=True):
        reader = Reader(model, fixed, as_written=version == 1)
        ports = [node for node in reader.nodes if node.role in (INPUT, OUTPUT)]
        nodes = arrange(reader.nodes)
        used = {literal for node in nodes for literal in node.literals()}
        unused = sorted(reader.constants.keys() - used, key=lambda literal: literal.text)
        if version > 1:
            mark_weights(nodes, hide=_WEIGHTS in patterns)
            nodes = arrange(nodes) if _WEIGHTS in patterns else nodes  # values order dead nodes
        kept = {k: text for k, text in own.items() if not any(_matches(k, p) for p in patterns)}
        spliced = RECIPE_KEY in metadata_of(model)
        canonical.append(
            CanonicalModel(kept, nodes, ports, reader.constants, unused, spliced, version)
        )
    return canonical


def _matches(key: str, pattern: str) -> bool:
    return fnmatchcase(key, pattern) or fnmatchcase(key, f"metadata.{pattern}")


def _check_pattern(pattern: str, present: list[str]) -> None:
    """A field need not be in these models, if it could be in another."""
    known = [_WEIGHTS, "ir_version", "opset", "weights_as_inputs", *_DESCRIPTIONS, *present]
    known += [f"recipe.{name}" for name in Recipe.model_fields if name not in ("head", "options")]
    for part, schema in (("options", Options), ("head", Head)):
        known += [f"recipe.{part}.{name}" for name in schema.model_fields]
    if not (pattern.startswith(_ANY_NAME) or any(_matches(key, pattern) for key in known)):
        raise OnnxpostError(
            f"there is no field {pattern!r} to ignore: give weights, or a field as the report "
            "names it, such as metadata.date, 'producer_*' or 'recipe.*', but no attribute"
        )


def only_post_processing(whole: CanonicalModel) -> CanonicalModel:
    """Our nodes, and all that an app sees: the inputs, the outputs and the class names.

    What passes between our nodes and the detector becomes inputs and outputs too. It takes
    the nodes of `whole`, which is of no use afterwards.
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
    own, metadata = whole.ports, {f"metadata.{key}" for key in _READ_BY_APPS}
    if whole.version == 1:
        own = [p for p in own if p in kept or any(reader in kept for reader, _ in p.readers)]
        metadata = set()
    else:  # old exports list their weights as inputs
        own = [p for p in own if not p.attributes.get("default", ABSENT).trained]
    ports = [*entries.values(), *own, *exits.values()]
    fields = {
        k: v
        for k, v in whole.fields.items()
        if k in {"opset", *metadata} or k.startswith("recipe.")
    }
    nodes = arrange(list(kept | dict.fromkeys(ports)))
    return replace(whole, fields=fields, nodes=nodes, ports=ports, unused=[])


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
