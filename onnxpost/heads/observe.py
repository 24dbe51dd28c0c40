"""Gathering what a detector's values, operators and metadata say about its head."""

from collections.abc import Sequence

import onnx

from onnxpost.heads.evidence import Evidence, Output
from onnxpost.model.interface import class_names, image_input, metadata_literal, metadata_pair
from onnxpost.model.probe import Probe
from onnxpost.model.structure import (
    constant_value,
    metadata_of,
    producers,
    required_inputs,
    upstream,
)

_WITH_WEIGHTS = {"Conv", "ConvInteger", "QLinearConv", "MatMul", "MatMulInteger", "Gemm"}
_LARGEST = 65_536  # of the numbers in metadata that are believed
_PASSING_ON = {"Identity", "Cast", "Concat", "Split", "Slice", "Reshape", "Transpose", "Constant"}


def gather_evidence(probe: Probe, ordered: bool) -> Evidence:
    """`ordered` says that the user named the tensors that `probe` watches."""
    model = probe.model
    outputs = tuple(_observe(probe, name) for name in dict.fromkeys(probe.names))
    # Maps with 1 or 3 channels that are merely passed on only look like an image.
    image = image_input(model) if any(output.computed for output in outputs) else None
    named = max(class_names(model), default=-1) + 1
    keypoints = _stated_pair(model, "kpt_shape")
    return Evidence(
        outputs,
        ordered,
        image_sizes=tuple(image.size_in(each.feeds) for each in probe.samples) if image else (),
        task=metadata_of(model).get("task"),
        end_to_end=metadata_literal(model, "end2end") is True,
        keypoints=keypoints if keypoints and keypoints[1] in (2, 3) else None,
        stated_size=_stated_pair(model, "imgsz"),
        named_classes=named if 0 < named <= _LARGEST else None,
        modulus=_modulus(model.graph, probe.names),
    )


def _observe(probe: Probe, name: str) -> Output:
    graph = probe.model.graph
    sources, made_by = upstream(graph, [name]), producers(graph)
    operators = frozenset(made_by[each].op_type for each in sources & made_by.keys())
    from_inputs = any(value.name in sources for value in required_inputs(graph))
    values = [sample.tensors[name] for sample in probe.samples]
    return Output(
        name,
        probe.shape(name),
        values[0],
        shapes_seen=tuple(each.shape for each in values),
        computed=not (from_inputs and operators <= _PASSING_ON),
        operators=operators,
        last_operators=frozenset(node.op_type for node in _last_nodes(graph, [name])),
    )


def _last_nodes(graph: onnx.GraphProto, names: Sequence[str]) -> list[onnx.NodeProto]:
    """Those that lead to `names`, from the last layers with weights on."""
    made_by = producers(graph)
    layers = {name for name, node in made_by.items() if node.op_type in _WITH_WEIGHTS}
    return [made_by[name] for name in upstream(graph, names, layers) & made_by.keys()]


def _stated_pair(model: onnx.ModelProto, key: str) -> tuple[int, int] | None:
    pair = metadata_pair(model, key)
    return pair if pair and max(pair) <= _LARGEST else None


def _modulus(graph: onnx.GraphProto, names: Sequence[str]) -> int | None:
    divisors = {node.input[1] for node in _last_nodes(graph, names) if node.op_type == "Mod"}
    values = [constant_value(graph, name) for name in divisors]
    numbers = {int(value.item()) for value in values if value is not None and value.size == 1}
    return numbers.pop() if len(numbers) == 1 and min(numbers) > 0 else None
