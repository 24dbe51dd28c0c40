"""The heads that a user means by a name, a TOML file, or the same keys in Python."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from onnxpost.errors import OnnxpostError
from onnxpost.files import PathLike
from onnxpost.heads.families import HEADS, RELATIVES, family
from onnxpost.heads.spec import Head

HeadSource: TypeAlias = PathLike | Head | Mapping[str, Any]
FILE_VERSION = 1
_MOST_BYTES = 1 << 20
_NAMES = ", ".join(sorted({*HEADS, *RELATIVES}))


def look_up(source: HeadSource) -> list[Head]:
    """The layouts that `source` allows, the usual one first."""
    if isinstance(source, Head):
        return [source]
    if isinstance(source, Mapping):
        return _from_keys({"name": "custom", **source}, "head")
    text = os.fspath(source)
    if heads := family(text.strip().lower()):
        return heads
    if Path(text).suffix.lower() == ".toml" or os.path.isfile(text):  # noqa: PTH113
        return _from_keys({"name": Path(text).stem[:100], **_read(Path(text))}, text)
    raise OnnxpostError(f"there is no head {text!r}: use auto, a .toml file, or one of {_NAMES}")


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            contents = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise OnnxpostError(f"cannot read {path}: {error.strerror}. Check the path") from None
    if len(contents) > _MOST_BYTES:
        raise OnnxpostError(f"{path} is over 1 MiB, too large for a head: give a TOML file")
    try:
        return tomllib.loads(contents.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise OnnxpostError(f"{path} is not TOML in UTF-8: {error}") from None


def _from_keys(keys: dict[str, Any], source: str) -> list[Head]:
    if (version := keys.pop("version", FILE_VERSION)) != FILE_VERSION:
        raise OnnxpostError(
            f"{source}: version is {version!r}, and this onnxpost reads version {FILE_VERSION}. "
            "Correct it, or upgrade onnxpost"
        )
    if (name := keys.pop("extends", None)) is None:
        return [Head.parse(keys, source)]
    if not isinstance(name, str) or not (bases := family(name)):
        raise OnnxpostError(f"{source}: extends is {name!r} but should be one of {_NAMES}")
    if "priors" in keys:
        bases = [base for base in bases if base.coded] or bases  # plain boxes would ignore them
    heads, errors = [], []
    for base in bases:
        try:
            heads.append(
                Head.parse(_merged(base.model_dump() | {"extends": base.name}, keys), source)
            )
        except OnnxpostError as error:  # a key may suit only some of the layouts
            errors.append(error)
    if not heads:
        raise errors[0]
    return heads


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables such as [priors] are changed key by key."""
    return base | {
        key: {**base[key], **value}
        if isinstance(base.get(key), dict) and isinstance(value, Mapping)
        else value
        for key, value in changes.items()
    }
