"""Making a float detector ready for the quantiser, and finding what can run in 8 bits."""

import numpy as np
import onnx
from onnx import helper

from onnxpost.model.prune import freeze
from onnxpost.model.runtime import folded
from onnxpost.model.structure import copy_of, inlined
from onnxpost.model.view import GraphView
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.spec.recipe import Recipe

# They only move or pick values, so their inputs and outputs can share one scale.
SAME_SCALE = {"Concat", "MaxPool", "Reshape", "Resize", "Slice", "Split", "Transpose"}
_ARITHMETIC = {"Add", "Clip", "GlobalAveragePool", "LeakyRelu", "Mul", "Relu", "Sigmoid"}
_PER_CHANNEL_OPSET = 13
_ROOT_6 = np.sqrt(np.array(6, np.float32))

Layers = dict[str, list[onnx.NodeProto]]


def ready_to_quantise(detector: onnx.ModelProto, recipe: Recipe) -> onnx.ModelProto:
    """A float copy with folded weights, whose outputs include the tensors that the recipe reads."""
    source = copy_of(inlined(freeze(upgrade(detector, _PER_CHANNEL_OPSET))))
    inner = sorted({*recipe.outputs} - {value.name for value in source.graph.output})
    source.graph.output.extend(map(helper.make_empty_tensor_value_info, inner))
    model = folded(source)
    del model.opset_import[:]  # onnxruntime lists all that it knows, and quantises no duplicate
    model.opset_import.extend({each.domain: each for each in source.opset_import}.values())
    view = GraphView(model.graph, "int8")
    for conv, *_ in layers_of(view).values():
        _fold_hard_swish(view, conv)
    for node in model.graph.node:  # the quantiser goes by the names of nodes
        node.name = node.name or view.new_name(node.op_type)
    return model


def layers_of(view: GraphView) -> Layers:
    """By its output, each convolution with the nodes after it that can stay in 8 bits.

    The decoding is no part of any.
    """
    network = view.network(value.name for value in view.graph.output)
    layers, owners = Layers(), dict[str, str]()
    for node in (node for node in view.graph.node if network.intersection(node.output)):
        owner = next((owners[name] for name in node.input if name in owners), None)
        if node.op_type == "Conv" and view.value(node.input[1], ()) is not None:
            owner = node.output[0]
        elif owner is None or node.op_type not in SAME_SCALE | _ARITHMETIC:
            continue
        layers.setdefault(owner, []).append(node)
        owners |= dict.fromkeys(node.output, owner)
    return layers


def _fold_hard_swish(view: GraphView, conv: onnx.NodeProto) -> None:
    """x · clip(x + 3, 0, 6) / 6 is u · clip(u + √6 / 2, 0, √6) for u = x / √6, with no Div."""
    chain = view.readers(conv.output[0])
    if [node.op_type for node in chain] != ["Add", "Mul"]:
        return
    add, product = chain
    after = [*view.readers(add.output[0]), *view.readers(product.output[0])]
    if [node.op_type for node in after] != ["Clip", "Div"]:
        return
    clip, division = after
    numbers = [view.scalar(n.input, at) for n in (add, clip, division) for at in (1, 2)]
    if view.readers(clip.output[0]) == [product] and numbers == [3, None, 0, 6, 6, None]:
        conv.input[1:] = [view.store(view.weights(name) / _ROOT_6) for name in conv.input[1:]]
        add.input[1], clip.input[2] = view.store(_ROOT_6 / 2), view.store(_ROOT_6)
        product.output[0] = division.output[0]
        view.graph.node.remove(division)
