"""Many post-processings of one detector's outputs, each by the graph that `attach` would build."""

import time
from collections.abc import Sequence

import numpy as np

from onnxpost.model.interface import image_input, threshold_feeds
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import extract
from onnxpost.spec.options import SIZE_INPUT, Options
from onnxpost.spec.recipe import Recipe
from onnxpost.splicing.bare_detector import BareDetector
from onnxpost.splicing.build import build

_BOX_OUTPUTS = ["boxes", "scores", "labels", "count"]


class PostProcessors:
    """Settings that differ only in their thresholds share one standalone, tunable model."""

    def __init__(self, detector: BareDetector, recipe: Recipe, settings: Sequence[Options]) -> None:
        self._detector, self._recipe, self._image = detector, recipe, image_input(detector.model)
        self._sessions: dict[tuple[str, bool], Session] = {}
        for options in settings:
            if (key := (options.nms, options.multi_label)) not in self._sessions:
                apart = options.replace(standalone=True, tunable=True)
                model = build(detector, recipe.replace(options=apart))
                self._sessions[key] = Session(extract(model, _BOX_OUTPUTS), threads=1)

    def inputs(self, feeds: Tensors) -> Tensors:
        """Run the detector, for what every tail takes."""
        probe, tensors = self._detector.probe, self._detector.probe(feeds)
        assert self._image is not None
        return {SIZE_INPUT: np.array(self._image.size_in(feeds), np.int64)} | {
            self._recipe.spliced_name(name): tensors[name].astype(probe.dtype(name), copy=False)
            for name in self._recipe.outputs
        }

    def __call__(self, inputs: Tensors, options: Options) -> Tensors:
        """The padded detections."""
        return self._sessions[options.nms, options.multi_label](inputs | threshold_feeds(options))

    def milliseconds(self, samples: Sequence[Tensors], settings: Sequence[Options]) -> list[float]:
        """Each setting's median over some images' `inputs`, timed in turns, the better of two."""
        seconds = np.zeros((len(samples), len(settings), 2))
        for row, column, repeat in np.ndindex(seconds.shape):
            start = time.perf_counter()
            self(samples[row], settings[column])
            seconds[row, column, repeat] = time.perf_counter() - start
        return (1000 * np.median(seconds.min(2), 0)).tolist()
