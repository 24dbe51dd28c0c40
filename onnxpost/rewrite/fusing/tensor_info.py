"""The types and shapes of the detector's tensors, and the values of those that are constant."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.runtime import RuntimeRefusal, Tensors
from onnxpost.model.structure import declared_shape, required_inputs
from onnxpost.model.tensors import input_dependent, tensor_reader
from onnxpost.rewrite.axes import Axis, CannotRewrite, Side

# A length is its value in each of several runs, on inputs of different batch, height and width.
# Two lengths are the same if they are equal in every run. A shape is [rank, runs].
Lengths = NDArray[np.int64]

EIGHT_BITS = (np.int8, np.uint8)
_THIRD_BATCH, _THIRD_SIZE = 3, (384, 128)


class CellGrid(NamedTuple):
    """The cells of one level of the pyramid. An axis is one Side, or none if it is always 1."""

    batch: tuple[Side, ...]
    height: tuple[Side, ...]
    width: tuple[Side, ...]

    @property
    def plane(self) -> Axis:
        return self.height + self.width


class TensorInfo:
    """These tensors in runs on `feeds`, and on one more shape if the model takes one.

    Costs are judged by the first run.
    """

    def __init__(
        self, model: onnx.ModelProto, names: Collection[str], feeds: Sequence[Tensors]
    ) -> None:
        read = tensor_reader(model, names)
        self._runs = runs = [read(each) for each in feeds]
        if len(feeds) > 1:
            with suppress(RuntimeRefusal):
                runs.append(read(another := made_up_feeds(model, _THIRD_BATCH, size=_THIRD_SIZE)))
                feeds = [*feeds, another]
        _refuse_unvaried(model, feeds)
        self.from_pixels = input_dependent(model.graph, through_shapes=False).intersection(names)
        self._from_inputs = input_dependent(model.graph, through_shapes=True)
        self.dtypes = {name: tensor.dtype for name, tensor in runs[0].items()}
        of_one_rank = (name for name in names if len({run[name].ndim for run in runs}) == 1)
        self.shapes = {n: np.array([run[n].shape for run in runs], np.int64).T for n in of_one_rank}
        self.grids: dict[str, CellGrid] = {}  # of the tensors that can be read as [B, C, H, W]
        self.dims: dict[str, Any] = {}  # the lengths of their sides
        for name in self.from_pixels & self.shapes.keys():
            if len(shape := self.shapes[name]) == 4 and shape.all() and not np.ptp(shape[1]):
                dims = {f"{dim}{n}": n for dim, n in zip("BHW", shape[[0, 2, 3]], strict=True)}
                self.grids[name] = CellGrid(*((Side(d),) if max(dims[d]) > 1 else () for d in dims))
                self.dims |= dims

    def setting(self, name: str) -> NDArray[Any] | None:
        """The values of a tensor that no pixel affects, if they are the same in every run."""
        first, *others = (run[name] for run in self._runs)
        is_fixed = name not in self.from_pixels and all(np.array_equal(first, x) for x in others)
        return first if is_fixed else None

    def constant(self, name: str) -> NDArray[Any] | None:
        """The values of a tensor that depends neither on an input nor on its shape."""
        return None if name in self._from_inputs else self._runs[0].get(name)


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
