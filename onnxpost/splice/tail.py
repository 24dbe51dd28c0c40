"""Building what a recipe describes, on a host or standing alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph, Value
from onnxpost.graphs.builder import OLDEST_OPSET
from onnxpost.graphs.candidates import Rules
from onnxpost.graphs.detections import dense_tables, described, detect
from onnxpost.graphs.head import InputSize
from onnxpost.graphs.masks import prototype_masks
from onnxpost.graphs.preprocess import Placement, to_frames
from onnxpost.graphs.tables import Table
from onnxpost.heads import Head, Tensor
from onnxpost.layouts import reserved_names
from onnxpost.model.interface import image_input
from onnxpost.model.structure import declared_shape, opset_of, required_inputs
from onnxpost.options import SIZE_INPUT, TUNABLE_INPUTS, Options
from onnxpost.recipe import Recipe
from onnxpost.splice.append import append, make_room, stamp
from onnxpost.splice.frames import canvas_input, declare_frames
from onnxpost.splice.host import Host
from onnxpost.splice.outputs import publish
from onnxpost.splice.upgrade import upgrade

TableReader = Callable[[Head, Sequence[Value]], list[Table]]


def write_recipe(host: Host, choices: dict[str, Any]) -> Recipe:
    """The user's `choices` over the head's own defaults."""
    head, outputs = host.recognition.head, host.recognition.outputs
    image = image_input(host.model)
    # A detector that takes integers normalises them itself.
    unscaled = {"mean": [0] * 3, "std": [1] * 3} if image and image.dtype.kind != "f" else {}
    options = Options.choose(choices, head.defaults | unscaled)
    if options.preprocess or options.size:
        canvas_input(host.model, options)
    _refuse_unmappable(head, options)
    check_classes(options, range(head.width("classes"))[head.foreground])
    own_outputs = {value.name for value in host.model.graph.output}
    if options.standalone and (inner := set(outputs) - own_outputs - set(host.named)):
        raise OnnxpostError(
            f"the detector's last quantisation spoils its output, so a standalone model could not "
            f"read it. Export the detector ending at {', '.join(sorted(inner))}"
        )
    renamed = make_room(host.model.graph, reserved_names(options))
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
    if options.preprocess and head.has("coefficients") and options.layout == "ultralytics":
        raise OnnxpostError(
            "the ultralytics layout leaves masks as prototypes, which are not in the frame's "
            "pixels: drop --preprocess, or choose another layout"
        )


def build(host: Host, recipe: Recipe, read: TableReader = dense_tables) -> onnx.ModelProto:
    """The finished model. `read` makes the tables of the tensors that the recipe names."""
    options, head = recipe.options, recipe.head
    graph = Graph(max(opset_of(host.model), OLDEST_OPSET))
    declare = graph.input if options.standalone else graph.existing
    shapes = {name: _shape(host, name, tensor) for tensor, name in described(head, recipe.outputs)}
    tensors = [
        declare(recipe.spliced_name(name), shape, host.probe.dtype(name))
        for name, shape in shapes.items()
    ]
    if options.preprocess:
        image = canvas_input(host.model, options)
        pixels, placement = declare_frames(graph, image, options)
        graph.output(recipe.spliced_name(image.name), pixels)
        size: InputSize = image.size
    else:
        by_level = head.priors and options.top_k and options.top_k_per == "level"
        size = _input_size(graph, host, recipe) if head.needs_size or by_level else None
    detections = detect(head, read(head, tensors), declare_rules(graph, options), size)
    if options.preprocess:
        detections = to_frames(detections, placement)
    if size and head.has("coefficients"):
        canvas = placement if options.preprocess else Placement.filling(graph, size)
        detections["prototypes"] = tensors[-1].astype(np.float32)
        detections["masks"] = prototype_masks(detections, tensors[-1], canvas, options.static)
    batch = shapes[recipe.outputs[0]][0] if "B" in head.tensors[0].axes else 1
    publish(graph, detections, options, batch)
    if options.standalone:
        model = graph.to_model()
    else:
        model = append(upgrade(host.model), graph, recipe.renamed)
    stamp(model, host.model, recipe)
    return model


def _input_size(graph: Graph, host: Host, recipe: Recipe) -> InputSize:
    if (image := image_input(host.model)) is None:
        if recipe.head.input_size:
            return recipe.head.input_size
        raise OnnxpostError(
            f"a {recipe.head.name} head is decoded by the size of the image, and this model takes "
            "none: set input_size in a head file, or attach to the whole detector"
        )
    if all(isinstance(image.shape[axis], int) for axis in image.spatial_axes):
        return image.size
    if recipe.options.standalone and recipe.options.size:
        return recipe.options.size
    if recipe.options.standalone:
        given = graph.input(SIZE_INPUT, [2], np.int64)
        return given[:1], given[1:]
    pixels = graph.existing(recipe.spliced_name(image.name), image.shape, image.dtype)
    return pixels.size(image.spatial_axes[0]), pixels.size(image.spatial_axes[1])


def declare_rules(graph: Graph, options: Options) -> Rules:
    """The thresholds as constants, or as optional inputs of a tunable model."""
    inputs: dict[str, Value] = {
        name: graph.input(TUNABLE_INPUTS[name], (), default=default)
        for name, default in options.thresholds.items()
        if options.tunable
    }
    return Rules.of(graph, options, **inputs)


def _shape(host: Host, name: str, tensor: Tensor) -> tuple[int | str, ...]:
    """A length is fixed only if nothing in the model's interface lets it vary."""
    graph = host.model.graph
    inputs = [declared_shape(value) for value in required_inputs(graph)]
    batches = [shape[0] for shape in inputs if shape and not isinstance(shape[0], int)]
    own = [declared_shape(value) for value in graph.output if value.name == name]
    resizable = any(not isinstance(length, int) for shape in inputs + own for length in shape[1:])
    shape: list[int | str] = []
    for letter, length in zip(tensor.axes, host.probe.shape(name), strict=True):
        if letter == "B" and (batches or length is None):
            shape.append(next(filter(None, batches), "batch"))
        elif not length or (resizable and letter in "NHW"):
            shape.append(f"{name}_{letter.lower()}")
        else:
            shape.append(length)
    return tuple(shape)
