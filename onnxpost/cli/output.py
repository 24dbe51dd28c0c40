"""Printing. Text from a model or a file name stays text: no markup, no control characters."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_jsonable_python

from onnxpost.utils.text import message_lines, plain


def say(text: object) -> None:
    """A string is one line, whatever the names in it hold. A report may have several."""
    print(*map(plain, [text] if isinstance(text, str) else str(text).split("\n")), sep="\n")


def complain(text: str) -> None:
    print(*message_lines(f"onnxpost: {text}"), sep="\n", file=sys.stderr)


def say_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Names and values in two columns. A list takes a line for each item."""
    for name, value in fields:
        for index, item in enumerate(value if isinstance(value, list | tuple) else [value]):
            say(f"{'' if index else name:<12}{item}")


def say_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    """Names on the left and figures on the right."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *figures in cells:
        line = "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        say(indent + line.rstrip())


def say_json(result: Any, **more: Any) -> None:
    """A dataclass, a schema or plain data as JSON, with `more` keys before its own."""
    data = to_jsonable_python(result, inf_nan_mode="null")
    print(json.dumps(more | data if more else data, indent=2))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else plain(value).replace("\t", " ")
