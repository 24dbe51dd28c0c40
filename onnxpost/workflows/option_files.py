"""`--options`: the choices of a build, kept in a TOML file or taken from an earlier model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from pydantic_core import to_jsonable_python

from onnxpost.errors import OnnxpostError
from onnxpost.model.interface import class_names
from onnxpost.model.load import parse_model
from onnxpost.rewrite.splicing.classes import with_class_numbers, without_class_options
from onnxpost.spec.names import is_file_name, labels_of, load_names
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import find_recipe
from onnxpost.spec.schema import Schema, as_toml, check_version, given, read_toml
from onnxpost.spec.vocabularies import UNUSED
from onnxpost.utils.files import PathLike, files_among, replacing

OptionsSource: TypeAlias = PathLike | onnx.ModelProto
_VERSION = 1


class _OtherKeys(Schema):
    """What a file holds beside plain options."""

    head: str | dict[str, Any] | None = None
    outputs: list[str] | None = None
    names: str | list[str] | None = None
    classes: str | list[int | str] | None = None
    class_score: dict[str, float] | None = None


def with_stored_options(keywords: Mapping[str, Any], for_split: bool = False) -> dict[str, Any]:
    """The `keywords` that were given, over those in the file or the model that `options` names."""
    chosen = {k: v for k, v in given(keywords).items() if (k, v) != ("head", "auto")}
    if (source := chosen.pop("options", None)) is None:
        return chosen
    if not isinstance(source, onnx.ModelProto) and Path(source).suffix.lower() != ".onnx":
        return _read(Path(source)) | chosen
    model = source if isinstance(source, onnx.ModelProto) else parse_model(Path(source))
    if (recipe := find_recipe(model)) is None:
        raise OnnxpostError("onnxpost did not write the model of --options: give one that it did")
    stored = _by_name(dict(recipe.options), class_names(model))
    if recipe.split and for_split:
        stored |= recipe.split.model_dump(exclude={"tensors"})
    if recipe.names:
        labels = range(recipe.head.known_classes or max(recipe.names) + 1)
        stored["names"] = [recipe.names.get(label, UNUSED) for label in labels]
    return stored | chosen


def _read(file: Path) -> dict[str, Any]:
    """Keys are spelled as flags or as keywords, and paths start at the file's folder."""
    table = read_toml(file)
    keys = {key.replace("-", "_"): value for key, value in table.items()}
    if len(keys) < len(table):
        raise OnnxpostError(f"{file} has a key both with - and with _: keep one")
    check_version(keys.pop("version", _VERSION), _VERSION, file)
    others = {key: keys[key] for key in keys.keys() & _OtherKeys.model_fields}
    _OtherKeys.parse(others, str(file))
    Options.parse({key: value for key, value in keys.items() if key not in others}, str(file))
    for key in ("head", "names"):
        value = keys.get(key)
        if isinstance(value, str) and (is_file_name(value) or files_among(file.parent / value)):
            keys[key] = file.parent / value
    return keys


def write_options(path: PathLike, keywords: Mapping[str, Any], names: Mapping[int, str]) -> None:
    """A file with these keywords of `attach`, for a model whose classes have these `names`."""
    keys = given({"version": _VERSION, **_by_name(with_class_numbers(keywords, names), names)})
    if "names" in keys:
        listed = load_names(keys["names"])
        keys["names"] = [listed.get(number, UNUSED) for number in range(max(listed) + 1)]
    if (head := keys.pop("head", "auto")) != "auto":
        keys["head"] = os.path.relpath(head, Path(path).parent) if files_among(head) else head
    lines = [f"{key} = {as_toml(value)}\n" for key, value in to_jsonable_python(keys).items()]
    with replacing(path) as stream:
        stream.write("".join(lines).encode())


def _by_name(choices: Mapping[str, Any], names: Mapping[int, str]) -> dict[str, Any]:
    """With names for class numbers, so that the choices survive another order of the classes."""

    def name(label: int) -> str:
        is_unique = label in names and labels_of(names[label], names) == [label]
        return names[label] if is_unique else str(label)

    classes = [name(int(label)) for label in choices.get("classes") or ()]
    scores = {name(int(label)): float(score) for label, score in choices.get("class_score") or ()}
    named = {"classes": classes or None, "class_score": scores or None}
    return without_class_options(choices) | named
