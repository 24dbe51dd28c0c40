"""Made-up inputs for any model."""

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.errors import OnnxpostError
from onnxpost.model.interface import ImageInput, dtype_of, image_input
from onnxpost.model.runtime import Tensors
from onnxpost.model.structure import declared_shape, required_inputs

# For dynamic axes, in the first run and in the second. Sides are multiples of every usual stride.
_LENGTHS = (2100, 1029)
_SHORT_LENGTHS = (21, 12)  # where one input has several dynamic axes
_SECOND_IMAGE_SIZES = (256, 384), (384, 256)
_TOKENS = 16  # as many as OWL-ViT has places for
_MOST_INPUT_VALUES = 1 << 30


def made_up_feeds(
    model: onnx.ModelProto,
    batch: int = 1,
    resized: bool = False,
    size: tuple[int, int] | None = None,
) -> Tensors:
    """Seeded noise for each input, and true values for those that describe the image.

    The other arguments act on dynamic axes: `resized` takes other lengths than the usual ones, or
    than the image's `size`.
    """
    if resized:
        size = next(other for other in _SECOND_IMAGE_SIZES if other != size)
    image, rng, feeds = image_input(model, size), np.random.default_rng(0), {}
    inputs = required_inputs(model.graph)
    extras = {extra.name: extra for extra in image.extras} if image else {}
    others = [value for value in inputs if not (image and value.name in (image.name, *extras))]
    # One length serves all inputs, since they may share an axis.
    usual, second = _SHORT_LENGTHS if any(map(_has_free_sides, others)) else _LENGTHS
    for value in inputs:
        shape = _shape_to_feed(value, image, batch, second if resized else usual)
        if value.name not in extras:
            feeds[value.name] = _noise(rng, shape, dtype_of(value))
    if image:
        count, whole = len(feeds[image.name]) if image.batched else 1, np.ones(image.size, bool)
        feeds |= {name: extra.feed(whole, count) for name, extra in extras.items()}
    return feeds


def _shape_to_feed(
    value: onnx.ValueInfoProto, image: ImageInput | None, batch: int, length: int
) -> list[int]:
    """A dynamic axis gets the `batch` if it is the first, else the image's side or `length`."""
    if not value.type.tensor_type.HasField("shape"):
        raise OnnxpostError(f"the input {value.name!r} has no shape: export it with one")
    declared = declared_shape(value)
    if dtype_of(value) == np.uint8:  # frames in YUV have even sides, and half as many rows again
        length += -length % 6
    free = [length if axis else batch for axis in range(len(declared))]
    if image and value.name == image.name:
        declared, (first, last) = image.shape, image.spatial_axes
        free[first : last + 1] = image.size
    elif image and len(declared) == 3 and _has_free_sides(value):  # a map over the image
        free[1:] = image.size
    elif image and len(declared) == 2 and dtype_of(value).kind == "i":  # token ids
        free[1] = _TOKENS
    shape = [d if isinstance(d, int) else f for d, f in zip(declared, free, strict=True)]
    if math.prod(shape) > _MOST_INPUT_VALUES:
        raise OnnxpostError(
            f"the input {value.name!r} is {shape}, over the limit of {_MOST_INPUT_VALUES:,} "
            "values: export the model with a smaller batch or size"
        )
    return shape


def _has_free_sides(value: onnx.ValueInfoProto) -> bool:
    """Whether several axes after the batch are dynamic."""
    return sum(not isinstance(length, int) for length in declared_shape(value)[1:]) > 1


def _noise(rng: np.random.Generator, shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype in (np.uint8, np.int8):
        return rng.integers(0, 256, shape, np.uint8).view(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.random(shape, np.float32), dtype)
    return np.ones(shape, dtype)
