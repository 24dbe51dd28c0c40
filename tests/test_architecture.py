"""Imports run one way, and the reference stays independent of the graphs."""

import ast
import re
from pathlib import Path

import pytest

import onnxpost

PACKAGE = Path(onnxpost.__file__).parent
# A module imports from its own part and from earlier rows only.
LAYERS = [
    {"errors", "scenes"},
    {"utils"},
    {"spec"},
    {"model"},
    {"graphs", "reference"},
    {"axes"},
    {"heads", "restoring", "resizing"},
    {"splicing"},
    {"fusing", "quantising", "two_stage", "inference"},
    {"verification", "drawing"},
    {"evaluation", "graphdiff"},
    {"workflows"},
    {"testing"},
    {"cli", "pytest_plugin", "__init__"},
    {"__main__"},
]
LAYER_OF = {part: index for index, parts in enumerate(LAYERS) for part in parts}
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def part_of(path):
    """The part that holds a module, given as the names on its path below the package."""
    names = [name.removesuffix(".py") for name in path]
    return [*names[names[:1] in (["rewrite"], ["check"]) :], "__init__"][0]


def imports(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_run_one_way():
    upward = []
    for module in MODULES:
        own = part_of(module.parts)
        for name in imports(module):
            if name[0] == "onnxpost" and (part := part_of(name[1:])) != own:
                allowed = LAYER_OF[part] < LAYER_OF[own] or (own, part) == ("cli", "__init__")
                upward += [] if allowed else [f"{module}: {'.'.join(name)}"]
    assert upward == []


def test_onnxruntime_is_imported_only_where_its_telemetry_is_switched_off():
    users = {m.as_posix() for m in MODULES for name in imports(m) if name[0] == "onnxruntime"}
    assert users == {"model/runtime.py"}


@pytest.mark.parametrize("name", onnxpost.__all__)
def test_every_public_name_loads_and_is_documented(name):
    assert getattr(onnxpost, name).__doc__
    page = (PACKAGE.parent / "docs" / "api.md").read_text("utf-8")
    entries = [row.split("|")[1] for row in page.splitlines() if row.startswith("|")]
    assert name in re.findall(r"`(\w+)[(`]", " ".join(entries))


def test_what_runs_a_model_shares_no_code_with_what_checks_it():
    users = {part_of(m.parts) for m in MODULES for name in imports(m) if name[1:2] == ["reference"]}
    assert not users & {"inference", "graphs", "splicing", "fusing", "two_stage"}
