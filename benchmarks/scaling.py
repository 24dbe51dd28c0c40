"""How the time and memory of the graphs and of the reference grow, on inputs nothing was tuned to.

Each case runs in a process of its own, so that its peak memory is its own.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import onnxpost
from benchmarks.harness import in_turns, print_table, runner
from onnxpost import graphs, reference

KINDS = ("hard", "soft-linear", "soft-gaussian", "matrix")


class Case(NamedTuple):
    classes: int = 80
    side: int = 640
    batch: int = 1
    passing: int | None = 100  # anchors above the threshold; None: every score of every anchor

    @property
    def anchors(self) -> int:
        return sum((self.side // stride) ** 2 for stride in (8, 16, 32))

    def __str__(self) -> str:
        passing = "all scores" if self.passing is None else f"{self.passing:,} candidates"
        classes = "1 class" if self.classes == 1 else f"{self.classes:,} classes"
        return f"{classes}, {self.side:,} px, batch {self.batch}, {passing}"


CASES = [
    *(Case(passing=passing) for passing in (0, 100, 1000, 8400, None)),
    *(Case(classes=classes, passing=n) for classes in (1, 1203) for n in (100, None)),
    Case(side=320),
    Case(side=1920),
    Case(side=1920, passing=75_600),
    Case(batch=32),
]


def head_tensor(case: Case) -> np.ndarray:
    """YOLOv8's layout, with clusters of about ten boxes of one class."""
    rng, count = np.random.default_rng(0), case.anchors
    clusters = rng.integers(max((case.passing or count) // 10, 1), size=count)
    sizes = rng.uniform(16, 160, (count, 2))[clusters] * rng.uniform(0.9, 1.1, (count, 2))
    centres = rng.uniform(0, case.side, (count, 2))[clusters] + sizes * rng.normal(
        0, 0.05, (count, 2)
    )
    scores = rng.random((case.classes, count), np.float32)
    if case.passing is None:
        scores = scores * 0.7 + 0.3
    else:
        scores *= 1e-5
        chosen = rng.permutation(count)[: case.passing]
        scores[clusters[chosen] % case.classes, chosen] = rng.uniform(0.3, 1, len(chosen))
    return np.repeat(np.vstack([centres.T, sizes.T, scores], dtype=np.float32)[None], case.batch, 0)


def memory_mb(key: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{key}:")[2].split()[0]) / 1024


def measure(call: Callable[[], object]) -> str:
    """The median time, and the peak memory above what the process held before."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory_mb("VmRSS"), time.perf_counter()
    call()
    ms = 1000 * (time.perf_counter() - start)
    if ms < 300:
        ms = in_turns({"call": lambda _: call()}, [None], repeats=5)["call"][0]
    return f"{float(f'{ms:.2g}'):,g} ms, {max(memory_mb('VmHWM') - before, 0):.0f} MB"


def postprocessing(case: Case, kind: str) -> str:
    head = head_tensor(case)
    detector = graphs.Graph()
    detector.output("head", detector.input("tensor", head.shape))
    options = {"nms": kind, "multi_label": case.passing is None, "standalone": True}
    run = runner(onnxpost.attach(detector.to_model(), head="yolov8", verify=False, **options))
    return measure(lambda: run({"head": head}))


FUNCTIONS = {
    "convert_boxes": lambda module, boxes, _: module.convert_boxes(boxes, "xyxy", "cxcywh"),
    "encode_boxes": lambda module, boxes, _: module.encode_boxes(boxes, boxes),
    "decode_boxes": lambda module, boxes, _: module.decode_boxes(boxes, boxes),
    "iou": lambda module, boxes, _: module.iou(boxes[:, :100], boxes),
    "nms": lambda module, boxes, scores: module.nms(boxes, scores)["boxes"],
    "soft_nms": lambda module, boxes, scores: module.soft_nms(boxes, scores)["boxes"],
    "matrix_nms": lambda module, boxes, scores: module.matrix_nms(boxes, scores)["boxes"],
}


def function(name: str, count: int, in_graph: bool) -> str:
    head = head_tensor(Case(side=2560, passing=13_440))[:, :, :count].transpose(0, 2, 1)
    boxes, scores = reference.convert_boxes(head[..., :4], "cxcywh", "xyxy"), head[..., 4:].copy()
    if not in_graph:
        return measure(lambda: FUNCTIONS[name](reference, boxes, scores))
    graph = graphs.Graph()
    inputs = graph.input("a", boxes.shape), graph.input("b", scores.shape)
    graph.output("result", FUNCTIONS[name](graphs, *inputs))
    run = runner(graph.to_model())
    return measure(lambda: run({"a": boxes, "b": scores}))


def main(part: str) -> None:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:

        def apart(*call: object) -> str:
            return pool.submit(*call).result()

        if part == "nms":
            rows = (
                [case, *(apart(postprocessing, case, kind) for kind in KINDS)] for case in CASES
            )
            print_table(["After YOLOv8", *KINDS], rows)
        else:
            columns = [(n, in_graph) for in_graph in (True, False) for n in (10_000, 100_000)]
            header = [f"{'graphs' if g else 'reference'}, {n:,} boxes" for n, g in columns]
            rows = (
                [name, *(apart(function, name, *each) for each in columns)] for name in FUNCTIONS
            )
            print_table(["Function", *header], rows)


if __name__ == "__main__":
    for each in sys.argv[1:] or ("nms", "functions"):
        main(each)
