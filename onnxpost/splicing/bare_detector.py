"""The detector that we splice onto, and what its head is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.heads.observe import gather_evidence
from onnxpost.heads.recognise import Recognition, recognise
from onnxpost.model.probe import Probe
from onnxpost.model.structure import all_nodes, metadata_of
from onnxpost.spec.head import SCORE_COLUMNS
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import RECIPE_KEY
from onnxpost.splicing.quantised import COARSEST_SCORE_STEP, quantisation_step, readable_outputs
from onnxpost.utils.images import ImageSource

_MOST_OUTPUTS = 100


@dataclass(frozen=True)
class BareDetector:
    model: onnx.ModelProto
    probe: Probe
    recognition: Recognition
    named: tuple[str, ...]  # the tensors that the user asked for


def examine(
    model: onnx.ModelProto,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    *,
    images: ImageSource | Iterable[ImageSource] | None = None,
    choices: Mapping[str, Any] | None = None,
    complete: bool = True,
) -> BareDetector:
    """Run a detector and recognise its head. `outputs` are the tensors to read, if not its own.

    Unless `complete`, a head that still has a question for the user is returned, not refused.
    """
    _refuse_finished(model, reading_inside=bool(outputs))
    outputs = [outputs] if isinstance(outputs, str) else outputs
    asked = outputs or [value.name for value in model.graph.output]
    if len(asked) > _MOST_OUTPUTS:
        raise OnnxpostError(
            f"{len(asked):,} outputs are over the limit of {_MOST_OUTPUTS}: name those of the head "
            "with --outputs"
        )
    size = Options.parse(choices or {}).size
    names = readable_outputs(model.graph, asked)
    probe = Probe(model, names, size)
    recognition = recognise(gather_evidence(probe, ordered=bool(outputs)), head)
    # Only now is it known whether the scores are logits, which need no rescue from quantisation.
    plain = readable_outputs(model.graph, asked, logits=True)
    if recognition.head.activation != "none" and plain != names:
        probe = Probe(model, plain, size)
        recognition = recognise(gather_evidence(probe, ordered=bool(outputs)), head)
    _refuse_spoilt_scores(model.graph, recognition)
    if complete and recognition.question:
        raise OnnxpostError(recognition.question)
    return BareDetector(probe.model, probe, recognition, tuple(outputs or ()))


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
