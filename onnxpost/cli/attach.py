from pathlib import Path
from typing import Annotated, Any

import typer

from onnxpost.cli.flags import (
    AsJson,
    HeadFlag,
    OutputsFlag,
    option_fields,
    output_flag,
    split_list,
    unused_field,
    with_options,
)
from onnxpost.cli.output import say, say_fields, say_json


@with_options
def attach(
    model: Annotated[Path, typer.Argument(help="The exported detector.")],
    output: Annotated[Path, output_flag("The model to write.")],
    head: HeadFlag = "auto",
    outputs: OutputsFlag = None,
    verify: Annotated[bool, typer.Option(help="Prove the result before writing it.")] = True,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Splice decoding and suppression onto a detector.

    Options that you leave out are the head family's own.
    """
    from onnxpost.workflows.attach import attach_and_report

    result = attach_and_report(
        model, output, head=head, outputs=split_list(outputs), verify=verify, **options
    )
    recipe, fusion = result.recipe, result.fusion
    timing = result.time() if fusion and verify else None
    if as_json:
        report = {"output": output, "recipe": recipe, "verification": result.verification}
        say_json(report | ({"fusion": fusion, "timing": timing} if fusion else {}))
        return
    say_fields(
        [
            ("Head", f"{recipe.head.name}, {recipe.head.num_classes} classes"),
            ("Reads", ", ".join(recipe.outputs)),
            *option_fields(recipe.options),
            unused_field(options, recipe.options),
            ("Renamed", [f"{old} to {new}" for old, new in recipe.renamed.items()]),
            ("Fused", [fusion] if fusion else []),
            ("Left as is", fusion.left if fusion else []),
            ("Time", [timing] if timing else []),
        ]
    )
    say("Not verified" if result.verification is None else result.verification)
    say(f"Wrote {output}")
