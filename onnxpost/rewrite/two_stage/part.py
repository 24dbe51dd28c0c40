"""A network that is run on pooled regions: the box head or the mask head."""

from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.errors import OnnxpostError, shape_text
from onnxpost.model.interface import dtype_of
from onnxpost.model.prune import without_inner_shapes
from onnxpost.model.runtime import RuntimeRefusal, Session
from onnxpost.model.structure import copy_of, declared_shape, inlined, required_inputs
from onnxpost.model.view import GraphView
from onnxpost.rewrite.splicing.upgrade import upgrade

_TRIAL_REGIONS = 3


class Part:
    """A head at the chain's opset, that gives logits and takes any number of regions if it can.

    `activation` is the operator that the chain applies to those logits.
    """

    def __init__(self, role: str, model: onnx.ModelProto, opset: int, activation: str) -> None:
        inputs = required_inputs(model.graph)
        shapes = [declared_shape(value) for value in inputs]
        match shapes:
            case [(rows, int(channels), int(height), int(width))]:
                self.rows = rows if isinstance(rows, int) else None
                self.channels, self.bins = channels, (height, width)
            case _:
                raise OnnxpostError(
                    f"the {role} takes {' and '.join(map(shape_text, shapes))}, and should take "
                    "one input [R, C, h, w] with C, h and w fixed. Give the parts in the order "
                    "backbone, box head, mask head"
                )
        self.role, self.input, self.dtype = role, inputs[0].name, dtype_of(inputs[0])
        self.model = upgrade(_giving_logits(model, role, activation), opset)
        self._session = Session(self.model)
        trial = np.random.default_rng(0).random((_TRIAL_REGIONS, channels, height, width))
        self.samples = self(trial)
        if self.rows is not None:
            self._try_any_rows(trial)

    @property
    def takes(self) -> str:
        return shape_text(["R", self.channels, *self.bins])

    @property
    def gives(self) -> str:
        return " and ".join(shape_text(["R", *sample.shape[1:]]) for sample in self.samples)

    def __call__(self, regions: NDArray[Any]) -> list[NDArray[Any]]:
        """The outputs, in order, for any number of regions from one up."""
        rows, runs = self.rows or len(regions), []
        for start in range(0, len(regions), rows):
            chunk = regions[(start + np.arange(rows)) % len(regions)]
            runs.append(self._session({self.input: chunk.astype(self.dtype)}).values())
            if wrong := [each.shape for each in runs[-1] if each.shape[:1] != (rows,)]:
                raise RuntimeRefusal(
                    f"the {self.role} gives {shape_text(wrong[0])} for {shape_text(chunk.shape)}: "
                    "export it with a row for each region"
                )
        return [np.concatenate(parts)[: len(regions)] for parts in zip(*runs, strict=True)]

    def _try_any_rows(self, trial: NDArray[Any]) -> None:
        """Most exports of a fixed number of regions only say so, and then need no Loop."""
        fixed, free = (self.model, self._session, self.rows), without_inner_shapes(self.model)
        required_inputs(free.graph)[0].type.tensor_type.shape.dim[0].dim_param = "regions"
        with suppress(RuntimeRefusal):
            self.model, self._session, self.rows = free, Session(free), None
            if all(
                a.shape == b[:count].shape and np.allclose(a, b[:count], 1e-2, 1e-4)
                for count in (1, _TRIAL_REGIONS)
                for a, b in zip(self(trial[:count]), self.samples, strict=True)
            ):
                return
        self.model, self._session, self.rows = fixed


def _giving_logits(model: onnx.ModelProto, role: str, activation: str) -> onnx.ModelProto:
    """A copy without local functions, read before a last `activation`: we apply our own."""
    model = copy_of(inlined(model))
    view = GraphView(model.graph)
    for value in model.graph.output:
        node = view.source(value.name, ("Identity", "Cast"))
        if node.op_type in ("Softmax", "Sigmoid"):
            if node.op_type != activation:
                raise OnnxpostError(
                    f"the {role} ends in a {node.op_type}, but the {role} of an R-CNN takes a "
                    f"{activation}, which would give other scores: give such a detector's parts"
                )
            view.become(node, "Identity", node.input[0])
    return model
