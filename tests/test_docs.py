"""The examples in the README and in docs/ run as written, and their links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.examples import fill_folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: .*-->\n)?```(python|sh)\n((?s:.*?))```")
PLAIN_COMMANDS = r"(onnxpost [\w ./,=-]+(#.*)?\n)+"  # with nothing that a shell would act on
CONTINUATION = "\\\n"


def examples(page):
    return [
        (kind, code) for skip, kind, code in EXAMPLE.findall(page.read_text("utf-8")) if not skip
    ]


@pytest.mark.skipif(not shutil.which("bash"), reason="the examples are written for a POSIX shell")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path):
    fill_folder(tmp_path)
    # One interpreter runs the whole page, so that later examples see the names of earlier ones.
    # It also runs plain onnxpost commands, each of which would take a second to start.
    script = f"""
import json, re, shlex, subprocess
from onnxpost.cli import main
names = {{"__name__": "__main__"}}
for kind, code in json.loads({json.dumps(examples(page))!r}):
    if kind == "python":
        exec(code, names)
    elif re.fullmatch({PLAIN_COMMANDS!r}, code := code.replace({CONTINUATION!r}, "")):
        for line in code.splitlines():
            try:
                main(shlex.split(line, comments=True)[1:])
            except SystemExit as ended:
                assert not ended.code, line
    else:
        subprocess.run(["bash", "-ec", code], check=True)
"""
    path = os.pathsep.join([os.fspath(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def sections(page):
    """The names by which GitHub links to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text("utf-8"))
    for path, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not section or section in sections(target), f"{path}#{section}"
