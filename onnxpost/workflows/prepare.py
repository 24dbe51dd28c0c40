"""From a model as its owner has it to a bare detector, and the recipe of what to build on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.restoring import Restored, restore
from onnxpost.spec.names import Names
from onnxpost.spec.recipe import Recipe
from onnxpost.splicing.bare_detector import BareDetector, examine
from onnxpost.splicing.recipe import write_recipe
from onnxpost.utils.images import ImageSource


@dataclass(frozen=True)
class Prepared:
    detector: BareDetector
    recipe: Recipe
    restored: Restored  # what was removed to get the bare detector


def prepare(
    model: onnx.ModelProto,
    choices: dict[str, Any],
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
    images: Sequence[ImageSource] | ImageSource | None = None,
) -> Prepared:
    """Remove old post-processing, find the head, and complete the user's `choices` for it."""
    restored = restore(model, outputs)
    choices = restored.options(choices)
    if head == "auto" and restored.head:
        head = restored.head
    detector = examine(restored.model, head, restored.outputs)
    recipe = write_recipe(detector, choices, names)
    if recipe.options.standalone and restored.model is not model:
        raise OnnxpostError(
            "--standalone leaves the detector out, but this one must be changed first, because it "
            "has NMS inside or its decoding is quantised: drop --standalone"
        )
    return Prepared(detector, recipe, restored)
