"""From a model as its owner has it to a bare detector, and the recipe of what to build on it."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from onnxpost.check.evaluation.labels import LabelFiles
from onnxpost.check.graphdiff.weights import refuse_nan_weights
from onnxpost.errors import OnnxpostError
from onnxpost.heads import Head, HeadSource
from onnxpost.heads.decision import GIVE_EVIDENCE
from onnxpost.heads.expected import KnownBoxes, read_expected
from onnxpost.heads.head_files import Wanted, look_up
from onnxpost.heads.preparation import Preparation, options_beside
from onnxpost.heads.recognition import Evidence
from onnxpost.heads.verdict import Recognition, UndecidedHead
from onnxpost.model.interface import ImageInput, class_names
from onnxpost.model.load import ModelSource, load_model
from onnxpost.model.probe import with_prompts
from onnxpost.reference.frames.preprocess import Placement
from onnxpost.reference.geometry import convert_boxes
from onnxpost.rewrite.resizing import resize
from onnxpost.rewrite.restoring import Restored, restore
from onnxpost.rewrite.restoring.spliced import dropped_flags
from onnxpost.rewrite.splicing.bare_detector import BareDetector, examine
from onnxpost.rewrite.splicing.classes import with_class_numbers, without_class_options
from onnxpost.rewrite.splicing.frames import canvas_input
from onnxpost.rewrite.splicing.recipe import write_recipe
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.spec.names import Names, load_names
from onnxpost.spec.options import Options, as_flags, in_pixel_units
from onnxpost.spec.recipe import Recipe, find_recipe
from onnxpost.utils.files import PathLike
from onnxpost.utils.images import ImageSource

Images = Sequence[ImageSource] | ImageSource | None
_USUAL_FRAME, _USUAL_STRIDE = (1080, 1920), 32
_NOT_STANDALONE = (
    "--standalone leaves the detector out, but this one must be changed first, to remove its NMS, "
    "to decode in float, or for --size or --batch: drop --standalone, or use `split`"
)


@dataclass(frozen=True)
class Prepared:
    detector: BareDetector  # at the size and batch that the options ask for
    recipe: Recipe
    restored: Restored  # what was removed to get the bare detector
    exported: BareDetector  # at the size and batch of the export

    def notes(self, photos: PathLike) -> list[str]:
        """What was removed and what is in doubt, for a command that has these labelled `photos`."""
        known, path = self.exported.recognition.confirmation, shlex.quote(str(photos))
        notes = [*self.restored.notes, *(f"A doubt about the head: {x}." for x in known.doubts)]
        if guesses := known.guesses:
            notes.append(
                f"The detector's {' and its '.join(guesses)} could only be guessed. If the "
                f"figures are low, test that with `onnxpost inspect MODEL --labels {path}`."
            )
        return notes


def prepare(
    source: ModelSource,
    choices: dict[str, Any],
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
    images: Images = None,
    expect: PathLike | None = None,
    labels: PathLike | None = None,
    output: PathLike | None = None,
) -> Prepared:
    """Remove old post-processing, find the head, resize, and complete the user's `choices`.

    Whatever can be refused without knowing the head is refused before the search for it. `output`
    only completes the command that a refusal suggests.
    """
    head_defaults = {} if head == "auto" else look_up(head).defaults
    # The detector's family may bring a cap on candidates, so the lack of one is no conflict yet.
    requested = Options.choose(without_class_options(choices), {"top_k": 1, **head_defaults})
    evidence, model = gather_evidence(source, images, expect, labels), load_model(source)
    refuse_nan_weights(model)
    sources = {"head": head, "outputs": outputs, "names": names, "images": images}
    command = attach_command(source, output, choices, **sources, expect=expect, labels=labels)
    restored = restore(model, outputs)
    if requested.standalone and restored.model is not model:
        raise OnnxpostError(_NOT_STANDALONE)
    names = restored.names if names is None else names
    known_names = class_names(restored.model) if names is None else load_names(names)
    numbered = Options.parse(in_pixel_units(with_class_numbers(choices, known_names)))

    restored = replace(restored, model=with_prompts(restored.model, len(known_names) or None))
    # The user's flags rule, then a head file, the expected detections and the old post-processing.
    stated = {key: value for key, value in head_defaults.items() if key in restored.defaults}
    restored, flags = replace(restored, defaults=restored.options(stated)), stated | choices
    given, earlier = choices, find_recipe(model)
    general = without_class_options(restored.options(choices)) | {"classes": numbered.classes}
    wanted = head_to_check(restored, head, earlier)
    exported = examine(restored.model, wanted, restored.outputs, evidence=evidence, choices=general)
    found = exported.recognition
    choices = restored.options({**found.shown, **flags})
    options = Options.choose(without_class_options(choices), found.head.defaults)
    if options.preprocess and found.guessed:
        raise UndecidedHead(_guesses_refused(found, command))
    notes = [*restored.notes]
    if overruled := {key: found.shown[key] for key in found.shown if key in flags}:
        notes.append(f"Your flags rule, though --expect needs {shlex.join(as_flags(overruled))}")

    detector, image = exported, exported.probe.image
    if options.of_a_tile.frame and options.fit == "tight" and image:  # then one size will do
        fixed = given | {"fit": "letterbox", "size": tight_size(exported, options), "stride": None}
        return prepare(source, fixed, head, outputs, names, images, expect, labels, output)
    if (resized := resize_if_asked(exported.model, options)) is not exported.model and image:
        if options.standalone:
            raise OnnxpostError(_NOT_STANDALONE)
        if options.fit == "tight":  # frames are scaled to the export's size, which is now gone
            choices = {"size": image.size} | choices
        own = Wanted([_resized_head(found.head, image, options)], False, False, {}, stated={})
        known = Preparation.of(dict(options))._replace(size=choices.get("size"))._asdict()
        detector = examine(resized, own, found.outputs, choices=known)
    recipe = write_recipe(detector, choices, names)
    if earlier and (dropped := dropped_flags(earlier, recipe, choices)):
        notes.append(f"These options do not carry over, so give them again to keep them: {dropped}")
    return Prepared(detector, recipe, replace(restored, notes=(*notes,)), exported)


def tight_size(detector: BareDetector, options: Options) -> tuple[int, int]:
    """The detector's size without the padding that its frames get, or else that 16:9 frames do."""
    priors = detector.recognition.head.priors
    canvas = options.size or canvas_input(detector.model, options.replace(fit="letterbox")).size
    stride = options.stride or max([_USUAL_STRIDE, *((priors and priors.strides) or ())])
    frame = options.camera.turned(options.frame or _USUAL_FRAME)
    return Placement.of(frame, canvas, "tight", stride, options.rounding).canvas


def gather_evidence(
    source: ModelSource, images: Images, expect: PathLike | None, labels: PathLike | None
) -> Evidence:
    """What the user gives besides the model, read and checked."""
    if expect is not None and labels is not None:
        raise OnnxpostError("--expect outranks --labels, which would go unused: give one of them")
    expected, labelled = None if expect is None else read_expected(expect, images), []
    if labels is not None:
        folder = images[0] if isinstance(images, list | tuple) and len(images) == 1 else images
        if not isinstance(folder, str | os.PathLike | None):
            raise OnnxpostError("--labels finds its photos in one folder: give that with --images")
        for photo in LabelFiles(folder, labels).read().images:
            boxes = np.array([each.box for each in photo.objects if not each.crowd]).reshape(-1, 4)
            labelled.append(KnownBoxes(photo.path, convert_boxes(boxes, "xywh", "xyxy"), None))
    return Evidence(expected, labelled, images, options_beside(source))


def attach_command(
    model: ModelSource, output: PathLike | None, choices: Mapping[str, Any], **sources: Any
) -> str:
    """The line that attaches so. What only Python can hold is named by a placeholder."""

    def word(source: object, placeholder: str) -> str:
        return str(source) if isinstance(source, str | os.PathLike) else placeholder

    words = ["onnxpost", "attach", word(model, "MODEL"), "-o", word(output, "detector.onnx")]
    for name, source in sources.items():
        if source is not None and not (isinstance(source, str) and source == "auto"):
            items = source if isinstance(source, list | tuple) else [source]
            spelled = [word(each, name.upper()) for each in items]
            words += [f"--{name}", *(spelled if name == "images" else [",".join(spelled)])]
    return shlex.join(words + as_flags(choices))


def _guesses_refused(found: Recognition, command: str) -> str:
    known = found.confirmation
    guesses = [f"its {part} (likeliest: {getattr(known, part).text})" for part in known.guesses]
    return (
        f"--preprocess puts the preparation of images into the model, but nothing shows this "
        f"detector's: {', '.join(guesses)}. Give {GIVE_EVIDENCE}. Or check these flags against "
        f"your own code, and run:\n{command} {shlex.join(as_flags(found.guessed))}"
    )


def _resized_head(head: Head, exported: ImageInput, options: Options) -> Head:
    """The head of a detector that was rewritten from the `exported` input for these options."""
    if exported.fixed_size and not head.export_size:
        head = head.replace(export_size=exported.size)
    if {exported.batch, options.batch or 1} == {1}:
        return head
    tensors = [each.replace(axes="B" + each.axes.removeprefix("B")) for each in head.tensors]
    return head.replace(tensors=tensors)  # an output without a batch axis has got one


def head_to_check(
    restored: Restored, wanted: HeadSource, earlier: Recipe | None = None
) -> HeadSource | Wanted:
    """The head that old post-processing tells, unless the user names another.

    The tensors before an old NMS are decoded, so a family's name only tells how to prepare images.
    """
    head, named = restored.head, None if wanted == "auto" else look_up(wanted)
    if head is None or (named and (head.name != "restored" or named.heads[0].name == "restored")):
        return wanted
    own = dict[str, Any]()
    if earlier and earlier.options.preprocess:  # or else its preparation may have been a guess
        own = earlier.options.model_dump(include={*Preparation._fields} - {"size"})
    if named:
        usual = Preparation.of(named.heads[0].defaults)
        own |= usual.part("pixels") | usual.part("fit") | dict(named.defaults)
        head = head.replace(defaults=head.defaults | dict(named.defaults))
    return Wanted([head], False, False, own, stated={} if earlier else head.defaults)


def resize_if_asked(model: onnx.ModelProto, options: Options) -> onnx.ModelProto:
    """The detector at the options' size and batch. It is the model itself if that takes them."""
    if not (options.size or options.batch or options.fit == "tight"):
        return model
    upgraded = upgrade(model)
    return model if (resized := resize(upgraded, options)) is upgraded else resized
