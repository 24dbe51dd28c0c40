"""Whole models, fused and not, as a share of the bare detector's time.

    python -m benchmarks.fuse time yolov8n --threads 2     # at scores 0.25 and 0.001
    python -m benchmarks.fuse floor yolov8n                # what the scores alone cost
    python -m benchmarks.fuse exported picodet_s           # with its weights left as inputs
    python -m benchmarks.fuse crowd                        # with every anchor a candidate
    python -m benchmarks.fuse agree yolov8n                # detections on every photo
    python -m benchmarks.fuse untrained yolov10n           # an Ultralytics architecture

Without names it takes every model of the zoo.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxpost
from benchmarks.harness import in_turns, photo_feeds, photos, print_table, runner, zoo
from onnxpost.model.prune import freeze
from onnxpost.model.structure import extract
from onnxpost.reference.frames.preprocess import prepare
from onnxpost.rewrite.fusing.table import ANCHORS
from onnxpost.spec.options import Options
from onnxpost.spec.priors import MOST_LEVELS
from onnxpost.spec.recipe import read_recipe
from onnxpost.utils.images import read_image

SCORES = (0.25, 0.001)
HEADS = {"yolov5n_raw": "yolov5-stock"}  # raw maps do not hold their anchors
Row = Sequence[object]


@cache
def bare(name: str) -> onnx.ModelProto:
    """Fusing makes weights constant, which speeds up an old export by itself: not our gain."""
    return freeze(onnx.load(zoo() / "models" / f"{name}.onnx"))


def spliced(name: str, score: float) -> dict[str, onnx.ModelProto]:
    head = HEADS.get(name, "auto")
    attach = partial(onnxpost.attach, bare(name), head=head, score=score, verify=False)
    return {f"unfused {score}": attach(), f"fused {score}": attach(fuse=True)}


def timed(models: dict[str, onnx.ModelProto], paths: list[Path], threads: int) -> Any:
    last = [*models.values()][-1]
    feeds = photo_feeds(last, read_recipe(last).options, paths)
    return in_turns({name: runner(each, threads) for name, each in models.items()}, feeds, 1)


def time(name: str, paths: list[Path], threads: int) -> Iterator[Row]:
    usual, low = (spliced(name, score) for score in SCORES)
    del low[f"unfused {SCORES[1]}"]
    alone, *others = timed({"bare": bare(name)} | usual | low, paths, threads).values()
    yield float(np.median(alone)), *(float(np.median(each / alone)) for each in others)


def floor(name: str, paths: list[Path], threads: int) -> Iterator[Row]:
    """A fused model for one image, cut off where it knows its candidates."""
    _, fused = spliced(name, SCORES[0]).values()
    prefiltered = [
        n
        for level in range(MOST_LEVELS)
        for n in read_recipe(fused).tags.get(ANCHORS.format(level), ())
    ]
    models = {"bare": bare(name), "floor": extract(fused, prefiltered), "fused": fused}
    alone, *others = timed(models, paths, threads).values()
    yield [float(np.median(each / alone)) for each in others]


def exported(name: str, paths: list[Path], threads: int) -> Iterator[Row]:
    """Against the file as it is, for an export that lists its weights as inputs."""
    _, fused = spliced(name, SCORES[0]).values()
    models = {"bare": onnx.load(zoo() / "models" / f"{name}.onnx"), "fused": fused}
    alone, after = timed(models, paths, threads).values()
    yield float(np.median(alone)), float(np.median(after / alone))


def untrained(name: str, paths: list[Path], threads: int) -> Iterator[Row]:
    """An end-to-end export with random weights, at a score that 10 rows of a photo pass."""
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    network = YOLO(f"{name}.yaml")
    for module in network.model.modules():  # with a batch's statistics, scores follow the picture
        module.momentum = 1.0
    pixels = [prepare(read_image(path), (320, 320), Options()) for path in paths[:4]]
    network.model.train()(torch.tensor(np.stack(pixels)).permute(0, 3, 1, 2))
    with tempfile.TemporaryDirectory() as folder:
        network.model.pt_path = f"{folder}/{name}.pt"  # it writes beside that
        model = onnx.load(network.export(format="onnx", nms=False, simplify=False))
    rows = map(runner(model), photo_feeds(model, Options(), paths))
    score = float(np.median([each[0][0, 10, 4] for each in rows]))
    attach = partial(onnxpost.attach, model, head="yolov10", score=score, verify=False)
    models = {"bare": model, "unfused": attach(), "fused": attach(fuse=True)}
    alone, *others = timed(models, paths, threads).values()
    yield float(np.median(alone)), *(float(np.median(each / alone)) for each in others)


def crowd(name: str, paths: list[Path], threads: int) -> Iterator[Row]:
    """At score 0 every anchor passes the prefilter."""
    unfused, fused = timed(spliced(name, 0), paths, threads).values()
    yield float(np.median(unfused)), float(np.median(fused / unfused))


def agree(name: str, paths: list[Path], threads: int) -> Iterator[Row]:
    """Where the two differ on a photo, `verify` tells rounding from a fault."""
    for score in SCORES:
        unfused, fused = spliced(name, score).values()
        outputs = [value.name for value in fused.graph.output]
        runs = [runner(each, threads) for each in (unfused, fused)]
        detections, error, differing = 0, 0.0, []
        feeds = photo_feeds(fused, read_recipe(fused).options, paths)
        for path, feed in zip(paths, feeds, strict=True):
            before, after = (dict(zip(outputs, run(feed), strict=True)) for run in runs)
            detections += int(before["count"].sum())
            if all(same(before[each], after[each]) for each in outputs):
                error = max(error, float(abs(before["boxes"] - after["boxes"]).max()))
            else:
                differing.append(path)
        faults = onnxpost.verify(bare(name), fused, differing).faults if differing else []
        yield score, detections, error, len(differing), len(faults)


def same(before: np.ndarray, after: np.ndarray) -> bool:
    if before.shape != after.shape or before.dtype != np.float32:
        return np.array_equal(before, after)
    return np.allclose(after, before, 1e-4, 1e-3 if before.ndim > 2 else 1e-6)


TABLES: dict[str, tuple[Callable[..., Iterator[Row]], list[str]]] = {
    "time": (time, ["Bare, ms", "Unfused, 0.25", "Fused, 0.25", "Fused, 0.001"]),
    "floor": (floor, ["Scores alone", "Fused, 0.25"]),
    "exported": (exported, ["Bare as exported, ms", "Fused, 0.25"]),
    "untrained": (untrained, ["Bare, ms", "Unfused", "Fused"]),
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
        rows += [(name, *row) for row in measure(name, paths, arguments.threads)]
    print_table(["Model", *header], rows)


if __name__ == "__main__":
    main()
