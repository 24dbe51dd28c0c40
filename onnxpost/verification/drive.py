"""Feeding a spliced model and its original with the same thing."""

from dataclasses import dataclass

import numpy as np
import onnx

from onnxpost.images import Pixels
from onnxpost.model.interface import USUAL_SIZE, image_input
from onnxpost.model.probe import Probe, Sample, Watcher
from onnxpost.model.runtime import Tensors
from onnxpost.options import FRAME_INPUT, SIZE_INPUT
from onnxpost.recipe import Recipe
from onnxpost.reference.preprocess import prepare
from onnxpost.splice.frames import canvas_input
from onnxpost.verification.replay import Fault

_PIXEL_SLACK = 0.2  # of one grey level: Resize finds its sampling positions in float32


@dataclass(frozen=True)
class Run:
    feeds: Tensors  # of the spliced model
    tensors: Tensors  # what the original gives its head, by the original's names
    size: tuple[int, int]  # of the detector's input
    frame: tuple[int, int] | None = None  # of the spliced model's input, if it preprocesses


class Driver:
    """`original` watches the tensors that the recipe reads, in the model before splicing."""

    def __init__(self, original: Probe, spliced: onnx.ModelProto, recipe: Recipe) -> None:
        self.original, self.recipe = original, recipe
        if recipe.options.preprocess:
            self._prepared_name = recipe.spliced_name(
                canvas_input(original.model, recipe.options).name
            )
            self._prepared = Watcher(spliced, [self._prepared_name])

    def on_noise(self) -> list[Run]:
        """At two input shapes, where the model takes more than one."""
        options = self.recipe.options
        if not (options.preprocess or (options.standalone and options.size)):
            return [self._on(sample) for sample in self.original.samples]
        # Enlarged, with an odd gap; taken as it is; shrunk a lot; shrunk to a third exactly.
        height, width = canvas_input(self.original.model, options).size
        rng = np.random.default_rng(0)
        frames = [
            (height // 4 + 1, width // 2 + 3),
            (height, width // 2 + 1),
            (height * 3 + 1, 41),
            (height * 3, 45),
        ]
        return [self.on_image(rng.integers(0, 256, (*size, 3), np.uint8)) for size in frames]

    def on_image(self, pixels: Pixels) -> Run:
        """Raises a Fault if the spliced model prepares the image otherwise than the reference."""
        options = self.recipe.options
        image = canvas_input(self.original.model, options)
        feeds = self.original.samples[0].feeds | image.feed(prepare(pixels, image.size, options))
        if not options.preprocess:
            return self._on(Sample(feeds, self.original(feeds)))
        expected = feeds[image.name]
        channels = np.dstack([pixels, ~pixels[..., 0]])[..., [*map("rgba".index, options.pixels)]]
        frames = {FRAME_INPUT: np.repeat(channels[None], len(expected), 0)}
        prepared = self._prepared(frames)[self._prepared_name]
        # Half-precision and integer inputs are rounded, and may be rounded either way.
        step = np.spacing(abs(expected)) if image.dtype.kind == "f" else 1
        slack = _PIXEL_SLACK / min(options.std) + step
        if prepared.shape != expected.shape or (abs(prepared - expected) > slack).any():
            raise Fault("the image is not prepared as the recipe says")
        feeds[image.name] = prepared.astype(image.dtype)
        frame = (pixels.shape[0], pixels.shape[1])
        return Run(self.renamed(feeds) | frames, self.original(feeds), image.size, frame)

    def stored(self, tensors: Tensors) -> Tensors:
        """The head's tensors in the types that the original stores them in."""
        return {name: array.astype(self.original.dtype(name)) for name, array in tensors.items()}

    def renamed(self, tensors: Tensors) -> Tensors:
        return {self.recipe.spliced_name(name): array for name, array in tensors.items()}

    def _on(self, sample: Sample) -> Run:
        size = self.recipe.head.input_size or USUAL_SIZE
        if image := image_input(self.original.model):
            size = image.size_in(sample.feeds)
        if not self.recipe.options.standalone:
            return Run(self.renamed(sample.feeds), sample.tensors, size)
        tensors = self.stored(sample.tensors)
        return Run(self.renamed(tensors) | {SIZE_INPUT: np.array(size, np.int64)}, tensors, size)
