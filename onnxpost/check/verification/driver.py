"""Feeding a spliced model and its original with the same inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx
from onnx.helper import make_node
from PIL import Image

from onnxpost.check.verification.report import Fault, Verification
from onnxpost.check.verification.tolerances import pixel_slack
from onnxpost.graphs.frames.resize import BLOCK, EVEN_RATIOS
from onnxpost.inference.frames import frame_size, from_rgb
from onnxpost.model.interface import USUAL_SIZE, ImageInput, threshold_feeds
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import RuntimeRefusal, Tensors
from onnxpost.model.structure import copy_of, producers, rename, tensor_names
from onnxpost.model.tensors import Watcher
from onnxpost.reference.arrays import Array
from onnxpost.reference.frames.preprocess import Placement, prepare_frame
from onnxpost.rewrite.splicing.frames import canvas_input
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import FRAME_INPUT, SIZE_INPUT, Options
from onnxpost.spec.pixels import Camera
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.style import PROPOSALS_INPUT
from onnxpost.utils.images import ImageSource, Pixels, readable_images

_MOST_FRAME_PIXELS = 1 << 26
GIVEN_PROPOSALS = 60


@dataclass(frozen=True)
class Run:
    """One input, and the original detector's answer to it."""

    feeds: Tensors  # of the spliced model
    tensors: Tensors  # what the original gives its head, by the original's names
    placement: Placement  # of the frame; unless the model preprocesses, that is the whole canvas
    # The tensors are those of the run before, which spares running the detector. Such a run serves
    # only the checks that cut the detector out.
    is_borrowed: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.placement.canvas


@dataclass
class Driver:
    """Makes the inputs that the checks run on, and collects what they find."""

    original: Probe  # watches the tensors that the recipe reads, in the detector before splicing
    model: onnx.ModelProto
    recipe: Recipe
    images: Sequence[ImageSource] = ()  # the user's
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

    def settings(self) -> Iterator[tuple[Recipe, Tensors]]:
        """The recipe and, if it is tunable, one with other thresholds; each with their feeds."""
        options = self.recipe.options
        yield self.recipe, threshold_feeds(options) if options.require_thresholds else {}
        if options.tunable:
            others = {k: 0.3 if value > 0.45 else 0.6 for k, value in options.thresholds.items()}
            changed = options.replace(**others)
            yield self.recipe.replace(options=changed), threshold_feeds(changed)

    def for_each_input(self, check: Callable[[Run], object]) -> None:
        """Call `check` on each generated input, and then on each of the user's images."""
        for run in (run for run in self.generated if not run.is_borrowed):
            with self.case("a generated image"):
                check(run)
        self.for_each_image(lambda rgb: check(self.on_image(rgb)))

    def for_each_image(self, check: Callable[[Pixels], object]) -> None:
        before = self.report.compared
        for title, rgb in readable_images(self.images):
            with self.case(title):
                check(rgb)
        self.report.compared_in_images += self.report.compared - before

    @cached_property
    def generated(self) -> list[Run]:
        """Noise. A fused model first gets a scene, since its work depends on what it sees."""
        if self.recipe.options.fuse and self.original.image:
            return [self.on_image(generate_scene(0, 320).image), *self.noise]
        return self.noise

    @cached_property
    def noise(self) -> list[Run]:
        """Runs on noise, at several input shapes if the model takes more than one."""
        options = self.recipe.options
        if not (options.preprocess or (options.standalone and options.size)):
            return [self._run(each.feeds, each.tensors) for each in self.original.samples]
        (height, width), runs = self._canvas.size, list[Run]()
        # One is shrunk and one is enlarged, with odd gaps. Masks would make large ones costly.
        sizes = [(height * 5 // 4 + 1, width + 3), (height // 4 + 1, width // 2 + 3)]
        if options.frame:
            sizes = [options.camera.turned(options.frame)]
        elif options.preprocess:
            for size in _resizing_sizes((height, width), options):
                self._prepare(self.frames_of(noise_image(size), options.camera))
        for size in sizes:
            runs.append(self.on_image(noise_image(size), *runs[-1:]))
        return runs

    def on_image(self, rgb: Pixels, lender: Run | None = None) -> Run:
        """The run on a picture. It borrows the tensors of a `lender` that has the same canvas."""
        frames = self.frames_of(rgb, self.recipe.options.camera)
        feeds, placed = self._prepare(frames)
        lent = lender.tensors if lender and lender.size == placed.canvas else None
        if not self.recipe.options.preprocess:
            return self._run(feeds, self.original(feeds))
        run = self._run(feeds, lent or self._detector(feeds), placed)
        return Run(run.feeds | {FRAME_INPUT: frames}, run.tensors, placed, bool(lent))

    def feeds_for(self, rgb: Pixels) -> Tensors:
        """The spliced model's feeds for a picture."""
        if not self.recipe.options.tile:
            return self.on_image(rgb).feeds
        sample, frames = self.original.samples[0], self.frames_of(rgb, self.recipe.options.camera)
        return self._run(sample.feeds, sample.tensors).feeds | {FRAME_INPUT: frames}

    def frames_of(self, rgb: Pixels, camera: Camera) -> Pixels:
        """A batch of the camera's frames that show a picture, stretched if they have one size."""
        if camera.size:
            rgb = np.asarray(Image.fromarray(rgb).resize(camera.turned(camera.size)[::-1]))
        return np.repeat(from_rgb(rgb, camera)[None], self._canvas.least_batch, 0)

    def stored(self, tensors: Tensors) -> Tensors:
        """The head's tensors in the types that the original stores them in."""
        return {name: array.astype(self.original.dtype(name)) for name, array in tensors.items()}

    def renamed(self, tensors: Tensors) -> Tensors:
        return {self.recipe.spliced_name(name): array for name, array in tensors.items()}

    @cached_property
    def _canvas(self) -> ImageInput:
        return canvas_input(self.original.model, self.recipe.options)

    @cached_property
    def _preprocessing(self) -> Watcher:
        """Gives the tensors that the model's own preprocessing hands to the detector."""
        names = [self._canvas.name, *(extra.name for extra in self._canvas.extras)]
        names = [*map(self.recipe.spliced_name, names)]
        last = producers(self.model.graph).get(names[0])
        if self._canvas.dtype == np.float16 and last and last.op_type == "Cast":
            names[0] = last.input[0]  # see `_detector`
        return Watcher(self.model, names)

    @cached_property
    def _detector(self) -> Callable[[Tensors], Tensors]:
        """The original. In float16 it too gets a Cast first, which onnxruntime may skip."""
        if self._canvas.dtype != np.float16:
            return self.original
        model, name = copy_of(self.original.model), self._canvas.name
        (given,) = (value for value in model.graph.input if value.name == name)
        rename(model.graph, {name: (half := f"onnxpost/{name}")})
        given.name, given.type.tensor_type.elem_type = name, onnx.TensorProto.FLOAT
        model.graph.node.insert(0, make_node("Cast", [name], [half], to=onnx.TensorProto.FLOAT16))
        return Watcher(model, self.original.names)

    def _prepare(self, frames: Pixels) -> tuple[Tensors, Placement]:
        """The original's feeds, and where the frames lie on the canvas.

        Raises a Fault if the spliced model prepares them otherwise than the reference.
        """
        options, image = self.recipe.options, self._canvas
        size = frame_size(frames[0], options.camera)
        placed = Placement.of(size, image.size, options.fit, options.stride, options.rounding)
        feeds = image.feed(prepare_frame(frames[0], image.size, options), placed.region)
        is_averaged = size[0] in [placed.size[0] * ratio for ratio in EVEN_RATIOS]
        prepared = self._preprocessing({FRAME_INPUT: frames}) if options.preprocess else {}
        for name, actual in zip(feeds, prepared.values(), strict=False):
            wanted, what = feeds[name], "the image" if name == image.name else f"the input {name}"
            slack = pixel_slack(wanted, options, is_averaged) if name == image.name else 0
            if actual.shape != wanted.shape or not (abs(actual - wanted) <= slack).all():
                raise Fault(f"{what} is not prepared as the recipe says, at {size[1]}x{size[0]}")
            is_half = name == image.name and image.dtype == np.float16
            feeds[name] = actual if is_half else actual.astype(wanted.dtype)
        if image.ignores_padding:
            placed = Placement.of(size, placed.canvas, "stretch")
        return self.original.samples[0].feeds | feeds, placed

    def _run(self, feeds: Tensors, tensors: Tensors, placed: Placement | None = None) -> Run:
        """From the original's feeds, adding whatever else the spliced model takes but frames."""
        recipe, image = self.recipe, self.original.image
        size = image.size_in(feeds) if image else recipe.head.input_size or USUAL_SIZE
        placed = placed or Placement.of(size, size, "stretch")
        feeds = self.renamed(feeds) | next(self.settings())[1]
        if recipe.options.standalone:
            tensors = self.stored(tensors)
            feeds |= self.renamed(tensors) | {SIZE_INPUT: np.array(size, np.int64)}
        if recipe.chain and not recipe.chain.deltas:
            feeds[PROPOSALS_INPUT] = _proposals(len(tensors[recipe.outputs[0]]), placed.frame)
        return Run(feeds, tensors, placed)


def noise_image(size: tuple[int, int]) -> Pixels:
    return np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8)


def _proposals(batch: int, size: tuple[int, int]) -> Array:
    """For a Fast R-CNN. They overlap, have all sizes, and have rows of padding between them."""
    rng, shape = np.random.default_rng(0), (batch, GIVEN_PROPOSALS, 2)
    centres, halves = rng.uniform(0.4, 0.6, shape), rng.uniform(0.02, 0.4, shape)
    boxes = np.dstack([centres - halves, centres + halves]) * (size[::-1] * 2)
    boxes[:, 3::7] = 0
    return boxes.astype(np.float32)


def _resizing_sizes(canvas: tuple[int, int], options: Options) -> list[tuple[int, int]]:
    """A frame size for each way in which the graph resizes. Narrow ones are quick to check."""
    height, width = canvas
    fitted = height, width if options.fit == "stretch" else min(2 * BLOCK, width)
    sizes = [(fitted[0] * ratio, fitted[1] * ratio) for ratio in (1, 3, *EVEN_RATIOS)]
    sizes += [(fitted[0] * 5 // 2, fitted[1] * 5 // 2), (height * 5 // 2 + 1, 47)]
    sizes += [(height // 3 + 1, width // 7 + 1), (23, width * 2 + 5)]
    return [size for size in sizes if size[0] * size[1] <= _MOST_FRAME_PIXELS]
