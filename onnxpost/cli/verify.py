from pathlib import Path
from typing import Annotated

import typer

import onnxpost
from onnxpost.cli.flags import PROVIDER_OPTION, AsJson, ExpectFlag
from onnxpost.cli.output import say, say_json


def verify(
    original: Annotated[Path, typer.Argument(help="The detector as it was exported.")],
    spliced: Annotated[Path, typer.Argument(help="The model that attach wrote.")],
    images: Annotated[
        list[Path] | None, typer.Argument(help="Photos or folders, to try too.")
    ] = None,
    photos: Annotated[list[Path] | None, typer.Option("--images", hidden=True)] = None,
    expect: ExpectFlag = None,
    provider: Annotated[str | None, PROVIDER_OPTION] = None,
    as_json: AsJson = False,
) -> None:
    """Check a spliced model against the NumPy reference.

    With --provider, it also runs on that device, and is compared with the CPU.
    """
    images = [*(photos or ()), *(images or ())]
    report = onnxpost.verify(original, spliced, images, expect=expect, provider=provider)
    if as_json:
        say_json(report, ok=report.ok)
    else:
        say(report)
    raise typer.Exit(0 if report.ok else 1)
