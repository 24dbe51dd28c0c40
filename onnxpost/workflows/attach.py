"""Splice decoding and suppression onto a detector."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from onnxpost.files import PathLike, check_destination, files_among
from onnxpost.heads import HeadSource
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.options import Options
from onnxpost.recipe import Recipe
from onnxpost.schema import given
from onnxpost.splice.fuse import Fusion, fuse
from onnxpost.splice.host import Host, examine
from onnxpost.splice.tail import build, write_recipe
from onnxpost.verification.fused import check_any
from onnxpost.verification.report import Verification
from onnxpost.verification.timing import Timing, time_fusion
from onnxpost.workflows.delivery import deliver


@dataclass(frozen=True)
class Attachment:
    model: onnx.ModelProto
    recipe: Recipe
    verification: Verification | None
    fusion: Fusion | None
    host: Host = field(repr=False)

    def time(self) -> Timing:
        """How long the detector takes alone, and with the post-processing unfused and fused."""
        return time_fusion(self.host.probe, build(self.host, self.recipe), self.model, self.recipe)


def attach(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    verify: bool = True,
    **options: Any,
) -> onnx.ModelProto:
    """A copy of a detector that returns its detections, also written to `output` if given.

    `outputs` names the tensors to read, in the head's order. `options` are those of `Options`;
    one that is left out, or None, is the head's own. Raises OnnxpostError for bad input, and
    VerificationError if the result differs from the reference; nothing is written then.
    """
    return attach_and_report(
        model, output, head=head, outputs=outputs, verify=verify, **options
    ).model


def attach_and_report(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    verify: bool = True,
    **options: Any,
) -> Attachment:
    """`attach`, with the recipe and the verification beside the model."""
    choices = given(options)
    Options.parse(choices)  # a typing error should not wait for the model to load
    if output is not None:
        check_destination(output, files_of(model) + files_among(head))
    host = examine(load_model(model), head, outputs)
    recipe = write_recipe(host, choices)
    spliced, fusion = fuse(host, recipe) if recipe.options.fuse else (build(host, recipe), None)
    verification = check_any(host.probe, spliced, recipe) if verify else None
    deliver(spliced, verification, output)
    return Attachment(spliced, recipe, verification, fusion, host)
