"""Heads and options as the commands print them."""

from collections.abc import Mapping
from typing import Any

from onnxpost.spec.options import OPPOSITES, TUNABLE_INPUTS, Options, flag_of, spelled_value
from onnxpost.spec.schema import given
from onnxpost.utils.text import counted

_OF_THE_INPUT = ("pixels", "yuv", "frame", "pitch", "rotate", "size", "stride", "batch", "tile")


def describe_head(name: str, classes: int | None) -> str:
    return f"{name}, {counted(classes, 'class') if classes else 'an unknown number of classes'}"


def describe_options(options: Options) -> str:
    """The suppression in a line, such as "hard, score 0.25, iou 0.7, ..."."""
    words = [options.nms, *(f"{name} {value:g}" for name, value in options.thresholds.items())]
    words.append(f"max-det {options.max_det}")
    words.append("multi-label" if options.multi_label else "best-class")
    words.append("agnostic" if options.agnostic else "per-class")
    for name in ("classes", "class_score", "min_size"):
        if value := getattr(options, name):
            words.append(f"{flag_of(name)[2:]} {spelled_value(value)}")
    if options.top_k:
        words.append(f"top-k {options.top_k} per {options.top_k_per}")
    switches = [name for name, value in options if value is True and name not in OPPOSITES]
    return ", ".join(words + [name.replace("_", "-") for name in switches])


def option_fields(options: Options) -> list[tuple[str, object]]:
    """What a command prints of the options, for `say_fields`."""
    mean, std, fill = map(spelled_value, (options.mean, options.std, options.fill))
    fit = options.fit if options.fit == "stretch" else f"{options.fit}, fill {fill}"
    fit += "" if options.interpolation == "bilinear" else f", interpolation {options.interpolation}"
    fit += ", rounding down" * (options.rounding == "down")
    image = f"fit {fit}, channels {options.channels}, mean {mean}, std {std}"
    frames = {name: getattr(options, name) or None for name in _OF_THE_INPUT}
    frames["pixels"] = options.pixels if options.preprocess else None
    frames["yuv"] = options.yuv if options.camera.is_yuv else None
    frames["overlap"] = options.overlap if options.tile else None
    inputs = ", ".join(f"{name} {spelled_value(each)}" for name, each in given(frames).items())
    return [("NMS", describe_options(options)), ("Image", image), ("Input", inputs or [])]


def unused_field(choices: Mapping[str, Any], options: Options) -> tuple[str, object]:
    """Options that were given in vain. They are no error: scripts pass all of them."""
    idle = TUNABLE_INPUTS.keys() - options.thresholds
    reasons = dict.fromkeys(idle, f"--nms {options.nms} has none")
    if not options.tile:
        reasons["overlap"] = "it needs --tile"
    if not options.follows_frame:
        reasons["stride"] = "it needs --fit tight or native"
    if options.classes and (left_out := sorted(dict(options.class_score).keys() - options.classes)):
        reasons["class_score"] = f"--classes leaves out class {spelled_value(left_out)}"
    unused = [name for name in given(choices) if name in reasons]
    return "Unused", [f"{flag_of(name)}: {reasons[name]}" for name in unused]
