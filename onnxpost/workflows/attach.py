"""Splice decoding and suppression onto a detector, by steps that `split` and `chain` share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import onnx

from onnxpost.check.verification import verify_model
from onnxpost.check.verification.checks.swap import check_swap
from onnxpost.check.verification.report import Verification
from onnxpost.errors import OnnxpostError, VerificationError
from onnxpost.heads import HeadSource
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.model.probe import Probe
from onnxpost.model.save import save_model
from onnxpost.reference.decode import decode
from onnxpost.reference.frames import preprocess
from onnxpost.reference.suppression import select
from onnxpost.rewrite.fusing import Fusion, fuse
from onnxpost.rewrite.fusing.end_to_end import before_top_k
from onnxpost.rewrite.splicing.bare_detector import BareDetector
from onnxpost.rewrite.splicing.build import build, with_tiles
from onnxpost.rewrite.splicing.frames import canvas_input, with_fixed_shapes
from onnxpost.rewrite.splicing.recipe import checked_choices, with_interface
from onnxpost.spec.conflicts import MOST_PAIRED_CANDIDATES
from onnxpost.spec.keywords import OptionKeywords
from onnxpost.spec.names import Names
from onnxpost.spec.recipe import Recipe
from onnxpost.utils.files import PathLike, check_destinations
from onnxpost.utils.images import ImageSource, readable_images
from onnxpost.workflows.option_files import OptionsSource, with_stored_options
from onnxpost.workflows.prepare import Images, Prepared, prepare
from onnxpost.workflows.quantise import Quantisation, quantise, refuse_unquantisable

_SOURCES = ("head", "outputs", "names", "images", "expect", "labels")
_NEEDS_TOP_K = "--portable suppresses among a fixed number of candidates, which --top-k gives"


class ChainKeywords(OptionKeywords, total=False):
    """The options, and the other keywords of every function that builds a model."""

    outputs: Sequence[str] | None
    names: Names | None
    images: Images
    expect: PathLike | None
    verify: bool
    options: OptionsSource | None


class BuildKeywords(ChainKeywords, total=False):
    """Those, and what tells the head of a one-stage detector."""

    head: HeadSource
    labels: PathLike | None


@dataclass(frozen=True)
class Attachment:
    """The spliced model, with what the command reports about it."""

    model: onnx.ModelProto
    recipe: Recipe
    verification: Verification | None
    fusion: Fusion | None
    prepared: Prepared = field(repr=False)
    quantisation: Quantisation | None


def attach(
    model: ModelSource, output: PathLike | None = None, **keywords: Unpack[BuildKeywords]
) -> onnx.ModelProto:
    """Add box decoding and NMS to a detector, and return the result.

    Args:
        model: The exported detector, as a path or a ModelProto. NMS inside it is replaced.
        output: Where to write the result, if anywhere.
        head: What the detector's outputs mean: "auto", a family's name, a TOML file or a `Head`.
        outputs: The tensors to read, in the head's order, if they are not the model's outputs.
        names: Class names to store: a list, a text or YAML file, or "coco80".
        images: Photos or folders, on which to test the head and the preparation, and to quantise.
        expect: A file of what the owner's own code detects in them, which is then reproduced.
        labels: Their labels, in any form that `evaluate` reads, to choose what detects best.
        verify: False skips the comparison of the result with the NumPy reference.
        options: A TOML file of options, or a model that onnxpost wrote. Keywords override it.
        keywords: See `Options`. One that is left out, or None, gets the detector's own value.

    Raises OnnxpostError for bad input, and VerificationError if the result differs from the
    reference. Nothing is written then.

    >>> model = onnxpost.attach("yolov8n.onnx", nms="soft-gaussian", preprocess=True)
    >>> [each.name for each in model.graph.output]
    ['boxes', 'scores', 'labels', 'count']
    """
    return attach_and_report(model, output, **keywords).model


def attach_and_report(
    model: ModelSource, output: PathLike | None = None, **keywords: Unpack[BuildKeywords]
) -> Attachment:
    """`attach`, with the recipe and the verification beside the model."""
    merged = with_stored_options(keywords)
    prepared = prepare_to_build(model, [output], merged, keywords.get("options"))
    images, labels = keywords.get("images"), keywords.get("labels")
    detector, recipe = prepared.detector, prepared.recipe
    if (fixed := with_fixed_shapes(detector.probe, recipe.options)) is not detector.probe:
        detector = replace(detector, model=fixed.model, probe=fixed)
    if recipe.options.fuse:
        detector, recipe = before_top_k(detector, recipe)
        prepared = replace(prepared, detector=detector, recipe=recipe)

    def finish(bare: BareDetector) -> tuple[onnx.ModelProto, Fusion | None]:
        model, fusion = fuse(bare, recipe) if recipe.options.fuse else (build(bare, recipe), None)
        return with_tiles(model), fusion

    quantisation = None
    if recipe.options.int8:
        detector, quantisation = quantise(detector, recipe, images, labels, lambda d: finish(d)[0])
    spliced, fusion = finish(detector)
    verification = verify_model(detector.probe, spliced) if merged.get("verify", True) else None
    if verification is not None:
        check_swap(prepared.restored, verification)
    save_if_verified(spliced, verification, output)
    return Attachment(spliced, recipe, verification, fusion, prepared, quantisation)


def prepare_to_build(
    model: ModelSource, written: list[PathLike | None], keywords: dict[str, Any], options: object
) -> Prepared:
    """`prepare`, with the checks of a command that builds the files `written`, the model last."""
    sources = {name: keywords[name] for name in _SOURCES if name in keywords}
    choices = checked_choices(keywords | dict.fromkeys([*sources, "verify"]))
    if any(path is not None for path in written):
        check_destinations(written, files_of(model), options, *sources.values())
    images = sources.get("images")
    if choices.get("portable") and "top_k" not in choices and images is None:
        raise OnnxpostError(f"{_NEEDS_TOP_K}: try --top-k 512, or give --images to have it counted")
    if choices.get("int8"):
        refuse_unquantisable(load_model(model), images, sources.get("labels"))
    prepared = prepare(model, choices, output=written[-1], **sources)
    detector = prepared.detector
    recipe = with_interface(prepared.recipe, prepared.restored, detector.model)
    if recipe.options.portable and "top_k" not in choices and images is not None:
        raise OnnxpostError(f"{_NEEDS_TOP_K}. {_top_k_advice(detector.probe, recipe, images)}")
    return replace(prepared, recipe=recipe)


def save_if_verified(
    model: onnx.ModelProto, verification: Verification | None, output: PathLike | None
) -> None:
    """Write the model if there is an `output`, but never one that failed its verification."""
    if verification is not None and not verification.ok:
        raise VerificationError(
            f"{verification}\nNothing was written. Unless a line above says what to do, this is a "
            "fault of onnxpost or onnxruntime: try other options, and report it with this message. "
            "--no-verify writes the model all the same, for you to test"
        )
    if output is not None:
        save_model(model, output)


def _top_k_advice(probe: Probe, recipe: Recipe, images: Sequence[ImageSource] | ImageSource) -> str:
    """Room for twice as many candidates as the fullest of the photos has."""
    options, most = recipe.options.replace(top_k=None), 0
    size = canvas_input(probe.model, options).size
    for _, rgb in readable_images(images):
        tensors = probe(probe.feeds(preprocess.prepare(rgb, size, options)))
        boxes, scores = decode(recipe.head, [tensors[name] for name in recipe.outputs], size)
        most = max(most, len(select(boxes[0], scores[0], options).scores))
    room = min(max(-(-2 * most // 64), 1) * 64, MOST_PAIRED_CANDIDATES)
    return f"These photos have up to {most:,}: try --top-k {room}"
