"""How long a structural difference takes: on real detectors, and as graphs grow."""

import gc
import statistics
import time

import onnx

import onnxpost
from benchmarks.harness import print_table, zoo
from onnxpost.model.load import ModelSource
from tests.support.mutations import chain, fan

PAIRS = [
    ("yolov8n", "yolov8n"),
    ("yolov8n", "yolov8n_dynamic"),
    ("yolov8n", "yolov8n_seg"),
    ("yolov8n", "yolov5n"),
    ("picodet_s", "nanodet_m"),
    ("yolov8n_int8", "yolo11n_pose_int8_shared_scale"),
]
SIZES = (500, 5_000, 50_000)


def measure(a: ModelSource, b: ModelSource) -> tuple[int, float]:
    """The number of changes, and the median seconds of three calls."""
    times = []
    for _ in range(3):
        gc.collect()
        start = time.perf_counter()
        found = onnxpost.diff(a, b)
        times.append(time.perf_counter() - start)
    return len(found.changes), statistics.median(times)


def with_one_more(size: int) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    half = ["Relu"] * (size // 2)
    return chain(half + half), chain([*half, "Neg", *half])


def with_two_more(size: int) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    half = ["Relu"] * (size // 2)
    return chain(half + half), chain(["Exp", *half, *half[1:], "Neg", "Relu"])


def with_other_branches(size: int) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    branches = ["Abs"] * (size // 2)
    return fan(branches), fan(["Neg", *branches[2:], "Exp"])


def main() -> None:
    paths = {path.stem: path for path in (zoo() / "models").glob("*.onnx")}
    rows = [(a, b, *measure(paths[a], paths[b])) for a, b in PAIRS]
    spliced = onnxpost.attach(paths["yolov8n"], nms="soft-gaussian", verify=False)
    rows.append(("yolov8n", "its splice", *measure(paths["yolov8n"], spliced)))
    print_table(["A", "B", "changes", "seconds"], rows)

    growth = []
    for name, pair in (
        ("a chain of equal nodes, one inserted", with_one_more),
        ("the same, two inserted far apart", with_two_more),
        ("equal branches into one Sum, two changed", with_other_branches),
    ):
        changes, seconds = zip(*(measure(*pair(size)) for size in SIZES), strict=True)
        growth.append((name, max(changes), *seconds, seconds[-1] / seconds[-2]))
    print_table(
        ["graph", "changes", *(f"{size:,} nodes, s" for size in SIZES), "last step"], growth
    )


if __name__ == "__main__":
    main()
