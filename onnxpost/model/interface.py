"""What a model says about itself: where the image goes in, and what its classes are called."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from onnxpost.model.structure import declared_shape, metadata_of, required_inputs
from onnxpost.spec.conventions import LUMA
from onnxpost.spec.options import LONGEST_SIDE, TUNABLE_INPUTS, Options

USUAL_SIZE = (640, 640)
_LONGEST_LITERAL = 2_000_000


@dataclass(frozen=True)
class ImageInput:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]
    channels_last: bool
    size: tuple[int, int]  # height and width; the usual ones where they are dynamic

    @property
    def spatial_axes(self) -> tuple[int, int]:
        return (1, 2) if self.channels_last else (2, 3)

    @property
    def grey(self) -> bool:
        return self.shape[3 if self.channels_last else 1] == 1

    def size_in(self, feeds: Mapping[str, NDArray[Any]]) -> tuple[int, int]:
        """The height and width of the image that is fed."""
        height, width = (feeds[self.name].shape[axis] for axis in self.spatial_axes)
        return height, width

    def feed(self, pixels: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Prepared pixels [H, W, 3] as the input, repeated to fill a fixed batch."""
        if self.grey:
            pixels = pixels @ np.array(LUMA, np.float32)[:, None]
        if self.dtype.kind != "f":
            pixels = pixels.round()
        image = pixels if self.channels_last else pixels.transpose(2, 0, 1)
        batch = self.shape[0] if isinstance(self.shape[0], int) else 1
        return {self.name: np.repeat(image[None], batch, 0).astype(self.dtype, order="C")}


def dtype_of(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def image_input(model: onnx.ModelProto, size: tuple[int, int] | None = None) -> ImageInput | None:
    """The first input like [B, 3 or 1, H, W] or [B, H, W, 3 or 1]; `size` fills dynamic sides."""
    for value in required_inputs(model.graph):
        shape = declared_shape(value)
        if len(shape) == 4 and not any(isinstance(length, int) for length in shape[1:]):
            shape = (shape[0], 3, *shape[2:])  # Hugging Face exports leave the channels open too
        if len(shape) == 4 and {shape[1], shape[3]} & {1, 3}:
            channels_last = shape[1] not in (1, 3)
            sides = shape[1:3] if channels_last else shape[2:]
            height, width = (
                side if isinstance(side, int) else usual
                for side, usual in zip(sides, size or _usual_size(model), strict=True)
            )
            return ImageInput(value.name, dtype_of(value), shape, channels_last, (height, width))
    return None


def class_names(model: onnx.ModelProto) -> dict[int, str]:
    """From the metadata key `names`, a dict or a list; empty where there is none."""
    names = metadata_literal(model, "names")
    if isinstance(names, list | tuple):
        names = dict(enumerate(names))
    if not isinstance(names, dict):
        return {}
    return {int(label): str(name) for label, name in names.items() if str(label).isdecimal()}


def metadata_literal(model: onnx.ModelProto, key: str) -> Any:
    """A metadata value written as a Python literal, as Ultralytics does; else None."""
    try:
        return ast.literal_eval(metadata_of(model).get(key, "")[:_LONGEST_LITERAL])
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def metadata_pair(model: onnx.ModelProto, key: str) -> tuple[int, int] | None:
    """A metadata value that is two positive whole numbers, such as `imgsz`; else None."""
    match metadata_literal(model, key):
        case [int(first), int(second)] if min(first, second) > 0:
            return first, second
    return None


def threshold_feeds(options: Options) -> dict[str, NDArray[Any]]:
    """What sets a tunable model's thresholds to those of `options`."""
    thresholds = options.thresholds.items()
    return {TUNABLE_INPUTS[name]: np.array(value, np.float32) for name, value in thresholds}


def _usual_size(model: onnx.ModelProto) -> tuple[int, int]:
    height, width = metadata_pair(model, "imgsz") or USUAL_SIZE
    return min(height, LONGEST_SIDE), min(width, LONGEST_SIDE)
