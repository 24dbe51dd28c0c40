"""What a detector's file states, and the shapes that a run shows. Names decide nothing."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from onnxpost.errors import shape_text
from onnxpost.heads.pictures import ImageSize
from onnxpost.model.interface import class_names, metadata_literal, metadata_pair
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import RuntimeRefusal
from onnxpost.model.structure import (
    constant_value,
    metadata_of,
    nodes_for,
    producers,
    required_inputs,
    stored_tensors,
    upstream,
)
from onnxpost.model.tensors import Watcher
from onnxpost.reference.arrays import Array
from onnxpost.utils.text import some

_CONVOLUTIONS = {"Conv", "ConvInteger", "QLinearConv"}
_WITH_WEIGHTS = _CONVOLUTIONS | {"MatMul", "MatMulInteger", "Gemm"}
_PASSING_ON = {"Identity", "Cast", "Concat", "Split", "Slice", "Reshape", "Transpose", "Constant"}
_AFFINE = {"BatchNormalization", "Cast", "Mul", "Add"}
_FEWEST_FILTERS = 8
MOST_LISTED = 12
_LARGEST = 65_536  # of the numbers in metadata that are believed
# A model with less is a stand-in for a detector, and is not shown any pictures.
_FEWEST_WEIGHTS, _FEWEST_LAYERS = 10_000, 8


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    shape: tuple[int | None, ...]  # None where the length follows the input
    shapes_seen: tuple[tuple[int, ...], ...]  # in each run
    mean: float | None  # on noise; None where it only passes an input on, or is all 0
    last_operators: frozenset[str]  # those after the last layers with weights
    last_channels: tuple[int, ...]  # of those layers, in their order: one for each level

    def __str__(self) -> str:
        return f"{self.name} {shape_text(self.shape)}"


@dataclass(frozen=True, eq=False)
class Facts:
    outputs: tuple[Output, ...]
    ordered: bool  # the user named the outputs, in the head's order
    image_sizes: tuple[ImageSize, ...]  # in each run; empty if the model takes no image
    batch: int  # the images in the first run
    is_network: bool  # it takes an image, and has enough layers to find objects in it
    # From the metadata, where it has them:
    task: str | None
    end_to_end: bool
    keypoints: tuple[int, int] | None
    stated_size: ImageSize | None
    named_classes: int | None
    from_ultralytics: bool
    # From the graph:
    modulus: int | None  # by which it turns a place among all scores into a label
    input_scaling: tuple[float, float]  # the gain and the bias before the first convolution
    filter_norm: float | None  # of a typical filter of that convolution

    @property
    def shapes(self) -> str:
        """The outputs, as messages list them."""
        return some(self.outputs, MOST_LISTED)


def read_facts(probe: Probe, ordered: bool) -> Facts:
    """The facts about the tensors that `probe` watches. `ordered`: the user named them."""
    model, graph = probe.model, probe.model.graph
    outputs = tuple(_output(probe, name) for name in dict.fromkeys(probe.names))
    nodes = nodes_for(graph, probe.names)
    # Maps with 1 or 3 channels that are merely passed on only look like an image.
    image = None if all(_passes_on(graph, name) for name in probe.names) else probe.image
    is_network = (
        image is not None
        and sum(node.op_type in _WITH_WEIGHTS for node in nodes) >= _FEWEST_LAYERS
        and sum(math.prod(tensor.dims) for tensor in stored_tensors(model)) >= _FEWEST_WEIGHTS
    )
    first = _first_convolution(probe) if is_network else None
    named, keypoints = max(class_names(model), default=-1) + 1, _stated_pair(model, "kpt_shape")
    return Facts(
        outputs,
        ordered,
        image_sizes=tuple(image.size_in(each.feeds) for each in probe.samples) if image else (),
        batch=max(
            (len(each) for each in probe.samples[0].feeds.values() if each.ndim > 1), default=1
        ),
        is_network=is_network,
        task=metadata_of(model).get("task"),
        end_to_end=metadata_literal(model, "end2end") is True,
        keypoints=keypoints if keypoints and keypoints[1] in (2, 3) else None,
        stated_size=_stated_pair(model, "imgsz"),
        named_classes=named if 0 < named <= _LARGEST else None,
        from_ultralytics=bool(named and {"stride", "task"} & metadata_of(model).keys()),
        modulus=_modulus(graph, probe.names),
        input_scaling=_input_scaling(probe, first) if first else (1, 0),
        filter_norm=_filter_norm(graph, first) if first else None,
    )


def _output(probe: Probe, name: str) -> Output:
    graph, values = probe.model.graph, [sample.tensors[name] for sample in probe.samples]
    telling = values[0].any() and not _passes_on(graph, name)
    nodes = _last_nodes(graph, [name])
    weights = [constant_value(graph, node.input[1]) for node in nodes if node.op_type == "Conv"]
    return Output(
        name,
        probe.shape(name),
        shapes_seen=tuple(each.shape for each in values),
        mean=float(np.nan_to_num(values[0]).mean(dtype=float)) if telling else None,
        last_operators=frozenset(node.op_type for node in nodes),
        last_channels=tuple(len(each) for each in weights if each is not None),
    )


def _passes_on(graph: onnx.GraphProto, name: str) -> bool:
    sources, made_by = upstream(graph, [name]), producers(graph)
    operators = {made_by[each].op_type for each in sources & made_by.keys()}
    return operators <= _PASSING_ON and any(v.name in sources for v in required_inputs(graph))


def _last_nodes(graph: onnx.GraphProto, names: Sequence[str]) -> list[onnx.NodeProto]:
    """Those that lead to `names`, from the last layers with weights on."""
    made_by = producers(graph)
    layers = {name for name, node in made_by.items() if node.op_type in _WITH_WEIGHTS}
    return nodes_for(graph, names, layers)


def _stated_pair(model: onnx.ModelProto, key: str) -> tuple[int, int] | None:
    pair = metadata_pair(model, key)
    return pair if pair and max(pair) <= _LARGEST else None


def _modulus(graph: onnx.GraphProto, names: Sequence[str]) -> int | None:
    nodes = _last_nodes(graph, names)
    divisors = {node.input[1] for node in nodes if node.op_type == "Mod"}
    # Some exporters write the remainder of a place i as i - (i // n) * n.
    places = {node.output[1] for node in nodes if node.op_type == "TopK"}
    by = {n.output[0]: n.input[1] for n in nodes if n.op_type == "Div" and n.input[0] in places}
    for node in nodes:
        if node.op_type == "Mul" and node.input[0] in by:
            divisors |= {by[node.input[0]], node.input[1]}
    values = [constant_value(graph, name) for name in divisors]
    numbers = {int(value.item()) for value in values if value is not None and value.size == 1}
    return numbers.pop() if len(numbers) == 1 and min(numbers) > 0 else None


def _first_convolution(probe: Probe) -> onnx.NodeProto | None:
    nodes = nodes_for(probe.model.graph, probe.names)
    return next((node for node in nodes if node.op_type in _CONVOLUTIONS), None)


def _gain_and_bias(probe: Probe, name: str) -> tuple[Array, Array]:
    """Of a tensor that is linear in the image. It is measured, so any operators may make it."""
    assert probe.image is not None
    watch = Watcher(probe.model, [name])
    flat = [probe.feeds(np.full((*probe.image.size, 3), n, np.float32)) for n in (0, 1)]
    at_0, at_1 = (watch(feeds)[name] for feeds in flat)
    return at_1 - at_0, at_0


def _input_scaling(probe: Probe, convolution: onnx.NodeProto) -> tuple[float, float]:
    made_by, name = producers(probe.model.graph), convolution.input[0]
    while name in made_by and "QuantizeLinear" in made_by[name].op_type.replace("Deq", "Q"):
        name = made_by[name].input[0]
    if name in made_by:
        with suppress(RuntimeRefusal):
            gain, bias = _gain_and_bias(probe, name)
            return float(gain.mean()), float(bias.mean())
    return 1, 0


@np.errstate(all="ignore")
def trained_on_0_to_1(probe: Probe) -> bool:
    """Whether the first convolution's biases show that the inputs were not centred on 0.

    Batch normalisation takes each filter's gain times the mean input off its bias. So a line
    through the gains and the biases gives that mean, with an error.
    """
    convolution = _first_convolution(probe)
    if convolution is None or convolution.op_type == "QLinearConv":  # whose results are clipped
        return False
    name, nodes = convolution.output[0], probe.model.graph.node
    while len(users := [n for n in nodes if name in n.input]) == 1 and users[0].op_type in _AFFINE:
        name = users[0].output[0]
    with suppress(RuntimeRefusal):
        maps = (each[0].reshape(each.shape[1], -1) for each in _gain_and_bias(probe, name))
        gains, biases = (np.median(each, 1).astype(float) for each in maps)
        mean = -(gains @ biases) / (gains @ gains)
        error = np.sqrt(np.mean((biases + mean * gains) ** 2) / (gains @ gains))
        return bool(len(gains) >= _FEWEST_FILTERS and 3 * error < mean < 1.1)
    return False


def _filter_norm(graph: onnx.GraphProto, convolution: onnx.NodeProto) -> float | None:
    """With any batch normalisation folded in. Training scales it to suit the range of the input."""
    weights = constant_value(graph, convolution.input[1])
    if weights is None or convolution.op_type != "Conv":
        return None
    norms = np.linalg.norm(weights.reshape(len(weights), -1).astype(float), axis=1)
    for node in graph.node:
        if node.op_type == "BatchNormalization" and node.input[0] == convolution.output[0]:
            scale, variance = (constant_value(graph, node.input[at]) for at in (1, 4))
            if scale is None or variance is None:
                return None
            norms = norms * abs(scale) / np.sqrt(variance + 1e-5)
    # Filters that were never trained are all about as large.
    return float(np.median(norms)) if norms.std() > 0.2 * norms.mean() else None
