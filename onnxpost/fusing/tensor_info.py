"""The types and shapes of the detector's tensors, and the values of those that are constant."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxpost.model.interface import image_input
from onnxpost.model.runtime import RuntimeRefusal, Session, Tensors
from onnxpost.model.structure import declared_shape, extract, reads, required_inputs

# A length is its value in each of several runs, on inputs of different batch, height and width.
# Two lengths are the same if they are equal in every run. A shape is [rank, runs].
Length = NDArray[np.int64]
Lengths = NDArray[np.int64]

_ONE_MORE_SHAPE = (3, 384, 128)  # batch, height, width


class NotFusableError(Exception):
    """A node cannot be computed for single cells. The message says why."""


def fixed(length: Length) -> int:
    if (length != length[0]).any():
        raise NotFusableError("a length that should be fixed follows the input's shape")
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
    model: onnx.ModelProto,
    names: Collection[str],
    feeds: Sequence[Tensors],
    size: tuple[int, int] | None,
) -> TensorInfo:
    """Watch `names` on `feeds`, and on one more shape if the model takes one.

    The first run, by which costs are judged, is at `size` if that is given.
    """
    feeds = [_reshaped(model, feeds[0], (1, *size)), *feeds] if size else feeds
    from_inputs = {value.name for value in required_inputs(model.graph)}
    from_pixels = set(from_inputs)
    for node in model.graph.node:
        random = node.op_type.startswith("Random")
        if random or from_inputs.intersection(reads(node)):
            from_inputs.update(node.output)
        if random or (node.op_type not in ("Shape", "Size") and from_pixels & {*reads(node)}):
            from_pixels.update(node.output)

    weights = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer if t.name in names}
    computed = sorted(set(names) - set(weights))
    session = Session(_watching(model, computed, from_pixels))
    runs = [session(each) | weights for each in feeds]
    if len(feeds) > 1:
        with suppress(RuntimeRefusal):
            runs.append(session(another := _reshaped(model, feeds[0], _ONE_MORE_SHAPE)) | weights)
            feeds = [*feeds, another]
    _refuse_unvaried(model, feeds)

    found = TensorInfo({}, {}, {}, from_pixels, from_inputs)
    for name in names:
        if name in from_pixels:
            shapes = [run[f"onnxpost/shape/{name}"] for run in runs]
            found.dtypes[name] = runs[0][f"onnxpost/type/{name}"].dtype
        else:
            shapes = [np.array(run[name].shape) for run in runs]
            found.dtypes[name] = runs[0][name].dtype
            if name in weights or all(np.array_equal(run[name], runs[0][name]) for run in runs):
                found.settings[name] = runs[0][name]
        if len(set(map(len, shapes))) == 1:
            found.shapes[name] = np.array(shapes, np.int64).T
    return found


def _refuse_unvaried(model: onnx.ModelProto, feeds: Sequence[Tensors]) -> None:
    """A length that no run changes would pass for a fixed one."""
    for value in required_inputs(model.graph):
        for axis, length in enumerate(declared_shape(value)):
            tried = {each[value.name].shape[axis] for each in feeds}
            if not isinstance(length, int) and len(tried) == 1:
                raise NotFusableError(
                    f"axis {axis} of {value.name} is declared dynamic, but the model runs only "
                    f"with a length of {tried.pop()}. Export it with that length fixed"
                )


def _watching(model: onnx.ModelProto, names: list[str], large: set[str]) -> onnx.ModelProto:
    """A model that returns these tensors; of the `large`, only the shape and an empty slice."""
    part = extract(model, names)
    graph, outputs = part.graph, []

    def add(op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        graph.node.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def constant(number: int) -> str:
        tensor = numpy_helper.from_array(np.array([number], np.int64))
        return add("Constant", [], f"onnxpost/{number}", value=tensor)

    zero, flat = constant(0), constant(-1)
    for name in names:
        if name in large:
            values = add("Reshape", [name, flat], f"onnxpost/flat/{name}")
            outputs.append(add("Slice", [values, zero, zero], f"onnxpost/type/{name}"))
        outputs.append(add("Shape", [name], f"onnxpost/shape/{name}") if name in large else name)
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return part


def _reshaped(model: onnx.ModelProto, feeds: Tensors, lengths: tuple[int, int, int]) -> Tensors:
    if (image := image_input(model)) is None:
        return feeds
    shape = list(feeds[image.name].shape)
    for axis, length in zip((0, *image.spatial_axes), lengths, strict=True):
        if not isinstance(image.shape[axis], int):
            shape[axis] = length
    return feeds | {image.name: np.resize(feeds[image.name], shape)}
