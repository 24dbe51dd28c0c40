"""The `graph_snapshot` fixture. pytest loads this in every run, so it imports nothing heavy."""

import hashlib
import re
from collections.abc import Callable
from itertools import chain, count
from pathlib import Path
from typing import Any

import pytest

_FLAG = "--update-graph-snapshots"
_LONGEST_NAME = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("onnxpost").addoption(
        _FLAG, action="store_true", help="Write the snapshots that graph_snapshot compares with."
    )


@pytest.fixture
def graph_snapshot(request: pytest.FixtureRequest) -> Callable[..., None]:
    """`graph_snapshot(model, name=None, ...)` is `assert_matches_snapshot`, with its options.

    The text is kept in snapshots/MODULE/ beside the test, under `name` or the test's own.
    """
    from onnxpost.testing import assert_matches_snapshot

    folder = request.path.parent / "snapshots" / request.path.stem
    own_name = request.node.nodeid.partition("::")[2]
    unnamed = chain([own_name], (f"{own_name}.{number}" for number in count(2)))

    def check(model: Any, name: str | None = None, **options: Any) -> None:
        __tracebackhide__ = True
        path = folder / _file_name(next(unnamed) if name is None else name)
        try:
            assert_matches_snapshot(model, path, update=request.config.getoption(_FLAG), **options)
        except AssertionError as error:
            advice = f"\nIf that is meant, run pytest with {_FLAG}" * (str(path) in str(error))
            raise AssertionError(f"{error}{advice}") from None

    return check


def _file_name(name: str) -> Path:
    """One that every system takes, and that no other name shares."""
    safe = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    if safe != name:
        safe += f"-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
    return Path(f"{safe}.txt")
