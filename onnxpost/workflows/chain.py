"""Join the exported networks of a two-stage detector into one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxpost.files import PathLike, check_destination, files_among
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.recipe import Recipe
from onnxpost.schema import given
from onnxpost.splice.chain.build import build
from onnxpost.splice.chain.fit import fit
from onnxpost.style import Style, load_style
from onnxpost.verification.chain import check_chain
from onnxpost.verification.report import Verification
from onnxpost.workflows.delivery import deliver


@dataclass(frozen=True)
class Chained:
    model: onnx.ModelProto
    recipe: Recipe
    verification: Verification | None


def chain(
    backbone: ModelSource,
    box_head: ModelSource,
    mask_head: ModelSource | None = None,
    *,
    style: Style | PathLike,
    output: PathLike | None = None,
    outputs: Sequence[str] | None = None,
    verify: bool = True,
    **options: Any,
) -> onnx.ModelProto:
    """One Fast, Faster or Mask R-CNN from its networks, also written to `output` if given.

    `style` is "torchvision", "detectron2" or a TOML file. `outputs` names the backbone's tensors
    to read. `options` are those of `Options`; one that is left out, or None, is the style's own.
    Raises OnnxpostError for bad input, and VerificationError if the result differs from the
    reference; nothing is written then.
    """
    sources = [backbone, box_head] if mask_head is None else [backbone, box_head, mask_head]
    return chain_and_report(
        sources, style=style, output=output, outputs=outputs, verify=verify, **options
    ).model


def chain_and_report(
    sources: Sequence[ModelSource],
    *,
    style: Style | PathLike,
    output: PathLike | None = None,
    outputs: Sequence[str] | None = None,
    verify: bool = True,
    **options: Any,
) -> Chained:
    """`chain`, with the recipe and the verification beside the model."""
    conventions = load_style(style)
    chosen = conventions.options(given(options))
    if output is not None:
        models = [path for source in sources for path in files_of(source)]
        check_destination(output, models + files_among(style))
    named = [outputs] if isinstance(outputs, str) else outputs or ()
    parts, recipe = fit([*map(load_model, sources)], conventions, chosen, named)
    model = build(parts, recipe)
    verification = check_chain(parts.backbone, model, recipe, parts=parts) if verify else None
    deliver(model, verification, output)
    return Chained(model, recipe, verification)
