"""A progress bar for long jobs."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def tracked(items: Sequence[T], label: str, enabled: bool = True) -> Iterable[T]:
    """`items`, with a bar on standard error while they are gone through, if that is a terminal."""
    if not (enabled and len(items) > 1 and sys.stderr.isatty()):
        return items
    from rich.console import Console  # slow to load, and seldom needed
    from rich.progress import track

    return track(items, label, console=Console(stderr=True), transient=True)
