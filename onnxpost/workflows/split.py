"""Split a detector into a network for an NPU and a post-processing for the CPU."""

from dataclasses import dataclass, field, replace
from typing import Unpack

import onnx

from onnxpost.check.verification import verify_model
from onnxpost.check.verification.checks.swap import check_swap
from onnxpost.check.verification.report import Verification
from onnxpost.errors import OnnxpostError
from onnxpost.heads.decision import GIVE_EVIDENCE
from onnxpost.heads.verdict import Recognition, UndecidedHead
from onnxpost.model.load import ModelSource
from onnxpost.model.save import save_model
from onnxpost.rewrite.fusing import for_candidates
from onnxpost.rewrite.fusing.end_to_end import before_top_k
from onnxpost.rewrite.splicing.frames import with_fixed_shapes
from onnxpost.rewrite.splicing.pair import decoding_of, to_verify, with_cut
from onnxpost.rewrite.splicing.recipe import refuse_unmappable
from onnxpost.spec.options import Options, as_flags, flag_of
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.split import NOT_FOR_SPLIT, Cut, InputType, Split
from onnxpost.utils.files import PathLike
from onnxpost.workflows.attach import BuildKeywords, prepare_to_build, save_if_verified
from onnxpost.workflows.option_files import with_stored_options
from onnxpost.workflows.prepare import Prepared
from onnxpost.workflows.quantise import Quantisation, quantise


@dataclass(frozen=True)
class Halves:
    """What `split` made. `post` is None if only the network was asked for."""

    network: onnx.ModelProto
    post: onnx.ModelProto | None
    recipe: Recipe
    verification: Verification | None
    quantisation: Quantisation | None
    prepared: Prepared = field(repr=False)


def split(
    model: ModelSource,
    network: PathLike | None = None,
    output: PathLike | None = None,
    *,
    cut: Cut | None = None,
    inputs: InputType | None = None,
    channels_last: bool | None = None,
    **keywords: Unpack[BuildKeywords],
) -> Halves:
    """Cut a detector's network off for an NPU, and make a post-processing model for its outputs.

    Args:
        model: The exported detector, as a path or a ModelProto. NMS inside it is removed.
        network: Where to write the network, if anywhere.
        output: Where to write the post-processing. With `network` and no `output`, there is none.
        cut: Where the network ends: at its last "layers" with weights (the default), or "decoded".
        inputs: The type of the NPU's outputs: "float" (the default), "int8" or "uint8".
        channels_last: Whether it gives feature maps as [B, H, W, C].
        keywords: Those of `attach`.

    The post-processing answers in the pixels of the frame, whose height and width it takes as the
    input `frame_size` unless `frame` gives them. Nothing is written if the two fail verification.

    >>> halves = onnxpost.split("yolov8n.onnx", inputs="int8", frame=(1080, 1920))
    >>> len(onnxpost.Detector(halves.post, network=halves.network)("photo.jpg")) > 0
    True
    """
    own = {"cut": cut, "inputs": inputs, "channels_last": channels_last}
    merged = with_stored_options({**own, **keywords}, for_split=True)
    form = Split.parse({name: merged.pop(name) for name in own if name in merged})
    for name, reason in NOT_FOR_SPLIT.items():  # those in `options` are passed over
        if keywords.get(name):
            raise OnnxpostError(f"{flag_of(name)} is not for `split`, as {reason}: leave it out")
    has_post = output is not None or network is None
    bare = merged | dict.fromkeys([*NOT_FOR_SPLIT, "frame"])
    prepared = prepare_to_build(model, [network, output], bare, keywords.get("options"))
    detector, recipe = prepared.detector, prepared.recipe
    _refuse_for_npus(chosen := recipe.options.replace(frame=merged.get("frame")), form)
    if chosen.layout != "original":  # which keeps the old model's coordinates
        recipe = recipe.replace(options=chosen.replace(preprocess=True))
        if has_post:
            _refuse_unplaceable(recipe, prepared.exported.recognition)
    if recipe.replace(split=form).fixes_detector:
        fixed = with_fixed_shapes(detector.probe, recipe.options.replace(portable=True))
        detector = replace(detector, model=fixed.model, probe=fixed)
    if form.cut == "layers":
        detector, recipe = before_top_k(detector, recipe)
    quantisation = None
    if recipe.options.int8:
        images, labels = keywords.get("images"), keywords.get("labels")
        detector, quantisation = quantise(detector, recipe, images, labels, finish=None)
    recipe, front = with_cut(detector.model, recipe, form)
    _refuse_shared_scale(recipe, recipe.split or form)
    post = for_candidates(detector, recipe, decoding_of(detector.probe, front, recipe))
    verification = None
    if merged.get("verify", True):
        verification = verify_model(*to_verify(detector.probe, post, front))
        check_swap(prepared.restored, verification)
    save_if_verified(front, verification, network)
    if output is not None:
        save_model(post, output)
    return Halves(front, post if has_post else None, recipe, verification, quantisation, prepared)


def _refuse_for_npus(options: Options, form: Split) -> None:
    if options.follows_frame or (options.batch == "any" and form.cut == "layers"):
        flag = f"--fit {options.fit}" if options.follows_frame else "--batch any"
        raise OnnxpostError(f"an NPU takes one shape, unlike {flag}: give --size or --batch N")
    if options.output_layout.for_ultralytics:
        raise OnnxpostError("Ultralytics' predictor runs one file: choose another --layout")
    if options.frame and options.layout == "original":
        raise OnnxpostError("--layout original keeps the old model's coordinates: drop --frame")


def _refuse_unplaceable(recipe: Recipe, found: Recognition) -> None:
    """To answer in the frames' pixels, the post-processing must know how they are prepared."""
    if found.guessed:
        raise UndecidedHead(
            f"the app must prepare frames as this detector was trained, but nothing shows its "
            f"{' and its '.join(found.confirmation.guesses)}. Give {GIVE_EVIDENCE}. Or check these "
            f"flags against your own code, and add them: {' '.join(as_flags(found.guessed))}"
        )
    refuse_unmappable(recipe.head, recipe.options)
    if recipe.options.portable and recipe.head.has("coefficients") and not recipe.options.frame:
        raise OnnxpostError("--portable fixes the shape of the masks: give --frame HEIGHT,WIDTH")


def _refuse_shared_scale(recipe: Recipe, form: Split) -> None:
    head = recipe.head
    for tensor, name in (pair for level in head.by_level(recipe.outputs) for pair in level):
        in_pixels = "box" in tensor.columns and not (head.coded or head.normalised)
        if form.inputs != "float" and name in form.tensors and in_pixels and tensor.columns[1:]:
            raise OnnxpostError(
                f"{name} holds boxes in pixels beside other columns, which one scale of 8 bits "
                "would round to nothing: use --cut layers, or --inputs float"
            )
