"""Splice decoding and suppression onto a detector."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Unpack

import onnx

from onnxpost.check.graphdiff.weights import refuse_nan_weights
from onnxpost.check.verification import verify_model
from onnxpost.check.verification.checks.swap import check_swap
from onnxpost.check.verification.report import Verification
from onnxpost.check.verification.timing import Timing, time_models
from onnxpost.heads import HeadSource
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.rewrite.fusing import Fusion, fuse
from onnxpost.rewrite.fusing.end_to_end import before_top_k
from onnxpost.rewrite.splicing.build import build
from onnxpost.rewrite.splicing.recipe import checked_choices
from onnxpost.rewrite.splicing.tiles import with_tiles
from onnxpost.spec.keywords import OptionKeywords
from onnxpost.spec.names import Names
from onnxpost.spec.recipe import Recipe
from onnxpost.utils.files import PathLike, check_destination, files_among
from onnxpost.utils.images import ImageSource
from onnxpost.workflows.option_files import OptionsSource, with_stored_options
from onnxpost.workflows.prepare import Prepared, prepare
from onnxpost.workflows.save import save_if_verified


@dataclass(frozen=True)
class Attachment:
    """The spliced model, with what the command reports about it."""

    model: onnx.ModelProto
    recipe: Recipe
    verification: Verification | None
    fusion: Fusion | None
    prepared: Prepared = field(repr=False)

    def time(self) -> Timing:
        """How long the export took alone, and how long the spliced model takes."""
        exported, detector = self.prepared.exported, self.prepared.detector
        return time_models(exported.probe, detector.probe, self.model, self.recipe)

    @property
    def pads_to_square(self) -> bool:
        """Whether frames are padded to a square, which `--fit tight` would avoid."""
        options, image = self.recipe.options, self.prepared.detector.probe.image
        padded = options.preprocess and options.fit in ("letterbox", "corner")
        square = image is not None and image.size[0] == image.size[1]
        return padded and square and not (options.static or options.tile)


def attach(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
    images: Sequence[ImageSource] | ImageSource | None = None,
    verify: bool = True,
    options: OptionsSource | None = None,
    **keywords: Unpack[OptionKeywords],
) -> onnx.ModelProto:
    """Add box decoding and NMS to a detector, and return the result.

    Args:
        model: The exported detector, as a path or a ModelProto. NMS inside it is replaced.
        output: Where to write the result, if anywhere.
        head: What the detector's outputs mean: "auto", a family's name, a TOML file or a `Head`.
        outputs: The tensors to read, in the head's order, if they are not the model's outputs.
        names: Class names to store: a list, a text or YAML file, or "coco80".
        images: Unlabelled photos or folders, on which to confirm the head and the preparation.
        verify: Whether to compare the result with the NumPy reference.
        options: A TOML file of options, or a model that onnxpost wrote. Keywords override it.
        keywords: See `Options`. One that is left out, or None, gets the detector's own value.

    Raises OnnxpostError for bad input, and VerificationError if the result differs from the
    reference. Nothing is written then.

    >>> model = onnxpost.attach("yolov8n.onnx", nms="soft-gaussian", preprocess=True)
    >>> [each.name for each in model.graph.output]
    ['boxes', 'scores', 'labels', 'count']
    """
    return attach_and_report(
        model,
        output,
        head=head,
        outputs=outputs,
        names=names,
        images=images,
        verify=verify,
        options=options,
        **keywords,
    ).model


def attach_and_report(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
    images: Sequence[ImageSource] | ImageSource | None = None,
    verify: bool = True,
    options: OptionsSource | None = None,
    **keywords: Unpack[OptionKeywords],
) -> Attachment:
    """`attach`, with the recipe and the verification beside the model."""
    merged = with_stored_options(options, head=head, outputs=outputs, names=names, **keywords)
    head, outputs, names = map(merged.pop, ("head", "outputs", "names"))
    choices = checked_choices(merged)
    if output is not None:
        photos = files_among(*images) if isinstance(images, list | tuple) else files_among(images)
        check_destination(output, files_of(model) + files_among(head, names, options) + photos)
    refuse_nan_weights(model := load_model(model))
    prepared = prepare(model, choices, head, outputs, names, images)
    detector, recipe = prepared.detector, prepared.recipe
    if recipe.options.fuse:
        detector, recipe = before_top_k(detector, recipe)
        prepared = replace(prepared, detector=detector, recipe=recipe)
        spliced, fusion = fuse(detector, recipe)
    else:
        spliced, fusion = build(detector, recipe), None
    spliced = with_tiles(spliced)
    verification = verify_model(detector.probe, spliced) if verify else None
    if verification is not None:
        check_swap(prepared.restored, verification)
    save_if_verified(spliced, verification, output)
    return Attachment(spliced, recipe, verification, fusion, prepared)
