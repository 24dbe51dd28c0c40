"""The base of everything that users type or store: frozen, strict about keys, clear in errors."""

import json
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from onnxpost.errors import OnnxpostError
from onnxpost.utils.files import read_text

_LARGEST_TOML = 1 << 20


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, data: Mapping[str, Any], source: str = "") -> Self:
        """Validate `data`. An error names each key that is wrong, after `source`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            # A list whose items are wrong is not also too short.
            moot = {("too_short", problem["loc"][:-1]) for problem in error.errors()}
            causes = [each for each in error.errors() if (each["type"], each["loc"]) not in moot]
            problems = "; ".join(dict.fromkeys(map(cls._explain, causes)))
            raise OnnxpostError(f"{source}: {problems}" if source else problems) from None

    def replace(self, **changes: Any) -> Self:
        return self.parse({**dict(self), **changes})

    def extended(self, changes: Mapping[str, Any], source: str) -> Self:
        """With the keys of a file that extends this. Its tables are changed key by key."""
        keys = self.model_dump()
        for name, value in changes.items():
            is_table = isinstance(keys.get(name), dict) and isinstance(value, Mapping)
            keys[name] = {**keys[name], **value} if is_table else value
        return self.parse(keys, source)

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = [*cls.model_fields] if len(problem["loc"]) == 1 else []
            hint = f" (known: {', '.join(known)})" if known else ""
            if nearest := get_close_matches(key, known, 1):
                hint = f" (did you mean {nearest[0]}?)"
            return f"{key} is not a known key{hint}"
        if problem["type"] == "missing" and isinstance(problem["loc"][-1], int):
            key = key.rpartition(".")[0]
            return f"{key} has too few values{cls._meaning(key)}"
        if problem["type"] == "missing":
            return f"{key} is missing"
        if problem["type"] == "value_error":
            return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
        demand = problem["msg"].replace("Input should", "should").partition(", unable to")[0]
        return f"{key} is {problem['input']!r:.60} but {demand}{cls._meaning(key)}".rstrip(".")

    @classmethod
    def _meaning(cls, key: str) -> str:
        field = cls.model_fields.get(key.partition(".")[0])
        words = (field.description or "").rstrip(".").split() if field else []
        return f". {' '.join(words)}" if words else ""


def given(choices: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are None, which stands for a choice that was left out."""
    return {name: value for name, value in choices.items() if value is not None}


def split_list(text: str) -> list[str]:
    """`a, b` or `[a, b]` as its items."""
    return [item.strip() for item in text.strip("[]() ").split(",") if item.strip()]


def read_toml(path: Path, fix: str = "Check the path") -> dict[str, Any]:
    text = read_text(path, _LARGEST_TOML, fix)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise OnnxpostError(f"{path} is not TOML: {error}") from None


def as_toml(value: Any, nested: bool = False) -> str:
    """A value as TOML. Unless it is `nested`, a list of lists or tables has a line for each."""
    if isinstance(value, dict):
        keys = {key: key if key.isascii() and key.isidentifier() else as_toml(key) for key in value}
        return f"{{ {', '.join(f'{keys[k]} = {as_toml(value[k], True)}' for k in given(value))} }}"
    if isinstance(value, list):
        items = [as_toml(each, nested=True) for each in value]
        if not nested and any(isinstance(each, list | dict) for each in value):
            return "[\n" + "".join(f"  {item},\n" for item in items) + "]"
        return f"[{', '.join(items)}]"
    return json.dumps(value, ensure_ascii=False)


def check_version(version: object, newest: int, source: object) -> None:
    if version not in range(1, newest + 1):
        raise OnnxpostError(
            f"{source}: version is {version!r}, and this onnxpost reads up to version {newest}. "
            "Correct it, or upgrade onnxpost"
        )
