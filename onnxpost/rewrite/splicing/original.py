"""The `original` layout: the outputs that a model had before its NMS was replaced."""

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph
from onnxpost.graphs.decode.rows import InputSize
from onnxpost.graphs.detections import Detections
from onnxpost.graphs.layouts import old_output
from onnxpost.model.interface import dtype_of, image_input
from onnxpost.model.structure import copy_of, declared_shape
from onnxpost.model.view import GraphView
from onnxpost.rewrite.restoring import Restored
from onnxpost.rewrite.splicing.append import make_room
from onnxpost.spec.options import COMPLETE_OUTPUT
from onnxpost.spec.recipe import Recipe

_FLOAT = onnx.TensorProto.FLOAT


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
    given = {name for each in interface for name, _ in each.columns}
    needed = ["box", "score", *["label"] * (head.foreground.stop - head.foreground.start > 1)]
    varying = [each for each in interface if each.row_axis is not None and each.padding is None]
    image = image_input(detector)
    problems = {
        "is for a model whose own NMS is replaced": not interface,
        f"needs old outputs with a {', a '.join(needed)} for each detection": {*needed} - given,
        "has a row for each detection here, so it cannot have fixed shapes": varying
        and recipe.options.fixed_shapes,
        "does not tell the images of a batch apart here, so it needs --batch 1": image
        and image.batch != 1
        and any(each.row_axis == 0 for each in varying)
        and given.isdisjoint(["image", "count"]),
    }
    if problem := next((text for text, found in problems.items() if found), None):
        raise OnnxpostError(f"--layout original {problem}: choose another layout")
    renamed = recipe.renamed | make_room(detector.graph, (each.name for each in interface))
    return recipe.replace(interface=interface, renamed=renamed)


def publish_original(
    found: Detections, recipe: Recipe, detector: onnx.ModelProto, size: InputSize, batch: int | str
) -> None:
    """Declare padded detections, and whatever else the old model gave, as its outputs."""
    graph: Graph = found["scores"].graph
    own, extent = {value.name: value for value in detector.graph.output}, None
    if recipe.head.normalised:
        assert size is not None
        extent = graph.pack(recipe.head.fraction_size(size)[::-1]).astype(np.float32)
    for each in recipe.interface:
        if each.columns:
            with graph.scope("layout"):
                value = old_output(each, found, recipe.head, extent)
            shape = [batch, *each.shape[1:]][: value.rank]
            if (axis := each.row_axis) is not None:
                shape[axis] = value.shape[axis] or "detections"
            graph.output(each.name, value, shape)
        else:
            stated = declared_shape(own[each.name])
            value = graph.existing(recipe.spliced_name(each.name), stated, dtype_of(own[each.name]))
            graph.output(each.name, value, stated)
    if recipe.options.portable:
        graph.output(COMPLETE_OUTPUT, found[COMPLETE_OUTPUT])


def unrounded(model: onnx.ModelProto, recipe: Recipe) -> onnx.ModelProto:
    """With detections in float32 where they end in float16, which is too coarse to verify."""
    halves = {each.name for each in recipe.interface if each.columns and each.dtype == "float16"}
    if not halves or recipe.options.layout != "original":
        return model
    view = GraphView((model := copy_of(model)).graph)
    for value in (value for value in model.graph.output if value.name in halves):
        value.type.tensor_type.elem_type = view.source(value.name).attribute[0].i = _FLOAT
    return model
