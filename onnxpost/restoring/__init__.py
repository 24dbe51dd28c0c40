"""Getting the bare detector back from a model that has NMS inside, or a quantised decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from onnxpost.restoring.quantised import with_float_decoding
from onnxpost.restoring.spliced import chosen_options, without_our_nodes
from onnxpost.spec.head import Head
from onnxpost.spec.recipe import find_recipe, read_recipe


@dataclass(frozen=True)
class Restored:
    """A detector that is ready for new post-processing, and what the old one said about it."""

    model: onnx.ModelProto
    outputs: tuple[str, ...] | None = None  # the tensors to read, if not the model's outputs
    head: Head | None = None  # what they mean, if the old post-processing tells
    defaults: dict[str, Any] = field(default_factory=dict)  # its thresholds, as options
    notes: tuple[str, ...] = ()  # what was removed, as sentences for the user
    swap: None = None

    def options(self, choices: Mapping[str, Any]) -> dict[str, Any]:
        """The user's `choices`, completed with the old post-processing's."""
        return {**self.defaults, **choices}


def restore(model: onnx.ModelProto, outputs: Sequence[str] | None = None) -> Restored:
    """Remove old post-processing and the quantisation of the decoding, where there are any."""
    named = tuple([outputs] if isinstance(outputs, str) else outputs or ()) or None
    head, defaults, notes = None, {}, []
    if recipe := find_recipe(model):
        model, defaults = without_our_nodes(model, recipe), chosen_options(recipe)
        head, named = (None, named) if named else (recipe.head, recipe.outputs)
        notes.append("Removed the post-processing that onnxpost had attached")
    if (decoded := with_float_decoding(model)) is not model:
        notes.append("Removed the quantisation after the last layers, so boxes decode in float")
    return Restored(decoded, named, head, defaults, tuple(notes))


def restore_for(original: onnx.ModelProto, spliced: onnx.ModelProto) -> Restored:
    """The detector that `spliced` was built on, from the model that `attach` was given."""
    recipe = read_recipe(spliced)
    if (
        recipe.options.standalone
        or recipe.chain
        or _quantisers(spliced) >= _quantisers(original) > 0
    ):
        return Restored(original, recipe.outputs)  # 0.1 left the decoding quantised
    return restore(original, recipe.outputs)


def _quantisers(model: onnx.ModelProto) -> int:
    return sum(node.op_type.startswith(("QuantizeLinear", "QLinear")) for node in model.graph.node)
