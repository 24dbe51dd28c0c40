"""Timing a spliced model against the detector as it was exported."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import onnx

from onnxpost.check.verification.driver import Driver
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Session
from onnxpost.scenes import generate_scene
from onnxpost.spec.recipe import Recipe

_SECONDS_A_TURN = 0.04
# Turns end once there are so many and so many seconds have passed. The first one warms up.
_ENOUGH = ((15, 0), (7, 1.5), (3, 6))
_NOISE = 0.03  # two sessions of one model can differ by this much in every turn
Verdict = Literal["faster", "slower", "within noise"]


@dataclass(frozen=True)
class Timing:
    """Milliseconds for each image, on one thread."""

    before: float  # the export alone, without any pre- or post-processing
    after: float
    verdict: Verdict
    input: str  # what the spliced model was given

    @classmethod
    def of(cls, turns: list[list[float]], input: str) -> "Timing":
        """From the seconds before and after in each turn. Nearly all turns must agree on a gain."""
        before, after = np.array(turns).T
        ratios, spare = np.sort(after / before), len(turns) // 7
        faster, slower = ratios[-1 - spare] < 1 - _NOISE, ratios[spare] > 1 + _NOISE
        first, second = (1000 * np.median(turns, 0)).tolist()
        verdict: Verdict = "faster" if faster else "slower" if slower else "within noise"
        return cls(first, second, verdict, input)

    def __str__(self) -> str:
        change = f"{self.after / self.before:.2f} of the time"
        if self.verdict == "within noise":
            change = "no difference beyond noise"
        return (
            f"{self.before:.1f} ms before (the detector alone), {self.after:.1f} ms after "
            f"({self.input} to detections): {change}, on one thread"
        )


def time_models(exported: Probe, detector: Probe, model: onnx.ModelProto, recipe: Recipe) -> Timing:
    """Run the `exported` detector and the spliced `model` in turns.

    `detector` is the one inside that model, which may have been resized.
    """
    driver, given = Driver(detector, model, recipe), "its input"
    # A fused model's work depends on what it sees, so noise would not do.
    frame = generate_scene(0, 640).image[140:500].repeat(3, 0).repeat(3, 1)
    feeds = driver.feeds_for(frame) if detector.image else driver.noise[0].feeds
    if recipe.options.preprocess:
        given = "a {1}×{0} frame".format(*recipe.options.frame or frame.shape)
    before = partial(Session(exported.model, threads=1), exported.samples[0].feeds)
    after = partial(Session(model, threads=1), feeds)
    images = [probe.image.least_batch if probe.image else 1 for probe in (exported, detector)]
    return in_turns(before, after, given, images)


def in_turns(
    before: Callable[[], object],
    after: Callable[[], object],
    given: str,
    images: Sequence[int] = (1, 1),
) -> Timing:
    """Time two runs in turns, which take so many `images` each."""
    turns, start = list[list[float]](), time.perf_counter()
    while all(len(turns) < n or time.perf_counter() < start + seconds for n, seconds in _ENOUGH):
        turns.append([_seconds(before) / images[0], _seconds(after) / images[1]])
    return Timing.of(turns[1:], given)


def _seconds(run: Callable[[], object]) -> float:
    """The processor time of a run, which other programs on a busy machine do not add to."""
    start, runs = time.thread_time(), 0
    while (spent := time.thread_time() - start) < _SECONDS_A_TURN:
        run()
        runs += 1
    return spent / runs
