"""Trained weights, told from other constants by their use in the graph, and what can ruin them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Flag, auto

import numpy as np
import onnx

from onnxpost.check.graphdiff.literals import Literal, values_of
from onnxpost.check.graphdiff.nodes import INPUT, Node, Reader
from onnxpost.check.graphdiff.order import arrange
from onnxpost.errors import OnnxpostError
from onnxpost.model.structure import stored_tensors
from onnxpost.utils.text import some

_LAYER = re.compile(r"Conv|Gemm|MatMul|Norm|PRelu|Einsum|Attention|LSTM|GRU")
_RETYPES = re.compile(r"(Cast|uantizeLinear)$")
_KEEPS_VALUES = re.compile(r"(Cast|uantizeLinear|Transpose|Reshape|Flatten|queeze)$")
_SHIFTS = re.compile(r"(Add|Mul)$")
_MIXES = re.compile(r"(Add|Sub|Mul|Div|Concat|Expand|Tile|Gather)$")
_CHOOSES = re.compile(r"Shape|TopK|NonZero|NonMaxSuppression|ArgMax")
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
# The gain of a kernel, and the size of any other weight, over the median of its kind. The public
# detectors that the tests use lie within these.
_USUAL = {True: (0.001, 60), False: (0, 1000)}


class _Takes(Flag):
    """Which of a node's constants are trained."""

    NOTHING = 0
    ALL = auto()  # a layer
    CHANNELS = auto()  # a bias or a scale for each channel, right after a layer
    TENSORS = auto()  # what is mixed in between layers, such as a position embedding


def mark_weights(nodes: Sequence[Node], hide: bool = False) -> None:
    """Mark the constants that a training or a calibration gives. `nodes` are in canonical order.

    With `hide`, only the type, the shape and any fault of each remain.
    """
    uses = [use for use in _weights(nodes) if not use[2].trained]
    faults = _faults({literal: kernel for _, _, literal, kernel in uses})
    for node, port, literal, _ in uses:
        marked = replace(literal, trained=True, fault=faults.get(literal, ""))
        if hide:
            text = f"{literal.form} trained" + (f" ({marked.fault})" if marked.fault else "")
            marked = replace(marked, text=text, values=None, hashed=True)
        if node.role == INPUT:
            node.attributes["default"] = marked
        else:
            node.operands[port] = marked


def refuse_nan_weights(model: onnx.ModelProto) -> None:
    """Raise if the training diverged. A NaN in another constant, such as a fill, is no fault."""
    floats = (each for each in stored_tensors(model) if each.data_type in _FLOATS)
    if any(np.isnan(values_of(tensor)).any() for tensor in floats):
        nodes = Reader(model, {each.name for each in model.graph.initializer}).nodes
        uses = _weights(arrange(nodes))
        if ruined := {node.name for node, _, each, _ in uses if np.isnan(_floats(each)).any()}:
            raise OnnxpostError(
                f"the weights of {some(sorted(ruined))} hold NaN, so the training or a conversion "
                "went wrong: export a sound checkpoint"
            )


def _weights(nodes: Sequence[Node]) -> Iterator[tuple[Node, int, Literal, bool]]:
    """Each use of a weight, and whether it is the kernel of a layer."""
    takes = _takers(nodes)
    for node in filter(_of_detector, nodes):
        quantises = "uantizeLinear" in node.op
        scales = "QLinear" in node.op or any("DynamicQ" in w.source.op for _, w in node.wires)
        default = [node.attributes["default"]] if "default" in node.attributes else []
        for port, literal in enumerate(default or node.operands):
            if not isinstance(literal, Literal) or literal.shape is None:
                continue
            long_axes = sum(length > 1 for length in literal.shape)
            if (quantises and port > 0) or (scales and not literal.shape):
                yield node, port, literal, False
            elif _Takes.ALL in takes[node] and "int64" not in literal.form:  # which is for shapes
                yield node, port, literal, long_axes > 1 or len(literal.shape) == 4
            # A number in the network's code is exported without axes, and a parameter with some.
            elif re.search("float|int8", literal.form) and (
                (_Takes.CHANNELS in takes[node] and long_axes == 1)
                or (_Takes.TENSORS in takes[node] and literal.shape)
            ):
                yield node, port, literal, False


def _takers(nodes: Sequence[Node]) -> dict[Node, _Takes]:
    """What each node takes. One that computes a constant takes what its readers do."""
    takes = defaultdict[Node, _Takes](lambda: _Takes.NOTHING)
    constant, pixels, distributions, layer_outputs, before_layer = (set[Node]() for _ in range(5))
    for node in nodes:
        sources = [wire.source for _, wire in node.wires if wire.source not in constant]
        data = sources[0] if sources else None
        if "default" in node.attributes or (node.is_operator and not (sources or node.members)):
            constant.add(node)
        elif _LAYER.search(node.op) and _of_detector(node) and len(sources) < len(node.operands):
            # Decoding has products too: the mean of a distribution, and corners from centres.
            decodes = data in distributions or any(c.shape == (4, 4) for c in node.literals())
            takes[node] = _Takes.NOTHING if decodes else _Takes.ALL
        elif _SHIFTS.search(node.op) and not layer_outputs.isdisjoint(sources):
            takes[node] = _Takes.CHANNELS
        elif node.role == INPUT or (node.op != "Shape" and not pixels.isdisjoint(sources)):
            pixels.add(node)
        if takes[node] or (data in layer_outputs and _RETYPES.search(node.op)):
            layer_outputs.add(node)
        if node.op.endswith("Softmax") or (data in distributions and _KEEPS_VALUES.search(node.op)):
            distributions.add(node)
    for node in reversed(nodes):
        for reader, port in node.readers:
            places = _CHOOSES.match(reader.op) or (port and reader.op in ("RoiAlign", "GridSample"))
            if node in constant and not places:
                takes[node] |= takes[reader]
            elif not places and (_Takes.ALL in takes[reader] or reader in before_layer):
                before_layer.add(node)
        if node in before_layer and node not in pixels and _MIXES.search(node.op):
            takes[node] |= _Takes.TENSORS if _of_detector(node) else _Takes.NOTHING
    return takes


def _of_detector(node: Node) -> bool:
    """`--fuse` moves the detector's last layers among our nodes."""
    return node.stage is None or "/fuse/" in node.name


def _faults(weights: dict[Literal, bool]) -> dict[Literal, str]:
    """What no training gives, for weights that are each a kernel or not."""
    faults, scales = {}, defaultdict[bool, dict[Literal, float]](dict)
    for literal, is_kernel in weights.items():
        values = _floats(literal)
        total = np.abs(values).sum(dtype=float)
        if not np.isfinite(total):
            faults[literal] = "not finite"
        elif values.size < 2 or not (is_kernel or "float" in literal.form):
            continue  # a single number or a zero point may well be 0
        elif not total:
            faults[literal] = "all zeros"
        elif "float" in literal.form:
            inputs = values.size / len(values) if is_kernel else 1
            scales[is_kernel][literal] = total / values.size * inputs**0.5
    for is_kernel, own in scales.items():
        low, high = np.multiply(_USUAL[is_kernel], np.median([*own.values()]))
        faults |= {each: "far out of scale" for each in own if not low < own[each] < high}
    return faults


def _floats(literal: Literal) -> np.ndarray:
    return np.asarray(literal.values() if literal.values else [], np.float32)
