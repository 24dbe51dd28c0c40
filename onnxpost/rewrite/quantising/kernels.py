"""Rewrites of a quantised detector that avoid onnxruntime's slow kernels."""

from collections.abc import Collection

import numpy as np
import onnx

from onnxpost.model.structure import attributes_of, declared_shape
from onnxpost.model.view import GraphView

_CHANNELS_LAST, _CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]  # in which onnxruntime convolves
# A gate that rises straight from -2.65 to 2.65 fits a SiLU best. Later layers lose AP by it.
_HARD_REACH, _HARD_ERROR, _FIRST_SILUS = 2.65, 0.14, 2
_NEAREST = {
    "mode": b"nearest",
    "coordinate_transformation_mode": b"asymmetric",
    "nearest_mode": b"floor",
}


def straighten_silus(view: GraphView, in_8_bits: Collection[str], on_bytes: bool) -> None:
    """Make hard swishes of the first SiLUs, where the two are within about one 8-bit step.

    A sigmoid is looked up byte by byte, and the first maps are the largest. A hard sigmoid only
    clips the bytes. It gives the same values whether it is written so or as the usual operator.
    """
    sigmoids = [n for n in view.graph.node if n.op_type == "Sigmoid" and n.name in in_8_bits]
    for sigmoid in sigmoids[:_FIRST_SILUS]:
        source, (quantiser,) = view.source(x := sigmoid.input[0]), view.readers(sigmoid.output[0])
        step, zero = (view.scalar(source.input, at) for at in (1, 2))
        (gate,) = view.readers(quantiser.output[0])
        is_silu = all(n.op_type == "Mul" and x in n.input for n in view.readers(gate.output[0]))
        if is_silu and _HARD_ERROR <= step <= 1 and (reach := round(_HARD_REACH / step)) <= zero:
            view.become(sigmoid, "HardSigmoid", x, alpha=0.5 / reach / step, beta=0.5)
            quantiser.input[1] = gate.input[1] = view.store(np.array(0.5 / reach, np.float32))
            if on_bytes:
                low, high = (view.store(np.array(zero + n, np.uint8)) for n in (-reach, reach))
                view.become(quantiser, "Clip", source.input[0], low, high)
                gate.input[2] = low


def suit_the_cpu(model: onnx.ModelProto, in_8_bits: Collection[str]) -> None:
    """These rewrites change no value, but they would take the detector off an accelerator."""
    view, typed = GraphView(model.graph, "int8"), onnx.shape_inference.infer_shapes(model).graph
    shapes = {value.name: declared_shape(value)[1:] for value in typed.value_info}
    for node in [n for n in model.graph.node if n.name in in_8_bits]:
        sizes = [n for name in (node.input[0], node.output[0]) for n in shapes.get(name, ())]
        match node.op_type, sizes:
            case "Conv", [3, int(height), int(width), _, _, int(half)] if width == 2 * half:
                _convolve_pixel_pairs(view, node, height, width)
            case "Resize", [_, int(height), int(width), _, *new] if new == [2 * height, 2 * width]:
                _copy_whole_cells(view, node, height, width)


def _convolve_pixel_pairs(view: GraphView, conv: onnx.NodeProto, height: int, width: int) -> None:
    """Make two output pixels from cells of four input pixels, in a third of the time.

    The quick kernel needs a multiple of four channels, and an image has three.
    """
    found, (pixels, *stored) = attributes_of(conv), map(view.source, conv.input)
    top, left, bottom, _ = found.get("pads", [0] * 4)
    is_plain = max(found.get("group", 1), *found.get("dilations", [1])) == 1
    if not (is_plain and found.get("strides") == [2, 2] and 0 < left <= 4 and width % 4 == 0):
        return
    weights = view.weights(stored[0].input[0])
    count, _, rows, columns = weights.shape
    taps = -(-(6 - left + columns) // 4)
    paired = np.zeros((2, count, 3, rows, 4 * taps), np.int8)
    for pixel, start in enumerate((4 - left, 6 - left)):
        paired[pixel, ..., start : start + columns] = weights
    paired = paired.reshape(-1, 3, rows, taps, 4).transpose(0, 1, 4, 2, 3)
    for node in stored:  # the weights and the bias, with their scales and zero points
        node.input[:] = [view.store(np.concatenate([view.weights(n)] * 2)) for n in node.input]
    stored[0].input[0] = view.store(paired.reshape(-1, 12, rows, taps))
    (quantiser,) = view.readers(conv.output[0])
    with view.before(quantiser):
        cells = view.add("Reshape", pixels.input[0], np.array([0, 3, -1, 4]))
        cells = view.add("Transpose", cells, perm=[0, 2, 1, 3])
        cells = view.add("Reshape", cells, np.array([0, height, -1, 12]))
        cells = view.add("Transpose", cells, perm=_CHANNELS_FIRST)
        cells = view.add("DequantizeLinear", cells, *pixels.input[1:])
        pads = [top, 1, bottom, taps - 2]
        pairs = view.add("Conv", cells, *conv.input[1:], strides=[2, 1], pads=pads)
        pairs = view.add("QuantizeLinear", pairs, *quantiser.input[1:])
        pairs = view.add("Transpose", pairs, perm=_CHANNELS_LAST)
        result = view.add("Reshape", pairs, np.array([0, 0, -1, count]))
    view.become(quantiser, "Transpose", result, perm=_CHANNELS_FIRST)


def _copy_whole_cells(view: GraphView, resize: onnx.NodeProto, height: int, width: int) -> None:
    """Double a map with Gather, since Resize copies its bytes one at a time."""
    if _NEAREST.items() <= attributes_of(resize).items():
        (quantiser,) = view.readers(resize.output[0])
        with view.before(quantiser):
            cells = view.source(resize.input[0]).input[0]
            cells = view.add("Transpose", cells, perm=_CHANNELS_LAST)
            for axis, side in ((2, width), (1, height)):
                cells = view.add("Gather", cells, np.arange(2 * side) // 2, axis=axis)
        view.become(quantiser, "Transpose", cells, perm=_CHANNELS_FIRST)
