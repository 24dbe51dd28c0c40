"""A spliced model, cut after its detector, so that it can be fed any head outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import extract, part_after


class PostProcessor:
    """`cuts` are the head's outputs, with their types. `outputs` default to the model's own."""

    def __init__(
        self, model: onnx.ModelProto, cuts: Mapping[str, np.dtype[Any]], outputs: Sequence[str] = ()
    ) -> None:
        part, self._cuts = part_after(model, cuts, outputs), cuts
        self._session = Session(extract(part, outputs) if outputs else part, threads=1)

    def __call__(self, feeds: Tensors) -> Tensors:
        """`feeds` hold the head's outputs, in any type, beside the model's own inputs."""
        cuts = self._cuts.items()
        return self._session(feeds | {name: np.asarray(feeds[name], dtype) for name, dtype in cuts})
