"""Splice decoding and suppression onto a detector."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

import onnx

from onnxpost.fusing import Fusion, fuse
from onnxpost.heads import HeadSource
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.spec.keywords import OptionKeywords
from onnxpost.spec.names import Names
from onnxpost.spec.recipe import Recipe
from onnxpost.splicing.bare_detector import BareDetector
from onnxpost.splicing.build import build
from onnxpost.splicing.recipe import checked_choices
from onnxpost.utils.files import PathLike, check_destination, files_among
from onnxpost.verification import verify_model
from onnxpost.verification.report import Verification
from onnxpost.verification.timing import Timing, time_fusion
from onnxpost.workflows.prepare import prepare
from onnxpost.workflows.save import save_if_verified


@dataclass(frozen=True)
class Attachment:
    model: onnx.ModelProto
    recipe: Recipe
    verification: Verification | None
    fusion: Fusion | None
    detector: BareDetector = field(repr=False)

    def time(self) -> Timing:
        """How long the detector takes alone, and with the post-processing unfused and fused."""
        return time_fusion(
            self.detector.probe, build(self.detector, self.recipe), self.model, self.recipe
        )


def attach(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
    verify: bool = True,
    **options: Unpack[OptionKeywords],
) -> onnx.ModelProto:
    """A copy of a detector that returns its detections, also written to `output` if given.

    `outputs` names the tensors to read, in the head's order. `options` are those of `Options`;
    one that is left out, or None, is the head's own. Raises OnnxpostError for bad input, and
    VerificationError if the result differs from the reference; nothing is written then.
    """
    return attach_and_report(
        model, output, head=head, outputs=outputs, names=names, verify=verify, **options
    ).model


def attach_and_report(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
    verify: bool = True,
    **options: Unpack[OptionKeywords],
) -> Attachment:
    """`attach`, with the recipe and the verification beside the model."""
    choices = checked_choices(options)
    if output is not None:
        check_destination(output, files_of(model) + files_among(head, names))
    prepared = prepare(load_model(model), choices, head, outputs, names)
    detector, recipe = prepared.detector, prepared.recipe
    spliced, fusion = (
        fuse(detector, recipe) if recipe.options.fuse else (build(detector, recipe), None)
    )
    verification = verify_model(detector.probe, spliced) if verify else None
    save_if_verified(spliced, verification, output)
    return Attachment(spliced, recipe, verification, fusion, detector)
