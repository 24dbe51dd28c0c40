"""Many post-processings of one detector's outputs, each by the graph that `attach` would build."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from onnxpost.check.verification.synthetic.post_processor import PostProcessor
from onnxpost.inference.preparer import Preparer
from onnxpost.inference.result import Result
from onnxpost.model.interface import threshold_feeds
from onnxpost.model.runtime import Tensors
from onnxpost.model.tensors import Watcher
from onnxpost.rewrite.splicing.append import make_room
from onnxpost.rewrite.splicing.bare_detector import BareDetector
from onnxpost.rewrite.splicing.build import build
from onnxpost.rewrite.splicing.frames import with_fixed_shapes
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import Recipe

_BOX_OUTPUTS = ["boxes", "scores", "labels", "count"]
# These replace the options that shape the written file and change no detection.
_PLAIN = {"layout": "padded", "standalone": False, "fuse": False, "require_thresholds": False}


class Sweep:
    """Settings that differ only in thresholds share one tunable model, cut after its detector."""

    def __init__(self, detector: BareDetector, recipe: Recipe, settings: Sequence[Options]) -> None:
        if (fixed := with_fixed_shapes(detector.probe, recipe.options)) is not detector.probe:
            detector = replace(detector, model=fixed.model, probe=fixed)
        self._settings, self._sessions = settings, dict[tuple[str, bool], PostProcessor]()
        for key, setting in {(each.nms, each.multi_label): each for each in settings}.items():
            options = setting.replace(**_PLAIN, tunable=True)
            renamed = make_room(detector.model.graph, options.reserved_names)
            recipe = recipe.replace(options=options, renamed=renamed)
            model = build(detector, recipe)
            cuts = {recipe.spliced_name(n): detector.probe.dtype(n) for n in recipe.outputs}
            self._sessions[key] = PostProcessor(model, cuts, _BOX_OUTPUTS)
        self._prepare, self._detector = Preparer(model, options), Watcher(model, list(cuts))

    def __call__(self, images: Iterable[Path]) -> Iterator[list[Result]]:
        """For each image, what each setting finds in it. The detector runs once for them all."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for feeds, framing in map(self._prepare, images):
                run = partial(self._run, feeds | self._detector(feeds))
                yield list(map(framing.result, pool.map(run, self._settings)))

    def milliseconds(self, images: Sequence[Path], settings: Sequence[Options]) -> list[float]:
        """Each setting's median over the images, timed in turns, the better of two."""
        seconds = np.zeros((len(images), len(settings), 2))
        for row, (feeds, _) in enumerate(map(self._prepare, images)):
            inputs = feeds | self._detector(feeds)
            for column, repeat in np.ndindex(len(settings), 2):
                start = time.perf_counter()
                self._run(inputs, settings[column])
                seconds[row, column, repeat] = time.perf_counter() - start
        return (1000 * np.median(seconds.min(2), 0)).tolist()

    def _run(self, inputs: Tensors, options: Options) -> Tensors:
        return self._sessions[options.nms, options.multi_label](inputs | threshold_feeds(options))
