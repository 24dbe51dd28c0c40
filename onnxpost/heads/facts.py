"""What a detector's file states, and the shapes that a run shows. Names decide nothing."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from onnxpost.errors import shape_text
from onnxpost.heads.pictures import ImageSize
from onnxpost.heads.tuning import FEWEST_LAYERS, FEWEST_WEIGHTS, MOST, STANDARD_ERRORS
from onnxpost.model.interface import class_names, metadata_literal, metadata_pair, prompt_inputs
from onnxpost.model.operators import CONVOLUTIONS, MOVING, QUANTISING, WEIGHTS_AT
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import RuntimeRefusal
from onnxpost.model.structure import (
    metadata_of,
    nodes_for,
    required_inputs,
    stored_tensors,
    upstream,
)
from onnxpost.model.tensors import Watcher
from onnxpost.model.view import GraphView
from onnxpost.reference.arrays import Array
from onnxpost.utils.text import some

_AFFINE = {"BatchNormalization", "Cast", "Mul", "Add"}
MOST_LISTED = 12
_LARGEST = 65_536  # of the numbers in metadata that are believed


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
    marks: frozenset[str]  # its operators, and "16 bins" for a mean over so many
    reads_text: bool
    has_wide_first_filters: bool  # over 3×3, as ResNet's and ViT's are
    modulus: int | None  # by which it turns a place among all scores into a label
    input_scaling: tuple[float, float]  # the gain and the bias before the first convolution
    filter_norm: float | None  # of a typical filter of that convolution

    @property
    def shapes(self) -> str:
        """The outputs, as messages list them."""
        return some(self.outputs, MOST_LISTED)


def read_facts(probe: Probe, ordered: bool) -> Facts:
    """The facts about the tensors that `probe` watches. `ordered`: the user named them."""
    model, view = probe.model, GraphView(probe.model.graph)
    nodes = nodes_for(model.graph, probe.names)
    # Maps with 1 or 3 channels that are merely passed on only look like an image.
    image = None if all(_passes_on(view, name) for name in probe.names) else probe.image
    weights = [view.value(n.input[WEIGHTS_AT[n.op_type]]) for n in nodes if n.op_type in WEIGHTS_AT]
    means = [each.size for each in weights if each is not None and _counts_up(each.ravel())]
    # Convolutions that all read the image itself find no objects in it.
    sources = {node.input[0] for node in nodes if node.op_type in WEIGHTS_AT}
    stored = sum(math.prod(tensor.dims) for tensor in stored_tensors(model))
    is_network = image is not None and len(sources) >= FEWEST_LAYERS and stored >= FEWEST_WEIGHTS
    first = _first_convolution(probe) if is_network else None
    named, keypoints = max(class_names(model), default=-1) + 1, _stated_pair(model, "kpt_shape")
    return Facts(
        tuple(_output(probe, view, name) for name in dict.fromkeys(probe.names)),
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
        marks=frozenset([*(node.op_type for node in nodes), *(f"{n} bins" for n in means)]),
        reads_text=any(
            probe.samples[0].feeds[v.name].dtype.kind == "i" for v in prompt_inputs(model)
        ),
        has_wide_first_filters=any(
            w is not None and w.ndim == 4 and w.shape[1] == 3 < w.shape[2] for w in weights
        ),
        modulus=_modulus(view, probe.names),
        input_scaling=_input_scaling(probe, view, first) if first else (1, 0),
        filter_norm=_filter_norm(view, first) if first else None,
    )


def _counts_up(weights: Array) -> bool:
    """Whether they are 0, 1, 2 and so on, perhaps quantised."""
    steps = np.diff(weights[:64].astype(float))
    return bool(len(steps) and steps.min() > 0 and np.ptp(steps) <= 1)


def _output(probe: Probe, view: GraphView, name: str) -> Output:
    values, nodes = [sample.tensors[name] for sample in probe.samples], view.last_nodes([name])
    telling = values[0].any() and not _passes_on(view, name)
    weights = [view.value(node.input[1]) for node in nodes if node.op_type == "Conv"]
    return Output(
        name,
        probe.shape(name),
        shapes_seen=tuple(each.shape for each in values),
        mean=float(np.nan_to_num(values[0]).mean(dtype=float)) if telling else None,
        last_operators=frozenset(node.op_type for node in nodes),
        last_channels=tuple(len(each) for each in weights if each is not None),
    )


def _passes_on(view: GraphView, name: str) -> bool:
    sources = upstream(view.graph, [name])
    moved = {view.source(each).op_type for each in sources} <= {*MOVING, "Constant", ""}
    return moved and any(value.name in sources for value in required_inputs(view.graph))


def _stated_pair(model: onnx.ModelProto, key: str) -> tuple[int, int] | None:
    pair = metadata_pair(model, key)
    return pair if pair and max(pair) <= _LARGEST else None


def _modulus(view: GraphView, names: Sequence[str]) -> int | None:
    nodes = view.last_nodes(names)
    divisors = {node.input[1] for node in nodes if node.op_type == "Mod"}
    # Some exporters write the remainder of a place i as i - (i // n) * n.
    places = {node.output[1] for node in nodes if node.op_type == "TopK"}
    by = {n.output[0]: n.input[1] for n in nodes if n.op_type == "Div" and n.input[0] in places}
    for node in nodes:
        if node.op_type == "Mul" and node.input[0] in by:
            divisors |= {by[node.input[0]], node.input[1]}
    numbers = {view.scalar([name], 0) for name in divisors} - {None}
    return int(numbers.pop()) if len(numbers) == 1 and min(numbers) >= 1 else None


def _first_convolution(probe: Probe) -> onnx.NodeProto | None:
    nodes = nodes_for(probe.model.graph, probe.names)
    return next((node for node in nodes if node.op_type in CONVOLUTIONS), None)


def _gain_and_bias(probe: Probe, name: str) -> tuple[Array, Array]:
    """Of a tensor that is linear in the image. It is measured, so any operators may make it."""
    assert probe.image is not None
    watch = Watcher(probe.model, [name])
    flat = [probe.feeds(np.full((*probe.image.size, 3), n, np.float32)) for n in (0, 1)]
    at_0, at_1 = (watch(feeds)[name] for feeds in flat)
    return at_1 - at_0, at_0


def _input_scaling(probe: Probe, view: GraphView, first: onnx.NodeProto) -> tuple[float, float]:
    name = view.origin(first.input[0], {*QUANTISING, "DynamicQuantizeLinear"})
    if name in view.made_by:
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
    convolution, view = _first_convolution(probe), GraphView(probe.model.graph)
    if convolution is None or convolution.op_type == "QLinearConv":  # whose results are clipped
        return False
    name = convolution.output[0]
    while len(users := view.readers(name)) == 1 and users[0].op_type in _AFFINE:
        name = users[0].output[0]
    with suppress(RuntimeRefusal):
        maps = (each[0].reshape(each.shape[1], -1) for each in _gain_and_bias(probe, name))
        gains, biases = (np.median(each, 1).astype(float) for each in maps)
        mean = -(gains @ biases) / (gains @ gains)
        error = np.sqrt(np.mean((biases + mean * gains) ** 2) / (gains @ gains))
        return bool(STANDARD_ERRORS * error < mean < 1)
    return False


def _filter_norm(view: GraphView, convolution: onnx.NodeProto) -> float | None:
    """With any batch normalisation folded in. Training scales it to suit the range of the input."""
    weights = view.value(convolution.input[1], ())
    if weights is None or convolution.op_type != "Conv":
        return None
    norms = np.linalg.norm(weights.reshape(len(weights), -1).astype(float), axis=1)
    for node in view.readers(convolution.output[0]):
        if node.op_type == "BatchNormalization":
            scale, variance = (view.value(node.input[at], ()) for at in (1, 4))
            if scale is None or variance is None:
                return None
            norms = norms * abs(scale) / np.sqrt(variance + 1e-5)
    # Filters that were never trained are all about as large.
    return float(np.median(norms)) if norms.std() > (1 - MOST) * norms.mean() else None
