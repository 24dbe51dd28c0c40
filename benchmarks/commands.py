"""The time and peak memory of each command, from a cold start, on small and large inputs."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.harness import photos, print_table, zoo
from onnxpost.graphs import Graph, ops
from onnxpost.model.save import save_model

MODELS = Path(__file__).parents[1] / "models"
_SLOW_LAYERS = 11


def detector(path: Path, classes: int = 80, side: int = 640, batch: int = 1, mb: int = 0) -> Path:
    """A YOLOv8 head on almost no network, with `mb` megabytes of weights that it reads once."""
    graph, rng = Graph(), np.random.default_rng(0)
    image, levels = graph.input("images", [batch, 3, side, side]), []
    weights = graph.constant(rng.normal(0, 0.1, (4 + classes, 3, 1, 1)))
    for stride in (8, 16, 32):
        levels.append(graph.op("Conv", image, weights, strides=[stride] * 2).reshape(0, 0, -1))
    boxes, logits = ops.split(ops.concat(levels, 2), [4, classes], 1)
    ballast = [graph.existing(f"weights{index}", [25_000, 1000]) for index in range(mb // 100)]
    place = (image[0, 0, 0, 0] * 0).astype(np.int64)
    logits = logits + sum(each[place, place] for each in ballast)
    graph.output(
        "output0", ops.concat([boxes + np.c_[[60, 70, 20, 30]], ops.sigmoid(logits - 9)], 1)
    )
    model = graph.to_model()
    for each in ballast:
        zeros = numpy_helper.from_array(np.zeros(each.shape, np.float32), each.name)
        model.graph.initializer.append(zeros)
    helper.set_model_props(model, {"task": "detect"})
    save_model(model, path)
    return path


def usual(out: Path) -> Iterator[tuple[str, list[object]]]:
    models, coco = zoo() / "models", zoo() / "coco"
    v8, labelled = models / "yolov8n.onnx", ["--images", coco / "images"]
    labelled += ["--labels", coco / "instances.json"]
    yield "`--help`", ["--help"]
    yield "`demo`", ["demo", "-o", out.with_suffix(".png")]
    yield "`inspect` yolov8n", ["inspect", v8]
    yield "`attach` the bundled detector, 0.8 MB", ["attach", MODELS / "shapes.onnx", "-o", out]
    parts = [MODELS / "shapes_rcnn" / f"{n}.onnx" for n in ("backbone", "box_head", "mask_head")]
    style = parts[0].with_name("style.toml")
    yield "`chain` the bundled Mask R-CNN", ["chain", *parts, "--style", style, "-o", out]
    for name in ("yolov8n_dynamic", "yolov8n_seg", "yunet_dynamic"):
        yield f"`attach` {name}", ["attach", models / f"{name}.onnx", "-o", out]
    yield "`attach` yolov8n --images", ["attach", v8, "-o", out, "--images", coco / "images"]
    for flags in ("--fuse", "--static --preprocess", "--nms matrix --score 0 --multi-label", ""):
        yield f"`attach` yolov8n {flags}".strip(), ["attach", v8, "-o", out, *flags.split()]
    yield "`verify` yolov8n", ["verify", v8, out]
    yield "`diff` yolov8n and its splice", ["diff", v8, out]
    yield "`dump` the splice", ["dump", out]
    yield "`run` on 1 photo", ["run", out, photos()[0]]
    yield "`run` on 206 photos", ["run", out, coco / "images"]
    yield "`eval` on 206 photos", ["eval", v8, *labelled]
    yield "`tune` on 206 photos", ["tune", v8, "--goal", "ap", *labelled]


def shapes(out: Path) -> Iterator[tuple[str, list[object]]]:
    for name, shape in {
        "1 class, 320 px": {"classes": 1, "side": 320},
        "80 classes, 640 px": {},
        "1,203 classes": {"classes": 1203},
        "1,920 px": {"side": 1920},
        "batch 32": {"batch": 32},
    }.items():
        yield (
            f"`attach` a bare head, {name}",
            ["attach", detector(out.with_stem("in"), **shape), "-o", out],
        )


def weights(out: Path) -> Iterator[tuple[str, list[object]]]:
    for mb in (200, 2200):
        source = detector(out.with_stem("in"), mb=mb)
        yield f"`attach` {mb:,} MB of weights", ["attach", source, "-o", out]
        yield f"`diff` {mb:,} MB of weights", ["diff", source, out]


def slow(out: Path) -> Iterator[tuple[str, list[object]]]:
    """yolov8n behind convolutions that change nothing, and take seconds."""
    model, graph = onnx.load(zoo() / "models" / "yolov8n.onnx"), Graph()
    x = image = graph.input("images", [1, 3, 640, 640])
    for given, made in pairwise([3, *[128] * _SLOW_LAYERS, 3]):
        x = graph.op("Conv", x, graph.constant(np.zeros((made, given, 3, 3))), pads=[1] * 4)
    graph.output("delayed", image + x)
    model.graph.node[0].input[0] = "delayed"
    for at, node in enumerate(graph.to_graph().node):
        node.name = f"delay{at}"
        node.input[:], node.output[:] = (
            [name.replace("onnxpost", "delay") for name in names]
            for names in (node.input, node.output)
        )
        model.graph.node.insert(at, node)
    save_model(model, source := out.with_stem("in"))
    for flags in ("", "--preprocess"):
        yield (
            f"`attach` a slow detector {flags}".strip(),
            ["attach", source, "-o", out, *flags.split()],
        )
    yield "`run` it on 1 photo", ["run", out, photos()[0]]


def measure(arguments: list[object]) -> tuple[float, int]:
    # A child inherits its parent's peak, so it reports its own as it ends.
    report = "open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]"
    code = f"import atexit, sys; atexit.register(lambda: print({report}, file=sys.stderr))\n"
    code += "from onnxpost.cli import main; main()"
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True)
    seconds = time.perf_counter() - start
    assert done.returncode == (arguments[0] == "diff"), done.stderr
    return seconds, int(done.stderr.split()[-1]) // 1024


if __name__ == "__main__":
    parts = {part.__name__: part for part in (usual, shapes, weights, slow)}
    with tempfile.TemporaryDirectory() as folder:
        cases = (
            case for name in sys.argv[1:] or parts for case in parts[name](Path(folder, "out.onnx"))
        )
        print_table(
            ["Command", "Seconds", "Peak MB"], ([name, *measure(line)] for name, line in cases)
        )
