"""The types and shapes of the detector's tensors, and the values of those that are constant."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.runtime import RuntimeRefusal, Tensors
from onnxpost.model.structure import declared_shape, required_inputs
from onnxpost.model.tensors import input_dependent, tensor_reader
from onnxpost.rewrite.axes import CannotRewrite

# A length is its value in each of several runs, on inputs of different batch, height and width.
# Two lengths are the same if they are equal in every run. A shape is [rank, runs].
Length = NDArray[np.int64]
Lengths = NDArray[np.int64]

_THIRD_BATCH, _THIRD_SIZE = 3, (384, 128)


def fixed(length: Length) -> int:
    if (length != length[0]).any():
        raise CannotRewrite("a length that should be fixed follows the input's shape")
    return int(length[0])


@dataclass(frozen=True)
class TensorInfo:
    shapes: dict[str, Lengths]
    dtypes: dict[str, np.dtype[Any]]
    settings: dict[str, NDArray[Any]]  # tensors that no pixel affects, the same in every run
    from_pixels: set[str]
    from_inputs: set[str]  # through their values or their shapes

    def is_map(self, name: str) -> bool:
        """Whether a tensor can be read as [B, C, H, W], with C fixed."""
        shape = self.shapes.get(name)
        return shape is not None and len(shape) == 4 and bool(shape.all()) and not np.ptp(shape[1])

    def constant(self, name: str) -> NDArray[Any] | None:
        return None if name in self.from_inputs else self.settings.get(name)


def measure_tensors(
    model: onnx.ModelProto, names: Collection[str], feeds: Sequence[Tensors]
) -> TensorInfo:
    """Run a model on `feeds`, and on one more shape if it takes one, and record these tensors.

    Costs are judged by the first run.
    """
    read = tensor_reader(model, names)
    runs = [read(each) for each in feeds]
    if len(feeds) > 1:
        with suppress(RuntimeRefusal):
            runs.append(read(another := made_up_feeds(model, _THIRD_BATCH, size=_THIRD_SIZE)))
            feeds = [*feeds, another]
    _refuse_unvaried(model, feeds)

    from_pixels = input_dependent(model.graph, through_shapes=False)
    found = TensorInfo({}, {}, {}, from_pixels, input_dependent(model.graph, through_shapes=True))
    for name in names:
        first, shapes = runs[0][name], [run[name].shape for run in runs]
        found.dtypes[name] = first.dtype
        if name not in from_pixels and all(np.array_equal(run[name], first) for run in runs[1:]):
            found.settings[name] = first
        if len(set(map(len, shapes))) == 1:
            found.shapes[name] = np.array(shapes, np.int64).T
    return found


def _refuse_unvaried(model: onnx.ModelProto, feeds: Sequence[Tensors]) -> None:
    """A length that no run changes would pass for a fixed one."""
    for value in required_inputs(model.graph):
        for axis, length in enumerate(declared_shape(value)):
            tried = {each[value.name].shape[axis] for each in feeds}
            if not isinstance(length, int) and len(tried) == 1:
                raise CannotRewrite(
                    f"axis {axis} of {value.name} is declared dynamic, but the model runs only "
                    f"with a length of {tried.pop()}. Export it with that length fixed"
                )
