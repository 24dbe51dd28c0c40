from pathlib import Path
from typing import Annotated, Any

import typer

from onnxpost.cli.describe import describe_head, option_fields, unused_field
from onnxpost.cli.flags import (
    AsJson,
    NamesFlag,
    OptionsFlag,
    VerifyFlag,
    output_flag,
    split_list,
    with_options,
)
from onnxpost.cli.output import say, say_fields, say_json


@with_options
def chain(
    backbone: Annotated[Path, typer.Argument(help="Image to feature maps, and the RPN's maps.")],
    box_head: Annotated[Path, typer.Argument(help="Pooled regions to logits and deltas.")],
    mask_head: Annotated[Path | None, typer.Argument(help="Pooled regions to mask logits.")] = None,
    *,
    style: Annotated[
        str,
        typer.Option(metavar="torchvision|detectron2|FILE", help="The detector's conventions."),
    ],
    output: Annotated[Path, output_flag("The model to write.")],
    outputs: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="The backbone's tensors, level by level: feature map, objectness, deltas.",
        ),
    ] = None,
    names: NamesFlag = None,
    images: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="The photos of --expect.")
    ] = None,
    expect: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What your own code detects in --images.")
    ] = None,
    stored: OptionsFlag = None,
    verify: VerifyFlag = True,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Join the exported networks of a Fast, Faster or Mask R-CNN into one model.

    Options that you leave out are the style's own.
    """
    from onnxpost.workflows.chain import chain_and_report

    result = chain_and_report(
        [path for path in (backbone, box_head, mask_head) if path],
        style=style,
        output=output,
        outputs=split_list(outputs),
        names=names,
        images=images or None,
        expect=expect,
        verify=verify,
        options=stored,
        **options,
    )
    recipe = result.recipe
    if as_json:
        checks = {"verification": result.verification, "expected": result.reproduction}
        say_json({"output": output, "recipe": recipe, **checks})
        return
    assert recipe.chain is not None
    style_and_classes = describe_head(recipe.head.name, recipe.head.num_classes)
    say_fields(
        [
            ("Style", f"{style_and_classes} with the background"),
            *recipe.chain.summary(),
            *option_fields(recipe.options),
            unused_field(options, recipe.options),
            ("Renamed", [f"{old} to {new}" for old, new in recipe.renamed.items()]),
            ("Expected", result.reproduction or ""),
        ]
    )
    say("Not verified" if result.verification is None else result.verification)
    say(f"Wrote {output}")
