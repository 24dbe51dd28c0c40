"""Images in, detections out."""

import warnings
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import onnx

from onnxpost.errors import INCOMPLETE, IncompleteWarning, OnnxpostError
from onnxpost.inference.layouts import to_padded
from onnxpost.inference.preparer import Framing, Preparer
from onnxpost.inference.result import Result
from onnxpost.model.interface import USUAL_SIZE, class_names, image_input, threshold_feeds
from onnxpost.model.load import ModelSource
from onnxpost.model.runtime import Provider, Session, SessionOptions, Tensors
from onnxpost.model.structure import all_nodes
from onnxpost.rewrite.splicing.pair import load_whole
from onnxpost.spec.options import COMPLETE_OUTPUT, Options
from onnxpost.spec.recipe import Recipe, find_recipe
from onnxpost.spec.schema import given
from onnxpost.utils.images import ImageSource

_Batch = dict[int, tuple[Tensors, Framing]]  # prepared images, by their place in a list
_LARGEST_BATCH = 8  # of a model that takes any: more costs memory and gains little
_MOST_SIZES_WAITING = 4  # only images of one size share a batch


class Detector:
    """Runs a model that `attach`, `chain` or `split` wrote. Load it once, and call it on images.

    Args:
        model: The model, as a path or a ModelProto.
        network: The network that `split` wrote, if `model` is its post-processing.
        score: With `iou` and `sigma`, the thresholds to use in a model that is tunable.
        threads: How many threads onnxruntime uses; 0 lets it choose.
        providers: onnxruntime's execution providers, best first, as in ["cuda"] or
            [("CUDAExecutionProvider", {"device_id": 1})]. One that is missing is an error, and so
            is a first one that takes no node.
        session_options: An `onnxruntime.SessionOptions` for the model's session.

    >>> detector = onnxpost.Detector("detector.onnx")
    >>> found = detector("photo.jpg")
    >>> found.boxes.shape == (len(found), 4)
    True
    >>> len(detector(["photo.jpg", "photo.jpg"]))
    2
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        network: ModelSource | None = None,
        score: float | None = None,
        iou: float | None = None,
        sigma: float | None = None,
        threads: int = 0,
        providers: str | Sequence[Provider] | None = None,
        session_options: SessionOptions | None = None,
    ) -> None:
        loaded = load_whole(model, network)
        self.recipe = _runnable_recipe(loaded)
        self.names = class_names(loaded)
        self._image = None if self.recipe.options.preprocess else image_input(loaded)
        self.prepare = Preparer(loaded, self.recipe.options, threads)
        self._thresholds = _threshold_feeds(self.recipe.options, score=score, iou=iou, sigma=sigma)
        self._session = Session(loaded, threads, providers, session_options)
        # Dynamic quantisation finds one scale for a whole batch, so images would affect each other.
        mixes_images = any(node.op_type == "DynamicQuantizeLinear" for node in all_nodes(loaded))
        own = {*self.recipe.options.reserved_names, *self.recipe.layout_outputs}
        self._added = [value.name for value in loaded.graph.output if value.name not in own]
        # An output that `splice` added need not have a batch axis.
        alone = mixes_images or self._added
        self._batch = 1 if alone else self.prepare.fixed_batch or _LARGEST_BATCH

    @overload
    def __call__(self, images: ImageSource) -> Result: ...
    @overload
    def __call__(self, images: list[Any] | tuple[ImageSource, ...]) -> list[Result]: ...
    def __call__(self, images: Any) -> Result | list[Result]:
        """The detections in an image, or in each image of a list.

        An image is a path, a Pillow image or a uint8 array. An array is in the format that the
        model's `--pixels` names, which is RGB [H, W, 3] by default. A list runs in batches if the
        model takes them. A result that is not `complete` comes with an IncompleteWarning.
        """
        if not isinstance(images, list | tuple):
            return self([images])[0]
        results, waiting = dict[int, Result](), dict[object, _Batch]()
        for index, image in enumerate(images):
            feeds, framing = self.prepare(image)
            shapes = tuple(array.shape for array in feeds.values())
            waiting.setdefault(shapes, {})[index] = feeds, framing
            if len(waiting[shapes]) == self._batch or len(waiting) > _MOST_SIZES_WAITING:
                results |= self._run(waiting.pop(shapes))
        for batch in waiting.values():
            results |= self._run(batch)
        if not all(result.complete for result in results.values()):
            warnings.warn(INCOMPLETE, IncompleteWarning, stacklevel=2)
        return [results[index] for index in range(len(images))]

    def infer(self, feeds: Tensors, batch: int = 1) -> Tensors:
        """The model's outputs for the feeds of so many images, in the padded layout."""
        outputs = self._session(feeds | self._thresholds)
        others = {name: outputs[name] for name in outputs.keys() & {COMPLETE_OUTPUT, *self._added}}
        size = self._image.size_in(feeds) if self._image else USUAL_SIZE
        return others | to_padded(outputs, self.recipe, self.prepare.fixed_batch or batch, size)

    def _run(self, batch: _Batch) -> dict[int, Result]:
        each = [feeds for feeds, _ in batch.values()]
        feeds = dict(each[0])
        for name, first in feeds.items():
            if len(each) > 1 and first.ndim > 1:  # a fixed batch keeps copies of the first image
                feeds[name] = np.concatenate([*(one[name][:1] for one in each), first[len(each) :]])
        padded = self.infer(feeds, len(each))
        added = {name: padded.pop(name) for name in self._added}
        images = padded["count"].shape
        added = {name: x[0] if x.shape[:1] == images else x for name, x in added.items()}
        return {at: batch[at][1].result(padded, row, added) for row, at in enumerate(batch)}


def _runnable_recipe(model: onnx.ModelProto) -> Recipe:
    if (recipe := find_recipe(model)) is None:
        raise OnnxpostError(
            "this model has no post-processing of onnxpost's: run `onnxpost attach MODEL -o "
            "detector.onnx` first, and give detector.onnx"
        )
    if recipe.options.standalone:
        raise OnnxpostError(
            "this model is the post-processing alone and takes no image: attach to the detector "
            "without --standalone, or use `split`"
        )
    if recipe.head.has("angle") and recipe.options.fit == "stretch":
        fix = "attach with another --fit"
        raise OnnxpostError(f"stretching turns rotated boxes into parallelograms: {fix}")
    if missing := set(recipe.layout_outputs) - {value.name for value in model.graph.output}:
        raise OnnxpostError(
            f"this model has lost its output {', '.join(sorted(missing))} since onnxpost wrote it: "
            "give the model as it was written"
        )
    return recipe


def _threshold_feeds(options: Options, **thresholds: float | None) -> Tensors:
    wanted = options.replace(**given(thresholds))
    checked = wanted.thresholds
    for name in given(thresholds):
        if name not in checked:
            raise OnnxpostError(
                f"this model's NMS is {options.nms}, which has no {name}: leave it out, or attach "
                "with another --nms"
            )
        if not options.tunable and checked[name] != options.thresholds[name]:
            raise OnnxpostError(
                f"this model's {name} is fixed at {options.thresholds[name]:g}: attach again with "
                f"--{name} {checked[name]:g}, or with --tunable to choose it for each run"
            )
    return threshold_feeds(wanted) if options.tunable else {}
