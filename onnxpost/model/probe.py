"""Running a model on made-up inputs, to see the tensors that it really gives."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.interface import USUAL_SIZE, ImageInput, image_input, prompt_inputs
from onnxpost.model.prune import freeze, without_inner_shapes, without_stale_shapes
from onnxpost.model.runtime import RunFailure, RuntimeRefusal, Tensors
from onnxpost.model.structure import agree, declared_shape, opset_of, stored_tensors
from onnxpost.model.tensors import Watcher

_STRIDES = (32, 64, 128, 56)  # the last is for transformers with patches of 14 pixels
_ODD_SIZE = (225, 161)
_PLACEHOLDER_SIDE = 64  # nothing is detected in less, so a model that runs at more was meant to
_OLDEST_KEPT_OPSET = 11
_USUAL_SIDES = (320, 416, 512, 256, 128, 192, 224, 300, 352, 384, 448, 480, 560, 608, 800, 1024)
_LEVEL_STRIDES = (8, 16, 32)
_LONGEST_LIKELY_SIDE = 2048
_MOST_GUESSES = 12


class Sample(NamedTuple):
    feeds: Tensors
    tensors: Tensors


class Probe:
    """Some tensors of a model, on its usual input and, if that is dynamic, on another shape.

    A run is trusted over a declaration: `model` is the given model with its declared shapes
    corrected, so build on that one. `size` is the height and width to take for dynamic sides.
    """

    def __init__(
        self, model: onnx.ModelProto, names: Sequence[str], size: tuple[int, int] | None = None
    ) -> None:
        self.names, self._size = tuple(names), size
        image = image_input(model, size)
        if image and image.fixed_size and max(image.size) < _PLACEHOLDER_SIDE:
            with suppress(RuntimeRefusal):
                self._load(with_image_shape(model, "batch", ("height", "width")))
                if any(None in self.shape(name)[1:] for name in names):
                    return
        try:
            self._load(without_stale_shapes(model))
        except RunFailure as failure:
            self._load(self._at_size_that_runs(model, failure))

    def _load(self, model: onnx.ModelProto) -> None:
        # Conversion from an old opset makes weights constant, which changes how they are folded.
        as_shipped = freeze(model) if opset_of(model) < _OLDEST_KEPT_OPSET else model
        self.model, self._run = model, Watcher(as_shipped, self.names)
        usual = made_up_feeds(model, size=self._size)
        self.samples = [Sample(usual, self._run(usual))]
        # Exports often declare an axis dynamic that is not, so try the two kinds apart too.
        for batch, resized in ((2, True), (2, False), (1, True)):
            feeds = made_up_feeds(model, batch, resized, self._size)
            if any(feeds[name].shape != usual[name].shape for name in feeds):
                with suppress(RunFailure):
                    self.samples.append(Sample(feeds, self._run(feeds)))
                    break
        if image := self.image:
            self._fix_false_axes(image)
        declared = {value.name: declared_shape(value) for value in self.model.graph.output}
        seen = [each for sample in self.samples for each in sample.tensors.items()]
        if not all(agree(declared.get(name, ()), tensor.shape) for name, tensor in seen):
            self.model = without_inner_shapes(self.model)

    def _fix_false_axes(self, image: ImageInput) -> None:
        """Give a length to each axis that is declared dynamic and takes no other."""
        last = self.samples[-1].feeds
        batch_is_false = isinstance(image.batch, str) and len(last[image.name]) == 1
        stayed = not image.fixed_size and image.size_in(last) == image.size
        size_is_false = stayed and not self.runs_at((image.size[0] + 128, image.size[1] + 128))
        if batch_is_false or size_is_false:
            size = image.size if size_is_false else None
            self.model = with_image_shape(self.model, 1 if batch_is_false else None, size)

    def _at_size_that_runs(self, model: onnx.ModelProto, failure: RunFailure) -> onnx.ModelProto:
        if (image := image_input(model, self._size)) is None:
            raise OnnxpostError(f"{failure}\nExport it with the input shape it needs") from None
        self.model = with_image_shape(model, None, ("height", "width"))
        self._run = Watcher(self.model, self.names)
        size = next(filter(self.runs_at, [self._size or image.size, *_likely_sizes(model)]), None)
        height, width = image.size
        if size is None:
            raise OnnxpostError(
                f"this detector runs neither at {height},{width} nor at any usual size: give the "
                f"size that it was exported for with --size HEIGHT,WIDTH\n({failure})"
            ) from None
        if self._size and not image.fixed_size and (stride := self.stride):
            nearest = ",".join(str(max(round(side / stride), 1) * stride) for side in image.size)
            raise OnnxpostError(
                f"this detector does not run at {height},{width}: its sides must be multiples of "
                f"{stride}, as in --size {nearest}"
            ) from None
        return with_image_shape(model, None, size)

    @property
    def image(self) -> ImageInput | None:
        """The model's image input, at the size of the first sample."""
        return image_input(self.model, self._size)

    @cached_property
    def stride(self) -> int | None:
        """The least usual number at whose multiples the model runs; None if its size is fixed."""
        image = self.image
        strides = _STRIDES if image and not image.fixed_size else ()
        return next((each for each in strides if self.runs_at((7 * each, 5 * each))), None)

    @cached_property
    def least_stride(self) -> int | None:
        """Likewise, but 1 if the model also runs at odd sizes."""
        return 1 if self.runs_at(_ODD_SIZE) else self.stride

    def runs_at(self, size: tuple[int, int]) -> bool:
        try:
            self._run(made_up_feeds(self.model, size=size))
        except RunFailure:
            return False
        return True

    def feeds(self, pixels: NDArray[Any], region: tuple[slice, slice] | None = None) -> Tensors:
        """All of the model's feeds for prepared pixels [H, W, 3]; see `ImageInput.feed`.

        Inputs that do not follow from the image are made up.
        """
        assert self.image is not None
        return self.samples[0].feeds | self.image.feed(pixels, region)

    def __call__(self, feeds: Tensors) -> Tensors:
        return self._run(feeds)

    def dtype(self, name: str) -> np.dtype[Any]:
        return self._run.dtypes[name]

    def shape(self, name: str) -> tuple[int | None, ...]:
        """None for each axis that changed with the input."""
        axes = zip(*(sample.tensors[name].shape for sample in self.samples), strict=False)
        return tuple(lengths[0] if len(set(lengths)) == 1 else None for lengths in axes)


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


def with_prompts(model: onnx.ModelProto, count: int | None) -> onnx.ModelProto:
    """The model, or a copy that takes `count` prompts where it leaves their number open."""
    if all(isinstance(declared_shape(value)[-2], int) for value in prompt_inputs(model)):
        return model
    if count is None:
        raise OnnxpostError(
            f"this detector has a class for each prompt in its input {prompt_inputs(model)[0].name}"
            ", and the number of classes must be known: give --names, with a name for each prompt"
        )
    model = without_inner_shapes(model)
    for value in prompt_inputs(model):
        if not isinstance(declared_shape(value)[-2], int):
            value.type.tensor_type.shape.dim[-2].dim_value = count
    return model


def _likely_sizes(model: onnx.ModelProto) -> list[tuple[int, int]]:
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
    pairs = (pair for shape in shapes for pair in pairwise(shape))
    maps = {(h, w) for h, w in pairs if isinstance(h, int) and isinstance(w, int) and min(h, w) > 3}
    votes = Counter((h * stride, w * stride) for h, w in sorted(maps) for stride in _LEVEL_STRIDES)
    guesses = [size for size, _ in votes.most_common() if max(size) <= _LONGEST_LIKELY_SIDE]
    squares = [(side, side) for side in _USUAL_SIDES]
    return list(dict.fromkeys([USUAL_SIZE, *guesses[:_MOST_GUESSES], *squares]))
