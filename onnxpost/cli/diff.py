import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxpost
from onnxpost.cli.flags import AsJson, IgnoreFlag
from onnxpost.cli.output import say, say_json
from onnxpost.errors import OnnxpostError
from onnxpost.spec.schema import given
from onnxpost.utils.text import plain

if TYPE_CHECKING:
    from onnxpost.check.graphdiff.detections import DetectionDifference
    from onnxpost.check.graphdiff.report import Difference

_COLOURS = {"+": "green", "-": "red", "~": "yellow"}


def _tolerance(meaning: str) -> Any:
    return typer.Option(metavar="NUMBER", help=meaning)


def diff(
    a: Annotated[Path, typer.Argument(help="The older model.")],
    b: Annotated[Path, typer.Argument(help="The newer model.")],
    images: Annotated[
        list[Path] | None, typer.Argument(help="Photos or folders, for --run.")
    ] = None,
    run: Annotated[bool, typer.Option("--run", help="Compare detections, not graphs.")] = False,
    atol: Annotated[float | None, _tolerance("Floats this close are equal.")] = None,
    rtol: Annotated[float | None, _tolerance("So are those within this fraction.")] = None,
    ignore: IgnoreFlag = None,
    pixels: Annotated[
        float | None, _tolerance("With --run: a box may move this far (0.1).")
    ] = None,
    score: Annotated[float | None, _tolerance("With --run: a score may, too (0.001).")] = None,
    every: Annotated[bool, typer.Option("--all", help="List every change and weight.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what differs between two models, whatever their inner names and node order.

    The exit status is 0 if they are equal and 1 if they differ.
    """
    of_graphs = given({"atol": atol, "rtol": rtol, "ignore": ignore or None})
    of_runs = given({"pixels": pixels, "score": score})
    if run and of_graphs:
        raise OnnxpostError(
            f"--{min(of_graphs)} is for graphs: with --run, use --pixels or --score"
        )
    if not run and (images or of_runs):
        raise OnnxpostError("images, --pixels and --score are for comparing detections: add --run")
    found: Difference | DetectionDifference
    if run:
        found = onnxpost.diff_runs(a, b, images or (), progress=True, **of_runs)
        summary = found.counts
    else:
        found, summary = onnxpost.diff(a, b, **of_graphs), {}
    if as_json:
        say_json(found, equal=found.equal, **summary)
    else:
        _say_in_colour(found.lines(None) if every else found.lines())
    raise typer.Exit(0 if found.equal else 1)


def _say_in_colour(lines: Iterable[str]) -> None:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for index, line in enumerate(lines):
        text = plain(line)
        if coloured:
            typer.secho(text, fg=_COLOURS.get(text[0]), bold=index == 0 or None)
        else:
            say(text)
