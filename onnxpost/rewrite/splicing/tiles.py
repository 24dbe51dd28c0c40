"""Wrapping a finished model so that it runs on each tile of a frame."""

import onnx

from onnxpost.graphs import Graph, Value
from onnxpost.graphs.frames.formats import Frames, frame_input
from onnxpost.graphs.frames.tiles import merge_tiles, tile_windows
from onnxpost.model.interface import dtype_of
from onnxpost.model.structure import (
    FIRST_IR_WITH_OPTIONAL_INPUTS,
    all_names,
    copy_of,
    declared_shape,
    opset_of,
)
from onnxpost.model.tiled import LOOP_SCOPE, inner_name, move_into_loop
from onnxpost.rewrite.splicing.build import declare_params
from onnxpost.rewrite.splicing.outputs import publish
from onnxpost.spec.options import FRAME_INPUT
from onnxpost.spec.recipe import read_recipe
from onnxpost.spec.tiles import RAW_SCORES


def with_tiles(per_tile: onnx.ModelProto) -> onnx.ModelProto:
    """The whole model, from what `build` or `fuse` made. Without `--tile` that is it already."""
    recipe = read_recipe(per_tile)
    if not (options := recipe.options).tile:
        return per_tile
    graph, outputs = Graph(opset_of(per_tile)), per_tile.graph.output

    def one_tile(tile: Value) -> list[Value]:
        left, top, right, bottom = (windows[tile][at : at + 1] for at in range(4))
        crop = frames.crop(top, left, bottom, right)
        crop.edge.name = inner_name(FRAME_INPUT)
        results = [
            graph.existing(inner_name(each.name), [1, *declared_shape(each)[1:]], dtype_of(each))
            for each in outputs
        ]
        return [*results, crop]  # a graph keeps only what is returned

    with graph.scope(LOOP_SCOPE):
        frames = Frames(frame_input(graph, options.camera, 1), options.camera)
        windows = tile_windows(graph, options.camera.turned(frames.size), options)
        stacks = graph.loop(one_tile, [], windows.size())
    found = {each.name: stack.squeeze(1) for each, stack in zip(outputs, stacks, strict=False)}
    found["scores"] = found.pop(RAW_SCORES)
    del found["count"]
    merged = merge_tiles(
        windows, found, declare_params(graph, options), recipe.head.width("classes")
    )
    publish(graph, merged, options, 1)
    model = copy_of(per_tile)
    model.graph.CopyFrom(graph.to_graph(taken=all_names(per_tile.graph)))
    model.graph.name = per_tile.graph.name
    model.ir_version = max(model.ir_version, FIRST_IR_WITH_OPTIONAL_INPUTS)
    move_into_loop(per_tile, model)
    return model
