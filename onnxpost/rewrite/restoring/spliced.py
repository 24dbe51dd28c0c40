"""Taking our own post-processing off a model again."""

from collections.abc import Collection
from typing import Any

import onnx
from onnx import helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.prune import keep
from onnxpost.model.structure import copy_of, metadata_of, reads, rename, set_outputs, tensor_names
from onnxpost.model.tiled import per_tile_model
from onnxpost.spec.options import FRAME_INPUT, OPPOSITES, TUNABLE_INPUTS, Options, flag_of
from onnxpost.spec.recipe import RECIPE_KEY, Recipe
from onnxpost.spec.schema import given

_PREFIX = "onnxpost/"
# What carries over to the next `attach`: the thresholds, and what the detector expects of images.
_KEPT_OPTIONS = Options.with_role("threshold", "fit", "scaling")


def without_our_nodes(model: onnx.ModelProto, recipe: Recipe) -> onnx.ModelProto:
    """The detector that `model` was made from, with its own inputs, outputs and metadata."""
    options = recipe.options
    ways: dict[str, object] = {"chain": recipe.chain, "split": recipe.split}
    ways |= {"--standalone": options.standalone, "--fuse": options.fuse}
    if how := next((name for name, was_used in ways.items() if was_used), None):
        raise OnnxpostError(
            f"onnxpost wrote this model with `{how}`, so it no longer holds the detector as it "
            "was. Start again from the original file"
        )
    detector = copy_of(per_tile_model(model))
    graph = detector.graph
    added = {FRAME_INPUT} if options.preprocess else set()
    added |= set(TUNABLE_INPUTS.values()) if options.tunable else set()
    keep(graph.node, lambda node: not node.name.startswith(_PREFIX))
    for values in (graph.input, graph.initializer):
        keep(values, lambda value: value.name not in added and not value.name.startswith(_PREFIX))
    read = {name for node in graph.node for name in reads(node)}
    declared = onnx.shape_inference.infer_shapes(model).graph if recipe.from_0_1 else graph
    # The tensors that our preprocessing computed become inputs again.
    fed = read - tensor_names(graph)
    for position, value in enumerate(value for value in declared.value_info if value.name in fed):
        graph.input.insert(position, value)
    keep(graph.value_info, lambda value: value.name not in fed)
    # The detector's outputs were kept as descriptions of tensors.
    ours = set(map(recipe.spliced_name, [*recipe.outputs, *(e.name for e in recipe.interface)]))
    described = {value.name: value for value in graph.value_info}
    ends = [name for name in described if name not in read or name in ours]
    made = tensor_names(graph)
    set_outputs(graph, (described[name] for name in ends if name in made))
    rename(graph, {new: old for old, new in recipe.renamed.items()})
    metadata = metadata_of(model) | recipe.replaced_metadata | {RECIPE_KEY: None}
    helper.set_model_props(detector, given(metadata))
    return detector


def chosen_options(recipe: Recipe) -> dict[str, Any]:
    """The thresholds and the image preparation of a recipe, where they are not its head's own."""
    usual = Options.parse(recipe.head.defaults)
    values = {name: getattr(recipe.options, name) for name in _KEPT_OPTIONS}
    chosen = {name: value for name, value in values.items() if value != getattr(usual, name)}
    is_capped = usual.top_k and recipe.head.name == "restored"
    return chosen | ({"top_k": usual.top_k} if is_capped else {})


def dropped_flags(old: Recipe, new: Recipe, choices: Collection[str]) -> str:
    """The flags of the `old` recipe that the `new` one lacks, although no choice replaced them."""
    usual = Options.parse(old.head.defaults)
    settled = {*choices, "batch", "int8"}  # these stay in the rewritten detector
    return ", ".join(
        OPPOSITES[name] if name in OPPOSITES and not value else flag_of(name)
        for name, value in old.options
        if name not in settled and value not in (getattr(usual, name), getattr(new.options, name))
    )


def has_own_graph(model: onnx.ModelProto) -> bool:
    """Whether nodes were added to the model's post-processing, by `splice` or by hand.

    Our nodes give plain names only to the model's outputs and to the detector's inputs.
    """
    ours = {n for node in model.graph.node if node.name.startswith(_PREFIX) for n in node.output}
    fed = {n for node in model.graph.node if not node.name.startswith(_PREFIX) for n in reads(node)}
    plain = {name for name in ours - fed if not name.startswith(_PREFIX)}
    return plain != {value.name for value in model.graph.output}
