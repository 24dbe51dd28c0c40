"""The two files of `split`: cutting a detector into them, and joining them to run or verify them.

Joined, they take frames as if `attach` had written them. Each tensor between them is then
quantised over its own range in each run. That stands in for an NPU, whose compiler fixes the ranges
on photos, and rounds the layers before too.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph
from onnxpost.model import structure
from onnxpost.model.interface import dtype_of, image_input
from onnxpost.model.load import ModelSource, load_model
from onnxpost.model.operators import QUANTISING, SHAPE_ONLY
from onnxpost.model.probe import Probe
from onnxpost.model.prune import cut_at, freeze, keep, without_inner_shapes
from onnxpost.model.structure import copy_of, declared_shape, nodes_for, opset_of, reads
from onnxpost.model.tensors import Watcher
from onnxpost.model.view import GraphView
from onnxpost.rewrite.splicing.append import append, make_room
from onnxpost.rewrite.splicing.frames import canvas_input, declare_frames
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.spec.recipe import RECIPE_KEY, Recipe, find_recipe, read_recipe
from onnxpost.spec.split import FRAME_SIZE_INPUT, Split, quantisation_inputs

_SCOPE = "onnxpost/npu"
# With a number for each channel at most, these are a layer's bias, gain or quantisation.
_PARTS_OF_A_LAYER = {*QUANTISING, "Cast", "BatchNormalization", "Add", "Mul"}
_SHAPED_BY_VALUES = {"NonZero", "Compress", "Unique", "NonMaxSuppression"}
_OPSET_OF_8_BITS = 12


def with_cut(
    model: onnx.ModelProto, recipe: Recipe, split: Split
) -> tuple[Recipe, onnx.ModelProto]:
    """The recipe with the tensors at which the network ends, and that network."""
    is_decoded = split.cut == "decoded"
    names = _read(recipe) if is_decoded else _after_layers(structure.inlined(model), recipe)
    ours = [*recipe.options.reserved_names, FRAME_SIZE_INPUT]
    renamed = recipe.renamed | make_room(model.graph, ours)
    tensors = {name: renamed.get(name, name) for name in names}
    renamed |= make_room(model.graph, (n for x in tensors.values() for n in quantisation_inputs(x)))
    network = network_of(model, split := split.replace(tensors=tensors))
    for name, end in zip(names, network.graph.output, strict=True):
        kind, rank = dtype_of(end).kind, len(declared_shape(end))
        if split.is_quantised(kind) or split.is_channels_last(rank):
            renamed[name] = f"onnxpost/received/{name}"  # the input is then another tensor
    return recipe.replace(split=split, renamed=renamed), network


def network_of(model: onnx.ModelProto, split: Split) -> onnx.ModelProto:
    """The detector up to the cut, with nothing added."""
    declared = {value.name for value in model.graph.output if declared_shape(value)}
    probe = Probe(model := structure.inlined(model), list(split.tensors))
    network = copy_of(model)
    cut_at(network, probe.names)
    keep(network.graph.value_info, lambda value: value.name not in split.tensors)
    for value in network.graph.output:
        shape = probe.shape(value.name)
        if value.name not in declared or len(probe.samples) == 1:
            kind = helper.np_dtype_to_tensor_dtype(probe.dtype(value.name))
            value.type.CopyFrom(helper.make_tensor_type_proto(kind, shape))
    structure.rename(network.graph, split.tensors)
    return network


def decoding_of(probe: Probe, network: onnx.ModelProto, recipe: Recipe) -> onnx.ModelProto:
    """The detector's nodes after the cut, with constants for what depends on no pixel."""
    assert recipe.split is not None
    model = upgrade(structure.inlined(freeze(probe.model)))
    model = model if recipe.split.inputs == "float" else upgrade(model, _OPSET_OF_8_BITS)
    cut = zip(recipe.split.tensors, network.graph.output, strict=True)
    inputs = [helper.make_value_info(name, value.type) for name, value in cut]
    fixed = structure.upstream(model.graph, _read(recipe)) - _varying(model)
    nodes = nodes_for(model.graph, _read(recipe), recipe.split.tensors)
    own = [n for n in nodes if n.output[0] not in fixed | recipe.split.tensors.keys()]
    known = sorted({name for node in own for name in reads(node)} & fixed)
    stubs = [*map(helper.make_empty_tensor_value_info, known)]
    part = structure.extract(without_inner_shapes(model), _read(recipe), [*inputs, *stubs])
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
    prompts = varying - structure.downstream(graph, [image.name] if image else varying)
    ends += [node.output[0] for node in nodes if prompts.intersection(node.input)]
    ends += wanted[sum(map(len, recipe.head.by_level(recipe.outputs))) :]
    network = {name for node in nodes_for(graph, ends) for name in node.output}
    readers = [name for node in nodes if node.op_type not in SHAPE_ONLY for name in reads(node)]
    for node in (node for node in nodes if node.op_type in _PARTS_OF_A_LAYER):
        sources = [name for name in node.input if name in varying]
        constants = (view.value(name) for name in node.input if name not in varying)
        by_channel = all(each is not None and each.squeeze().ndim < 2 for each in constants)
        is_alone = any(readers.count(name) == 1 and name not in wanted for name in sources)
        # Dynamic quantisation multiplies a layer's sums by a scale that it computes beside them.
        is_scaling = node.op_type == "Mul" and view.source(node.input[0]).op_type == "Cast"
        if by_channel and is_alone and sources[0] in network and (len(sources) == 1 or is_scaling):
            network |= structure.upstream(graph, node.output)
    after = [node for node in nodes if node.output[0] in varying - network]
    crossing = {*wanted, *(name for node in after for name in reads(node))} & network & varying
    return [name for node in nodes for name in node.output if name in crossing]


def _varying(model: onnx.ModelProto) -> set[str]:
    """The tensors that differ from frame to frame, once the network's size is fixed."""
    graph, image = model.graph, image_input(model)
    sizes = {extra.name for extra in image.extras if extra.role != "mask"} if image else ()
    inputs = [value.name for value in structure.required_inputs(graph) if value.name not in sizes]
    found = structure.downstream(graph, inputs, SHAPE_ONLY)
    uneven = [node.output[0] for node in graph.node if node.op_type in _SHAPED_BY_VALUES]
    return found | structure.downstream(graph, found.intersection(uneven))


def load_whole(model: ModelSource, network: ModelSource | None) -> onnx.ModelProto:
    """A model, with the `network` before it if it is the post-processing of `split`."""
    recipe = find_recipe(loaded := load_model(model))
    if network is not None:
        return joined(load_model(network), loaded)
    if recipe and recipe.split:
        raise OnnxpostError(
            "this model is the post-processing that `split` wrote, and needs its network: `run` "
            "and `eval` take that with --network"
        )
    return loaded


def joined(network: onnx.ModelProto, post: onnx.ModelProto) -> onnx.ModelProto:
    """The preparation of frames, the network, what an NPU does to its outputs, and `post`."""
    if (recipe := find_recipe(post)) is None or (split := recipe.split) is None:
        raise OnnxpostError("--network is for a post-processing that `split` wrote: leave it out")
    _refuse_another_network(network, post, split)
    model, post = copy_of(upgrade(network, opset_of(post))), upgrade(post, opset_of(network))
    options, graph, ports = recipe.options, model.graph, split.tensors.values()
    image = canvas_input(model, options) if options.preprocess else None
    floats = {port: f"{_SCOPE}/{port}" for port in ports}
    clashing = make_room(graph, structure.all_names(post.graph))
    structure.rename(graph, clashing | recipe.renamed | floats)
    view = GraphView(graph, _SCOPE)
    for value in (value for value in network.graph.output if value.name in ports):
        names, given = [value.name, *quantisation_inputs(value.name)], [floats[value.name]]
        if split.is_channels_last(len(declared_shape(value))):
            given = [view.add("Transpose", *given, perm=[0, 2, 3, 1])]
        if split.is_quantised(dtype_of(value).kind):
            given = _quantised(view, given[0], signed=split.inputs == "int8")
        for source, name in zip(given, names, strict=False):
            view.insert(helper.make_node("Identity", [source], [name], view.new_name("output")))
    graph.input.extend(value for value in post.graph.input if value.name not in view.made_by)
    graph.node.extend(post.graph.node)
    graph.initializer.extend(post.graph.initializer)
    if image:
        front = Graph(opset_of(model))
        pixels, placement = declare_frames(front, image, options.replace(portable=False))
        front.output(recipe.spliced_name(image.name), pixels)
        if not options.frame:
            front.output(FRAME_SIZE_INPUT, front.pack([placement.y.frame, placement.x.frame]))
        model = append(model, front, {})
    structure.set_outputs(model.graph, post.graph.output)
    model.ir_version = max(model.ir_version, post.ir_version)
    stored = {RECIPE_KEY: recipe.replace(split=None).model_dump_json()}
    helper.set_model_props(model, structure.metadata_of(post) | stored)
    return model


def to_verify(
    original: Probe, post: onnx.ModelProto, network: onnx.ModelProto | None = None
) -> tuple[Probe, onnx.ModelProto]:
    """The uncut detector, rounded where the pair is, and the pair as one model."""
    recipe = read_recipe(post)
    assert recipe.split is not None
    network = copy_of(network or network_of(original.model, recipe.split))
    # Verification looks at all of the original's inputs, also those that only its decoding read.
    kept = {value.name for value in network.graph.input}
    wanted = structure.required_inputs(original.model.graph)
    network.graph.input.extend(value for value in wanted if value.name not in kept)
    ends = zip(recipe.split.tensors, network.graph.output, strict=True)
    rounded = {name: end for name, end in ends if recipe.split.is_quantised(dtype_of(end).kind)}
    if rounded:
        model = copy_of(upgrade(original.model, opset_of(post)))
        view = GraphView(model.graph, _SCOPE)
        exact = {name: f"{_SCOPE}/{name}" for name in rounded}  # the rounded ones take their names
        for node in nodes_for(model.graph, recipe.split.tensors):
            for listed in (node.input, node.output):
                listed[:] = [exact.get(name, name) for name in listed]
        for name in rounded:
            real = view.add("DequantizeLinear", *_quantised(view, exact[name]))
            kind = rounded[name].type.tensor_type.elem_type
            view.insert(helper.make_node("Cast", [real], [name], view.new_name("Cast"), to=kind))
        original = Probe(structure.in_order(model), original.names, recipe.options.size)
    return original, joined(network, post)


def _quantised(view: GraphView, name: str, signed: bool = False) -> list[str]:
    """The integers, the scale and the zero point of a tensor."""

    def as_int8(unsigned: str) -> str:
        wide = view.add("Cast", unsigned, to=TensorProto.INT32)
        return view.add("Cast", view.add("Sub", wide, np.array(128, np.int32)), to=TensorProto.INT8)

    real = view.add("Cast", name, to=TensorProto.FLOAT)
    stored, scale, zero = view.append(helper.make_node("DynamicQuantizeLinear", [real], [""] * 3))
    return [as_int8(stored), scale, as_int8(zero)] if signed else [stored, scale, zero]


def _refuse_another_network(network: onnx.ModelProto, post: onnx.ModelProto, split: Split) -> None:
    given = {value.name: declared_shape(value) for value in network.graph.output}
    for value in (value for value in post.graph.input if value.name in split.tensors.values()):
        shape = declared_shape(value)
        shape = (shape[0], shape[3], *shape[1:3]) if split.is_channels_last(len(shape)) else shape
        found = given.get(value.name, ())
        if len(found) != len(shape) or not structure.agree(found, shape):
            raise OnnxpostError(
                f"the network has no output {value.name} of the shape {list(shape)}: give the "
                "network that `split` wrote with this post-processing"
            )
