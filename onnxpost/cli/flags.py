"""Flags that commands share, and those that are generated from `Options`."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer

from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import TUNABLE_INPUTS, Options
from onnxpost.spec.schema import given
from onnxpost.utils.text import counted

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
IgnoreFlag = Annotated[
    list[str] | None,
    typer.Option(metavar="FIELD", help="Leave out a field, as metadata.date or 'producer_*'."),
]

_OPPOSITES = {"multi_label": "--best-class", "agnostic": "--per-class"}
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


def as_flags(choices: Mapping[str, Any]) -> list[str]:
    """The words that make these choices on the command line."""
    words = []
    for name, value in given(choices).items():
        if value is True:
            words.append(_spelled(name))
        elif value is not False:
            words += [_spelled(name), _spelled_value(value)]
        elif name in _OPPOSITES:
            words.append(_OPPOSITES[name])
    return words


def describe_head(name: str, classes: int | None) -> str:
    return f"{name}, {counted(classes, 'class') if classes else 'an unknown number of classes'}"


def describe_options(options: Options) -> str:
    """The suppression in a line, such as "hard, score 0.25, iou 0.7, ..."."""
    words = [options.nms, *(f"{name} {value:g}" for name, value in options.thresholds.items())]
    words.append(f"max-det {options.max_det}")
    words.append("multi-label" if options.multi_label else "best-class")
    words.append("agnostic" if options.agnostic else "per-class")
    if options.classes:
        words.append(f"classes {_spelled_value(options.classes)}")
    if options.class_score:
        words.append(f"class-score {_spelled_value(options.class_score)}")
    if options.min_size:
        words.append(f"min-size {options.min_size:g}")
    if options.top_k:
        words.append(f"top-k {options.top_k} per {options.top_k_per}")
    switches = [name for name, value in options if value is True and name not in _OPPOSITES]
    return ", ".join(words + [name.replace("_", "-") for name in switches])


def option_fields(options: Options) -> list[tuple[str, object]]:
    """What a command prints of the options, for `say_fields`."""
    mean, std, fill = map(_spelled_value, (options.mean, options.std, options.fill))
    fit = options.fit if options.fit == "stretch" else f"{options.fit}, fill {fill}"
    image = f"fit {fit}, channels {options.channels}, mean {mean}, std {std}"
    frames = {
        "pixels": options.pixels if options.preprocess else None,
        "size": options.size,
        "stride": options.stride,
        "batch": options.batch,
        "tile": options.tile,
        "overlap": options.overlap if options.tile else None,
    }
    inputs = ", ".join(f"{name} {_spelled_value(each)}" for name, each in given(frames).items())
    return [("NMS", describe_options(options)), ("Image", image), ("Input", inputs or [])]


def unused_field(choices: Mapping[str, Any], options: Options) -> tuple[str, object]:
    """Options that were given in vain. They are no error: scripts pass all of them."""
    idle = TUNABLE_INPUTS.keys() - options.thresholds
    reasons = dict.fromkeys(idle, f"--nms {options.nms} has none")
    if not options.tile:
        reasons["overlap"] = "it needs --tile"
    if options.fit != "tight":
        reasons["stride"] = "it needs --fit tight"
    if options.classes and (left_out := sorted(dict(options.class_score).keys() - options.classes)):
        reasons["class_score"] = f"--classes leaves out class {_spelled_value(left_out)}"
    unused = [name for name in given(choices) if name in reasons]
    return "Unused", [f"{_spelled(name)}: {reasons[name]}" for name in unused]


def _flag(name: str) -> Any:
    """Values stay text here: `Options` validates them, with the same messages as in Python."""
    field = Options.model_fields[name]
    flag = _spelled(name)
    if field.annotation is bool:
        flag += f"/{_OPPOSITES[name]}" if name in _OPPOSITES else ""
        return Annotated[bool | None, typer.Option(flag, help=field.description)]
    metavar = _METAVARS.get(name, "NUMBER")
    if get_origin(field.annotation) is Literal:
        metavar = "|".join(get_args(field.annotation))
    callback = _split_pairs if name == "class_score" else split_list if name in _LISTS else None
    option = typer.Option(flag, metavar=metavar, help=field.description, callback=callback)
    return Annotated[str | None, option]


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _spelled_value(value: Any, separator: str = ",") -> str:
    """A number, a list such as `1,2`, or pairs such as `0=0.5,2=0.3`."""
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return separator.join(_spelled_value(each, "=") for each in value)
    return f"{value:.10g}" if isinstance(value, float) else str(value)
