import textwrap
from pathlib import Path
from typing import Annotated

import typer

import onnxpost
from onnxpost.cli.describe import describe_head, option_fields
from onnxpost.cli.flags import (
    AsJson,
    ExpectFlag,
    HeadFlag,
    LabelsFlag,
    NamesFlag,
    OutputsFlag,
    PhotosFlag,
    split_list,
)
from onnxpost.cli.output import say, say_fields, say_json


def inspect(
    model: Annotated[Path, typer.Argument(help="A detector, bare or spliced.")],
    head: HeadFlag = "auto",
    outputs: OutputsFlag = None,
    names: NamesFlag = None,
    images: PhotosFlag = None,
    expect: ExpectFlag = None,
    labels: LabelsFlag = None,
    save_head: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Write the best reading as a head file."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a detector's head, or a spliced model's recipe."""
    found = onnxpost.inspect(
        model,
        head=head,
        outputs=split_list(outputs),
        names=names,
        images=images,
        expect=expect,
        labels=labels,
        save_head=save_head,
    )
    if as_json:
        say_json(found)
        return
    say_fields(
        [
            ("Opset", found.opset),
            ("Runtime", _runtime(found.oldest_onnxruntime)),
            ("Inputs", found.inputs),
            ("Outputs", found.outputs),
            ("Head", describe_head(found.head, found.num_classes)),
        ]
    )
    if found.recipe is None:
        advice = found.question.splitlines() if found.question else found.command
        known = found.confirmation.fields() if found.confirmation else []
        say_fields([("Evidence", found.evidence), *known, ("Attach", advice)])
    else:
        reads = ", ".join(found.recipe.outputs)
        stages = found.recipe.chain.summary() if found.recipe.chain else []
        say_fields([("Reads", reads), *stages, *option_fields(found.recipe.options)])
        say_fields([("Added", textwrap.wrap(", ".join(found.operators), 86))])
    if save_head:
        say(f"Wrote {save_head}")


def _runtime(oldest: str | None) -> str:
    if oldest is None:
        return "unknown: it has custom operators, or is newer than the onnxruntimes tried"
    return f"onnxruntime {oldest} or later"
