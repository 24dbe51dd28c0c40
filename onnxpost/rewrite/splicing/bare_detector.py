"""The detector that we splice onto, and what its head is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.heads.head_files import Wanted, look_up
from onnxpost.heads.recognition import Evidence, recognise
from onnxpost.heads.verdict import Recognition, UndecidedHead
from onnxpost.model.interface import why_no_image
from onnxpost.model.probe import Probe
from onnxpost.spec.options import Options, in_pixel_units

_MOST_OUTPUTS = 100


@dataclass(frozen=True)
class BareDetector:
    model: onnx.ModelProto
    probe: Probe
    recognition: Recognition


def examine(
    model: onnx.ModelProto,
    head: HeadSource | Wanted = "auto",
    outputs: Sequence[str] | None = None,
    *,
    evidence: Evidence | None = None,
    choices: Mapping[str, Any] | None = None,
    complete: bool = True,
) -> BareDetector:
    """Run a detector, and establish its head and its image preparation.

    `outputs` are the tensors to read, if not the model's own. `choices` are the user's options,
    which rule. Raises UndecidedHead if a question remains, unless `complete` is false.

    >>> import onnx
    >>> examine(onnx.load("yolov8n.onnx")).recognition.head.name
    'yolov8'
    """
    outputs = [outputs] if isinstance(outputs, str) else outputs
    names = outputs or [value.name for value in model.graph.output]
    if len(names) > _MOST_OUTPUTS:
        raise OnnxpostError(
            f"{len(names):,} outputs are over the limit of {_MOST_OUTPUTS}: name those of the head "
            "with --outputs"
        )
    choices, evidence = in_pixel_units(choices or {}), evidence or Evidence()
    wanted = head if isinstance(head, Wanted) else None if head == "auto" else look_up(head)
    size = Options.parse({**(wanted.heads[0].defaults if wanted else {}), **choices}).size
    probe = Probe(model, names, size)
    has_photos = evidence.images is not None or evidence.expected or evidence.labelled
    if has_photos and probe.image is None:
        raise OnnxpostError(f"{why_no_image(model)}, so it cannot be tested on photos: drop them")
    found = recognise(probe, wanted, choices, evidence, ordered=bool(outputs))
    if complete and found.question:
        raise UndecidedHead(found.question)
    usual = Options.parse(found.head.defaults).size
    if probe.image and usual not in (None, size, probe.image.size):
        probe = Probe(probe.model, names, usual)
    return BareDetector(probe.model, probe, found)
