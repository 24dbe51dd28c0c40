"""Whole models, fused and not, as a share of the bare detector's time.

    python -m benchmarks.fuse time yolov8n --threads 2     # at scores 0.25 and 0.001
    python -m benchmarks.fuse crowd                        # with every anchor a candidate
    python -m benchmarks.fuse agree yolov8n                # detections on every photo

Without names it takes every model of the zoo.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxpost
from benchmarks.harness import in_turns, photo_feeds, photos, print_table, runner, zoo
from onnxpost.recipe import read_recipe
from onnxpost.splice.fuse.prune import freeze

SCORES = (0.25, 0.001)
Row = Sequence[object]


def spliced(model: onnx.ModelProto, score: float) -> dict[str, onnx.ModelProto]:
    attach = partial(onnxpost.attach, model, score=score, verify=False)
    return {f"unfused {score}": attach(), f"fused {score}": attach(fuse=True)}


def timed(models: dict[str, onnx.ModelProto], paths: list[Path], threads: int, repeats: int) -> Any:
    last = [*models.values()][-1]
    feeds = photo_feeds(last, read_recipe(last).options, paths)
    return in_turns({name: runner(each, threads) for name, each in models.items()}, feeds, repeats)


def time(model: onnx.ModelProto, paths: list[Path], threads: int) -> Iterator[Row]:
    for score in SCORES:
        times = timed({"bare": model} | spliced(model, score), paths, threads, 1)
        bare, unfused, fused = times.values()
        shares = unfused / bare, fused / bare, fused / unfused
        yield score, *(float(np.median(each)) for each in (bare, *shares))


def crowd(model: onnx.ModelProto, paths: list[Path], threads: int) -> Iterator[Row]:
    """At score 0 every anchor passes the screen."""
    unfused, fused = timed(spliced(model, 0), paths, threads, 1).values()
    yield float(np.median(unfused)), float(np.median(fused / unfused))


def agree(model: onnx.ModelProto, paths: list[Path], threads: int) -> Iterator[Row]:
    """A photo on which the two differ counts as a flip only if `verify` finds no fault in it."""
    for score in SCORES:
        unfused, fused = spliced(model, score).values()
        names = [value.name for value in fused.graph.output]
        runs = [runner(each, threads) for each in (unfused, fused)]
        detections, error, differing = 0, 0.0, []
        feeds = photo_feeds(fused, read_recipe(fused).options, paths)
        for path, feed in zip(paths, feeds, strict=True):
            before, after = (dict(zip(names, run(feed), strict=True)) for run in runs)
            detections += int(before["count"].sum())
            if all(same(before[name], after[name]) for name in names):
                error = max(error, float(abs(before["boxes"] - after["boxes"]).max()))
            else:
                differing.append(path)
        faults = onnxpost.verify(model, fused, differing).faults if differing else []
        yield score, detections, error, len(differing), len(faults)


def same(before: np.ndarray, after: np.ndarray) -> bool:
    if before.shape != after.shape or before.dtype != np.float32:
        return np.array_equal(before, after)
    return np.allclose(after, before, 1e-4, 1e-3 if before.ndim > 2 else 1e-6)


TABLES: dict[str, tuple[Callable[..., Iterator[Row]], list[str]]] = {
    "time": (time, ["Score", "Bare, ms", "Unfused / bare", "Fused / bare", "Fused / unfused"]),
    "crowd": (crowd, ["Unfused, ms", "Fused / unfused"]),
    "agree": (agree, ["Score", "Detections", "Largest error, px", "Photos that differ", "Faults"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--photos", type=int, help="use only the first so many")
    arguments = parser.parse_args()
    measure, header = TABLES[arguments.table]
    folder, paths, rows = zoo() / "models", photos()[: arguments.photos], []
    for name in arguments.models or sorted(path.stem for path in folder.glob("*.onnx")):
        # Fusing makes weights constant, which speeds up an old export by itself: not our gain.
        model = freeze(onnx.load(folder / f"{name}.onnx"))
        try:
            rows += [(name, *row) for row in measure(model, paths, arguments.threads)]
        except onnxpost.OnnxpostError as error:
            print(f"{name}: {error}")
    print_table(["Model", *header], rows)


if __name__ == "__main__":
    main()
