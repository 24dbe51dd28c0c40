"""Making an export take any batch or size, and fixing it again at another."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxpost.graphs import Graph, Value, ops
from onnxpost.model.interface import ImageInput
from onnxpost.model.prune import prune
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import (
    all_graphs,
    all_names,
    copy_of,
    extract,
    opset_of,
    producers,
    reads,
    rename,
    required_inputs,
    subgraphs,
    upstream,
)
from onnxpost.model.tensors import input_dependent, tensor_reader
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import (
    BATCH,
    Axis,
    CannotRewrite,
    Concatenated,
    Dims,
    Side,
    length,
    varies,
)
from onnxpost.rewrite.resizing.rules import RULES, inferred
from onnxpost.rewrite.resizing.tracer import Tracer

_AXIS_NAMES: dict[Axis, str] = {
    (Side(name[0].upper()),): name for name in ("batch", "height", "width")
}


@dataclass(frozen=True)
class Rewrite:
    model: onnx.ModelProto  # it computes its constants from the shape of its input
    axes: dict[str, list[Axis]]  # of each tensor that depends on the pixels
    constants: list[str]  # the tensors that replace those that were baked in
    clips: list[str]  # the nodes that keep coordinates inside the exported size


def dim_axes(image: ImageInput) -> dict[str, int]:
    """The axis of the image input that holds each of B, H and W."""
    return ({"B": 0} if image.batched else {}) | dict(zip("HW", image.spatial_axes, strict=True))


def make_dynamic(
    original: onnx.ModelProto, image: ImageInput, feeds: Tensors, free: Collection[str]
) -> Rewrite:
    """A copy of a model that runs on `feeds`, in which the dims that are `free` take any length."""
    model, graph = copy_of(original), Graph(opset_of(original))
    prune(model.graph)
    view = GraphView(model.graph, "resized")
    from_pixels = input_dependent(model.graph, through_shapes=False)
    nodes = [node for node in model.graph.node if from_pixels.intersection(node.output)]
    names = {name for node in nodes for name in (*node.input, *node.output) if name} | {*feeds}
    tensors = tensor_reader(model, names)(feeds)

    pixels = graph.existing(image.name, [None] * len(image.shape), image.dtype)
    exported = {dim: feeds[image.name].shape[axis] for dim, axis in dim_axes(image).items()}
    dims = {dim: pixels.size(axis) for dim, axis in dim_axes(image).items()}
    tracer = Tracer(graph, tensors, exported, dims, view)
    for name, array in feeds.items():
        tracer.traced[name] = _input_axes(name, array.shape, image, exported, free)
    # What the export derives from shapes keeps its value, unless a rule replaces it.
    for name in sorted(names & input_dependent(model.graph, through_shapes=True) - from_pixels):
        _store(view, name, tensors)
    for node in list(model.graph.node):
        tracer.nodes.append(node)
        if from_pixels.intersection(node.output):
            _apply_rule(tracer, node)
    for value in model.graph.output if "B" in free else ():
        _give_batch_axis(tracer, value.name)

    # These nodes belong to the detector, so their names must not mark them as post-processing.
    added = graph.to_graph(taken=view.taken)
    inner = set(producers(added)) - {value.name for value in added.output}
    rename(added, {name: tracer.new_name(name.split("/")[-1]) for name in sorted(inner)})
    for node in added.node:
        node.name = tracer.new_name(node.op_type)
    constants = upstream(added, tracer.added.values())
    first = [node for node in added.node if constants.intersection(node.output)]
    last = [node for node in added.node if constants.isdisjoint(node.output)]
    ordered = onnx.GraphProto(node=[*first, *tracer.nodes, *last])
    del model.graph.node[:]
    model.graph.node.extend(ordered.node)
    prune(model.graph)
    rewrite = Rewrite(model, tracer.traced, list(tracer.added.values()), _clips(tracer))
    declare_shapes(rewrite, model, {})
    return rewrite


def make_fixed(rewrite: Rewrite, image: ImageInput, shape: list[int]) -> onnx.ModelProto:
    """A copy that stores its constants as they are for an image input of this shape."""
    model, used = copy_of(rewrite.model), all_names(rewrite.model.graph)
    if names := [name for name in rewrite.constants if name in used]:
        tensors = Session(extract(model, names))({image.name: np.zeros(shape, image.dtype)})
        view = GraphView(model.graph)
        for name in names:
            _store(view, name, tensors)
    prune(model.graph)
    return model


def declare_shapes(rewrite: Rewrite, model: onnx.ModelProto, fixed: Mapping[str, int]) -> None:
    """Declare a model's inputs and outputs with these dims `fixed`, and the others dynamic."""
    for graph in all_graphs(model.graph):
        del graph.value_info[:]
    for value in (*required_inputs(model.graph), *model.graph.output):
        shape = list[int | str]()
        for at, axis in enumerate(rewrite.axes.get(value.name, ())):
            try:
                shape.append(length(axis, fixed))
            except KeyError:  # it follows a dynamic one
                shape.append(_AXIS_NAMES.get(axis, f"{value.name}_{at}"))
        if shape:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, shape))


def _input_axes(
    name: str,
    shape: tuple[int, ...],
    image: ImageInput,
    exported: Mapping[str, int],
    free: Collection[str],
) -> list[Axis]:
    """Another input than the image follows it where it starts with the batch or ends in H, W."""
    own = dim_axes(image)
    if name != image.name:
        own = {"B": 0} if len(shape) > 1 and shape[0] == exported.get("B") else {}
        if shape[-2:] == (exported["H"], exported["W"]):
            own |= {"H": len(shape) - 2, "W": len(shape) - 1}
    sides = {axis: Side(dim) for dim, axis in own.items() if dim in free}
    return [(sides.get(axis, side),) for axis, side in enumerate(shape)]


def _apply_rule(tracer: Tracer, node: onnx.NodeProto) -> None:
    outputs = list(filter(None, node.output))
    label = f"{node.op_type} {node.name or node.output[0]}"
    if not any(varies(axis) for name in reads(node) for axis in tracer.traced.get(name, ())):
        results = [tracer.axes(name) for name in outputs]
    elif any(subgraphs(node)):
        raise CannotRewrite(f"{label}: lengths cannot be followed through its subgraph")
    else:
        try:
            results = RULES.get(node.op_type, inferred)(tracer, node)
        except CannotRewrite as error:
            raise CannotRewrite(f"{label}: {error}") from None
    # The outputs of MaxPool share one shape.
    tracer.traced |= zip(outputs, results + results[-1:], strict=False)


def _give_batch_axis(tracer: Tracer, name: str) -> None:
    if (axes := tracer.axes(name))[:1] == [(BATCH,)]:
        return
    inner = tracer.new_name("mixed")
    for names in (names for node in tracer.nodes for names in (node.input, node.output)):
        names[:] = [inner if each == name else each for each in names]
    mixed = tracer.graph.existing(inner, [None] * len(axes), tracer.tensors[name].dtype)
    try:
        value, tracer.traced[name] = _with_batch_axis(mixed, axes, tracer.dims)
    except CannotRewrite as error:
        raise CannotRewrite(f"The output {name}: {error}") from None
    tracer.graph.output(name, value)


def _clips(tracer: Tracer) -> list[str]:
    edges = [1, *(tracer.exported[dim] - inclusive for dim in "HW" for inclusive in (0, 1))]
    coordinates, found = set(tracer.grids), []
    for node in (node for node in tracer.nodes if coordinates.intersection(node.input)):
        coordinates.update(node.output)
        bounds = {"Clip": node.input[2:], "Min": node.input}.get(node.op_type, ())
        constants = [
            tracer.tensors[name] for name in {*bounds} & tracer.tensors.keys() - {*tracer.traced}
        ]
        found += [f"{node.op_type} {node.name}" for each in constants if np.isin(each, edges).all()]
    return found


def _store(view: GraphView, name: str, tensors: Tensors) -> None:
    """Make the node that computes a tensor a Constant."""
    if (node := view.source(name)).output == [name]:
        view.become(node, "Constant", value=numpy_helper.from_array(tensors[name]))


def _with_batch_axis(value: Value, axes: Sequence[Axis], dims: Dims) -> tuple[Value, list[Axis]]:
    """`value` with the images, which lie somewhere in its `axes`, on a new first axis.

    Exports for one image often drop the batch axis, so a batch would be mixed into another axis.
    """
    for at, axis in enumerate(axes):
        match axis:
            case (Concatenated(levels),) if all(BATCH in level for level in levels):
                parts, kept, end = [], [], length((0,), dims)
                for level in levels:
                    start, end = end, end + length(level, dims)
                    part = value[(*[slice(None)] * at, slice(start, end))]
                    parts.append(
                        _with_batch_axis(part, [*axes[:at], level, *axes[at + 1 :]], dims)[0]
                    )
                    kept.append(_without_batch(level))
                joined = (Concatenated(tuple(kept)),)
                return ops.concat(parts, at + 1), [(BATCH,), *axes[:at], joined, *axes[at + 1 :]]
    factors = [factor for axis in axes for factor in axis]
    if factors.count(BATCH) != 1:
        raise CannotRewrite("it mixes the images of a batch")
    before = length(tuple(factors[: factors.index(BATCH)]), dims)
    result: list[Axis] = [(BATCH,), *map(_without_batch, axes)]
    images_first = value.reshape(before, dims["B"], -1).transpose(1, 0, 2)
    return images_first.reshape(*(length(axis, dims) for axis in result)), result


def _without_batch(axis: Axis) -> Axis:
    return tuple(factor for factor in axis if factor != BATCH)
