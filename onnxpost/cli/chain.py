from pathlib import Path
from typing import Annotated, Any

import typer

from onnxpost.cli.describe import describe_head, option_fields, unused_field
from onnxpost.cli.flags import BUILDING, AsJson, flag, output_flag, with_flags
from onnxpost.cli.output import say, say_fields, say_json

_FLAGS = {name: each for name, each in BUILDING.items() if name not in ("head", "labels")}
_OUTPUTS = "The backbone's tensors, level by level: feature map, objectness, deltas."
_FLAGS["outputs"] = flag(str, "A,B,...", _OUTPUTS)
_FLAGS["images"] = flag(list[Path], "PATH...", "The photos of --expect.")
_STYLE = typer.Option(metavar="torchvision|detectron2|FILE", help="The detector's conventions.")


@with_flags(**_FLAGS)
def chain(
    backbone: Annotated[Path, typer.Argument(help="Image to feature maps, and the RPN's maps.")],
    box_head: Annotated[Path, typer.Argument(help="Pooled regions to logits and deltas.")],
    mask_head: Annotated[Path | None, typer.Argument(help="Pooled regions to mask logits.")] = None,
    *,
    style: Annotated[str, _STYLE],
    output: Annotated[Path, output_flag("The model to write.")],
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Join the exported networks of a Fast, Faster or Mask R-CNN into one model.

    Options that you leave out are the style's own.
    """
    from onnxpost.workflows.chain import chain_and_report

    result = chain_and_report([backbone, box_head, mask_head], style, output=output, **keywords)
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
            unused_field(keywords, recipe.options),
            ("Renamed", [f"{old} to {new}" for old, new in recipe.renamed.items()]),
            ("Expected", result.reproduction or ()),
        ]
    )
    say("Not verified" if result.verification is None else result.verification)
    say(f"Wrote {output}")
