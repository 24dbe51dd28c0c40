"""Snapshots: a model's canonical text in a file, and how a model differs from it."""

import re
from difflib import SequenceMatcher
from os.path import commonprefix
from pathlib import Path

from onnxpost.check.graphdiff.canonical import FORMAT_VERSION
from onnxpost.check.graphdiff.text import FIRST_WORDS, Line
from onnxpost.errors import OnnxpostError
from onnxpost.utils.files import make_folder, reading, replacing

_CONTEXT = 2


def read_snapshot(path: Path) -> tuple[list[str], int]:
    """Its lines, however git or an editor ends them, and its format. A missing file has none."""
    with reading(path):
        if not path.exists():
            return [], FORMAT_VERSION
        text = path.read_text("utf-8-sig", errors="replace")
    lines = [line.rstrip() for line in text.strip().split("\n")]
    if not (first := re.fullmatch(rf"{FIRST_WORDS} (\d{{1,9}})", lines[0])):
        raise OnnxpostError(
            f'{path} does not begin with "{FIRST_WORDS}", so it is no snapshot, or not UTF-8. '
            "Remove it, or choose another name"
        )
    if int(first[1]) > FORMAT_VERSION:
        raise OnnxpostError(
            f"{path} has format {first[1]}, and this onnxpost reads up to {FORMAT_VERSION}: "
            "upgrade onnxpost"
        )
    return lines, int(first[1])


def write_snapshot(path: Path, lines: list[Line]) -> None:
    make_folder(path.parent)
    with replacing(path) as stream:
        stream.write("".join(f"{line.text}\n" for line in lines).encode())


def line_changes(stored: list[str], lines: list[Line]) -> list[str]:
    """A unified diff, in which each new line also says what the model calls its node."""
    texts, shown = [line.text for line in lines], []
    # difflib is slow and inexact among many equal lines, so spare it what both begin and end with.
    first = max(len(commonprefix([stored, texts])) - _CONTEXT, 0)  # noqa: RUF071
    last = max(len(commonprefix([stored[first:][::-1], texts[first:][::-1]])) - _CONTEXT, 0)  # noqa: RUF071
    stored, lines = stored[first : len(stored) - last], lines[first : len(lines) - last]
    matcher = SequenceMatcher(None, stored, [line.text for line in lines])
    for group in matcher.get_grouped_opcodes(_CONTEXT):
        shown.append(f"@@ line {first + group[0][1] + 1}")
        for tag, start, stop, new_start, new_stop in group:
            shown += [f"{' ' if tag == 'equal' else '-'} {text}" for text in stored[start:stop]]
            if tag != "equal":
                shown += [f"+ {line.annotated()}" for line in lines[new_start:new_stop]]
    return shown
