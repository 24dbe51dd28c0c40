"""What a model says about itself: where the image goes in, and what its classes are called."""

import ast
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from onnxpost.model.structure import declared_shape, metadata_of, required_inputs, upstream
from onnxpost.spec.conventions import LUMA
from onnxpost.spec.options import LONGEST_SIDE, TUNABLE_INPUTS, Options

USUAL_SIZE = (640, 640)
_LONGEST_LITERAL = 2_000_000
_SHORTEST_SIDE = 16  # of an image without a batch axis; other tensors have three axes too

Shape = tuple[int | str | None, ...]
Role = Literal["width_height", "height_width", "scale", "mask"]
# The inputs that follow from the frame, by the names that exporters give them.
_ROLES: dict[Role, str] = {
    "width_height": r"(orig|original|target|orig_target)_sizes?",
    "height_width": r"(im|img|image)_(shape|size|info)",
    "scale": r"scale_factors?",
    "mask": r"pixel_mask",
}


class ExtraInput(NamedTuple):
    """An input that describes the image, such as `scale_factor` or `pixel_mask`.

    Sizes are those of the detector's input, and scales are 1. The detector then answers in the
    pixels of its input like any other, and its boxes are mapped to the frame only once.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape
    role: Role

    def row(self, height: Any, width: Any) -> list[Any]:
        """The values for one image, unless this is a mask. Sides may be ints or graph Values."""
        length = self.shape[-1] if isinstance(self.shape[-1], int) else 2
        if self.role == "scale":
            return [1] * length
        sides = [width, height] if self.role == "width_height" else [height, width]
        return [*sides, 1][:length]  # Detectron's im_info ends in the scale

    def feed(self, on_image: NDArray[np.bool_], batch: int) -> NDArray[Any]:
        """Its value for a batch of images whose padding is false in `on_image` [H, W]."""
        values = np.array(self.row(*on_image.shape))
        if self.role == "mask":
            values = on_image
            for axis, (length, side) in enumerate(zip(self.shape[-2:], values.shape, strict=True)):
                if isinstance(length, int):  # some exports take a mask of 64 by 64 at any size
                    values = values.take(np.arange(length) * side // length, axis)
        leading = [n if isinstance(n, int) else batch for n in self.shape[: -values.ndim]]
        return np.broadcast_to(values, (*leading, *values.shape)).astype(self.dtype, order="C")


class ImageInput(NamedTuple):
    """The input that takes the image, and the other inputs that describe that image."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape  # as declared: four axes, or three without the batch
    channels_last: bool
    size: tuple[int, int]  # height and width; the usual ones where they are dynamic
    extras: tuple[ExtraInput, ...] = ()
    # DETR counts positions along its mask, so its boxes span the image and not the padded input.
    ignores_padding: bool = False

    @property
    def batched(self) -> bool:
        return len(self.shape) == 4

    @property
    def batch(self) -> int | str:
        """The number of images that it takes, or the name of that axis if it is dynamic."""
        return (self.shape[0] or "batch") if self.batched else 1

    @property
    def least_batch(self) -> int:
        """The fewest images that it runs on."""
        return self.batch if isinstance(self.batch, int) else 1

    @property
    def spatial_axes(self) -> tuple[int, int]:
        width = len(self.shape) - 1 - self.channels_last
        return width - 1, width

    @property
    def axes(self) -> dict[str, int]:
        """The axis that holds each of H and W, and B if it has one."""
        return ({"B": 0} if self.batched else {}) | dict(zip("HW", self.spatial_axes, strict=True))

    @property
    def fixed_size(self) -> bool:
        return all(isinstance(self.shape[axis], int) for axis in self.spatial_axes)

    @property
    def grey(self) -> bool:
        return self.shape[-1 if self.channels_last else -3] == 1

    @property
    def scaling(self) -> dict[str, list[int]]:
        """The options `mean` and `std` for an integer input, which the detector scales itself."""
        if self.dtype.kind == "f":
            return {}
        return {"mean": [128 if self.dtype == np.int8 else 0] * 3, "std": [1] * 3}

    def size_in(self, feeds: Mapping[str, NDArray[Any]]) -> tuple[int, int]:
        """The height and width of the image that is fed."""
        height, width = (feeds[self.name].shape[axis] for axis in self.spatial_axes)
        return height, width

    def feed(
        self, pixels: NDArray[Any], region: tuple[slice, slice] | None = None
    ) -> dict[str, NDArray[Any]]:
        """The image input and all extra inputs, from prepared pixels [H, W, 3].

        `region` holds the rows and columns that are not padding. The image is repeated to fill a
        fixed batch.
        """
        on_image = np.zeros(pixels.shape[:2], bool)
        on_image[region or ...] = True
        if self.grey:
            pixels = pixels @ np.array(LUMA, np.float32)[:, None]
        if self.dtype.kind != "f":
            pixels = pixels.round().clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        image = pixels if self.channels_last else pixels.transpose(2, 0, 1)
        images = np.repeat(image[None], self.least_batch, 0) if self.batched else image
        extras = {extra.name: extra.feed(on_image, self.least_batch) for extra in self.extras}
        return {self.name: images.astype(self.dtype, order="C")} | extras


def dtype_of(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def image_input(model: onnx.ModelProto, size: tuple[int, int] | None = None) -> ImageInput | None:
    """The first input like [B, 3 or 1, H, W], [B, H, W, 3 or 1], [3, H, W] or [H, W, 3].

    `size` is the height and width to take where the sides are dynamic.
    """
    inputs = required_inputs(model.graph)
    extras = {value.name: extra for value in inputs if (extra := _extra_input(model.graph, value))}
    for value in sorted(inputs, key=lambda value: len(declared_shape(value)) != 4):
        shape = declared_shape(value)
        if len(shape) == 4 and not any(isinstance(length, int) for length in shape[1:]):
            shape = (shape[0], 3, *shape[2:])  # Hugging Face exports leave the channels open too
        if value.name in extras or not _holds_images(shape):
            continue
        channels_last = shape[-3] not in (1, 3)
        sides = shape[-3:-1] if channels_last else shape[-2:]
        stated = [min(side, LONGEST_SIDE) for side in metadata_pair(model, "imgsz") or USUAL_SIZE]
        pairs = zip(sides, size or stated, strict=True)
        height, width = (side if isinstance(side, int) else usual for side, usual in pairs)
        masks = {extra.name for extra in extras.values() if extra.role == "mask"}
        sums = [node.input[0] for node in model.graph.node if masks and node.op_type == "CumSum"]
        counts_mask = bool(sums and masks & upstream(model.graph, sums))
        form = dtype_of(value), shape, channels_last, (height, width)
        return ImageInput(value.name, *form, tuple(extras.values()), counts_mask)
    return None


def unknown_inputs(model: onnx.ModelProto) -> list[str]:
    """The required inputs beside an image that do not follow from it. The user must feed them."""
    if (image := image_input(model)) is None:
        return []
    known = {image.name, *(extra.name for extra in image.extras), *TUNABLE_INPUTS.values()}
    return [value.name for value in required_inputs(model.graph) if value.name not in known]


def prompt_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs with a row for each class: token ids [C, L], or text features [B, C, D]."""
    names, nodes = unknown_inputs(model), model.graph.node
    multiplied = [name for n in nodes if n.op_type in ("MatMul", "Einsum") for name in n.input]
    return [
        value
        for value in required_inputs(model.graph)
        if value.name in names
        and value.name in upstream(model.graph, multiplied)
        and len(shape := declared_shape(value)) == (2 if dtype_of(value).kind == "i" else 3)
        and (len(shape) == 2 or isinstance(shape[2], int))
    ]


def why_no_image(model: onnx.ModelProto) -> str:
    """For a message about a model that has no `image_input`."""
    for value in required_inputs(model.graph):
        shape = declared_shape(value)
        if len(shape) == 4 and (lengths := [each for each in shape[1::2] if isinstance(each, int)]):
            return (
                f"the input {value.name} has {min(lengths)} channels, and only images of 1 or 3 "
                "can be prepared"
            )
    return "this model takes no image (an input [B, 3, H, W] or [B, H, W, 3])"


def _holds_images(shape: Shape) -> bool:
    if len(shape) == 4:
        return bool({shape[1], shape[3]} & {1, 3})
    short = [length for length in shape if isinstance(length, int) and length < _SHORTEST_SIDE]
    named_batch = len(shape) == 3 and str(shape[0]).lower() in ("b", "n", "batch", "batch_size")
    return len(shape) == 3 and short == [3] and shape[1] != 3 and not named_batch


def _extra_input(graph: onnx.GraphProto, value: onnx.ValueInfoProto) -> ExtraInput | None:
    shape, name = declared_shape(value), value.name
    role = next((role for role, names in _ROLES.items() if re.fullmatch(names, name.lower())), None)
    if role is None or len(shape) not in ((3, 4) if role == "mask" else (1, 2)):
        return None
    # RT-DETR multiplies its boxes by (width, height) as it is. DETR splits (height, width).
    names = {name} | {n.output[0] for n in graph.node if n.op_type == "Cast" and name in n.input}
    splitters = (node for node in graph.node if node.op_type in ("Split", "Gather", "Slice"))
    if role == "width_height" and any(node.input[0] in names for node in splitters):
        role = "height_width"
    return ExtraInput(name, dtype_of(value), shape, role)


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
