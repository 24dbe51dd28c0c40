import sys
from pathlib import Path
from typing import Annotated

import typer

import onnxpost
from onnxpost.cli.flags import IgnoreFlag


def dump(
    model: Annotated[Path, typer.Argument(help="Any ONNX model.")],
    post_processing: Annotated[
        bool, typer.Option("--post-processing", help="Leave the detector out.")
    ] = False,
    names: Annotated[bool, typer.Option("--names", help="Add node names as comments.")] = False,
    skip_external: Annotated[
        bool, typer.Option("--skip-external", help="Read no external data file.")
    ] = False,
    ignore: IgnoreFlag = None,
) -> None:
    """Print a model as canonical text, for review or for git's textconv."""
    text = onnxpost.dump(
        model,
        post_processing=post_processing,
        names=names,
        skip_external=skip_external,
        ignore=ignore or (),
    )
    sys.stdout.write(text)  # printable ASCII, whatever the model holds
