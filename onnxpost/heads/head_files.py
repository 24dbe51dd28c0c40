"""Heads as users give them: a name, a TOML file, or the same keys in Python."""

import os
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from onnxpost.errors import OnnxpostError
from onnxpost.heads.families import HEADS, RELATIVES, family
from onnxpost.spec.head import Head
from onnxpost.spec.schema import as_toml, check_version, given, read_toml
from onnxpost.utils.files import PathLike, files_among

HeadSource: TypeAlias = PathLike | Head | Mapping[str, Any]
FILE_VERSION = 1
_ANY_NAME = "one of " + ", ".join(sorted({*HEADS, *RELATIVES}))


class Wanted(NamedTuple):
    """A head that the user names or writes."""

    heads: list[Head]  # its forms, the usual one first
    any_axes: bool  # the order of the axes is left to the model
    built_in: bool  # so are the units, the anchors and the coding of keypoints
    defaults: Mapping[str, Any]  # those that the user wrote
    # For the model's own decoding, which is not put to any test: the options that came with it.
    stated: Mapping[str, Any] | None = None


def look_up(source: HeadSource) -> Wanted:
    """What a name, the path of a head file, a dict with a head file's keys or a `Head` means.

    >>> look_up({"extends": "yolox", "defaults": {"score": 0.5}}).heads[0].defaults["score"]
    0.5
    """
    if isinstance(source, Head):
        return Wanted([source], False, False, source.defaults)
    if isinstance(source, Mapping):
        keys, origin = {"name": "custom", **source}, "head"
    elif heads := family((origin := os.fspath(source)).strip().lower()):
        return Wanted(heads, True, True, {})
    elif Path(origin).suffix.lower() == ".toml" or files_among(origin):
        keys = {"name": Path(origin).stem[:100], **read_toml(Path(origin))}
    else:
        raise OnnxpostError(f"there is no head {origin!r}: use auto, a .toml file, or {_ANY_NAME}")
    heads = _from_keys(keys, origin)
    own = {key: heads[0].defaults[key] for key in keys.get("defaults", ())}
    return Wanted(heads, "tensors" not in keys, False, own)


def _from_keys(keys: dict[str, Any], source: str) -> list[Head]:
    check_version(keys.pop("version", FILE_VERSION), FILE_VERSION, source)
    if (name := keys.pop("extends", None)) is None:
        return [Head.parse(keys, source)]
    if not isinstance(name, str) or not (bases := family(name)):
        raise OnnxpostError(f"{source}: extends is {name!r} but should be {_ANY_NAME}")
    if "priors" in keys:
        bases = [base for base in bases if base.coded] or bases  # plain boxes would ignore them
    heads, errors = [], []
    for base in bases:
        try:
            heads.append(base.extended({"extends": base.name} | keys, source))
        except OnnxpostError as error:  # a key may suit only some of the forms
            errors.append(error)
    if not heads:
        raise errors[0]
    return heads


_COMMENTS = {
    "tensors": "each output of one level, or of all levels joined, and what its columns hold",
    "box": "xyxy, xywh, cxcywh, deltas, distances, yolov3, yolov5, keypoints or custom",
    "coding": "centre = prior's centre + centre(t) * unit; size = size(t) * prior's size",
    "y_first": "y comes before x, and height before width",
    "normalised": "boxes are fractions of the image",
    "weights": "deltas are divided by these",
    "bins": "logits for each distance",
    "num_classes": "with any background",
    "activation": "none, sigmoid or softmax: what is still to be applied to the scores",
    "background": "none, first or last",
    "keypoints": "how many, and the columns of each",
    "priors": "the boxes that predictions start from",
    "sizes": "for each stride, a [width, height] for each prior of a cell",
    "offset": "a centre lies at (cell + offset) * stride",
    "defaults": "any option of attach; flags override these",
    "mean": "subtracted from values from 0 to 255, which are then divided by std",
}


def head_file(head: Head, notes: Iterable[str] = (), active: bool = True) -> str:
    """The text of a head file that means `head`, under some `notes` as comments.

    Unless it is `active`, the keys are comments too.

    >>> print(head_file(HEADS["yolov10"]).splitlines()[1])
    name = "yolov10"
    """
    keys = head.model_dump(mode="json", exclude_defaults=True, exclude={"extends"})
    always = {"name": _printable(head.name), "box": head.box, "activation": head.activation}
    keys = {"version": FILE_VERSION} | keys | always
    tables = {name: keys.pop(name) for name in ("priors", "defaults") if name in keys}
    lines = [_line(f"{key} = {as_toml(value)}", key) for key, value in keys.items()]
    for name, table in tables.items():
        lines += ["", _line(f"[{name}]", name)]
        lines += [_line(f"{key} = {as_toml(value)}", key) for key, value in given(table).items()]
    comments = [f"# {line}\n" for note in notes for line in textwrap.wrap(_printable(note), 96)]
    return "".join(comments) + textwrap.indent("\n".join(lines) + "\n", "" if active else "# ")


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _line(text: str, key: str) -> str:
    first, *rest = text.split("\n")
    return "\n".join([f"{first}  # {_COMMENTS[key]}" if key in _COMMENTS else first, *rest])
