"""Timing contenders in turns, on the same inputs, in one run."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import onnxruntime

from onnxpost.model.interface import image_input
from onnxpost.model.runtime import Tensors
from onnxpost.reference.frames.preprocess import prepare
from onnxpost.spec.options import Options
from onnxpost.utils.images import read_image

T = TypeVar("T")


def zoo() -> Path:
    if not os.environ.get("ONNXPOST_ZOO"):
        sys.exit("Set ONNXPOST_ZOO to the folder of real detectors and photos.")
    return Path(os.environ["ONNXPOST_ZOO"])


def photos() -> list[Path]:
    return sorted((zoo() / "coco" / "images").iterdir())


def photo_feeds(
    model: onnx.ModelProto, options: Options, paths: Iterable[Path] | None = None
) -> Iterator[Tensors]:
    image = image_input(model)
    assert image is not None
    for path in photos() if paths is None else paths:
        yield image.feed(prepare(read_image(path), image.size, options))


def runner(model: onnx.ModelProto, threads: int = 1) -> Callable[[Tensors], list[Any]]:
    """Plain onnxruntime with its default optimisations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # A session whose threads spin after its run would slow the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda feeds: session.run(None, feeds)


def in_turns(
    contenders: Mapping[str, Callable[[T], object]], inputs: Iterable[T], repeats: int = 3
) -> dict[str, np.ndarray]:
    """Each contender's milliseconds on each input: the median of `repeats` calls.

    The order rotates from input to input, so that no contender always follows the same one.
    """
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for index, item in enumerate(inputs):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            calls = []
            for _ in range(repeats):
                start = time.perf_counter()
                contenders[name](item)
                calls.append(time.perf_counter() - start)
            times[name].append(1000 * float(np.median(calls)))
    return {name: np.array(each) for name, each in times.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    for row in chain([header, ["---"] * len(header)], rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
    print()
