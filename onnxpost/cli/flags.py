"""Flags that commands share, and those that are generated from `Options`."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import OPPOSITES, Options, flag_of
from onnxpost.spec.schema import given
from onnxpost.spec.schema import split_list as split_list

_Command = Callable[..., None]


def _file_name(text: str | Path) -> Path:
    if str(text).endswith(("/", os.sep)):  # which a Path would drop
        raise OnnxpostError(f"cannot write {text}: that names a folder. Give a file name")
    return Path(text)


def output_flag(meaning: str, names: tuple[str, ...] = ("-o", "--output")) -> Any:
    return typer.Option(*names, metavar="FILE", parser=_file_name, help=meaning)


def flag(kind: Any, metavar: str, meaning: str) -> Any:
    """One with a value, for `with_flags`."""
    return Annotated[kind, typer.Option(metavar=metavar, help=meaning)]


def switch(name: str, meaning: str) -> Any:
    return Annotated[bool, typer.Option(name, help=meaning)]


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
        help="The model's class names in its own order: a list, a text, YAML or JSON file, or "
        "coco80, coco91 or voc20.",
    ),
]
PhotosFlag = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH...", help="Photos or folders, on which to test the head."),
]
ExpectFlag = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="What your own code detects in the photos, to reproduce it."),
]
LabelsFlag = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="Labels as `eval` reads them, to choose what detects best."),
]
OptionsFlag = Annotated[
    Path | None,
    typer.Option(
        "--options",
        metavar="FILE.toml|MODEL.onnx",
        help="Take options from a file, or from a model that onnxpost wrote. Flags override them.",
    ),
]
PROVIDER_OPTION = typer.Option(
    metavar="NAME[:KEY=VALUE,...]",
    help="An execution provider of onnxruntime, as cuda or qnn, and any options for it.",
)
VerifyFlag = Annotated[bool, typer.Option(help="Prove the result before writing it (the default).")]
IgnoreFlag = Annotated[
    list[str] | None,
    typer.Option(metavar="FIELD", help="Leave out weights, or a field such as metadata.date."),
]

_METAVARS = dict.fromkeys(["mean", "std"], "A,B,C") | {
    "classes": "A,B,...",
    "class_score": "A=SCORE,...",
    "size": "H,W",
    "frame": "H,W",
    "rotate": "90|180|270",
    "fill": "GREY|A,B,C|mean",
    "batch": "N|any",
}


def _joined_list(texts: list[str] | None) -> list[str] | None:
    """The items of a flag that may be given several times."""
    return split_list(",".join(text.strip("[]() ") for text in texts)) if texts else None


def _joined_pairs(texts: list[str] | None) -> dict[str, str] | None:
    """Likewise, for items such as `a=1`."""
    if not texts:
        return None
    pairs = [item.rpartition("=") for item in _joined_list(texts) or [""]]
    scores = {name.strip(): value.strip() for name, _, value in pairs}
    if "" in scores or len(scores) < len(pairs):
        raise OnnxpostError(
            f"--class-score is {','.join(texts)!r}: name each class once, as in person=0.5,car=0.3"
        )
    return scores


_REPEATABLE = {"classes": _joined_list, "class_score": _joined_pairs}
_PARSERS: dict[str, Callable[[Any], Any]] = {**_REPEATABLE, "outputs": split_list}


def with_flags(**flags: Any) -> Callable[[_Command], _Command]:
    """Give a command these flags, which it takes as **keywords and can pass on as they are.

    A flag is an annotation as Typer reads it. One that the user leaves out is not passed.
    """

    def decorate(command: _Command) -> _Command:
        signature, kind = inspect.signature(command), inspect.Parameter.KEYWORD_ONLY
        listed = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        listed += [inspect.Parameter(k, kind, default=None, annotation=v) for k, v in flags.items()]

        @functools.wraps(command)
        def parsing(**typed: Any) -> None:
            chosen = given({name: typed.pop(name) for name in flags})
            command(
                **typed, **{k: _PARSERS[k](v) if k in _PARSERS else v for k, v in chosen.items()}
            )

        parsing.__signature__ = signature.replace(parameters=listed)  # type: ignore[attr-defined]
        parsing.__annotations__ = {parameter.name: parameter.annotation for parameter in listed}
        return parsing

    return decorate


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
    option = typer.Option(flag, metavar=metavar, help=field.description)
    return Annotated[list[str] | None if name in _REPEATABLE else str | None, option]


OPTIONS = {name: _flag(name) for name in Options.model_fields}
with_options = with_flags(**OPTIONS)
# What the detector gives, what shows that, and the further flags of a command that builds on it.
READING = {"head": HeadFlag, "outputs": OutputsFlag, "names": NamesFlag}
EVIDENCE = {"images": PhotosFlag, "expect": ExpectFlag, "labels": LabelsFlag}
BUILDING = {**READING, **EVIDENCE, "options": OptionsFlag, "verify": VerifyFlag, **OPTIONS}
