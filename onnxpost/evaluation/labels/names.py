"""Files of class names: one a line, or the `names` of a YOLO data.yaml."""

from pathlib import Path
from typing import Any

from onnxpost.errors import OnnxpostError
from onnxpost.evaluation.extra import require

YAML_SUFFIXES = (".yaml", ".yml")


def read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise OnnxpostError(f"{file} is not UTF-8 text: save it as UTF-8") from None


def read_yaml(file: Path) -> dict[str, Any]:
    """Every value is text, so that the classes `no` and `010` keep their names."""
    yaml = require("yaml")
    try:
        data = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise OnnxpostError(f"correct {file}, which is not valid YAML: {error}") from None
    return data if isinstance(data, dict) else {}


def read_names(file: Path) -> dict[int, str]:
    """Names by class number. Empty for a YAML file that is about something else."""
    if file.suffix.lower() not in YAML_SUFFIXES:
        return dict(enumerate(filter(None, map(str.strip, read_text(file).splitlines()))))
    names = read_yaml(file).get("names", [])
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        number.isdecimal() and isinstance(name, str) for number, name in names.items()
    ):
        raise OnnxpostError(f"{file}: write `names` as a list, or as lines such as `0: person`")
    return dict(sorted((int(number), name.strip()) for number, name in names.items()))
