"""The commands that show graphs: `diff` and `dump`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxpost
from onnxpost.cli.flags import NETWORKS, AsJson, flag, switch, with_flags
from onnxpost.cli.output import say_json
from onnxpost.errors import OnnxpostError
from onnxpost.utils.text import plain

_COLOURS = {"+": "green", "-": "red", "~": "yellow"}
_FOR_GRAPHS = {
    "atol": flag(float, "NUMBER", "Floats this close are equal."),
    "rtol": flag(float, "NUMBER", "So are those within this fraction."),
    "ignore": flag(list[str], "FIELD", "Leave out weights, or a field such as metadata.date."),
}


@with_flags(
    **_FOR_GRAPHS,
    pixels=flag(float, "NUMBER", "With --run: a box may move this far (0.1)."),
    score=flag(float, "NUMBER", "With --run: a score may, too (0.001)."),
    network=NETWORKS,
)
def diff(
    a: Annotated[Path, typer.Argument(help="The older model.")],
    b: Annotated[Path, typer.Argument(help="The newer model.")],
    images: Annotated[list[Path] | None, typer.Argument(help="Photos, for --run.")] = None,
    run: Annotated[bool, typer.Option("--run", help="Compare detections, not graphs.")] = False,
    every: Annotated[bool, typer.Option("--all", help="List every change and weight.")] = False,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Show what differs between two models, whatever their inner names and node order.

    The exit status is 0 if they are equal and 1 if they differ.
    """
    if run and (wrong := keywords.keys() & _FOR_GRAPHS):
        raise OnnxpostError(f"--{min(wrong)} is for graphs: with --run, use --pixels or --score")
    if not run and (images or keywords.keys() - _FOR_GRAPHS):
        raise OnnxpostError("images, --pixels, --score and --network are for detections: add --run")
    runs = onnxpost.diff_runs(a, b, images or (), progress=True, **keywords) if run else None
    found = onnxpost.diff(a, b, **keywords) if runs is None else runs
    if as_json:
        say_json(found, equal=found.equal, **{} if runs is None else runs.counts)
    else:
        coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        for index, line in enumerate(map(plain, found.lines(None) if every else found.lines())):
            styled = typer.style(line, _COLOURS.get(line[0]), bold=index == 0 or None)
            print(styled if coloured else line)
    raise typer.Exit(0 if found.equal else 1)


@with_flags(
    post_processing=switch("--post-processing", "Leave the detector out."),
    names=switch("--names", "Add node names as comments."),
    skip_external=switch("--skip-external", "Read no external data file."),
    ignore=_FOR_GRAPHS["ignore"],
)
def dump(model: Annotated[Path, typer.Argument(help="Any ONNX model.")], **keywords: Any) -> None:
    """Print a model as canonical text, for review or for git's textconv."""
    sys.stdout.write(onnxpost.dump(model, **keywords))  # printable ASCII, whatever the model holds
