"""Declaring flags, parsing them and listing them in the help; and those that commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import OPPOSITES, Options, flag_of
from onnxpost.spec.schema import given, split_list

_Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
_NAMES = "The model's class names in its own order: "
_NAMES += "a list, a text, YAML or JSON file, or coco80, coco91 or voc20."
_REPEATABLE = ("classes", "class_score")
_METAVARS = dict.fromkeys(["mean", "std"], "A,B,C") | {
    "classes": "A,B,...",
    "class_score": "A=SCORE,...",
    **dict.fromkeys(["size", "frame"], "H,W"),
    "rotate": "90|180|270",
    "fill": "GREY|A,B,C|mean",
    "batch": "N|any",
}
# The first four are what most users come for.
_GROUPS = {
    "Attach": ["output", "nms", *Options.with_role("threshold"), "preprocess", "names", "options"],
    "Match your own code": ["expect", "images", "labels"],
    "Run on your device": ["frame", "pixels", "top_k", *Options.with_role("device")],
    "Go faster": ["size", *Options.with_role("speed")],
    "Classes and sizes": Options.with_role("classes"),
    "More about frames": Options.with_role("frames"),
    "What the detector gives and takes": ["head", "outputs", *Options.with_role("scaling", "fit")],
    "More about suppression": Options.with_role("nms"),
    "The written model": Options.with_role("ports"),
    "Reporting": ["verify", "as_json", "help"],
}
_GROUP_OF = {name: title for title, names in reversed(_GROUPS.items()) for name in names}
_ORDER = {name: place for place, name in enumerate(dict.fromkeys(chain(*_GROUPS.values())))}


class GroupedCommand(TyperCommand):
    """Its help lists its flags by purpose, and its `--images` takes several paths."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Repeat `--images` before each of its paths, so that a shell's `*.jpg` works."""
        if not any(each.name == "images" and each.multiple for each in self.params):
            return super().parse_args(ctx, args)
        words: list[str] = []
        for word in args:
            is_path = not (word.startswith("-") or word.lower().endswith(".onnx"))
            words += ["--images", word] if is_path and words[-2:-1] == ["--images"] else [word]
        return super().parse_args(ctx, words)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Required": []}
        sections |= {title: [] for title in ("Options of this command", *_GROUPS)}
        for each in sorted(self.get_params(ctx), key=lambda each: _ORDER.get(each.name or "", -1)):
            title = _GROUP_OF.get(each.name or "", "Options of this command")
            if each.required or each.param_type_name == "argument":
                title = "Required" if each.param_type_name == "option" else "Arguments"
            if record := each.get_help_record(ctx):
                sections[title].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def output_flag(meaning: str, names: tuple[str, ...] = ("-o", "--output")) -> Any:
    def file_name(text: str | Path) -> Path:
        if str(text).endswith(("/", os.sep)):  # which a Path would drop
            raise OnnxpostError(f"cannot write {text}: that names a folder. Give a file name")
        return Path(text)

    return typer.Option(*names, metavar="FILE", parser=file_name, help=meaning)


def flag(kind: Any, metavar: str, meaning: str) -> Any:
    """One with a value, for `with_flags`."""
    return Annotated[kind, typer.Option(metavar=metavar, help=meaning)]


def switch(name: str, meaning: str) -> Any:
    return Annotated[bool, typer.Option(name, help=meaning)]


def option_flag(name: str, hidden: bool = False) -> Any:
    """Values stay text here: `Options` validates them, with the same messages as in Python."""
    field, spelled = Options.model_fields[name], flag_of(name)
    if field.annotation is bool:
        spelled += f"/{OPPOSITES[name]}" if name in OPPOSITES else ""
        return Annotated[bool, typer.Option(spelled, help=field.description, hidden=hidden)]
    metavar = _METAVARS.get(name, "NUMBER")
    if get_origin(field.annotation) is Literal:
        metavar = "|".join(get_args(field.annotation))
    option = typer.Option(spelled, metavar=metavar, help=field.description, hidden=hidden)
    return Annotated[list[str] if name in _REPEATABLE else str, option]


def _parsed(name: str, value: Any) -> Any:
    """A flag's value as its keyword takes it."""
    if name not in _REPEATABLE:
        return split_list(value) if name == "outputs" else value
    items = [item for text in value for item in split_list(text)]
    if name == "classes":
        return items
    pairs = [item.rpartition("=") for item in items or [""]]
    scores = {label.strip(): score.strip() for label, _, score in pairs}
    if "" in scores or len(scores) < len(pairs):
        fix = "name each class once, as in person=0.5,car=0.3"
        raise OnnxpostError(f"--class-score is {','.join(value)!r}: {fix}")
    return scores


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
            command(**typed, **{name: _parsed(name, value) for name, value in chosen.items()})

        parsing.__signature__ = signature.replace(parameters=listed)  # type: ignore[attr-defined]
        parsing.__annotations__ = {parameter.name: parameter.annotation for parameter in listed}
        return parsing

    return decorate


OPTIONS = {name: option_flag(name) for name in Options.model_fields}
# What the detector gives, and what shows that.
READING = {
    "head": flag(str, "auto|NAME|FILE.toml", "What the outputs mean."),
    "outputs": flag(str, "A,B,...", "The tensors to read, in the head's order; inner too."),
    "names": flag(str, "A,B,...|FILE|coco80", _NAMES),
}
EVIDENCE = {
    "images": flag(list[Path], "PATH...", "Photos or folders, on which to test the head."),
    "expect": flag(Path, "FILE", "What your own code detects in the photos, to reproduce it."),
    "labels": flag(Path, "PATH", "Labels as `eval` reads them, to choose what detects best."),
}
NETWORKS = flag(list[Path], "FILE", "The network of each model that is from split, in their order.")
PROVIDER = typer.Option(
    metavar="NAME[:KEY=VALUE,...]",
    help="An execution provider of onnxruntime, as cuda or qnn, and any options for it.",
)
