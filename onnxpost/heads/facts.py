"""What a detector's file states, and the shapes that a run shows. Names decide nothing."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx

from onnxpost.errors import shape_text
from onnxpost.heads.tuning import FEWEST_LAYERS, FEWEST_WEIGHTS, MOST
from onnxpost.model import structure
from onnxpost.model.interface import class_names, metadata_pair, prompt_inputs
from onnxpost.model.operators import CONVOLUTIONS, MOVING, QUANTISING, WEIGHTS_AT
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import RuntimeRefusal
from onnxpost.model.tensors import Watcher
from onnxpost.model.view import GraphView
from onnxpost.reference.arrays import Array
from onnxpost.utils.text import some

ImageSize = tuple[int, int]  # height and width
MOST_LISTED = 12
_LARGEST = 65_536  # of the numbers in metadata that are believed


class Output:
    """One of the tensors that a probe watches."""

    def __init__(self, probe: Probe, view: GraphView, name: str) -> None:
        values, nodes = [sample.tensors[name] for sample in probe.samples], view.last_nodes([name])
        self.name = name
        self.shape = probe.shape(name)  # None where the length follows the input
        self.shapes_seen = tuple(each.shape for each in values)  # in each run
        sources = structure.upstream(view.graph, [name])
        moved = {view.source(each).op_type for each in sources} <= {*MOVING, "Constant", ""}
        inputs = {value.name for value in structure.required_inputs(view.graph)}
        self.passes_on = moved and not inputs.isdisjoint(sources)
        self.is_telling = bool(values[0].any()) and not self.passes_on
        self.mean = float(np.nan_to_num(values[0]).mean(dtype=float)) if self.is_telling else 0
        self.last_operators = {node.op_type for node in nodes}  # after the layers with weights

    def __str__(self) -> str:
        return f"{self.name} {shape_text(self.shape)}"


class Facts:
    """About the tensors that `probe` watches. `ordered`: the user listed them in order."""

    def __init__(self, probe: Probe, ordered: bool) -> None:
        model, view, feeds = probe.model, GraphView(probe.model.graph), probe.samples[0].feeds
        self.ordered = ordered
        self.outputs = tuple(Output(probe, view, name) for name in dict.fromkeys(probe.names))
        self.shapes = some(self.outputs, MOST_LISTED)  # as messages list them
        # Maps with 1 or 3 channels that are merely passed on only look like an image.
        image = None if all(output.passes_on for output in self.outputs) else probe.image
        self.image_sizes = tuple(image.size_in(run.feeds) for run in probe.samples) if image else ()
        self.batch = max((len(each) for each in feeds.values() if each.ndim > 1), default=1)
        self.reads_text = any(feeds[each.name].dtype.kind == "i" for each in prompt_inputs(model))

        # From the metadata, where it has them.
        named, keypoints = max(class_names(model), default=-1) + 1, _stated_pair(model, "kpt_shape")
        self.task = (metadata := structure.metadata_of(model)).get("task")
        self.keypoints = keypoints if keypoints and keypoints[1] in (2, 3) else None
        self.stated_size = _stated_pair(model, "imgsz")
        self.named_classes = named if 0 < named <= _LARGEST else None
        self.from_ultralytics = bool(named and {"stride", "task"} & metadata.keys())

        # From the graph. Convolutions that all read the image itself find no objects in it.
        nodes = structure.nodes_for(model.graph, probe.names)
        layers = [node for node in nodes if node.op_type in WEIGHTS_AT]
        is_deep = len({node.input[0] for node in layers}) >= FEWEST_LAYERS
        stored = sum(math.prod(tensor.dims) for tensor in structure.stored_tensors(model))
        self.is_network = image is not None and is_deep and stored >= FEWEST_WEIGHTS
        values = (view.value(node.input[WEIGHTS_AT[node.op_type]]) for node in layers)
        weights = [each for each in values if each is not None]
        means = [f"{each.size} bins" for each in weights if _counts_up(each.ravel())]
        self.marks = {*(node.op_type for node in nodes), *means}
        sides = [each.shape[2] for each in weights if each.ndim == 4 and each.shape[1] == 3]
        self.has_wide_first_filters = max(sides, default=0) > 3  # as ResNet's and ViT's are
        self.modulus = _modulus(view, probe.names)
        first = next((n for n in layers if self.is_network and n.op_type in CONVOLUTIONS), None)
        self.input_scaling = _input_scaling(probe, view, first) if first else (1, 0)
        self.filter_norm = _filter_norm(view, first) if first else None


def _counts_up(weights: Array) -> bool:
    """Whether they are 0, 1, 2 and so on, perhaps quantised."""
    steps = np.diff(weights[:64].astype(float))
    return bool(len(steps) and steps.min() > 0 and np.ptp(steps) <= 1)


def _stated_pair(model: onnx.ModelProto, key: str) -> tuple[int, int] | None:
    pair = metadata_pair(model, key)
    return pair if pair and max(pair) <= _LARGEST else None


def _modulus(view: GraphView, names: Sequence[str]) -> int | None:
    """The number by which the graph turns a place among all scores into a label."""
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


def _input_scaling(probe: Probe, view: GraphView, first: onnx.NodeProto) -> tuple[float, float]:
    """The gain and the bias before the `first` convolution: measured, so any operators may do."""
    name = view.origin(first.input[0], {*QUANTISING, "DynamicQuantizeLinear"})
    if probe.image and name in view.made_by:
        with suppress(RuntimeRefusal):
            watch = Watcher(probe.model, [name])
            flat = [probe.feeds(np.full((*probe.image.size, 3), n, np.float32)) for n in (0, 1)]
            at_0, at_1 = (float(watch(feeds)[name].mean(dtype=float)) for feeds in flat)
            return at_1 - at_0, at_0
    return 1, 0


def _filter_norm(view: GraphView, convolution: onnx.NodeProto) -> float | None:
    """Of a typical filter, with any batch normalisation. Training suits it to the input's range."""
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
