from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxpost
from onnxpost.cli.command import GroupedCommand
from onnxpost.cli.describe import describe_head, describe_options, unused_field
from onnxpost.cli.flags import BUILDING, AsJson, flag, output_flag, switch, with_flags
from onnxpost.cli.output import say, say_fields, say_json
from onnxpost.errors import shape_text
from onnxpost.spec.flags import spelled_value
from onnxpost.spec.split import NOT_FOR_SPLIT, quantisation_inputs

if TYPE_CHECKING:
    import onnx

    from onnxpost.workflows.split import Halves

EXAMPLES = """\b
Examples:
  onnxpost split yolov8n.onnx --network npu.onnx -o post.onnx --inputs int8 --frame 1080,1920
  onnxpost split with_nms.onnx --network bare.onnx --cut decoded
"""


class SplitCommand(GroupedCommand):
    """Its help leaves out the flags that it refuses."""

    def get_params(self, ctx: Any) -> list[Any]:
        params: list[Any] = super().get_params(ctx)
        for each in params:
            each.hidden = each.name in NOT_FOR_SPLIT
        return params


@with_flags(
    cut=flag(str, "layers|decoded", "After the weights (default), or before NMS."),
    inputs=flag(str, "float|int8|uint8", "The type of the NPU's outputs."),
    channels_last=switch("--channels-last", "The NPU gives maps as [B,H,W,C]."),
    **BUILDING | {"frame": flag(str, "H,W", "The one height and width of the frames.")},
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
    if as_json:
        report: dict[str, Any] = {"network": network, "output": output, "recipe": recipe}
        report |= {"preparation": _preparation(result), "confirmation": confirmation}
        report |= {"verification": result.verification, "quantisation": result.quantisation}
        say_json(report)
        return
    nms = recipe.options.replace(preprocess=False)
    say_fields(
        [
            ("Model", result.prepared.restored.notes),
            ("Head", describe_head(recipe.head.name, recipe.head.known_classes)),
            *confirmation.fields(),
            ("Int8", list(result.quantisation.lines()) if result.quantisation else []),
            ("Prepare", _preparation(result)),
            ("Network", [*map(_described, result.network.graph.output)]),
            ("Post takes", _inputs(result.post) if result.post else []),
            ("NMS", [describe_options(nms)] if result.post else []),
            unused_field(keywords, recipe.options),
        ]
    )
    say("Not verified" if result.verification is None else result.verification)
    say(f"Wrote {network}" + (f" and {output}" if output else ""))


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
