"""Images in, detections out."""

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.images import ImageSource, read_image
from onnxpost.model.interface import class_names, image_input
from onnxpost.model.load import ModelSource, load_model
from onnxpost.model.runtime import Session, Tensors
from onnxpost.options import TUNABLE_INPUTS, Options
from onnxpost.recipe import Recipe, find_recipe
from onnxpost.reference.preprocess import prepare
from onnxpost.results import Placement, Result


class Preparer:
    """Makes the input of a detector, bare or spliced, from an image, as `options` say."""

    def __init__(self, model: onnx.ModelProto, options: Options) -> None:
        if (image := image_input(model)) is None:
            raise OnnxpostError(
                "this model takes no image, so feed it yourself with onnxruntime, or attach to a "
                "detector whose input is [B, 3, H, W] or [B, H, W, 3]"
            )
        self._input, self._options = image, options

    def __call__(self, image: ImageSource) -> tuple[Tensors, Placement]:
        """The feeds, and the placement whose `result` maps padded outputs back."""
        pixels, canvas = read_image(image), self._input.size
        feeds = self._input.feed(prepare(pixels, canvas, self._options))
        return feeds, Placement.of(pixels.shape[:2], canvas, self._options.fit)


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
        self.prepare = Preparer(loaded, self.recipe.options)
        self._thresholds = _threshold_feeds(self.recipe.options, score=score, iou=iou, sigma=sigma)
        self._session = Session(loaded, threads)

    def __call__(self, image: ImageSource) -> Result:
        """The detections in a file, a Pillow image, or an RGB uint8 array [H, W, 3]."""
        feeds, placement = self.prepare(image)
        return placement.result(self.infer(feeds))

    def infer(self, feeds: Tensors) -> Tensors:
        """The model's outputs, in the padded layout."""
        return self._session(feeds | self._thresholds)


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
    return recipe


def _threshold_feeds(options: Options, **thresholds: float | None) -> Tensors:
    given = {name: value for name, value in thresholds.items() if value is not None}
    checked = options.replace(**given).thresholds
    for name in given:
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
    return {TUNABLE_INPUTS[name]: np.array(checked[name], np.float32) for name in given}
