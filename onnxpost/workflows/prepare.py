"""From a model as its owner has it to a bare detector, and the recipe of what to build on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.heads.head_files import look_up
from onnxpost.heads.preparation import KEYS
from onnxpost.resizing import resize
from onnxpost.restoring import Restored, restore
from onnxpost.spec.names import Names
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import Recipe
from onnxpost.splicing.bare_detector import BareDetector, examine
from onnxpost.splicing.classes import without_class_options
from onnxpost.splicing.recipe import write_recipe
from onnxpost.splicing.upgrade import upgrade
from onnxpost.utils.images import ImageSource


@dataclass(frozen=True)
class Prepared:
    detector: BareDetector  # at the size and batch that the options ask for
    recipe: Recipe
    restored: Restored  # what was removed to get the bare detector
    exported: BareDetector  # at the size and batch of the export


def prepare(
    model: onnx.ModelProto,
    choices: dict[str, Any],
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
    images: Sequence[ImageSource] | ImageSource | None = None,
) -> Prepared:
    """Remove old post-processing, find the head, resize, and complete the user's `choices`."""
    restored = restore(model, outputs)
    if restored.defaults and head != "auto":  # a head file's settings rule over the old ones
        stated = {k: v for k, v in look_up(head).defaults.items() if k in restored.defaults}
        restored = replace(restored, defaults=restored.options(stated))
    choices = restored.options(choices)
    head = head_to_check(restored, head)
    general = without_class_options(choices)
    exported = examine(restored.model, head, restored.outputs, images=images, choices=general)
    options = Options.choose(general, exported.recognition.head.defaults)
    detector, image = exported, exported.probe.image
    if (resized := resize_if_asked(exported.model, options)) is not exported.model and image:
        if options.fit == "tight":  # frames are scaled to the export's size, which is now gone
            choices = {"size": image.size} | choices
        found, fixed = exported.recognition, image.size if image.fixed_size else None
        own = found.head.replace(export_size=found.head.export_size or fixed)
        if {image.batch, options.batch or 1} != {1}:  # an output without a batch axis has got one
            tensors = [t.replace(axes="B" + t.axes.removeprefix("B")) for t in own.tensors]
            own = own.replace(tensors=tensors)
        # Examined again, so that the head is also tested on the rewritten detector. The image
        # preparation is settled, and must stay the one that is reported.
        general = without_class_options(choices) | {key: getattr(options, key) for key in KEYS}
        detector = examine(resized, own, found.outputs, images=images, choices=general)
    if options.standalone and (detector is not exported or restored.model is not model):
        raise OnnxpostError(
            "--standalone leaves the detector out, but this one must be changed first, to remove "
            "its NMS, to decode in float, or for --size or --batch: drop --standalone"
        )
    recipe = write_recipe(detector, choices, restored.names if names is None else names)
    return Prepared(detector, recipe, restored, exported)


def head_to_check(restored: Restored, wanted: HeadSource) -> HeadSource:
    """The head that old post-processing tells, unless the user names another.

    The tensors before an old NMS are decoded, so a family's name only tells how to prepare images.
    """
    if restored.head is None or wanted == "auto":
        return restored.head or wanted
    found = look_up(wanted)
    named = found.heads[0]
    if restored.head.name != "restored" or named.name == "restored":
        return wanted
    image = {key: named.defaults[key] for key in ("fit", "fill", *KEYS) if key in named.defaults}
    return restored.head.replace(defaults=restored.head.defaults | image | dict(found.defaults))


def resize_if_asked(model: onnx.ModelProto, options: Options) -> onnx.ModelProto:
    """The detector at the options' size and batch. It is the model itself if that takes them."""
    if not (options.size or options.batch or options.fit == "tight"):
        return model
    upgraded = upgrade(model)
    return model if (resized := resize(upgraded, options)) is upgraded else resized
