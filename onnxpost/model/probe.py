"""Running a model on made-up inputs, to see the tensors that it really gives."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.interface import dtype_of, image_input
from onnxpost.model.runtime import RuntimeRefusal, Session, Tensors
from onnxpost.model.structure import declared_shape, extract, required_inputs, tensor_names

# For dynamic axes, in the first run and in the second. Sides are multiples of every usual stride.
_LENGTHS = (2100, 1029)
_SHORT_LENGTHS = (21, 12)  # where one input has several dynamic axes
_SECOND_IMAGE_SIZE = (256, 384)
_MOST_INPUT_VALUES = 1 << 30


@dataclass(frozen=True)
class Sample:
    feeds: Tensors
    tensors: Tensors


class Probe:
    """Some tensors of a model, on its usual input and, if that is dynamic, on another shape."""

    def __init__(self, model: onnx.ModelProto, names: Sequence[str]) -> None:
        self.model, self.names = model, tuple(names)
        self._run = Watcher(model, names)
        usual = made_up_feeds(model)
        try:
            self.samples = [Sample(usual, self._run(usual))]
        except RuntimeRefusal as refusal:
            raise OnnxpostError(f"{refusal}\nExport it with the input shape it needs") from None
        # Exports often declare an axis dynamic that is not, so try the two kinds apart too.
        for batch, resized in ((2, True), (2, False), (1, True)):
            feeds = made_up_feeds(model, batch, resized)
            if any(feeds[name].shape != usual[name].shape for name in feeds):
                with suppress(RuntimeRefusal):
                    self.samples.append(Sample(feeds, self._run(feeds)))
                    break

    def __call__(self, feeds: Tensors) -> Tensors:
        return self._run(feeds)

    def dtype(self, name: str) -> np.dtype[Any]:
        return self._run.dtypes[name]

    def shape(self, name: str) -> tuple[int | None, ...]:
        """None for each axis that changed with the input."""
        shapes = [sample.tensors[name].shape for sample in self.samples]
        return tuple(
            axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=False)
        )


class Watcher:
    """Gives any tensors of a model, as a float32 reader spliced after them sees them.

    That is not always the stored value: onnxruntime skips a rounding to float16 where it can.
    """

    def __init__(self, model: onnx.ModelProto, names: Sequence[str]) -> None:
        known = tensor_names(model.graph)
        for name in names:
            if name not in known:
                similar = get_close_matches(name, known) or [v.name for v in model.graph.output]
                raise OnnxpostError(f"the model has no tensor {name!r}; try {', '.join(similar)}")
        self._seen = {name: f"onnxpost/seen/{name}" for name in names}
        self._session = Session(self._with_readers(model))
        self.dtypes: dict[str, np.dtype[Any]] = {}

    def _with_readers(self, model: onnx.ModelProto) -> onnx.ModelProto:
        part = extract(model, list(self._seen))
        for name, seen in self._seen.items():
            cast = helper.make_node("Cast", [name], [seen], seen, to=onnx.TensorProto.FLOAT)
            part.graph.node.append(cast)
            part.graph.output.append(helper.make_empty_tensor_value_info(seen))
        return part

    def __call__(self, feeds: Tensors) -> Tensors:
        results = self._session(feeds)
        self.dtypes = {name: results[name].dtype for name in self._seen}
        return {name: results[seen] for name, seen in self._seen.items()}


def made_up_feeds(model: onnx.ModelProto, batch: int = 1, resized: bool = False) -> Tensors:
    """Seeded noise from 0 to 1 for each input. `batch` and `resized` act on dynamic axes."""
    image, rng, feeds = image_input(model), np.random.default_rng(0), {}
    inputs = required_inputs(model.graph)
    others = [value for value in inputs if not (image and value.name == image.name)]
    # One length serves all inputs, since they may share an axis.
    length = (_SHORT_LENGTHS if any(map(_has_free_sides, others)) else _LENGTHS)[resized]
    for value in inputs:
        if not value.type.tensor_type.HasField("shape"):
            raise OnnxpostError(f"the input {value.name!r} has no shape: export it with one")
        declared = declared_shape(value)
        free = [length if axis else batch for axis in range(len(declared))]
        if image and value.name == image.name:
            declared, (first, last) = image.shape, image.spatial_axes
            free[first : last + 1] = _SECOND_IMAGE_SIZE if resized else image.size
        elif image and len(declared) == 3 and _has_free_sides(value):  # a mask over the image
            free[1:] = _SECOND_IMAGE_SIZE if resized else image.size
        shape = [d if isinstance(d, int) else f for d, f in zip(declared, free, strict=True)]
        if math.prod(shape) > _MOST_INPUT_VALUES:
            raise OnnxpostError(
                f"the input {value.name!r} is {shape}, over the limit of {_MOST_INPUT_VALUES:,} "
                "values: export the model with a smaller batch or size"
            )
        feeds[value.name] = _noise(rng, shape, dtype_of(value))
    return feeds


def _has_free_sides(value: onnx.ValueInfoProto) -> bool:
    """Whether several axes after the batch are dynamic."""
    return sum(not isinstance(length, int) for length in declared_shape(value)[1:]) > 1


def _noise(rng: np.random.Generator, shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype == np.uint8:
        return rng.integers(0, 256, shape, np.uint8)
    if dtype.kind == "f":
        return np.asarray(rng.random(shape, np.float32), dtype)
    return np.ones(shape, dtype)
