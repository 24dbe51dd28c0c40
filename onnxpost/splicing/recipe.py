"""Deciding what to build: the user's choices, completed and checked against the detector."""

from typing import Any

from onnxpost.errors import OnnxpostError
from onnxpost.heads import Head
from onnxpost.model.interface import image_input
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import Recipe
from onnxpost.splicing.append import make_room
from onnxpost.splicing.bare_detector import BareDetector
from onnxpost.splicing.frames import canvas_input


def write_recipe(detector: BareDetector, choices: dict[str, Any]) -> Recipe:
    """The user's `choices` over the head's own defaults."""
    head, outputs = detector.recognition.head, detector.recognition.outputs
    image = image_input(detector.model)
    # A detector that takes integers normalises them itself.
    unscaled = {"mean": [0] * 3, "std": [1] * 3} if image and image.dtype.kind != "f" else {}
    options = Options.choose(choices, head.defaults | unscaled)
    if options.preprocess or options.size:
        canvas_input(detector.model, options)
    _refuse_unmappable(head, options)
    check_classes(options, range(head.width("classes"))[head.foreground])
    own_outputs = {value.name for value in detector.model.graph.output}
    if options.standalone and (inner := set(outputs) - own_outputs - set(detector.named)):
        raise OnnxpostError(
            f"the detector's last quantisation spoils its output, so a standalone model could not "
            f"read it. Export the detector ending at {', '.join(sorted(inner))}"
        )
    renamed = make_room(detector.model.graph, options.reserved_names)
    return Recipe(head=head, outputs=outputs, options=options, renamed=renamed)


def check_classes(options: Options, foreground: range) -> None:
    for label in options.classes or ():
        if label not in foreground:
            problem = f"there is no class {label} to report"
            if label < foreground.start:
                problem = f"class {label} is the background"
            raise OnnxpostError(
                f"{problem}: choose classes from {foreground[0]} to {foreground[-1]}"
            )


def _refuse_unmappable(head: Head, options: Options) -> None:
    if options.preprocess and head.has("angle") and options.fit == "stretch":
        raise OnnxpostError("stretching turns rotated boxes into parallelograms: use another --fit")
    if options.preprocess and head.has("coefficients") and options.output_layout.for_ultralytics:
        raise OnnxpostError(
            "the ultralytics layout leaves masks as prototypes, which are not in the frame's "
            "pixels: drop --preprocess, or choose another layout"
        )
