"""The checks that together prove a spliced model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import helper

from onnxpost.errors import OnnxpostError
from onnxpost.images import ImageSource, read_image
from onnxpost.model.interface import image_input
from onnxpost.model.probe import Probe, Sample, Watcher
from onnxpost.model.runtime import RuntimeRefusal, Session, Tensors
from onnxpost.model.structure import extract, tensor_names
from onnxpost.options import SIZE_INPUT, TUNABLE_INPUTS, Options
from onnxpost.recipe import Recipe
from onnxpost.reference.head import decode
from onnxpost.reference.preprocess import prepare
from onnxpost.verification.compare import compare
from onnxpost.verification.planting import plant
from onnxpost.verification.replay import Fault
from onnxpost.verification.report import Verification
from onnxpost.verification.trials import trials

_CANVAS = (640, 640)  # for a host that takes no image


def check(
    original: Probe, spliced: onnx.ModelProto, recipe: Recipe, images: Sequence[ImageSource] = ()
) -> Verification:
    """`original` watches the tensors that the recipe reads, in the model before splicing."""
    checker = _Checker(original, spliced, recipe)
    for name, run in (
        ("the detector", checker.check_host),
        ("the post-processing", checker.check_planted),
        ("the whole model", lambda: checker.check_whole(images)),
    ):
        with checker.case(name):
            run()
    return checker.report


class _Checker:
    def __init__(self, original: Probe, spliced: onnx.ModelProto, recipe: Recipe) -> None:
        self.original, self.spliced, self.recipe = original, spliced, recipe
        self.report = Verification()

    @contextmanager
    def case(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Fault, RuntimeRefusal) as fault:
            self.report.faults.append(f"{name}: {fault}")

    def check_host(self) -> None:
        """The spliced model holds the same detector as the original."""
        names = [self.recipe.spliced_name(name) for name in self.recipe.outputs]
        if missing := set(names) - tensor_names(self.spliced.graph):
            raise Fault(f"the spliced model has no tensor {', '.join(sorted(missing))}")
        if self.recipe.options.standalone:
            return
        sample = self.original.samples[0]
        seen = Watcher(self.spliced, names)(self._renamed(sample.feeds))
        for original_name, name in zip(self.recipe.outputs, names, strict=True):
            before, after = sample.tensors[original_name], seen[name]
            if before.shape != after.shape or not np.allclose(after, before, 1e-4, 1e-6, True):
                raise Fault(f"{name} differs from the original's; is that the right original?")

    def check_planted(self) -> None:
        """The spliced nodes, cut from the detector, on tensors that hold known objects."""
        recipe, head = self.recipe, self.recipe.head
        cuts = [
            helper.make_tensor_value_info(
                recipe.spliced_name(name),
                helper.np_dtype_to_tensor_dtype(self.original.dtype(name)),
                None,
            )
            for name in recipe.outputs
        ]
        names = [value.name for value in self.spliced.graph.output]
        tail = Session(extract(self.spliced, names, cuts), threads=1)
        for options, overrides in _settings(recipe.options):
            for sample in self.original.samples:
                like = [sample.tensors[name] for name in recipe.outputs]
                batch = len(like[0]) if "B" in head.tensors[0].axes else 1
                size = self._size(sample)
                named = list(trials(options, head.width("classes"), size).items())
                for start in range(0, len(named), batch):
                    group = [named[(start + index) % len(named)] for index in range(batch)]
                    planted = plant(head, like, [objects for _, objects in group], size)
                    tensors = self._stored(dict(zip(recipe.outputs, planted, strict=True)))
                    with self.case(" / ".join(dict(group))):
                        outputs = tail(
                            self._renamed(sample.feeds | tensors) | overrides | _size_feed(size)
                        )
                        self._compare(outputs, tensors, size, options)

    def check_whole(self, images: Sequence[ImageSource]) -> None:
        """The model as it will be shipped, on noise and on the user's images."""
        model = Session(self.spliced)

        def run(name: str, sample: Sample) -> None:
            standalone = self.recipe.options.standalone
            tensors = self._stored(sample.tensors) if standalone else sample.tensors
            with self.case(name):
                feeds = self._renamed(tensors if standalone else sample.feeds)
                outputs = model(feeds | _size_feed(self._size(sample)))
                self._compare(
                    outputs, tensors, self._size(sample), self.recipe.options, exact=standalone
                )

        for sample in self.original.samples:
            run("noise", sample)
        before = self.report.compared
        for index, source in enumerate(images):
            name = f"image {index}" if isinstance(source, np.ndarray) else str(source)
            run(name, self._photograph(source))
        self.report.compared_in_images = self.report.compared - before

    def _photograph(self, source: ImageSource) -> Sample:
        if (image := image_input(self.original.model)) is None:
            raise OnnxpostError("this model takes no image: verify it without images")
        pixels = prepare(read_image(source), image.size, self.recipe.options)
        feeds = self.original.samples[0].feeds | image.feed(pixels)
        return Sample(feeds, self.original(feeds))

    def _compare(
        self,
        outputs: Tensors,
        tensors: Tensors,
        size: tuple[int, int],
        options: Options,
        exact: bool = True,
    ) -> None:
        boxes, scores = decode(
            self.recipe.head, [tensors[name] for name in self.recipe.outputs], size
        )
        compare(
            outputs, boxes, scores, options, self.report, exact and self.recipe.head.exact_scores
        )

    def _size(self, sample: Sample) -> tuple[int, int]:
        if (image := image_input(self.original.model)) is None:
            return _CANVAS
        height, width = (sample.feeds[image.name].shape[axis] for axis in image.spatial_axes)
        return height, width

    def _stored(self, tensors: Tensors) -> Tensors:
        return {name: array.astype(self.original.dtype(name)) for name, array in tensors.items()}

    def _renamed(self, tensors: Tensors) -> Tensors:
        return {self.recipe.spliced_name(name): array for name, array in tensors.items()}


def _size_feed(size: tuple[int, int]) -> Tensors:
    return {SIZE_INPUT: np.array(size, np.int64)}


def _settings(options: Options) -> Iterable[tuple[Options, Tensors]]:
    """The options as stored and, for a tunable model, others with the feeds that set them."""
    yield options, {}
    if options.tunable:
        others = {name: 0.3 if value > 0.45 else 0.6 for name, value in options.thresholds.items()}
        feeds = {TUNABLE_INPUTS[name]: np.array(others[name], np.float32) for name in others}
        yield options.replace(**others), feeds
