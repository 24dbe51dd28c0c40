import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxpost
from onnxpost.cli.flags import IgnoreFlag, switch, with_flags


@with_flags(
    post_processing=switch("--post-processing", "Leave the detector out."),
    names=switch("--names", "Add node names as comments."),
    skip_external=switch("--skip-external", "Read no external data file."),
    ignore=IgnoreFlag,
)
def dump(model: Annotated[Path, typer.Argument(help="Any ONNX model.")], **keywords: Any) -> None:
    """Print a model as canonical text, for review or for git's textconv."""
    sys.stdout.write(onnxpost.dump(model, **keywords))  # printable ASCII, whatever the model holds
