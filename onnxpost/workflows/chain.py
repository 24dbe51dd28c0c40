"""Join the exported networks of a two-stage detector into one model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import onnx

from onnxpost.check.graphdiff.weights import refuse_nan_weights
from onnxpost.check.verification import verify_model
from onnxpost.check.verification.checks.expected import check_expected
from onnxpost.check.verification.report import Verification
from onnxpost.errors import OnnxpostError
from onnxpost.heads.expected import read_expected
from onnxpost.heads.reproduction import Reproduction
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.rewrite.splicing.classes import without_class_options
from onnxpost.rewrite.splicing.recipe import checked_choices
from onnxpost.rewrite.two_stage.build import build
from onnxpost.rewrite.two_stage.fit import fit
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.style import Style, load_style
from onnxpost.utils.files import PathLike, check_destinations
from onnxpost.workflows.attach import ChainKeywords, save_if_verified
from onnxpost.workflows.option_files import with_stored_options


class Chained(NamedTuple):
    model: onnx.ModelProto
    recipe: Recipe
    verification: Verification | None
    reproduction: Reproduction | None  # of the expected detections


def chain(
    backbone: ModelSource,
    box_head: ModelSource,
    mask_head: ModelSource | None = None,
    *,
    style: Style | PathLike,
    output: PathLike | None = None,
    **keywords: Unpack[ChainKeywords],
) -> onnx.ModelProto:
    """Join the networks of a Fast, Faster or Mask R-CNN into one model, and return it.

    Args:
        backbone: Takes images, and gives feature maps and the RPN's maps.
        box_head: Takes pooled regions, and gives class logits and box deltas.
        mask_head: Takes pooled regions, and gives mask logits.
        style: The detector's conventions: "torchvision", "detectron2" or a TOML file.
        output: Where to write the result, if anywhere.
        outputs: The backbone's tensors, level by level: feature map, objectness, deltas.
        images: The photos, or their folders, that `expect` is about.
        expect: A file of what your own code detects in them. The result must detect the same.
        keywords: `names`, `verify`, `options` and the fields of `Options`, as for `attach`. An
            option that is left out, or None, gets the style's value.

    Raises OnnxpostError for bad input, and VerificationError if the result differs from the
    reference. Nothing is written then.

    >>> parts = "models/shapes_rcnn/backbone.onnx", "models/shapes_rcnn/box_head.onnx"
    >>> model = onnxpost.chain(*parts, style="models/shapes_rcnn/style.toml")
    >>> [each.name for each in model.graph.output]
    ['boxes', 'scores', 'labels', 'count']
    """
    return chain_and_report([backbone, box_head, mask_head], style, output, **keywords).model


def chain_and_report(
    parts: Sequence[Any], style: Style | PathLike, output: PathLike | None, **keywords: Any
) -> Chained:
    """`chain`, with the recipe and the verification beside the model."""
    sources, conventions = [part for part in parts if part is not None], load_style(style)
    merged, stored = with_stored_options(keywords), keywords.get("options")
    if "head" in merged:
        raise OnnxpostError(f"{stored or 'this call'} names a head, which is not for `chain`")
    outputs, names = merged.pop("outputs", ()), merged.pop("names", None)
    images, expect = merged.pop("images", None), merged.pop("expect", None)
    verify, chosen = merged.pop("verify", True), checked_choices(merged)
    conventions.options(without_class_options(chosen))  # conflicts need no model to be refused
    check_destinations([output], *map(files_of, sources), style, names, stored, images, expect)
    if images is not None and expect is None:
        raise OnnxpostError("--images are the photos of --expect: add it, or give them to `verify`")
    expected = None if expect is None else read_expected(expect, images)
    named = [outputs] if isinstance(outputs, str) else outputs
    networks = [*map(load_model, sources)]
    for network in networks:
        refuse_nan_weights(network)
    fitted, recipe = fit(networks, conventions, chosen, named, names)
    model = build(fitted, recipe)
    verification = verify_model(fitted.backbone, model, parts=fitted) if verify else None
    reproduction = None if expected is None else check_expected(model, expected)
    if reproduction is not None and not reproduction:
        raise OnnxpostError(
            f"the chained model does not give the detections in {expect}: {reproduction}\n"
            "Compare the style's anchors, weights and [defaults], and --size, with your own code"
        )
    save_if_verified(model, verification, output)
    return Chained(model, recipe, verification, reproduction)
