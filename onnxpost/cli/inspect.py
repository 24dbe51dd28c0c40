import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxpost
from onnxpost.cli.describe import describe_head, option_fields
from onnxpost.cli.flags import EVIDENCE, READING, AsJson, with_flags
from onnxpost.cli.output import say, say_fields, say_json

_SaveHead = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Write the best reading as a head file.")
]


@with_flags(**READING, **EVIDENCE, save_head=_SaveHead)
def inspect(
    model: Annotated[Path, typer.Argument(help="A detector, bare or spliced.")],
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Show a detector's head, or a spliced model's recipe."""
    found = onnxpost.inspect(model, **flags)
    if as_json:
        say_json(found)
        return
    runtime = f"onnxruntime {found.oldest_onnxruntime} or later"
    if found.oldest_onnxruntime is None:
        runtime = "unknown: it has custom operators, or is newer than the onnxruntimes tried"
    say_fields([("Opset", found.opset), ("Runtime", runtime)])
    say_fields([("Inputs", found.inputs), ("Outputs", found.outputs)])
    say_fields([("Head", describe_head(found.head, found.num_classes))])
    if found.recipe is None:
        advice = found.question.splitlines() if found.question else found.command
        known = found.confirmation.fields() if found.confirmation else []
        say_fields([("Evidence", found.evidence), *known, ("Attach", advice)])
    else:
        stages = found.recipe.chain.summary() if found.recipe.chain else []
        say_fields([("Reads", ", ".join(found.reads)), *stages])
        say_fields(option_fields(found.recipe.options))
        say_fields([("Added", textwrap.wrap(", ".join(found.operators), 86))])
    if "save_head" in flags:
        say(f"Wrote {flags['save_head']}")
