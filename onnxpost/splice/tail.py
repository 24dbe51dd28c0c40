"""Building what a recipe describes, on a host or standing alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph, Value
from onnxpost.graphs.candidates import Rules
from onnxpost.graphs.detections import Detections, dense_tables, detect
from onnxpost.graphs.head import InputSize
from onnxpost.graphs.tables import Table
from onnxpost.heads import Head, Tensor
from onnxpost.model.interface import image_input
from onnxpost.model.structure import declared_shape, opset_of, required_inputs
from onnxpost.options import SIZE_INPUT, TUNABLE_INPUTS, Options
from onnxpost.recipe import Recipe
from onnxpost.splice.append import append, make_room, stamp
from onnxpost.splice.host import Host
from onnxpost.splice.upgrade import upgrade

TableReader = Callable[[Head, Sequence[Value]], list[Table]]
OUTPUT_NAMES = ("boxes", "scores", "labels", "count")


def write_recipe(host: Host, choices: dict[str, Any]) -> Recipe:
    """The user's `choices` over the head's own defaults."""
    head, outputs = host.recognition.head, host.recognition.outputs
    options = Options.parse(head.defaults | choices)
    if options.classes and max(options.classes) >= head.width("classes"):
        raise OnnxpostError(
            f"there is no class {max(options.classes)}: choose classes from 0 to "
            f"{head.width('classes') - 1}"
        )
    own_outputs = {value.name for value in host.model.graph.output}
    if options.standalone and (inner := set(outputs) - own_outputs - set(host.named)):
        raise OnnxpostError(
            f"the detector's last quantisation spoils its output, so a standalone model could not "
            f"read it. Export the detector ending at {', '.join(sorted(inner))}"
        )
    ours = [*OUTPUT_NAMES, *(TUNABLE_INPUTS.values() if options.tunable else ())]
    renamed = make_room(host.model.graph, ours)
    return Recipe(head=head, outputs=outputs, options=options, renamed=renamed)


def build(host: Host, recipe: Recipe, read: TableReader = dense_tables) -> onnx.ModelProto:
    """The finished model. `read` makes the tables of the tensors that the recipe names."""
    options, head = recipe.options, recipe.head
    base = upgrade(host.model)
    graph = Graph(opset_of(base))
    declare = graph.input if options.standalone else graph.existing
    shapes = {
        name: _shape(host, name, tensor)
        for level in head.by_level(recipe.outputs)
        for tensor, name in level
    }
    tensors = [
        declare(recipe.spliced_name(name), shape, host.probe.dtype(name))
        for name, shape in shapes.items()
    ]
    size = _input_size(graph, host, recipe) if head.needs_size else None
    detections = detect(head, read(head, tensors), declare_rules(graph, options), size)
    batch = shapes[recipe.outputs[0]][0] if "B" in head.tensors[0].axes else 1
    publish(graph, detections, options, batch)
    model = graph.to_model() if options.standalone else append(base, graph, recipe.renamed)
    stamp(model, host.model, recipe)
    return model


def publish(graph: Graph, detections: Detections, options: Options, batch: int | str) -> None:
    """Declare padded detections as the model's outputs, in the layout that the options name."""
    for name in OUTPUT_NAMES:
        graph.output(name, detections[name], (batch, *detections[name].shape[1:]))


def _input_size(graph: Graph, host: Host, recipe: Recipe) -> InputSize:
    if (image := image_input(host.model)) is None:
        raise OnnxpostError(
            f"a {recipe.head.name} head is decoded by the size of the image, and this model takes "
            "none: attach to the whole detector, with --standalone if it is to run apart"
        )
    if all(isinstance(image.shape[axis], int) for axis in image.spatial_axes):
        return image.size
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
        elif length is None or (resizable and letter in "NHW"):
            shape.append(f"{name}_{letter.lower()}")
        else:
            shape.append(length)
    return tuple(shape)
