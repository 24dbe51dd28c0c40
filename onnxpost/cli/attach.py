"""The commands that build a model: `attach`, `split` and `chain`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxpost
from onnxpost.cli import flags
from onnxpost.cli.describe import describe_head, describe_options, option_fields, unused_field
from onnxpost.cli.flags import AsJson, flag, option_flag, output_flag, switch, with_flags
from onnxpost.cli.output import say, say_fields, say_json
from onnxpost.errors import shape_text
from onnxpost.spec.options import spelled_value
from onnxpost.spec.split import NOT_FOR_SPLIT, quantisation_inputs

if TYPE_CHECKING:
    import onnx

    from onnxpost.workflows.attach import Attachment
    from onnxpost.workflows.split import Halves

EXAMPLES = """\b
Examples:
  onnxpost attach yolov8n.onnx -o detector.onnx
  onnxpost attach yolov8n.onnx -o camera.onnx --preprocess --pixels bgr \\
      --nms soft-gaussian --classes person,car
"""
SPLIT_EXAMPLES = """\b
Examples:
  onnxpost split yolov8n.onnx --network npu.onnx -o post.onnx --inputs int8 --frame 1080,1920
  onnxpost split with_nms.onnx --network bare.onnx --cut decoded
"""
_STORED = "Take options from a file, or from a model that onnxpost wrote. Flags override them."
_BUILDING = {
    "names": flags.READING["names"],
    "options": flag(Path, "FILE.toml|MODEL.onnx", _STORED),
    "verify": switch("--verify/--no-verify", "Prove the result before writing it (the default)."),
    **flags.OPTIONS,
}
_ATTACHING = flags.READING | flags.EVIDENCE | _BUILDING
_CROSSWISE = "The upright frames lie across --size, so objects shrink: exchange its two sides"
_STYLE = typer.Option(metavar="torchvision|detectron2|FILE", help="The detector's conventions.")


@with_flags(**_ATTACHING)
def attach(
    model: Annotated[Path, typer.Argument(help="The exported detector.")],
    output: Annotated[Path, output_flag("The model to write.")],
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Add box decoding and NMS to a detector, verify the result, and write it.

    An option that you leave out gets the value that suits the detector. The values are printed.
    """
    from onnxpost.check.verification.timing import time_models
    from onnxpost.model.interface import unknown_inputs
    from onnxpost.workflows.attach import attach_and_report

    result = attach_and_report(model, output, **keywords)
    recipe, fusion, int8 = result.recipe, result.fusion, result.quantisation
    exported, detector, timing = result.prepared.exported, result.prepared.detector, None
    confirmation = exported.recognition.confirmation
    if result.verification is not None and (fusion or int8 or detector is not exported):
        timing = time_models(exported.probe, detector.probe, result.model, recipe)
    fields = [
        ("Model", result.prepared.restored.notes),
        ("Head", describe_head(recipe.head.name, recipe.head.known_classes)),
        ("Reads", ", ".join(recipe.outputs)),
        *confirmation.fields(),
        *option_fields(recipe.options),
        unused_field(keywords, recipe.options),
        ("You feed", unknown_inputs(detector.model)),
        ("Renamed", [f"{old} to {new}" for old, new in recipe.renamed.items()]),
        ("Int8", list(int8.lines()) if int8 else []),
        ("Fused", [fusion] if fusion else []),
        ("Left as is", fusion.left if fusion else []),
        ("Time", [timing] if timing else []),
        *_advice_on_size(result),
    ]
    data = {"confirmation": confirmation, "quantisation": int8, "fusion": fusion, "timing": timing}
    _report(result, fields, data, as_json, output=output)


@with_flags(
    cut=flag(str, "layers|decoded", "After the weights (default), or before NMS."),
    inputs=flag(str, "float|int8|uint8", "The type of the NPU's outputs."),
    channels_last=switch("--channels-last", "The NPU gives maps as [B,H,W,C]."),
    **_ATTACHING
    | {name: option_flag(name, hidden=True) for name in NOT_FOR_SPLIT}  # only to be refused
    | {"frame": flag(str, "H,W", "The one height and width of the frames.")},
)
def split(
    model: Annotated[Path, typer.Argument(help="The exported detector.")],
    network: Annotated[Path, output_flag("The network to write.", ("--network",))],
    output: Annotated[Path | None, output_flag("The post-processing to write.")] = None,
    as_json: AsJson = False,
    **keywords: Any,
) -> None:
    """Write a detector's network for an NPU, and a post-processing model for the CPU.

    The two are verified together. The report says how frames must be prepared for the network.
    """
    result = onnxpost.split(model, network, output, **keywords)
    recipe, confirmation = result.recipe, result.prepared.exported.recognition.confirmation
    nms, int8 = recipe.options.replace(preprocess=False), result.quantisation
    fields = [
        ("Model", result.prepared.restored.notes),
        ("Head", describe_head(recipe.head.name, recipe.head.known_classes)),
        *confirmation.fields(),
        ("Int8", list(int8.lines()) if int8 else []),
        ("Prepare", steps := _preparation(result)),
        ("Network", [*map(_described, result.network.graph.output)]),
        ("Post takes", _inputs(result.post) if result.post else []),
        ("NMS", [describe_options(nms)] if result.post else []),
        unused_field(keywords, recipe.options),
    ]
    data = {"preparation": steps, "confirmation": confirmation, "quantisation": int8}
    _report(result, fields, data, as_json, network=network, output=output)


@with_flags(
    outputs=flag(str, "A,B,...", "The backbone's tensors by level: features, objectness, deltas."),
    images=flag(list[Path], "PATH...", "The photos of --expect."),
    expect=flags.EVIDENCE["expect"],
    **_BUILDING,
)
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

    result = chain_and_report([backbone, box_head, mask_head], style, output, **keywords)
    recipe, head = result.recipe, result.recipe.head
    assert recipe.chain is not None
    fields = [
        ("Style", f"{describe_head(head.name, head.num_classes)} with the background"),
        *recipe.chain.summary(),
        *option_fields(recipe.options),
        unused_field(keywords, recipe.options),
        ("Renamed", [f"{old} to {new}" for old, new in recipe.renamed.items()]),
        ("Expected", result.reproduction or ()),
    ]
    _report(result, fields, {"expected": result.reproduction}, as_json, output=output)


def _report(
    result: Any, fields: list[Any], data: dict[str, Any], as_json: bool, **files: Path | None
) -> None:
    """The `fields` for people or the `data` as JSON, with the verification and the `files`."""
    if as_json:
        say_json(files | {"recipe": result.recipe, "verification": result.verification} | data)
        return
    say_fields(fields)
    say("Not verified" if result.verification is None else result.verification)
    say(f"Wrote {' and '.join(str(file) for file in files.values() if file)}")


def _advice_on_size(result: "Attachment") -> Iterator[tuple[str, object]]:
    """Where another --size would leave less padding around the frames."""
    from onnxpost.workflows.prepare import tight_size

    options, detector = result.recipe.options, result.prepared.detector
    if not options.preprocess or options.tile or options.fit not in ("letterbox", "corner"):
        return
    if options.size:
        rows, columns = options.camera.turned(options.frame or (0, 0))
        if (options.size[0] - options.size[1]) * (rows - columns) < 0:
            yield "Note", _CROSSWISE
    elif (image := detector.probe.image) and (size := tight_size(detector, options)) != image.size:
        advice = f"--size {spelled_value(size)} skips the padding of"
        for_any = [
            f"{advice} 16:9 frames, and --frame H,W suits a camera of one size",
            "--fit tight skips it for any frame, but makes the detector dynamic, which most "
            "accelerators refuse",
        ]
        yield "Faster", f"{advice} these frames" if options.frame else for_any


def _inputs(post: "onnx.ModelProto") -> list[str]:
    scalars = {name for value in post.graph.input for name in quantisation_inputs(value.name)}
    lines = [_described(value) for value in post.graph.input if value.name not in scalars]
    more = "With each integer tensor X, the scalars X_scale (float32) and X_zero_point"
    return lines + [more] * (len(lines) < len(post.graph.input))


def _described(value: "onnx.ValueInfoProto") -> str:
    from onnxpost.model.interface import dtype_of
    from onnxpost.model.structure import declared_shape

    return f"{value.name}: {dtype_of(value)} {shape_text(declared_shape(value))}"


def _preparation(result: "Halves") -> list[str]:
    """The steps from a frame to the network's inputs, where they are known."""
    from onnxpost.model.interface import image_input
    from onnxpost.reference.frames.preprocess import Placement

    options = result.recipe.options
    image = image_input(result.network, options.size)
    if image is None or result.prepared.exported.recognition.guessed:
        return []
    height, width = image.size
    rounded = "to sides rounded down" if options.rounding == "down" else "to rounded sides"
    resize = f"by min({width} / width, {height} / height), {rounded}"
    where = "at the top left" if options.fit == "corner" else "in the middle (rounded down)"
    if options.frame:
        placed = Placement.of(options.frame, image.size, options.fit, None, options.rounding)
        resize = "to {1} wide and {0} high".format(*placed.size)
        where = f"at x {placed.corner[1]}, y {placed.corner[0]}"
    order, fill = options.channels.upper(), spelled_value(options.fill_colour)
    steps = [
        f"Resize the frame {resize} ({options.interpolation})",
        f"Put it {where} of a canvas {width} wide and {height} high, filled with {order} {fill}",
    ]
    if options.fit == "stretch":
        steps = [f"Stretch the frame to {width} wide and {height} high ({options.interpolation})"]
    mean, std = spelled_value(options.mean), spelled_value(options.std)
    grey = ", and take its luma" if image.grey else ""
    steps.append(f"In {order} order, subtract {mean} and divide by {std}{grey}")
    steps.append(f"Feed it as {image.name}: {image.dtype} {shape_text(image.shape)}")
    for extra in image.extras:
        value = spelled_value(extra.row(height, width))
        value = "1 on the frame and 0 on the padding" if extra.role == "mask" else value
        steps.append(f"Feed {extra.name}: {value}")
    return steps
