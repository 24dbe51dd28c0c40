"""From a model as its owner has it to a bare detector, and the recipe of what to build on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxpost.heads import HeadSource
from onnxpost.spec.names import Names
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import Recipe
from onnxpost.splicing.bare_detector import BareDetector, examine
from onnxpost.splicing.recipe import write_recipe


@dataclass(frozen=True)
class Prepared:
    detector: BareDetector
    recipe: Recipe


def prepare(
    model: onnx.ModelProto,
    choices: dict[str, Any],
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    names: Names | None = None,
) -> Prepared:
    """Find the detector's head, and complete the user's `choices` with its defaults."""
    detector = examine(model, head, outputs, size=Options.parse({"size": choices.get("size")}).size)
    return Prepared(detector, write_recipe(detector, choices, names))
