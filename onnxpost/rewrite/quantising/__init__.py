"""Quantising a detector to int8, with onnxruntime's quantiser and ranges of our own.

1. `layers` folds the weights, and says which nodes can run in 8 bits.
2. `calibration` measures them on photos.
3. `quantised` writes the QDQ model. It needs no photos, so `verify` can repeat it.
4. `kernels` replaces the nodes that are slow on a CPU.
"""

import json

import numpy as np
import onnx
from onnx import helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.prune import keep, prune
from onnxpost.model.runtime import quantisation_tools
from onnxpost.model.structure import attributes_of, copy_of, metadata_of
from onnxpost.model.view import GraphView
from onnxpost.rewrite.quantising import layers
from onnxpost.rewrite.quantising.calibration import Calibration
from onnxpost.rewrite.quantising.kernels import straighten_silus, suit_the_cpu
from onnxpost.spec.recipe import Recipe, read_recipe

CALIBRATION_KEY = "onnxpost.calibration"
# Without VNNI, x86 adds two products in 16 bits, which hold 2 · 255 · 64 and no more.
_LARGEST_WEIGHT = 64
_DEAD = 1e-9  # a channel of weights this small would give its bias a scale of 0


def quantised(
    detector: onnx.ModelProto, ready: onnx.ModelProto, recipe: Recipe, calibration: Calibration
) -> onnx.ModelProto:
    """The detector in QDQ form. `ready` is what `ready_to_quantise` made of it."""
    tools, view = quantisation_tools(), GraphView((model := copy_of(ready)).graph, "int8")
    chosen = [v for k, v in layers.layers_of(view).items() if k not in calibration.float_layers]
    for conv, *_ in chosen:
        _correct_bias(view, conv, calibration)
    prune(model.graph)
    names = [node.name for layer in chosen for node in layer]
    kinds = sorted({node.op_type for layer in chosen for node in layer})
    ranges = {name: _exact(*each) for name, each in calibration.ranges.items()}
    quantiser = tools.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=True,
        weight_qType=tools.QuantType.QInt8,
        activation_qType=tools.QuantType.QUInt8,
        tensors_range=tools.calibrate.TensorsData(tools.CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=names,
        nodes_to_exclude=[],
        op_types_to_quantize=kinds,
        extra_options={},
    )
    quantiser.quantize_model()
    quantiser.model.topological_sort()
    model.graph.CopyFrom(quantiser.model.model.graph)
    _keep_in_float(view := GraphView(model.graph, "int8"), names)
    straighten_silus(view, names, on_bytes=recipe.options.fuse)
    if recipe.options.fuse:  # otherwise the model stays in the plain form that accelerators take
        suit_the_cpu(model, names)
    prune(model.graph)
    outputs = {value.name for value in detector.graph.output}
    keep(model.graph.output, lambda value: value.name in outputs)
    del model.graph.value_info[:]
    stored = {CALIBRATION_KEY: calibration.model_dump_json()}
    helper.set_model_props(model, metadata_of(detector) | stored)
    return model


def quantised_like(spliced: onnx.ModelProto, detector: onnx.ModelProto) -> onnx.ModelProto:
    """The detector that `spliced` should hold, from the float one and the stored calibration."""
    recipe, source = read_recipe(spliced), f"the metadata key {CALIBRATION_KEY} is lost or damaged"
    try:
        stored = Calibration.parse(json.loads(metadata_of(spliced)[CALIBRATION_KEY]), source)
    except (KeyError, ValueError, RecursionError):
        raise OnnxpostError(f"{source}: attach to the original model again") from None
    return quantised(detector, layers.ready_to_quantise(detector, recipe), recipe, stored)


def _exact(*bounds: float) -> tuple[np.ndarray, ...]:
    """Rounded so that their difference is exact, and every onnxruntime finds the same scale."""
    step = np.spacing(np.float32(max(map(abs, bounds)))) * 4
    return tuple(np.array(round(each / float(step)) * float(step), np.float32) for each in bounds)


def _correct_bias(view: GraphView, conv: onnx.NodeProto, calibration: Calibration) -> None:
    """Take from the bias what the rounding of the weights will add to each output on average."""
    weights, groups = view.weights(conv.input[1]), attributes_of(conv).get("group", 1)
    means = np.array(calibration.means.get(conv.input[0], ()))
    if len(means) != weights.shape[1] * groups:
        raise OnnxpostError("the model was calibrated on another detector: give its own original")
    taps = (weights * (abs(weights) > _DEAD)).reshape(*weights.shape[:2], -1)
    steps = abs(taps).max((1, 2), keepdims=True, initial=_DEAD) / _LARGEST_WEIGHT
    errors = (np.round(taps / steps) * steps - taps).sum(2)
    added = (errors * means.reshape(groups, -1).repeat(len(taps) // groups, 0)).sum(1)
    bias = sum(view.weights(name) for name in conv.input[2:] if name) - added
    changed = taps.reshape(weights.shape), bias.astype(np.float32)
    conv.input[1:] = [view.store(each) for each in changed]


def _keep_in_float(view: GraphView, in_8_bits: list[str]) -> None:
    """Put a Max before each float layer between 8-bit ones, or onnxruntime would quantise it."""
    for node in [n for n in view.graph.node if n.name not in in_8_bits and view.is_layer(n)]:
        if view.source(node.input[0], layers.SAME_SCALE).op_type == "DequantizeLinear":
            with view.before(node):
                node.input[0] = view.add("Max", node.input[0], np.array(np.finfo("f").min))
