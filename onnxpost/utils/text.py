"""Names, counts and lists in messages and reports."""

import re
from collections.abc import Iterable, Iterator, Sequence

_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NAMES_WITH_BREAKS = set[str]()


def plain(text: object) -> str:
    """`text` on one line, with whatever a terminal would act on spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def notice_names(names: Iterable[str]) -> None:
    """Call this on the names of files as they come in, so that `message_lines` knows them."""
    parts = (part for name in names if "\n" in name for part in re.split(r"[/\\=.]", name))
    _NAMES_WITH_BREAKS.update(part for part in parts if "\n" in part)


def message_lines(message: str) -> Iterator[str]:
    """Its lines as `plain` text. A line break in the name of a file starts none."""
    for name in sorted(_NAMES_WITH_BREAKS, key=len, reverse=True):
        message = message.replace(name, plain(name))
    return map(plain, message.split("\n"))


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def some(items: Iterable[object], most: int = 3) -> str:
    """The first few: "a, b, c and 7 more"."""
    names = list(items)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(plain, names[:most])) + rest


def capped(lines: Sequence[str], most: int | None) -> Iterator[str]:
    yield from lines[:most]
    if most is not None and len(lines) > most:
        yield f"... and {len(lines) - most:,} more"
