"""Timing what fusing gains."""

import time
from dataclasses import dataclass

import numpy as np
import onnx

from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Session
from onnxpost.spec.recipe import Recipe
from onnxpost.verification.driver import Driver

_SECONDS = 1.0
_LEAST_TURNS, _MOST_TURNS = 3, 25


@dataclass(frozen=True)
class Timing:
    """Milliseconds for a generated scene, on one thread."""

    bare: float  # the detector without post-processing
    unfused: float
    fused: float

    def __str__(self) -> str:
        return (
            f"{self.unfused:.2f} ms before, {self.fused:.2f} ms after: "
            f"{self.fused / self.bare:.2f} of the bare detector's {self.bare:.2f} ms, on one thread"
        )


def time_fusion(
    original: Probe, unfused: onnx.ModelProto, fused: onnx.ModelProto, recipe: Recipe
) -> Timing:
    """The medians of runs that are taken in turns."""
    feeds = Driver(original, fused, recipe).generated[0].feeds
    own = {name: feeds[recipe.spliced_name(name)] for name in original.samples[0].feeds}
    contenders = [(original.model, own), (unfused, feeds), (fused, feeds)]
    sessions = [(Session(model, threads=1), given) for model, given in contenders]
    turns: list[list[float]] = []
    while len(turns) <= _LEAST_TURNS or (len(turns) < _MOST_TURNS and np.sum(turns) < _SECONDS):
        turns.append([])
        for session, given in sessions:
            start = time.perf_counter()
            session(given)
            turns[-1].append(time.perf_counter() - start)
    return Timing(*(1000 * np.median(turns[1:], 0)).tolist())  # the first turn warms up
