"""Moving a model into the Loop that runs it on each tile of a frame, and out of it again."""

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.model.prune import keep
from onnxpost.model.structure import FIRST_IR_WITH_OPTIONAL_INPUTS, copy_of, rename
from onnxpost.spec.options import FRAME_INPUT, TUNABLE_INPUTS
from onnxpost.spec.recipe import find_recipe
from onnxpost.spec.tiles import RAW_SCORES

LOOP_SCOPE = "tiles"  # of the nodes that cut the frame
_INNER = "onnxpost/tile/"  # before the names of the input and the outputs of the per-tile model


def inner_name(name: str) -> str:
    """What an input or an output of the per-tile model is called inside the Loop."""
    return _INNER + name


def tile_loop(model: onnx.ModelProto) -> onnx.NodeProto:
    """The Loop over tiles. Its outputs are those of the per-tile model, stacked."""
    for node in model.graph.node:
        if node.op_type == "Loop" and node.name.startswith(f"onnxpost/{LOOP_SCOPE}/"):
            return node
    raise OnnxpostError("this model has lost its loop over tiles: give it as onnxpost wrote it")


def in_loop(per_tile: onnx.ModelProto, outer: onnx.GraphProto) -> onnx.ModelProto:
    """`per_tile` in the Loop of `outer`, in place of the nodes that stand for its outputs.

    The weights go with it: onnxruntime optimises only those that belong to the Loop's own body.
    """
    model, source = copy_of(per_tile), copy_of(per_tile).graph
    model.graph.CopyFrom(outer)
    model.graph.name, loop = source.name, tile_loop(model)
    model.ir_version = max(model.ir_version, FIRST_IR_WITH_OPTIONAL_INPUTS)
    body, thresholds = loop.attribute[0].g, set(TUNABLE_INPUTS.values())
    outputs = [value.name for value in source.output]
    rename(source, {name: inner_name(name) for name in (FRAME_INPUT, *outputs)})
    keep(body.node, lambda node: {*node.input}.isdisjoint(map(inner_name, outputs)))
    del body.output[1:], loop.output[len(outputs) :]
    keep(source.initializer, lambda tensor: tensor.name not in thresholds)
    for field in ("node", "initializer", "sparse_initializer", "value_info", "output"):
        getattr(body, field).extend(getattr(source, field))
    known = {each.name for each in (*source.initializer, *model.graph.input)}
    model.graph.input.extend(value for value in source.input[1:] if value.name not in known)
    return model


def per_tile_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model that a tiled one runs on each tile. Any other model is returned as it is.

    It takes a frame, and gives padded detections whatever the layout in its recipe.
    """
    is_one = any(value.name == RAW_SCORES for value in model.graph.output)
    if is_one or (recipe := find_recipe(model)) is None or not recipe.options.tile:
        return model
    part, body = copy_of(model), tile_loop(model).attribute[0].g
    graph = part.graph
    del graph.node[:], graph.output[:], graph.value_info[:], graph.initializer[:]
    for field in ("node", "initializer", "sparse_initializer", "value_info"):
        getattr(graph, field).extend(getattr(body, field))
    keep(graph.node, lambda node: not node.name.startswith(f"onnxpost/{LOOP_SCOPE}/"))
    graph.initializer.extend(model.graph.initializer)
    graph.output.extend(body.output[1:])
    names = [inner_name(FRAME_INPUT), *(value.name for value in graph.output)]
    rename(graph, {name: name.removeprefix(_INNER) for name in names})
    shape = [1, *recipe.options.of_a_tile.camera.declared_shape]
    graph.input[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.UINT8, shape))
    return part
