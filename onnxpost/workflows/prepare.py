"""From a model as its owner has it to a bare detector, and the recipe of what to build on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.heads import Head, HeadSource
from onnxpost.heads.head_files import look_up
from onnxpost.heads.preparation import KEYS
from onnxpost.model.interface import ImageInput, class_names
from onnxpost.model.load import ModelSource, load_model
from onnxpost.rewrite.resizing import resize
from onnxpost.rewrite.restoring import Restored, restore
from onnxpost.rewrite.restoring.spliced import dropped_flags
from onnxpost.rewrite.splicing.bare_detector import BareDetector, examine
from onnxpost.rewrite.splicing.classes import with_class_numbers, without_class_options
from onnxpost.rewrite.splicing.recipe import write_recipe
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.spec.names import Names, load_names
from onnxpost.spec.options import Options, in_pixel_units
from onnxpost.spec.recipe import Recipe, find_recipe
from onnxpost.utils.files import PathLike
from onnxpost.utils.images import ImageSource

_NOT_STANDALONE = (
    "--standalone leaves the detector out, but this one must be changed first, to remove its NMS, "
    "to decode in float, or for --size or --batch: drop --standalone"
)


@dataclass(frozen=True)
class Prepared:
    detector: BareDetector  # at the size and batch that the options ask for
    recipe: Recipe
    restored: Restored  # what was removed to get the bare detector
    exported: BareDetector  # at the size and batch of the export

    def notes(self, photos: PathLike) -> list[str]:
        """What was removed and what is in doubt, for a command that has these labelled `photos`."""
        known = self.exported.recognition.confirmation
        notes = [
            *self.restored.notes,
            *(f"A doubt about the head: {text}." for text in known.doubts),
        ]
        parts = {"decoding": known.head_confirmed, "pixel scaling": known.preparation_confirmed}
        if unconfirmed := [name for name, confirmed in parts.items() if not confirmed]:
            notes.append(
                f"The detector's {' and its '.join(unconfirmed)} could not be confirmed. If the "
                f"figures are low, test it with `onnxpost inspect MODEL --images {photos}`."
            )
        return notes


def prepare(
    source: ModelSource,
    choices: dict[str, Any],
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
    images: Sequence[ImageSource] | ImageSource | None = None,
) -> Prepared:
    """Remove old post-processing, find the head, resize, and complete the user's `choices`.

    Whatever can be refused without knowing the head is refused before the search for it.
    """
    head_defaults = {} if head == "auto" else look_up(head).defaults
    # The detector's family may bring a cap on candidates, so the lack of one is no conflict yet.
    requested = Options.choose(without_class_options(choices), {"top_k": 1, **head_defaults})
    model = load_model(source)
    restored = restore(model, outputs)
    if requested.standalone and restored.model is not model:
        raise OnnxpostError(_NOT_STANDALONE)
    names = restored.names if names is None else names
    known_names = class_names(restored.model) if names is None else load_names(names)
    Options.parse(in_pixel_units(with_class_numbers(choices, known_names)))

    # A head file's settings rule over those of the old post-processing, and flags over both.
    stated = {key: value for key, value in head_defaults.items() if key in restored.defaults}
    restored = replace(restored, defaults=restored.options(stated))
    choices = restored.options(choices)
    general, wanted = without_class_options(choices), head_to_check(restored, head)
    exported = examine(restored.model, wanted, restored.outputs, images=images, choices=general)
    options = Options.choose(general, exported.recognition.head.defaults)

    detector, image = exported, exported.probe.image
    if (resized := resize_if_asked(exported.model, options)) is not exported.model and image:
        if options.standalone:
            raise OnnxpostError(_NOT_STANDALONE)
        if options.fit == "tight":  # frames are scaled to the export's size, which is now gone
            choices = {"size": image.size} | choices
        # The head is tested again on the rewritten detector, under the preparation that was found.
        general = without_class_options(choices) | {key: getattr(options, key) for key in KEYS}
        own = _resized_head(exported.recognition.head, image, options)
        tensors = exported.recognition.outputs
        detector = examine(resized, own, tensors, images=images, choices=general)
    recipe = write_recipe(detector, choices, names)
    if (earlier := find_recipe(model)) and (dropped := dropped_flags(earlier, recipe, choices)):
        note = f"These options do not carry over, so give them again to keep them: {dropped}"
        restored = replace(restored, notes=(*restored.notes, note))
    return Prepared(detector, recipe, restored, exported)


def _resized_head(head: Head, exported: ImageInput, options: Options) -> Head:
    """The head of a detector that was rewritten from the `exported` input for these options."""
    if exported.fixed_size and not head.export_size:
        head = head.replace(export_size=exported.size)
    if {exported.batch, options.batch or 1} == {1}:
        return head
    # An output without a batch axis has got one.
    return head.replace(
        tensors=[t.replace(axes="B" + t.axes.removeprefix("B")) for t in head.tensors]
    )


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
