"""Many post-processings of one detector's outputs, each by the graph that `attach` would build."""

import time
from collections.abc import Sequence

import numpy as np

from onnxpost.check.verification.synthetic.post_processor import PostProcessor
from onnxpost.inference.preparer import Preparer
from onnxpost.model.interface import threshold_feeds
from onnxpost.model.runtime import Tensors
from onnxpost.model.tensors import Watcher
from onnxpost.rewrite.splicing.append import make_room
from onnxpost.rewrite.splicing.bare_detector import BareDetector
from onnxpost.rewrite.splicing.build import build
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import Recipe

_BOX_OUTPUTS = ["boxes", "scores", "labels", "count"]
# These replace the options that shape the written file and change no detection.
_PLAIN = {"layout": "padded", "standalone": False, "fuse": False, "require_thresholds": False}


class PostProcessors:
    """Settings that differ only in thresholds share one tunable model, cut after its detector."""

    def __init__(self, detector: BareDetector, recipe: Recipe, settings: Sequence[Options]) -> None:
        self._sessions: dict[tuple[str, bool], PostProcessor] = {}
        for key, setting in {(each.nms, each.multi_label): each for each in settings}.items():
            options = setting.replace(**_PLAIN, tunable=True)
            renamed = make_room(detector.model.graph, options.reserved_names)
            recipe = recipe.replace(options=options, renamed=renamed)
            model = build(detector, recipe)
            cuts = {recipe.spliced_name(n): detector.probe.dtype(n) for n in recipe.outputs}
            self._sessions[key] = PostProcessor(model, cuts, _BOX_OUTPUTS)
        self.prepare, self._detector = Preparer(model, options), Watcher(model, list(cuts))

    def inputs(self, feeds: Tensors) -> Tensors:
        """Run the detector on what `prepare` gave. Returns what every setting takes."""
        return feeds | self._detector(feeds)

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
