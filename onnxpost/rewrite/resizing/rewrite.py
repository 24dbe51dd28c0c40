"""Making an export take any batch or size, and fixing it again at another."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxpost.graphs import Value, ops
from onnxpost.model.declarations import without_inner_shapes
from onnxpost.model.prune import prune
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import extract, in_order, producers, reads, rename, subgraphs
from onnxpost.model.tensors import input_dependent
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import (
    BATCH,
    Axis,
    CannotRewrite,
    Concatenated,
    Dims,
    Side,
    length,
    spans,
    varies,
)
from onnxpost.rewrite.resizing.rules import RULES, inferred
from onnxpost.rewrite.resizing.tracer import Tracer

_AXIS_NAMES: dict[Axis, str] = {(BATCH,): "batch", (Side("H"),): "height", (Side("W"),): "width"}


def make_dynamic(tracer: Tracer, free: Collection[str]) -> onnx.ModelProto:
    """The model with the `free` dims at any length, from which it computes its constants."""
    graph = tracer.graph
    tracer.traced |= {name: _input_axes(tracer, name, free) for name in tracer.feeds}
    # What the export derives from shapes keeps its value, unless a rule replaces it.
    from_shapes = input_dependent(graph, through_shapes=True) - tracer.from_pixels
    _store(tracer, from_shapes & tracer.tensors.keys(), tracer.tensors)
    for node in tracer.nodes:
        outputs, results = [*filter(None, node.output)], _apply_rule(tracer, node)
        # The outputs of MaxPool share one shape.
        tracer.traced |= zip(outputs, results + results[-1:], strict=False)
    for value in graph.output:
        if "B" in free and value.name in tracer.traced:
            _give_batch_axis(tracer, value)

    # These nodes belong to the detector, so their names must not mark them as post-processing.
    added = tracer.builder.to_graph(taken=tracer.taken)
    inner = set(producers(added)) - {value.name for value in added.output}
    rename(added, {name: tracer.new_name(name.split("/")[-1]) for name in sorted(inner)})
    for position, node in enumerate(added.node):
        node.name = tracer.new_name(node.op_type)
        graph.node.insert(position, node)
    prune(graph)
    return with_lengths(tracer, in_order(tracer.model), {})


def with_lengths(
    tracer: Tracer, dynamic: onnx.ModelProto, fixed: Mapping[str, int]
) -> onnx.ModelProto:
    """A copy that declares these dims `fixed`. If all are, it stores its constants again."""
    model, image = without_inner_shapes(dynamic), tracer.image
    names = sorted(producers(model.graph).keys() & tracer.added.values())
    if names and fixed.keys() == image.axes.keys():
        shape = [length(axis, fixed) for axis in tracer.axes(image.name)]
        tensors = Session(extract(model, names))({image.name: np.zeros(shape, image.dtype)})
        _store(GraphView(model.graph), names, tensors)
        prune(model.graph)
    for value in (*model.graph.input, *model.graph.output):
        lengths = list[int | str]()
        for at, axis in enumerate(tracer.traced.get(value.name, ())):
            try:
                lengths.append(length(axis, fixed))
            except KeyError:  # it follows a dynamic one
                lengths.append(_AXIS_NAMES.get(axis, f"{value.name}_{at}"))
        if lengths:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, lengths))
    return model


def clips(tracer: Tracer) -> Iterator[onnx.NodeProto]:
    """The nodes that keep coordinates inside the exported size."""
    edges = [1, *(tracer.exported[dim] - inclusive for dim in "HW" for inclusive in (0, 1))]
    coordinates, constants = set(tracer.grids), tracer.tensors.keys() - tracer.traced.keys()
    for node in (node for node in tracer.graph.node if coordinates.intersection(node.input)):
        coordinates.update(node.output)
        bounds = {"Clip": node.input[2:], "Min": node.input}.get(node.op_type, ())
        if any(np.isin(tracer.tensors[name], edges).all() for name in constants & {*bounds}):
            yield node


def _input_axes(tracer: Tracer, name: str, free: Collection[str]) -> list[Axis]:
    """Another input than the image follows it where it starts with the batch or ends in H, W."""
    own, shape, exported = tracer.image.axes, tracer.shape(name), tracer.exported
    if name != tracer.image.name:
        own = {"B": 0} if len(shape) > 1 and shape[0] == exported.get("B") else {}
        if shape[-2:] == (exported["H"], exported["W"]):
            own |= {"H": len(shape) - 2, "W": len(shape) - 1}
    sides = {axis: Side(dim) for dim, axis in own.items() if dim in free}
    return [(sides.get(axis, side),) for axis, side in enumerate(shape)]


def _apply_rule(tracer: Tracer, node: onnx.NodeProto) -> list[list[Axis]]:
    if not any(varies(axis) for name in reads(node) for axis in tracer.traced.get(name, ())):
        return [*map(tracer.axes, filter(None, node.output))]
    try:
        if any(subgraphs(node)):
            raise CannotRewrite("lengths cannot be followed through its subgraph")
        return RULES.get(node.op_type, inferred)(tracer, node)
    except CannotRewrite as error:
        raise CannotRewrite(f"{node.op_type} {node.name or node.output[0]}: {error}") from None


def _store(view: GraphView, names: Iterable[str], tensors: Tensors) -> None:
    """Make the nodes that compute these tensors Constants."""
    for name in (name for name in names if view.source(name).output == [name]):
        view.become(view.source(name), "Constant", value=numpy_helper.from_array(tensors[name]))


def _give_batch_axis(tracer: Tracer, output: onnx.ValueInfoProto) -> None:
    if (axes := tracer.axes(name := output.name))[:1] == [(BATCH,)]:
        return
    rename(tracer.graph, {name: (inner := tracer.new_name("mixed"))})
    mixed = tracer.builder.existing(inner, [None] * len(axes), tracer.tensors[name].dtype)
    try:
        value, tracer.traced[name] = _with_batch_axis(mixed, axes, tracer.dims)
    except CannotRewrite as error:
        raise CannotRewrite(f"The output {name}: {error}") from None
    output.name = name
    tracer.builder.output(name, value)


def _with_batch_axis(value: Value, axes: Sequence[Axis], dims: Dims) -> tuple[Value, list[Axis]]:
    """`value` with the images, which lie somewhere in its `axes`, on a new first axis.

    Exports for one image often drop the batch axis, so a batch would be mixed into another axis.
    """
    result: list[Axis] = [(BATCH,), *map(_without_batch, axes)]
    for at, axis in enumerate(axes):
        match axis:
            case (Concatenated(levels),) if all(BATCH in level for level in levels):
                parts = []
                for level, span in zip(levels, spans(levels, dims), strict=True):
                    part, own = (
                        value[(*[slice(None)] * at, span)],
                        [*axes[:at], level, *axes[at + 1 :]],
                    )
                    parts.append(_with_batch_axis(part, own, dims)[0])
                result[at + 1] = (Concatenated(tuple(map(_without_batch, levels))),)
                return ops.concat(parts, at + 1), result
    if (factors := sum(axes, ())).count(BATCH) != 1:
        raise CannotRewrite("it mixes the images of a batch")
    before = length(factors[: factors.index(BATCH)], dims)
    images_first = value.reshape(before, dims["B"], -1).transpose(1, 0, 2)
    return images_first.reshape(*(length(axis, dims) for axis in result)), result


def _without_batch(axis: Axis) -> Axis:
    return tuple(factor for factor in axis if factor != BATCH)
