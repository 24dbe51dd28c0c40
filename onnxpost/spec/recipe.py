"""What was built, stored as versioned JSON inside the model that was built."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from onnxpost.errors import OnnxpostError
from onnxpost.spec.head import Head
from onnxpost.spec.layouts import OldOutput
from onnxpost.spec.options import Options
from onnxpost.spec.schema import Schema, check_version
from onnxpost.spec.split import Split
from onnxpost.spec.style import Chain

if TYPE_CHECKING:
    import onnx

RECIPE_KEY = "onnxpost.recipe"
# The class names as a JSON array, by label. The key `names` is a Python literal.
NAMES_KEY = "onnxpost.names"
RECIPE_VERSION = 2
# What 0.1 wrote for Ultralytics' predictor, but for `imgsz`, which may be the detector's own.
_KEYS_OF_0_1 = ("stride", "batch", "channels", "end2end", "task", "kpt_shape")
# 0.1 ended the name of a tagged tensor in its tag.
_TAGGED_IN_0_1 = re.compile(r"onnxpost/(?:.+/fuse/|select/)?(\w+?)(?:_\d+)?")


class Recipe(Schema):
    """What a model was built from: the head, the tensors that it reads, and the options."""

    # Models of version 1 keep boxes in the padding, and join the fragments of tiles in pairs.
    version: Literal[1, 2] = 2
    head: Head
    outputs: tuple[str, ...]  # the tensors that the head reads, as the original names them
    options: Options
    renamed: dict[str, str] = Field(default_factory=dict)  # tensors whose names ours took
    chain: Chain | None = None  # of a two-stage detector, whose original is its backbone
    split: Split | None = None  # of a post-processing that `split` wrote
    names: dict[int, str] | None = None  # of the classes, where the user gave them
    # The original's metadata that ours replaced. None stands for a key that it did not have.
    replaced_metadata: dict[str, str | None] = Field(default_factory=dict)
    # In a fused model: for each tag, the tensors that verification sets or watches.
    tags: dict[str, tuple[str, ...]] | None = None
    interface: tuple[OldOutput, ...] = ()  # the outputs of the model whose NMS was replaced
    # Release 0.1 spliced onto the file as it was, and kept no description of its image input.
    from_0_1: bool = Field(default=False, exclude=True)

    @property
    def layout_outputs(self) -> tuple[str, ...]:
        """The outputs that the layout gives for every head, in their order."""
        old = tuple(each.name for each in self.interface)
        return old if self.options.layout == "original" else self.options.output_layout.outputs

    @property
    def drops_empty(self) -> bool:
        """Whether a box with no area on the frame is dropped."""
        return self.options.preprocess and self.version > 1 and not self.chain

    @property
    def fixes_detector(self) -> bool:
        """Whether a dynamic detector is given a length for each axis."""
        options, cut = self.options, self.split and self.split.cut
        sized = options.layout == "original" or bool(options.size and options.batch != "any")
        return options.portable or cut == "layers" or (cut == "decoded" and sized)

    def spliced_name(self, original_name: str) -> str:
        return self.renamed.get(original_name, original_name)


def find_recipe(model: onnx.ModelProto) -> Recipe | None:
    """The recipe of a spliced model; None for any other model."""
    text = next((entry.value for entry in model.metadata_props if entry.key == RECIPE_KEY), None)
    if text is None:
        return None
    source = f"the recipe in the metadata key {RECIPE_KEY}"
    try:
        version = (data := json.loads(text))["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise OnnxpostError(f"{source} is damaged: attach to the original model again") from None
    check_version(version, RECIPE_VERSION, source)
    recipe = Recipe.parse(data, f"{source} is damaged or from a newer onnxpost")
    return recipe if "replaced_metadata" in data else _migrated_from_0_1(recipe, model)


def read_recipe(model: onnx.ModelProto) -> Recipe:
    """The recipe of a model that must have one."""
    if (recipe := find_recipe(model)) is None:
        fix = "give one that `onnxpost attach` or `chain` wrote"
        raise OnnxpostError(f"this model has no onnxpost recipe: {fix}")
    return recipe


def _migrated_from_0_1(recipe: Recipe, model: onnx.ModelProto) -> Recipe:
    """With what later releases store, worked out from the model."""
    replaced: dict[str, str | None] = {}
    if recipe.options.output_layout.for_ultralytics:
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        numbers = {label: str(label) for label in range(recipe.head.width("classes"))}
        replaced = dict.fromkeys(_KEYS_OF_0_1)
        if metadata.get("author") == "Ultralytics":
            replaced = {"end2end": str(recipe.head.has("label"))}
        elif metadata.get("names") == str(numbers):
            replaced["names"] = None
    tags: dict[str, list[str]] = {}
    for name in _first_outputs(model.graph) if recipe.options.fuse else ():
        if tagged := _TAGGED_IN_0_1.fullmatch(name):
            tags.setdefault(tagged[1], []).append(name)
    return recipe.replace(replaced_metadata=replaced, tags=tags or None, from_0_1=True)


def _first_outputs(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from node.output[:1]
        for attribute in node.attribute:
            yield from _first_outputs(attribute.g)
