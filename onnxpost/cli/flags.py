"""Flags that commands share, and those that are generated from `Options`."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer

from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import Options

Command = TypeVar("Command", bound=Callable[..., None])


def _file_name(text: str | Path) -> Path:
    if str(text).endswith(("/", os.sep)):  # which a Path would drop
        raise OnnxpostError(f"cannot write {text}: that names a folder. Give a file name")
    return Path(text)


def output_flag(meaning: str) -> Any:
    return typer.Option("-o", "--output", metavar="FILE", parser=_file_name, help=meaning)


AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
HeadFlag = Annotated[
    str, typer.Option(metavar="auto|NAME|FILE.toml", help="What the outputs mean.")
]
OutputsFlag = Annotated[
    str | None,
    typer.Option(metavar="A,B,...", help="The tensors to read, in the head's order; inner too."),
]
NamesFlag = Annotated[
    str | None,
    typer.Option(
        metavar="A,B,...|FILE|coco80",
        help="The model's class names in its own order: a list, a text or YAML file, or coco80, "
        "coco91 or voc20.",
    ),
]
PhotosFlag = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH...", help="Unlabelled photos or folders, to confirm the head."),
]
VerifyFlag = Annotated[bool, typer.Option(help="Prove the result before writing it.")]
IgnoreFlag = Annotated[
    list[str] | None,
    typer.Option(metavar="FIELD", help="Leave out a field, as metadata.date or 'producer_*'."),
]

OPPOSITES = {"multi_label": "--best-class", "agnostic": "--per-class"}
_LISTS = ("classes", "size", "fill", "mean", "std")
_METAVARS = dict.fromkeys(["mean", "std"], "A,B,C") | {
    "classes": "A,B,...",
    "class_score": "A=SCORE,...",
    "size": "H,W",
    "fill": "GREY|A,B,C|mean",
    "batch": "N|any",
}


def split_list(text: str | None) -> list[str] | None:
    """`a, b` or `[a, b]` as its items."""
    if text is None:
        return None
    return [item.strip() for item in text.strip("[]() ").split(",") if item.strip()]


def _split_pairs(text: str | None) -> dict[str, str] | None:
    """`a=1, b=2` as a dict."""
    if text is None:
        return None
    pairs = [item.rpartition("=") for item in split_list(text) or [""]]
    scores = {name.strip(): value.strip() for name, _, value in pairs}
    if "" in scores or len(scores) < len(pairs):
        raise OnnxpostError(
            f"--class-score is {text!r}: name each class once, as in person=0.5,car=0.3"
        )
    return scores


def with_options(command: Command) -> Command:
    """Give a command that takes **options a flag for each field of `Options`."""
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_flag(name)
        )
        for name in Options.model_fields
    ]
    command.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return command


def _flag(name: str) -> Any:
    """Values stay text here: `Options` validates them, with the same messages as in Python."""
    field = Options.model_fields[name]
    flag = flag_of(name)
    if field.annotation is bool:
        flag += f"/{OPPOSITES[name]}" if name in OPPOSITES else ""
        return Annotated[bool | None, typer.Option(flag, help=field.description)]
    metavar = _METAVARS.get(name, "NUMBER")
    if get_origin(field.annotation) is Literal:
        metavar = "|".join(get_args(field.annotation))
    callback = _split_pairs if name == "class_score" else split_list if name in _LISTS else None
    option = typer.Option(flag, metavar=metavar, help=field.description, callback=callback)
    return Annotated[str | None, option]


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
