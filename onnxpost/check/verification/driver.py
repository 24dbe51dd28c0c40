"""Feeding a spliced model and its original with the same inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx
from PIL import Image

from onnxpost.check.verification import tolerances
from onnxpost.check.verification.report import Fault, Verification
from onnxpost.graphs.frames.resize import BLOCK, EVEN_RATIOS
from onnxpost.inference.frames import frame_size, from_rgb
from onnxpost.model.interface import USUAL_SIZE, image_input, threshold_feeds
from onnxpost.model.probe import Probe, Sample
from onnxpost.model.runtime import RuntimeRefusal, Tensors
from onnxpost.model.structure import tensor_names
from onnxpost.model.tensors import Watcher
from onnxpost.reference.frames.preprocess import Placement, prepare_frame
from onnxpost.rewrite.splicing.frames import canvas_input
from onnxpost.rewrite.two_stage.fit import Parts
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import FRAME_INPUT, SIZE_INPUT, Options
from onnxpost.spec.pixels import Camera
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.style import PROPOSALS_INPUT
from onnxpost.utils.images import ImageSource, Pixels, readable_images

_SCENE_SIZE = 320
_MOST_FRAME_PIXELS = 1 << 26
GIVEN_PROPOSALS = 60


@dataclass(frozen=True)
class Run:
    """One input, and the original detector's answer to it."""

    feeds: Tensors  # of the spliced model
    tensors: Tensors  # what the original gives its head, by the original's names
    size: tuple[int, int]  # of the detector's input
    placement: Placement | None = None  # maps boxes to the frame, if the model preprocesses

    @property
    def frame(self) -> tuple[int, int] | None:
        """The size of the frame, if the model preprocesses."""
        return self.placement.frame if self.placement else None


@dataclass
class Driver:
    """Makes the inputs that the checks run on, and collects what they find."""

    original: Probe  # watches the tensors that the recipe reads, in the detector before splicing
    model: onnx.ModelProto
    recipe: Recipe
    images: Sequence[ImageSource] = ()  # the user's
    parts: Parts | None = None
    report: Verification = field(default_factory=Verification)

    @contextmanager
    def case(self, name: str) -> Iterator[None]:
        """Record a fault within the block under this name, and go on after it."""
        try:
            yield
        except (Fault, RuntimeRefusal) as fault:
            self.report.faults.append(f"{name}: {fault}")

    def require_tensors(self, names: Iterable[str]) -> None:
        if missing := set(names) - tensor_names(self.model.graph):
            raise Fault(f"it has no tensor {', '.join(sorted(missing))}")

    def settings(self) -> Iterator[tuple[Options, Tensors]]:
        """The stored options and, for a tunable model, others with the feeds that set them."""
        options = self.recipe.options
        yield options, threshold_feeds(options) if options.require_thresholds else {}
        if options.tunable:
            others = {k: 0.3 if value > 0.45 else 0.6 for k, value in options.thresholds.items()}
            changed = options.replace(**others)
            yield changed, threshold_feeds(changed)

    def for_each_input(self, check: Callable[[Run], object]) -> None:
        """Call `check` on each generated input, and then on each of the user's images."""
        for run in self.generated:
            with self.case("a generated image"):
                check(run)
        before = self.report.compared
        for title, rgb in readable_images(self.images):
            with self.case(title):
                check(self.on_image(rgb))
        self.report.compared_in_images = self.report.compared - before

    @cached_property
    def generated(self) -> list[Run]:
        """Noise. A fused model first gets a scene, since its work depends on what it sees."""
        if self.recipe.options.fuse and image_input(self.original.model):
            return [self.on_image(generate_scene(0, _SCENE_SIZE).image), *self.noise]
        return self.noise

    @cached_property
    def noise(self) -> list[Run]:
        """Runs on noise, at several input shapes if the model takes more than one."""
        options = self.recipe.options
        if not (options.preprocess or (options.standalone and options.size)):
            return [self._on(sample) for sample in self.original.samples]
        height, width = canvas = canvas_input(self.original.model, options).size
        rng = np.random.default_rng(0)
        if options.frame:
            return [
                self.on_image(
                    rng.integers(0, 256, (*options.camera.turned(options.frame), 3), np.uint8)
                )
            ]
        for size in _resizing_sizes(canvas, options) if options.preprocess else ():
            self._prepare(rng.integers(0, 256, (*size, 3), np.uint8))
        # Enlarged, with an odd gap; taken as it is; shrunk.
        sizes = (height // 4 + 1, width // 2 + 3), (height, width // 2 + 1), (height * 3 + 1, 41)
        return [self.on_image(rng.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]

    def on_image(self, rgb: Pixels) -> Run:
        """Raises a Fault if the spliced model prepares the image otherwise than the reference."""
        prepared, frames, placed = self._prepare(rgb)
        feeds = self.original.samples[0].feeds | prepared
        if not frames:
            return self._on(Sample(feeds, self.original(feeds)))
        run = Run(self.renamed(feeds) | frames, self.original(feeds), placed.canvas, placed)
        return self._completed(run)

    def frames_of(self, rgb: Pixels, camera: Camera) -> Pixels:
        """A batch of the camera's frames that show a picture, stretched if they have one size."""
        if camera.size:
            rgb = np.asarray(Image.fromarray(rgb).resize(camera.turned(camera.size)[::-1]))
        image = canvas_input(self.original.model, self.recipe.options)
        return np.repeat(from_rgb(rgb, camera)[None], image.least_batch, 0)

    def _prepare(self, rgb: Pixels) -> tuple[Tensors, Tensors, Placement]:
        """The original's feeds, those of a model that preprocesses, and the way back to `rgb`."""
        options = self.recipe.options
        image, batch = (
            canvas_input(self.original.model, options),
            self.frames_of(rgb, options.camera),
        )
        size = frame_size(batch[0], options.camera)
        placed = Placement.of(size, image.size, options.fit, options.stride)
        feeds = image.feed(prepare_frame(batch[0], image.size, options), placed.region)
        if not options.preprocess:
            return feeds, {}, placed
        frames = {FRAME_INPUT: batch}
        prepared = self._prepared(frames)
        averaged = size[0] in [placed.size[0] * ratio for ratio in EVEN_RATIOS]
        is_yuv = options.camera.is_yuv
        rounding = averaged * (tolerances.YUV_MEAN_SLACK if is_yuv else tolerances.MEAN_SLACK)
        rounding += (options.feeds_bytes or is_yuv) * tolerances.MEAN_SLACK
        for name, wanted in feeds.items():
            actual, slack = prepared[self.recipe.spliced_name(name)], 0.0
            if name == image.name:  # half-precision and integer pixels may be rounded either way
                step = np.spacing(abs(wanted)) if image.dtype.kind == "f" else 1
                slack = (tolerances.GREY_LEVEL_SLACK + rounding) / min(options.std) + step
            if actual.shape != wanted.shape or not (abs(actual - wanted) <= slack).all():
                what = "the image" if name == image.name else f"the input {name}"
                raise Fault(f"{what} is not prepared as the recipe says, at {size[1]}x{size[0]}")
            feeds[name] = actual.astype(wanted.dtype)
        if image.ignores_padding:
            placed = Placement.of(size, placed.canvas, "stretch")
        return feeds, frames, placed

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
            return self._completed(Run(self.renamed(sample.feeds), sample.tensors, size))
        tensors = self.stored(sample.tensors)
        feeds = self.renamed(tensors) | {SIZE_INPUT: np.array(size, np.int64)}
        return self._completed(Run(feeds, tensors, size))

    @cached_property
    def _prepared(self) -> Watcher:
        """Gives the tensors that the model's own preprocessing hands to the detector."""
        image = canvas_input(self.original.model, self.recipe.options)
        names = [image.name, *(extra.name for extra in image.extras)]
        return Watcher(self.model, [*map(self.recipe.spliced_name, names)])

    def _completed(self, run: Run) -> Run:
        """Add the thresholds that must be fed, and the proposals that a Fast R-CNN takes.

        The proposals overlap, have all sizes, and have rows of padding between them.
        """
        if self.recipe.options.require_thresholds:
            run = replace(run, feeds=run.feeds | threshold_feeds(self.recipe.options))
        if self.recipe.chain is None or self.recipe.chain.deltas:
            return run
        rng = np.random.default_rng(0)
        shape = (len(run.tensors[self.recipe.outputs[0]]), GIVEN_PROPOSALS, 2)
        centres, halves = rng.uniform(0.4, 0.6, shape), rng.uniform(0.02, 0.4, shape)
        extent = (run.frame or run.size)[::-1] * 2
        boxes = np.dstack([centres - halves, centres + halves]) * extent
        boxes[:, 3::7] = 0
        return replace(run, feeds=run.feeds | {PROPOSALS_INPUT: boxes.astype(np.float32)})


def _resizing_sizes(canvas: tuple[int, int], options: Options) -> list[tuple[int, int]]:
    """A frame size for each way in which the graph resizes. Narrow ones are quick to check."""
    height, width = canvas
    fitted = height, width if options.fit == "stretch" else min(2 * BLOCK, width)
    sizes = [(fitted[0] * ratio, fitted[1] * ratio) for ratio in (1, 3, *EVEN_RATIOS)]
    sizes += [(fitted[0] * 5 // 2, fitted[1] * 5 // 2), (height * 5 // 2 + 1, 47)]
    sizes += [(height // 3 + 1, width // 7 + 1), (23, width * 2 + 5)]
    return [size for size in sizes if size[0] * size[1] <= _MOST_FRAME_PIXELS]
