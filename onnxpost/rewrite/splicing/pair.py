"""The two files of `split` as one model, which takes frames as if `attach` had written it.

Each tensor between them is quantised over its own range in each run. That stands in for an NPU,
whose compiler fixes the ranges on photos, and rounds the layers before too.
"""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph
from onnxpost.model.interface import dtype_of
from onnxpost.model.load import ModelSource, load_model
from onnxpost.model.probe import Probe
from onnxpost.model.structure import (
    all_names,
    copy_of,
    declared_shape,
    in_order,
    metadata_of,
    nodes_for,
    opset_of,
    rename,
    required_inputs,
)
from onnxpost.model.view import GraphView
from onnxpost.rewrite.splicing.append import append, make_room
from onnxpost.rewrite.splicing.cut import network_of
from onnxpost.rewrite.splicing.frames import canvas_input, declare_frames
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.spec.recipe import RECIPE_KEY, find_recipe, read_recipe
from onnxpost.spec.split import FRAME_SIZE_INPUT, Split, quantisation_inputs

_SCOPE = "onnxpost/npu"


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
    ends = [
        helper.make_value_info(value.name, value.type)
        for value in graph.output
        if value.name in ports
    ]
    floats = {port: f"{_SCOPE}/{port}" for port in ports}
    rename(graph, make_room(graph, all_names(post.graph)) | recipe.renamed | floats)
    view = GraphView(graph, _SCOPE)
    for value in ends:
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
    del model.graph.output[:]
    model.graph.output.extend(post.graph.output)
    model.ir_version = max(model.ir_version, post.ir_version)
    stored = {RECIPE_KEY: recipe.replace(split=None).model_dump_json()}
    helper.set_model_props(model, metadata_of(post) | stored)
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
    network.graph.input.extend(
        v for v in required_inputs(original.model.graph) if v.name not in kept
    )
    ends = zip(recipe.split.tensors, network.graph.output, strict=True)
    rounded = {name: end for name, end in ends if recipe.split.is_quantised(dtype_of(end).kind)}
    if rounded:
        model = copy_of(upgrade(original.model, opset_of(post)))
        view = GraphView(model.graph, _SCOPE)
        for name, exact in _set_apart(model.graph, recipe.split.tensors, rounded).items():
            real = view.add("DequantizeLinear", *_quantised(view, exact))
            kind = rounded[name].type.tensor_type.elem_type
            view.insert(helper.make_node("Cast", [real], [name], view.new_name("Cast"), to=kind))
        original = Probe(in_order(model), original.names, recipe.options.size)
    return original, joined(network, post)


def _set_apart(
    graph: onnx.GraphProto, cut: Collection[str], names: Collection[str]
) -> dict[str, str]:
    """Give these tensors other names before the cut, so that new ones can take theirs."""
    renamed = {name: f"{_SCOPE}/{name}" for name in names}
    for node in nodes_for(graph, cut):
        for listed in (node.input, node.output):
            listed[:] = [renamed.get(name, name) for name in listed]
    return renamed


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
        if len(found) != len(shape) or any(
            isinstance(a, int) and isinstance(b, int) and a != b
            for a, b in zip(found, shape, strict=True)
        ):
            raise OnnxpostError(
                f"the network has no output {value.name} of the shape {list(shape)}: give the "
                "network that `split` wrote with this post-processing"
            )
