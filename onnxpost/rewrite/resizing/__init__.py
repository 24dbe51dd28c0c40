"""Rewriting an export of fixed shape for another size or batch, from its graph alone.

1. The model runs once, which gives the shape of every tensor.
2. The `rules` go through its nodes and describe each axis by a formula in the input's batch,
   height and width (`axes`). Every constant that depends on such an axis is replaced by nodes that
   compute it: the targets of Reshape and Resize, the bounds of Slice, TopK's k, and `grids`.
3. The `proof` compares that dynamic model with the original.
4. For a fixed size, the new constants are computed once and stored.
"""

import operator
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.interface import image_input
from onnxpost.model.prune import prune, without_inner_shapes
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import extract, in_order, inlined, producers, reads, rename, subgraphs
from onnxpost.model.tensors import input_dependent
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import BATCH, Axis, CannotRewrite, Side, length, varies, with_batch_axis
from onnxpost.rewrite.resizing.proof import prove, refuse_clipping, refuse_indivisible
from onnxpost.rewrite.resizing.rules import RULES, inferred
from onnxpost.rewrite.resizing.tracer import Tracer
from onnxpost.spec.options import Options

_AXIS_NAMES: dict[Axis, str] = {(BATCH,): "batch", (Side("H"),): "height", (Side("W"),): "width"}


def resize(model: onnx.ModelProto, options: Options) -> onnx.ModelProto:
    """The detector rewritten for the options' size and batch, or for any size if the fit is tight.

    It is the model itself if that takes them already.
    `model` must declare its true input shape, as `Probe.model` does, and have opset 11 or later.
    Tensors keep their names and units; for another batch, an output without a batch axis gets one.
    Raises OnnxpostError, naming the node or the nearest sizes, if it cannot be done.

    >>> import onnx
    >>> from onnxpost.spec.options import Options
    >>> resized = resize(onnx.load("yolov8n.onnx"), Options(batch=4))
    >>> resized.graph.output[0].type.tensor_type.shape.dim[0].dim_value
    4
    """
    if (image := image_input(model)) is None:
        if options.batch:
            raise OnnxpostError("--batch rewrites a detector that takes images: leave it out")
        return model
    if options.batch not in (None, 1) and not image.batched:
        raise OnnxpostError("this detector's input has no batch axis: leave out --batch")
    before = {dim: n for dim, axis in image.axes.items() if isinstance(n := image.shape[axis], int)}
    after = {dim: side for dim, side in _wanted(before, options).items() if dim in image.axes}
    if after == before:
        return model

    tracer = Tracer(inlined(model), image, made_up_feeds(model))
    try:
        dynamic = _make_dynamic(tracer, image.axes.keys() - dict(before.items() & after.items()))
        refuse_indivisible(tracer, before, after)
        if any(map(operator.gt, options.size or (), image.size)):
            refuse_clipping(tracer)
        prove(model, dynamic, tracer, after)
    except CannotRewrite as error:
        flag = "--fit tight" if options.fit == "tight" else "--size"
        flag = flag if before.get("B") == after.get("B") else "--batch"
        raise OnnxpostError(
            f"cannot rewrite this detector for {flag}. {error}\n"
            f"Leave out {flag}, or export the detector again with the shape that you need"
        ) from None
    resized = _with_lengths(tracer, dynamic, after)
    # Ultralytics' predictor feeds the size and the batch that the metadata states.
    stated = {"batch": after.get("B"), "imgsz": "H" in after and [after["H"], after.get("W")]}
    for entry in resized.metadata_props:
        entry.value = str(stated.get(entry.key) or entry.value)
    return resized


def _wanted(before: dict[str, int], options: Options) -> dict[str, int]:
    """The dims that are to be fixed, with their lengths."""
    after = dict(before)
    if options.fit == "tight":
        after = {dim: side for dim, side in after.items() if dim == "B"}
    elif options.size:
        after |= {dim: side for dim, side in zip("HW", options.size, strict=True) if dim in before}
    if options.batch == "any":
        after.pop("B", None)
    elif options.batch:
        after["B"] = options.batch
    return after


def _make_dynamic(tracer: Tracer, free: Collection[str]) -> onnx.ModelProto:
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
    return _with_lengths(tracer, in_order(tracer.model), {})


def _with_lengths(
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
        value, tracer.traced[name] = with_batch_axis(mixed, axes, tracer.dims)
    except CannotRewrite as error:
        raise CannotRewrite(f"The output {name}: {error}") from None
    output.name = name
    tracer.builder.output(name, value)
