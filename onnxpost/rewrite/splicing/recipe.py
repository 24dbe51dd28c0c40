"""Deciding what to build: the user's choices, completed and checked against the detector."""

from collections.abc import Mapping
from typing import Any

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.heads import Head
from onnxpost.model.interface import class_names, image_input
from onnxpost.rewrite.restoring import Restored
from onnxpost.rewrite.splicing import classes
from onnxpost.rewrite.splicing.append import make_room
from onnxpost.rewrite.splicing.bare_detector import BareDetector
from onnxpost.rewrite.splicing.frames import canvas_input, with_settled_fit
from onnxpost.spec.names import Names
from onnxpost.spec.options import Options, in_pixel_units
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.schema import given

_SHORTEST_SIDE, _MOST_PIXELS = 16, 8192 * 4096


def checked_choices(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given. A mistake is refused now, before any model is loaded."""
    choices = given(options)
    size = Options.parse(in_pixel_units(classes.without_class_options(choices))).size
    if size and size[0] * size[1] > _MOST_PIXELS:
        raise OnnxpostError(f"--size is over the limit of {_MOST_PIXELS:,} pixels: use --tile")
    if size and min(size) < _SHORTEST_SIDE:
        raise OnnxpostError(f"--size is in pixels: give sides of {_SHORTEST_SIDE} or more")
    return choices


def write_recipe(
    detector: BareDetector, choices: dict[str, Any], names: Names | None = None
) -> Recipe:
    """The user's `choices` over the head's own defaults. `names` are those of the classes."""
    head, outputs = detector.recognition.head, detector.recognition.outputs
    image = image_input(detector.model)
    count, exact = head.width("classes"), not head.has("label")
    foreground = range(count)[head.foreground]
    stored = None if names is None else classes.names_by_label(names, count, foreground, exact)
    choices = classes.with_class_numbers(choices, stored or class_names(detector.model))
    options = Options.choose(choices, head.defaults)
    options = with_settled_fit(options, detector.probe, head)
    if options.preprocess or options.size or options.follows_frame:
        canvas_input(detector.model, options)
    refuse_unmappable(head, options)
    if options.tile and image and image.least_batch > 1:
        raise OnnxpostError("--tile runs the detector on one tile at a time: add --batch 1")
    classes.check_classes(options, foreground)
    if options.output_layout.for_ultralytics and not options.standalone:
        _refuse_unless_ultralytics_can_feed(detector.model, options)
    renamed = make_room(detector.model.graph, options.reserved_names)
    return Recipe(head=head, outputs=outputs, options=options, renamed=renamed, names=stored)


def with_interface(recipe: Recipe, restored: Restored, detector: onnx.ModelProto) -> Recipe:
    """The recipe with the old model's outputs. Refuses a layout that cannot stand for them."""
    head, interface = recipe.head, restored.interface if recipe.head.name == "restored" else ()
    if recipe.options.layout != "original":
        if restored.swap and (lost := ", ".join(map(repr, restored.swap.unrelated))):
            raise OnnxpostError(
                f"this layout has no place for the model's outputs {lost}: keep them with --layout "
                "original, or drop them by naming the boxes and scores with --outputs"
            )
        return recipe.replace(interface=interface)
    held = {name for each in interface for name, _ in each.columns}
    needed = ["box", "score", *["label"] * (head.foreground.stop - head.foreground.start > 1)]
    varying = [each for each in interface if each.row_axis is not None and each.padding is None]
    batched = (image := image_input(detector)) and image.batch != 1
    mixed = any(each.row_axis == 0 for each in varying) and held.isdisjoint(["image", "count"])
    is_fixed = recipe.options.fixed_shapes
    problems = {
        "is for a model whose own NMS is replaced": not interface,
        f"needs old outputs with a {', a '.join(needed)} for each detection": {*needed} - held,
        "has a row for each detection here, so it cannot have fixed shapes": varying and is_fixed,
        "does not tell the images of a batch apart here, so it needs --batch 1": batched and mixed,
    }
    if problem := next((text for text, found in problems.items() if found), None):
        raise OnnxpostError(f"--layout original {problem}: choose another layout")
    renamed = recipe.renamed | make_room(detector.graph, (each.name for each in interface))
    return recipe.replace(interface=interface, renamed=renamed)


def refuse_unmappable(head: Head, options: Options) -> None:
    if options.preprocess and head.has("angle") and options.fit == "stretch":
        raise OnnxpostError("stretching turns rotated boxes into parallelograms: use another --fit")
    if options.tile and head.has("coefficients"):
        raise OnnxpostError("--tile cannot join the masks that its tiles cut: leave it out")


def _refuse_unless_ultralytics_can_feed(model: onnx.ModelProto, options: Options) -> None:
    """Its predictor feeds one input, float [B, C, H, W], with RGB values from 0 to 1."""
    image = image_input(model)
    if image is None:
        return
    takes = {
        "a second input": bool(image.extras),
        f"{image.dtype} pixels": image.dtype.kind != "f",
        "its channels last": image.channels_last,
        "BGR pixels": options.channels != "rgb",
        "another mean or std": any(options.mean) or {*options.std} != {255},
    }
    if problem := next((what for what, found in takes.items() if found), None):
        raise OnnxpostError(
            "--layout ultralytics is for Ultralytics' predictor, which feeds only RGB / 255, but "
            f"this detector takes {problem}: choose another layout"
        )
