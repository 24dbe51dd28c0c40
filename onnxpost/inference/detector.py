"""Images in, detections out."""

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.inference.framing import Framing
from onnxpost.inference.layouts import to_padded
from onnxpost.inference.result import Result
from onnxpost.model.interface import class_names, image_input, threshold_feeds
from onnxpost.model.load import ModelSource, load_model
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import declared_shape, required_inputs
from onnxpost.spec.options import FRAME_INPUT, TUNABLE_INPUTS, Options
from onnxpost.spec.recipe import Recipe, find_recipe
from onnxpost.spec.schema import given
from onnxpost.splicing.frames import preprocessing_model
from onnxpost.utils.images import ImageSource, read_image


class Preparer:
    """Makes the input of a detector, bare or spliced, from an image, as `options` say."""

    def __init__(self, model: onnx.ModelProto, options: Options, threads: int = 0) -> None:
        self._options, self._session = options, None
        if options.preprocess and find_recipe(model) is not None:
            (frames,) = (value for value in model.graph.input if value.name == FRAME_INPUT)
            self._name, batch, extras = FRAME_INPUT, declared_shape(frames)[0], []
        elif (image := image_input(model, options.size)) is not None:
            self._name, batch, self._image = image.name, image.batch, image
            extras = [extra.name for extra in image.extras]
            self._options = options.replace(pixels="rgb", static=False, preprocess=True)
            self._session = Session(preprocessing_model(image, self._options), threads)
        else:
            raise OnnxpostError(
                "this model takes no image, so feed it yourself with onnxruntime, or attach to a "
                "detector whose input is [B, 3, H, W] or [B, H, W, 3]"
            )
        ours = {self._name, *extras, *TUNABLE_INPUTS.values()}
        if others := [each.name for each in required_inputs(model.graph) if each.name not in ours]:
            raise OnnxpostError(
                f"beside an image this model takes {', '.join(others)}, which only you can give: "
                "feed it yourself with onnxruntime"
            )
        self.batch = batch if isinstance(batch, int) else 1  # a fixed one is filled with copies

    def __call__(self, image: ImageSource) -> tuple[Tensors, Framing]:
        """The feeds, and the framing whose `result` maps padded outputs back to the image."""
        pixels, order = read_image(image), self._options.pixels
        size = pixels.shape[:2]
        if order != "rgb":  # a model ignores alpha, so any channel will do for that
            pixels = pixels.take(["rgb".find(channel) for channel in order], 2)
        frames = np.ascontiguousarray(np.broadcast_to(pixels, (self.batch, *pixels.shape)))
        if self._session is None:
            return {self._name: frames}, Framing.identity(size)
        feeds = self._session({FRAME_INPUT: frames})
        top, left, height, width = feeds.pop("placement").tolist()
        feeds[self._name] = feeds.pop("pixels")
        return feeds, Framing(size, self._image.size_in(feeds), (top, left), (height, width))


class Detector:
    """A model that `attach` or `chain` wrote, loaded once and called on one image at a time.

    `score`, `iou` and `sigma` take the place of a tunable model's own thresholds.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        score: float | None = None,
        iou: float | None = None,
        sigma: float | None = None,
        threads: int = 0,
    ) -> None:
        loaded = load_model(model)
        self.recipe = _runnable_recipe(loaded)
        self.names = class_names(loaded)
        self.prepare = Preparer(loaded, self.recipe.options, threads)
        self._thresholds = _threshold_feeds(self.recipe.options, score=score, iou=iou, sigma=sigma)
        self._session = Session(loaded, threads)

    def __call__(self, image: ImageSource) -> Result:
        """The detections in a file, a Pillow image, or an RGB uint8 array [H, W, 3]."""
        feeds, framing = self.prepare(image)
        return framing.result(self.infer(feeds))

    def infer(self, feeds: Tensors) -> Tensors:
        """The model's outputs, in the padded layout."""
        return to_padded(self._session(feeds | self._thresholds), self.recipe, self.prepare.batch)


def _runnable_recipe(model: onnx.ModelProto) -> Recipe:
    if (recipe := find_recipe(model)) is None:
        raise OnnxpostError(
            "this model has no post-processing of onnxpost's: run `onnxpost attach MODEL -o "
            "detector.onnx` first, and give detector.onnx"
        )
    if recipe.options.standalone:
        raise OnnxpostError(
            "this model is the post-processing alone and takes no image: attach to the detector "
            "without --standalone, and give that model"
        )
    if recipe.head.has("angle") and recipe.options.fit == "stretch":
        raise OnnxpostError(
            "stretching turns rotated boxes into parallelograms: attach with another --fit"
        )
    needed = set(recipe.options.output_layout.outputs)
    if missing := needed - {value.name for value in model.graph.output}:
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
