"""Correcting the shapes that a model declares. Its nodes and weights stay as they are."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from onnxpost.model.interface import USUAL_SIZE, image_input
from onnxpost.model.structure import (
    LARGEST_SHAPE_CONSTANT,
    all_graphs,
    copy_of,
    declared_shape,
    stored_tensors,
)

_USUAL_SIDES = (320, 416, 512, 256, 128, 192, 224, 300, 352, 384, 448, 480, 560, 608, 800, 1024)
_LEVEL_STRIDES = (8, 16, 32)
_LONGEST_LIKELY_SIDE = 2048
_MOST_GUESSES = 12


def with_image_shape(
    model: onnx.ModelProto, batch: int | str | None, size: tuple[int | str, int | str] | None
) -> onnx.ModelProto:
    """A copy whose image input has these lengths, or dynamic axes with these names.

    None leaves the batch or the size as it is.
    """
    model, image = without_inner_shapes(model), image_input(model)
    assert image is not None
    lengths = dict(zip("BHW", (batch, *(size or ())), strict=False))
    (value,) = (value for value in model.graph.input if value.name == image.name)
    for dim, axis in image.axes.items():
        if length := lengths.get(dim):
            field = "dim_value" if isinstance(length, int) else "dim_param"
            setattr(value.type.tensor_type.shape.dim[axis], field, length)
    return model


def without_inner_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that declares the shapes of its inputs, and only the ranks of its outputs."""
    model = copy_of(model)
    for graph in all_graphs(model.graph):
        del graph.value_info[:]
    for value in model.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return model


def without_stale_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, unless its inner shapes do not follow from its inputs.

    That happens when someone edits the input's size by hand. onnxruntime believes those shapes.
    """
    source = model.graph
    outline = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    for field in ("node", "input", "output", "value_info"):
        getattr(outline.graph, field).extend(getattr(source, field))
    outline.graph.initializer.extend(
        each
        if math.prod(each.dims) <= LARGEST_SHAPE_CONSTANT
        else onnx.TensorProto(name=each.name, dims=each.dims, data_type=each.data_type)
        for each in source.initializer
    )
    try:
        onnx.shape_inference.infer_shapes(outline, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return without_inner_shapes(model)
    return model


def contradicts_outputs(model: onnx.ModelProto, tensors: Mapping[str, NDArray[Any]]) -> bool:
    """Whether a run gave an output another length than the model declares."""
    return any(
        isinstance(declared, int) and declared != length
        for value in model.graph.output
        if value.name in tensors
        for declared, length in zip(declared_shape(value), tensors[value.name].shape, strict=False)
    )


def likely_sizes(model: onnx.ModelProto) -> list[tuple[int, int]]:
    """The sizes that a model may have been exported for, the likeliest first.

    Exports keep the sides of their feature maps in the targets of Reshape and Resize and in the
    shapes of their grids. The right size explains such a map at several strides.
    """
    shapes = [declared_shape(value) for value in (*model.graph.value_info, *model.graph.output)]
    for tensor in stored_tensors(model):
        if tensor.data_type == tensor.INT64 and list(tensor.dims) in ([2], [4], [5]):
            shapes.append(tuple(numpy_helper.to_array(tensor).tolist()))
        elif 1 in tensor.dims[:1]:
            shapes.append(tuple(tensor.dims))
    maps = {
        (height, width)
        for shape in shapes
        for height, width in pairwise(shape)
        if isinstance(height, int) and isinstance(width, int) and min(height, width) > 3
    }
    votes = Counter((h * stride, w * stride) for h, w in sorted(maps) for stride in _LEVEL_STRIDES)
    guesses = [size for size, _ in votes.most_common() if max(size) <= _LONGEST_LIKELY_SIDE]
    squares = [(side, side) for side in _USUAL_SIDES]
    return list(dict.fromkeys([USUAL_SIZE, *guesses[:_MOST_GUESSES], *squares]))
