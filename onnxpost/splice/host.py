"""The detector that we splice onto, and what its head is."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.heads.evidence import Evidence, Output
from onnxpost.heads.recognise import Recognition, recognise
from onnxpost.heads.spec import SCORE_COLUMNS
from onnxpost.model.interface import class_names, image_input, metadata_literal
from onnxpost.model.probe import Probe
from onnxpost.model.structure import all_nodes, metadata_of, producers, required_inputs, upstream
from onnxpost.recipe import RECIPE_KEY
from onnxpost.splice.quantised import (
    COARSEST_SCORE_STEP,
    constant_value,
    quantisation_step,
    readable_outputs,
)

_WITH_WEIGHTS = {"Conv", "ConvInteger", "QLinearConv", "MatMul", "MatMulInteger", "Gemm"}
MOST_OUTPUTS = 100
_LARGEST = 65_536  # of the numbers in metadata that are believed
_PASSING_ON = {"Identity", "Cast", "Concat", "Split", "Slice", "Reshape", "Transpose", "Constant"}


@dataclass(frozen=True)
class Host:
    model: onnx.ModelProto
    probe: Probe
    recognition: Recognition
    named: tuple[str, ...]  # the tensors that the user asked for


def examine(
    model: onnx.ModelProto,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    *,
    complete: bool = True,
) -> Host:
    """Run a detector and recognise its head. `outputs` are the tensors to read, if not its own.

    Unless `complete`, a head that still has a question for the user is returned, not refused.
    """
    _refuse_finished(model, reading_inside=bool(outputs))
    asked = outputs or [value.name for value in model.graph.output]
    if len(asked) > MOST_OUTPUTS:
        raise OnnxpostError(
            f"{len(asked):,} outputs are over the limit of {MOST_OUTPUTS}: name those of the head "
            "with --outputs"
        )
    probe = Probe(model, names := readable_outputs(model.graph, asked))
    recognition = recognise(_gather_evidence(probe, ordered=bool(outputs)), head)
    plain = readable_outputs(model.graph, asked, logits=True)
    if recognition.head.activation != "none" and plain != names:
        probe = Probe(model, plain)
        recognition = recognise(_gather_evidence(probe, ordered=bool(outputs)), head)
    _refuse_spoilt_scores(model.graph, recognition)
    if complete and recognition.question:
        raise OnnxpostError(recognition.question)
    return Host(model, probe, recognition, tuple(outputs or ()))


def _refuse_finished(model: onnx.ModelProto, reading_inside: bool) -> None:
    if RECIPE_KEY in metadata_of(model):
        raise OnnxpostError(
            "onnxpost has already spliced post-processing onto this model. Attach to the original "
            "detector; `onnxpost inspect` shows this one's recipe"
        )
    for node in () if reading_inside else all_nodes(model):
        if node.op_type == "NonMaxSuppression" or (node.domain and "NMS" in node.op_type):
            raise OnnxpostError(
                f"this model already has NMS (a {node.op_type} node). Export it without NMS, or "
                "name the tensors before it with --outputs"
            )


def _refuse_spoilt_scores(graph: onnx.GraphProto, found: Recognition) -> None:
    if found.head.activation != "none":  # logits bear coarse steps
        return
    for level in found.head.by_level(found.outputs):
        for tensor, name in level:
            step = quantisation_step(graph, name)
            if {*SCORE_COLUMNS} & {*tensor.columns} and step > COARSEST_SCORE_STEP:
                raise OnnxpostError(
                    f"{name!r} is quantised with one scale of {step:.3g}, which rounds its scores "
                    "away. Leave the last nodes out of the quantisation, or name the tensor "
                    "before them with --outputs"
                )


def _gather_evidence(probe: Probe, ordered: bool) -> Evidence:
    model, image = probe.model, image_input(probe.model)
    made_by, inputs = producers(model.graph), {value.name for value in required_inputs(model.graph)}
    layers = {name for name, node in made_by.items() if node.op_type in _WITH_WEIGHTS}
    outputs, divisors = [], set()
    for name in dict.fromkeys(probe.names):
        sources = upstream(model.graph, [name])
        last = [made_by[each] for each in upstream(model.graph, [name], layers) & made_by.keys()]
        operators = frozenset(made_by[each].op_type for each in sources & made_by.keys())
        values = [sample.tensors[name] for sample in probe.samples]
        outputs.append(
            Output(
                name,
                probe.shape(name),
                values[0],
                shapes_seen=tuple(each.shape for each in values),
                computed=not (sources & inputs) or not operators <= _PASSING_ON,
                operators=operators,
                last_operators=frozenset(node.op_type for node in last),
            )
        )
        divisors |= {node.input[1] for node in last if node.op_type == "Mod"}
    if not any(output.computed for output in outputs):
        image = None  # maps with 1 or 3 channels only look like one
    fed = [sample.feeds[image.name].shape for sample in probe.samples] if image else []
    first, second = image.spatial_axes if image else (0, 0)
    named = max(class_names(model), default=-1) + 1
    keypoints = _pair(model, "kpt_shape")
    return Evidence(
        tuple(outputs),
        ordered,
        image_sizes=tuple((shape[first], shape[second]) for shape in fed),
        task=metadata_of(model).get("task"),
        end_to_end=metadata_literal(model, "end2end") is True,
        keypoints=keypoints if keypoints and keypoints[1] in (2, 3) else None,
        stated_size=_pair(model, "imgsz"),
        named_classes=named if 0 < named <= _LARGEST else None,
        modulus=_modulus(model.graph, divisors),
    )


def _pair(model: onnx.ModelProto, key: str) -> tuple[int, int] | None:
    match metadata_literal(model, key):
        case [int(first), int(second)] if 0 < min(first, second) <= max(first, second) <= _LARGEST:
            return first, second
    return None


def _modulus(graph: onnx.GraphProto, divisors: set[str]) -> int | None:
    values = [constant_value(graph, name) for name in divisors]
    numbers = {int(value.item()) for value in values if value is not None and value.size == 1}
    return numbers.pop() if len(numbers) == 1 and min(numbers) > 0 else None
