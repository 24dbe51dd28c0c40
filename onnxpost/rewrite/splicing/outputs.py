"""Declaring a model's outputs, and storing its recipe and other metadata."""

import json

import numpy as np
import onnx
from onnx import helper

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph
from onnxpost.graphs.decode.rows import InputSize
from onnxpost.graphs.detections import Detections
from onnxpost.graphs.layouts import WRITERS, old_output
from onnxpost.model.interface import class_names, dtype_of, image_input
from onnxpost.model.structure import copy_of, declared_shape, metadata_of
from onnxpost.model.view import GraphView
from onnxpost.spec.options import COMPLETE_OUTPUT, Options
from onnxpost.spec.recipe import NAMES_KEY, RECIPE_KEY, Recipe

_AXIS_NAMES = {
    "masks": ("detections", "frame_height", "frame_width"),
    "output1": ("prototypes", "prototype_height", "prototype_width"),
}
_USUAL_STRIDE = 32


def publish(graph: Graph, detections: Detections, options: Options, batch: int | str) -> None:
    """Declare padded detections as the model's outputs, in the layout that the options name."""
    layout = options.output_layout
    if layout.for_ultralytics and "masks" in detections and "prototypes" not in detections:
        raise OnnxpostError("the ultralytics layout has no place for these masks: choose another")
    with graph.scope("layout"):
        outputs = WRITERS[options.layout](detections)
    for name, value in outputs.items():
        flat = not layout.batched
        axes = ("detections" if flat else batch, *_AXIS_NAMES.get(name, ())[flat:])
        named = [length or axis for length, axis in zip(value.shape, axes, strict=False)]
        graph.output(name, value, [axes[0], *named[1:], *value.shape[len(named) :]])
    if options.portable:
        graph.output(COMPLETE_OUTPUT, detections[COMPLETE_OUTPUT])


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
        cast = view.source(value.name)
        value.type.tensor_type.elem_type = cast.attribute[0].i = onnx.TensorProto.FLOAT
    return model


def stamp(model: onnx.ModelProto, detector: onnx.ModelProto, recipe: Recipe) -> None:
    """Give a model the detector's metadata and the recipe."""
    theirs = metadata_of(detector)
    ours = {"names": str(recipe.names)} if recipe.names else {}
    names = recipe.names or class_names(detector)
    listed = [names.get(label, str(label)) for label in range(recipe.head.width("classes"))]
    if names:
        ours[NAMES_KEY] = json.dumps(listed, ensure_ascii=False)
    if recipe.options.output_layout.for_ultralytics:
        ours |= _for_ultralytics(detector, recipe, listed)
    replaced = {key: theirs.get(key) for key, value in ours.items() if theirs.get(key) != value}
    stored = recipe.replace(replaced_metadata=replaced).model_dump_json()
    helper.set_model_props(model, theirs | ours | {RECIPE_KEY: stored})


def _for_ultralytics(detector: onnx.ModelProto, recipe: Recipe, names: list[str]) -> dict[str, str]:
    """What Ultralytics' predictor needs to be told, as Python literals."""
    head = recipe.head
    tasks = {"obb": head.has("angle"), "pose": head.keypoints, "segment": head.has("coefficients")}
    usual: dict[str, object] = {"stride": _USUAL_STRIDE}
    if image := image_input(detector, recipe.options.size):
        channels = 1 if image.grey else 3
        usual |= {"imgsz": list(image.size), "batch": image.least_batch, "channels": channels}
    task = next((task for task, present in tasks.items() if present), "detect")
    needed = {"end2end": True, "task": task, "names": dict(enumerate(names))}
    needed |= {"kpt_shape": list(head.keypoints)} if head.keypoints else {}
    return {key: str(value) for key, value in (usual | metadata_of(detector) | needed).items()}
