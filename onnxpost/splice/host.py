"""The detector that we splice onto, and what its head is."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.heads import Head
from onnxpost.heads.evidence import Evidence, Output
from onnxpost.heads.recognise import Recognition, recognise
from onnxpost.model.interface import class_names, image_input
from onnxpost.model.probe import Probe
from onnxpost.model.structure import all_nodes, metadata_of, producers, required_inputs, upstream
from onnxpost.recipe import RECIPE_KEY
from onnxpost.splice.quantised import COARSEST_SCORE_STEP, quantisation_step, readable_outputs


@dataclass(frozen=True)
class Host:
    model: onnx.ModelProto
    probe: Probe
    recognition: Recognition
    named: tuple[str, ...]  # the tensors that the user asked for


def examine(
    model: onnx.ModelProto, head: str | Head = "auto", outputs: Sequence[str] | None = None
) -> Host:
    """Run a detector and recognise its head. `outputs` are the tensors to read, if not its own."""
    _refuse_finished(model, reading_inside=bool(outputs))
    names = readable_outputs(model.graph, outputs or [value.name for value in model.graph.output])
    probe = Probe(model, names)
    recognition = recognise(_gather_evidence(probe, ordered=bool(outputs)), head)
    _refuse_spoilt_scores(model.graph, recognition)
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
    for level in found.head.by_level(found.outputs):
        for tensor, name in level:
            step = quantisation_step(graph, name)
            if "classes" in tensor.columns and step > COARSEST_SCORE_STEP:
                raise OnnxpostError(
                    f"{name!r} is quantised with one scale of {step:.3g}, which rounds its scores "
                    "away. Leave the last nodes out of the quantisation, or name the tensor "
                    "before them with --outputs"
                )


def _gather_evidence(probe: Probe, ordered: bool) -> Evidence:
    model, image = probe.model, image_input(probe.model)
    made_by, inputs = producers(model.graph), {value.name for value in required_inputs(model.graph)}
    outputs = []
    for name in probe.names:
        sources = upstream(model.graph, [name])
        operators = {made_by[source].op_type for source in sources if source in made_by}
        computed = not (sources & inputs) or not operators <= {"Identity", "Cast"}
        outputs.append(Output(name, probe.shape(name), probe.samples[0].tensors[name], computed))
    size = image.size if image else None
    return Evidence(tuple(outputs), ordered, metadata_of(model), class_names(model), size)
