"""Class names: reading them as users have them, and finding the class that a name stands for."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from onnxpost.errors import OnnxpostError
from onnxpost.spec.vocabularies import BUILT_IN, SYNONYMS
from onnxpost.utils.files import PathLike, files_among, read_text
from onnxpost.utils.text import some

# A file, a built-in list such as "coco80", "a,b,c", or the names themselves.
Names: TypeAlias = PathLike | Sequence[str]
YAML_SUFFIXES = (".yaml", ".yml")
_FILE_SUFFIXES = (*YAML_SUFFIXES, ".json", ".txt", ".names", ".labels", ".toml")
_LARGEST_FILE = 1 << 22
_NUMBERED = re.compile(
    r"""(?P<number>\d{1,9})(?: *(?P<mark>[:,;=\t])| )\s*(?P<quote>['"]?)(?P<name>.+?)(?P=quote),?"""
)


def load_names(source: Names) -> dict[int, str]:
    """The names by their number in `source`, from 0."""
    if not isinstance(source, str | os.PathLike):
        names = dict(enumerate(str(name).strip() for name in source))
    elif built_in := BUILT_IN.get(str(source).strip().lower()):
        names = dict(enumerate(built_in))
    elif is_file_name(source):
        names = read_names(Path(source))
    else:
        return load_names(str(source).strip("[], ").split(","))
    if not names or not all(names.values()):
        raise OnnxpostError(
            f"--names {str(source)[:200]} has {'an empty name' if names else 'no names'}: give "
            f"A,B,..., a file with one name a line, a data set's YAML file, or {some(BUILT_IN)}"
        )
    return names


def is_file_name(source: PathLike) -> bool:
    is_path = not isinstance(source, str) or source.lower().endswith(_FILE_SUFFIXES)
    return is_path or bool(files_among(source))


def read_names(file: Path) -> dict[int, str]:
    """From a file with one name a line, or from a JSON or YAML file. Empty if that has none."""
    suffix = file.suffix.lower()
    if suffix == ".json":
        names = _parsed(file, "JSON", json.loads)
        if isinstance(names, dict):  # Hugging Face's config.json has them under `id2label`
            names = names.get("id2label", names.get("names", names))
    elif suffix in YAML_SUFFIXES:
        names = read_yaml(file).get("names", [])
    else:
        lines = [*filter(None, map(str.strip, read_text(file, _LARGEST_FILE).splitlines()))]
        names = _numbered(lines) or lines
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        number.isdecimal() and isinstance(name, str) for number, name in names.items()
    ):
        raise OnnxpostError(f"{file}: write the names as a list, or by number, as in `0: person`")
    return dict(sorted((int(number), name.strip()) for number, name in names.items()))


def _numbered(lines: list[str]) -> dict[str, str]:
    """The names by number, if each line has its own, as `0 cat`, `0: cat` or `0,cat`.

    After a space alone, the numbers must count classes: `10 euro` and `20 euro` are names.
    """
    matches = [*filter(None, map(_NUMBERED.fullmatch, lines))]
    names = {str(int(each["number"])): each["name"] for each in matches}
    counts = "0" in names or [*names] == [str(n + 1) for n in range(len(lines))]
    marked = all(each["mark"] for each in matches)
    is_unit = len(lines) > 1 == len({*names.values()})
    return names if len(names) == len(lines) and (marked or counts) and not is_unit else {}


def read_yaml(file: Path) -> dict[str, Any]:
    """Every value is text, so that the classes `no` and `010` keep their names."""
    data = _parsed(file, "YAML", lambda text: yaml.load(text, yaml.BaseLoader))
    return data if isinstance(data, dict) else {}


def _parsed(file: Path, kind: str, parse: Callable[[str], Any]) -> Any:
    text = read_text(file, _LARGEST_FILE)
    try:
        return parse(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise OnnxpostError(f"correct {file}, which is not valid {kind}: {error}") from None


def name_key(name: str) -> str:
    """What names are compared by. It is the same for Dining_Table and dining table."""
    key = re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", unicodedata.normalize("NFKC", name).strip())
    return SYNONYMS.get(key.casefold(), key.casefold())


def labels_of(name: object, names: Mapping[int, str]) -> list[Any]:
    """The classes that have this name. A number stands for itself, unless it can only be a name."""
    if not isinstance(name, str):
        return [name]
    exact = [label for label, own in names.items() if own == name.strip()]
    if re.fullmatch(r"\s*-?\d{1,18}\s*", name):
        return exact if exact and int(name) > max(names) else [name]
    if not names:
        raise OnnxpostError(
            f"this model has no class names, so {name!r} cannot be found: give the class's number, "
            "or store the names with --names"
        )
    if found := exact or [k for k, own in names.items() if name_key(own) == name_key(name)]:
        return found
    spelled = {name_key(own): own for own in names.values()}
    nearest = get_close_matches(name_key(name), spelled, 1, 0.5)
    listed = f"The classes are {some(names.values(), 20)}"
    advice = f"Did you mean {spelled[nearest[0]]!r}?" if nearest else listed
    raise OnnxpostError(f"there is no class {name!r}. {advice}")
