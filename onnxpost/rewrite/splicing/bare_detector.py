"""The detector that we splice onto, and what its head is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.heads.pictures import read_photos
from onnxpost.heads.recognition import recognise
from onnxpost.heads.verdict import Recognition, UndecidedHead
from onnxpost.model.probe import Probe
from onnxpost.spec.options import Options, in_pixel_units
from onnxpost.utils.images import ImageSource

_MOST_OUTPUTS = 100


@dataclass(frozen=True)
class BareDetector:
    model: onnx.ModelProto
    probe: Probe
    recognition: Recognition


def examine(
    model: onnx.ModelProto,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    *,
    images: ImageSource | Iterable[ImageSource] | None = None,
    choices: Mapping[str, Any] | None = None,
    complete: bool = True,
) -> BareDetector:
    """Run a detector, and establish its head and its image preparation.

    `outputs` are the tensors to read, if not the model's own. `images` are unlabelled photos to
    test on, and `choices` the user's options, which rule. Raises UndecidedHead if a question
    remains, unless `complete` is false.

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
    choices = in_pixel_units(choices or {})
    probe = Probe(model, names, Options.parse(choices).size)
    photos = () if images is None else read_photos(images, probe.image)
    found = recognise(probe, head, ordered=bool(outputs), choices=choices, photos=photos)
    if complete and found.question:
        raise UndecidedHead(found.question)
    return BareDetector(probe.model, probe, found)
