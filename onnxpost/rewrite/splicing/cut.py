"""Cutting a detector into the network that an NPU runs, and the decoding that follows it."""

import onnx
from onnx import helper, numpy_helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.declarations import without_inner_shapes
from onnxpost.model.interface import dtype_of, image_input
from onnxpost.model.operators import QUANTISING, SHAPE_ONLY
from onnxpost.model.probe import Probe
from onnxpost.model.prune import cut_at, freeze, keep
from onnxpost.model.structure import (
    copy_of,
    declared_shape,
    downstream,
    extract,
    inlined,
    nodes_for,
    reads,
    rename,
    required_inputs,
    upstream,
)
from onnxpost.model.tensors import Watcher
from onnxpost.model.view import GraphView
from onnxpost.rewrite.splicing.append import make_room
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.split import FRAME_SIZE_INPUT, Split, quantisation_inputs

# With a number for each channel at most, these are a layer's bias, gain or quantisation.
_PARTS_OF_A_LAYER = {*QUANTISING, "Cast", "BatchNormalization", "Add", "Mul"}
_SHAPED_BY_VALUES = {"NonZero", "Compress", "Unique", "NonMaxSuppression"}
_OPSET_OF_8_BITS = 12


def with_cut(
    model: onnx.ModelProto, recipe: Recipe, split: Split
) -> tuple[Recipe, onnx.ModelProto]:
    """The recipe with the tensors at which the network ends, and that network."""
    names = _read(recipe) if split.cut == "decoded" else _after_layers(inlined(model), recipe)
    ours = [*recipe.options.reserved_names, FRAME_SIZE_INPUT]
    renamed = recipe.renamed | make_room(model.graph, ours)
    tensors = {name: renamed.get(name, name) for name in names}
    renamed |= make_room(model.graph, (n for x in tensors.values() for n in quantisation_inputs(x)))
    network = network_of(model, split := split.replace(tensors=tensors))
    for name, end in zip(names, network.graph.output, strict=True):
        if split.is_quantised(dtype_of(end).kind) or split.is_channels_last(
            len(declared_shape(end))
        ):
            renamed[name] = f"onnxpost/received/{name}"  # the input is then another tensor
    return recipe.replace(split=split, renamed=renamed), network


def network_of(model: onnx.ModelProto, split: Split) -> onnx.ModelProto:
    """The detector up to the cut, with nothing added."""
    declared = {value.name for value in model.graph.output if declared_shape(value)}
    probe = Probe(model := inlined(model), list(split.tensors))
    network = copy_of(model)
    cut_at(network, probe.names)
    keep(network.graph.value_info, lambda value: value.name not in split.tensors)
    for value in network.graph.output:
        shape = probe.shape(value.name)
        if value.name not in declared or len(probe.samples) == 1:
            kind = helper.np_dtype_to_tensor_dtype(probe.dtype(value.name))
            value.type.CopyFrom(helper.make_tensor_type_proto(kind, shape))
    rename(network.graph, split.tensors)
    return network


def decoding_of(probe: Probe, network: onnx.ModelProto, recipe: Recipe) -> onnx.ModelProto:
    """The detector's nodes after the cut, with constants for what depends on no pixel."""
    assert recipe.split is not None
    model = upgrade(inlined(freeze(probe.model)))
    model = model if recipe.split.inputs == "float" else upgrade(model, _OPSET_OF_8_BITS)
    cut = zip(recipe.split.tensors, network.graph.output, strict=True)
    inputs = [helper.make_value_info(name, value.type) for name, value in cut]
    fixed = upstream(model.graph, _read(recipe)) - _varying(model)
    nodes = nodes_for(model.graph, _read(recipe), recipe.split.tensors)
    own = [n for n in nodes if n.output[0] not in fixed | recipe.split.tensors.keys()]
    known = sorted({name for node in own for name in reads(node)} & fixed)
    stubs = [*map(helper.make_empty_tensor_value_info, known)]
    part = extract(without_inner_shapes(model), _read(recipe), [*inputs, *stubs])
    del part.graph.input[len(inputs) :], part.graph.output[:]
    values = Watcher(model, [], known)(probe.samples[0].feeds) if known else {}
    part.graph.initializer.extend(numpy_helper.from_array(values[name], name) for name in known)
    part.ir_version = helper.find_min_ir_version_for(part.opset_import, ignore_unknown=True)
    return part


def _read(recipe: Recipe) -> list[str]:
    """The detector's tensors that the post-processing reads, or passes on."""
    old = recipe.interface if recipe.options.layout == "original" else ()
    return list(dict.fromkeys([*recipe.outputs, *(each.name for each in old if not each.columns)]))


def _after_layers(model: onnx.ModelProto, recipe: Recipe) -> list[str]:
    """The tensors that leave the last layers, in the graph's order."""
    graph, view, wanted = model.graph, GraphView(model.graph), _read(recipe)
    nodes, varying = nodes_for(graph, wanted), _varying(model)
    if not (ends := [node.output[0] for node in nodes if view.is_layer(node)]):
        raise OnnxpostError("this model has no layers with weights to cut after: use --cut decoded")
    # Only the network takes a text prompt, and mask prototypes are needed at every cell.
    image = image_input(model)
    prompts = varying - downstream(graph, [image.name] if image else varying)
    ends += [node.output[0] for node in nodes if prompts.intersection(node.input)]
    ends += wanted[sum(map(len, recipe.head.by_level(recipe.outputs))) :]
    network = {name for node in nodes_for(graph, ends) for name in node.output}
    readers = [name for node in nodes if node.op_type not in SHAPE_ONLY for name in reads(node)]
    for node in (node for node in nodes if node.op_type in _PARTS_OF_A_LAYER):
        sources = [name for name in node.input if name in varying]
        constants = (view.value(name) for name in node.input if name not in varying)
        by_channel = all(each is not None and each.squeeze().ndim < 2 for each in constants)
        is_alone = any(readers.count(name) == 1 and name not in wanted for name in sources)
        if by_channel and is_alone and _follows_a_layer(view, node, sources, network):
            network |= upstream(graph, node.output)
    after = [node for node in nodes if node.output[0] in varying - network]
    crossing = {*wanted, *(name for node in after for name in reads(node))} & network & varying
    return [name for node in nodes for name in node.output if name in crossing]


def _follows_a_layer(
    view: GraphView, node: onnx.NodeProto, sources: list[str], network: set[str]
) -> bool:
    """Dynamic quantisation multiplies a layer's sums by a scale that it computes beside them."""
    is_scaling = node.op_type == "Mul" and view.source(node.input[0]).op_type == "Cast"
    return sources[0] in network and (len(sources) == 1 or is_scaling)


def _varying(model: onnx.ModelProto) -> set[str]:
    """The tensors that differ from frame to frame, once the network's size is fixed."""
    graph, image = model.graph, image_input(model)
    sizes = {extra.name for extra in image.extras if extra.role != "mask"} if image else ()
    inputs = [value.name for value in required_inputs(graph) if value.name not in sizes]
    found = downstream(graph, inputs, SHAPE_ONLY)
    uneven = [node.output[0] for node in graph.node if node.op_type in _SHAPED_BY_VALUES]
    return found | downstream(graph, found.intersection(uneven))
