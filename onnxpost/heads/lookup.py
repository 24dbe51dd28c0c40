"""The heads that a user means by a name, a TOML file, or the same keys in Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from onnxpost.errors import OnnxpostError
from onnxpost.heads.families import HEADS, RELATIVES, family
from onnxpost.spec.head import Head
from onnxpost.spec.schema import check_version, read_toml
from onnxpost.utils.files import PathLike, files_among, reading

HeadSource: TypeAlias = PathLike | Head | Mapping[str, Any]
FILE_VERSION = 1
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
    if Path(text).suffix.lower() == ".toml" or files_among(text):
        with reading(text):
            keys = read_toml(Path(text))
        return _from_keys({"name": Path(text).stem[:100], **keys}, text)
    raise OnnxpostError(f"there is no head {text!r}: use auto, a .toml file, or one of {_NAMES}")


def _from_keys(keys: dict[str, Any], source: str) -> list[Head]:
    check_version(keys.pop("version", FILE_VERSION), FILE_VERSION, source)
    if (name := keys.pop("extends", None)) is None:
        return [Head.parse(keys, source)]
    if not isinstance(name, str) or not (bases := family(name)):
        raise OnnxpostError(f"{source}: extends is {name!r} but should be one of {_NAMES}")
    if "priors" in keys:
        bases = [base for base in bases if base.coded] or bases  # plain boxes would ignore them
    heads, errors = [], []
    for base in bases:
        try:
            heads.append(base.extended({"extends": base.name} | keys, source))
        except OnnxpostError as error:  # a key may suit only some of the layouts
            errors.append(error)
    if not heads:
        raise errors[0]
    return heads
