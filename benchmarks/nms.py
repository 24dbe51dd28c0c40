"""NMS and Soft-NMS after yolov8n, against the peers, on the head tensors of real photos.

python -m benchmarks.nms [usual] [low] [batch]: the tables named, or all.
"""

import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from unittest import mock

import cv2
import numpy as np
import onnx
from onnx import helper
from onnxruntime_extensions.tools import pre_post_processing as steps

import onnxpost
from benchmarks.harness import in_turns, photo_feeds, photos, print_table, runner, zoo
from benchmarks.one_pick import one_pick_soft_nms
from onnxpost.graphs import Graph, detections
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams
from onnxpost.model.structure import extract
from onnxpost.reference import convert_boxes
from onnxpost.spec.options import Options

DETECTOR = zoo() / "models" / "yolov8n.onnx"
HEAD_SHAPE = [1, 84, 8400]
LOW = {"nms": "soft-gaussian", "score": 0.001, "multi_label": True}


class Photo:
    """One head tensor, in the form in which each contender at score 0.001 starts from it."""

    def __init__(self, head: np.ndarray) -> None:
        self.head = head
        self.classes = opencv_inputs(head)
        rows = with_corners(head.copy())[0].T[head[0, 4:].max(0) > LOW["score"]]
        ids = np.flatnonzero(rows[:, 4:] > LOW["score"])
        self.candidates = {"boxes": rows[:, :4].copy(), "ids": ids, "in": rows[:, 4:].ravel()[ids]}


def with_corners(head: np.ndarray) -> np.ndarray:
    """Ultralytics' export has corners in its head tensor. This converts in place."""
    head[0, :4] = convert_boxes(head[0, :4].T, "cxcywh", "xyxy").T
    return head


def standalone(**options: object) -> Callable[[np.ndarray], object]:
    run = runner(onnxpost.attach(DETECTOR, standalone=True, verify=False, **options))
    return lambda head: run({"output0": head})


def ours(**options: object) -> Callable[[Photo], object]:
    run = standalone(**options)
    return lambda photo: run(photo.head)


def step_alone() -> Callable[[Photo], object]:
    """Suppression and ranking, on candidates that are selected and decoded already."""
    graph = Graph(18)
    boxes, ids = graph.input("boxes", ["n", 4]), graph.input("ids", ["m"], np.int64)
    found = Candidates(boxes, ids, graph.input("in", ["m"]), num_classes=80)
    kept = detections.suppress(found, NmsParams.of(graph, Options(**LOW)))
    graph.output("kept", kept.ids)
    graph.output("scores", kept.scores)
    run = runner(graph.to_model())
    return lambda photo: run(photo.candidates)


def one_pick(build: Callable[[], Callable], stop_early: bool) -> Callable[[Photo], object]:
    baseline = partial(one_pick_soft_nms, stop_early=stop_early)
    with mock.patch.object(detections.soft, "soft_nms", baseline):
        return build()


def reading_alone() -> Callable[[np.ndarray], object]:
    """The least that any post-processing does: a call, and one pass over the scores."""
    graph = Graph(18)
    graph.output("sums", np.ones((1, HEAD_SHAPE[1])) @ graph.input("output0", HEAD_SHAPE))
    run = runner(graph.to_model())
    return lambda head: run({"output0": head})


def ultralytics() -> Callable[[np.ndarray], object]:
    start = "/model/model.22/Concat_3_output_0"
    model = onnx.load(zoo() / "peers" / "yolov8n_ultralytics_nms.onnx")
    run = runner(extract(model, ["output0"], [helper.make_tensor_value_info(start, 1, HEAD_SHAPE)]))
    return lambda head: run({start: head})


def extensions() -> Callable[[np.ndarray], object]:
    """The steps of its own YOLOv8 recipe, up to and including NMS."""
    graph = Graph(18)
    graph.output("head", graph.input("output0", HEAD_SHAPE))
    pipeline = steps.PrePostProcessor(onnx_opset=18)
    pipeline.add_post_processing(
        [
            steps.Squeeze([0]),
            steps.Transpose([1, 0]),
            steps.Split(num_outputs=2, axis=-1, splits=[4, 80]),
            steps.SelectBestBoundingBoxesByNMS(0.7, 0.25, 300, 300),
        ]
    )
    run = runner(pipeline.run(graph.to_model()))
    return lambda head: run({"output0": head})


def opencv_inputs(head: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Integer rectangles and scores, for each class that has candidates."""
    passes = head[0, 4:] > LOW["score"]
    rectangles = convert_boxes(head[0, :4].T, "cxcywh", "xywh").round().astype(np.int32)
    anchors = {label: np.flatnonzero(passes[label]) for label in np.flatnonzero(passes.any(1))}
    return [(rectangles[own], head[0, 4 + label, own]) for label, own in anchors.items()]


def opencv(classes: list[tuple[np.ndarray, np.ndarray]]) -> object:
    return [cv2.dnn.softNMSBoxes(*each, 0.001, 0.0, 300, 0.5) for each in classes]


def behind_detector(contenders: Mapping[str, Callable]) -> dict[str, np.ndarray]:
    """Each contender's median milliseconds, cold and warm.

    Cold is the first call after the detector has run, which is how an app runs it: the detector
    has pushed everything but its own output from the caches. Warm is the fourth call in a row.
    """
    model, names = onnx.load(DETECTOR), list(contenders)
    detector, rng = runner(model), np.random.default_rng(0)
    times: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for feeds in photo_feeds(model, Options(), photos()[::2]):
        for name in rng.permutation(names):
            (head,) = detector(feeds)
            head = with_corners(head) if name == "Ultralytics" else head
            instants = [time.perf_counter()]
            for _ in range(4):
                contenders[name](head)
                instants.append(time.perf_counter())
            times[name].append(1000 * np.diff(instants)[[0, -1]])
    return {name: np.median(each, 0) for name, each in times.items()}


def at_usual_score() -> None:
    own = {
        "hard NMS": standalone(),
        "hard NMS, `--static`": standalone(static=True),
        "hard NMS, `--portable --top-k 256`": standalone(portable=True, top_k=256),
        "Gaussian": standalone(nms="soft-gaussian"),
        "Gaussian, `--portable --top-k 256`": standalone(
            nms="soft-gaussian", portable=True, top_k=256
        ),
        "Only reading the scores": reading_alone(),
    }
    peers = {"Ultralytics": ultralytics(), "onnxruntime-extensions": extensions()}
    ms = behind_detector(own | peers)
    rows = [
        [name, *ms[name], *(f"{ratio:.1f}×" for peer in peers for ratio in ms[peer] / ms[name])]
        for name in ms
    ]
    titles = [f"{title}, {state}" for title in ("ms", *peers) for state in ("cold", "warm")]
    print_table(["", *titles], rows)


def heads(step: int) -> list[np.ndarray]:
    model = onnx.load(DETECTOR)
    detector = runner(model)
    return [detector(feeds)[0] for feeds in photo_feeds(model, Options(), photos()[::step])]


def at_low_score() -> None:
    low_postprocessing = partial(ours, **LOW)
    alone = {
        "Gaussian at 0.001, the step": step_alone(),
        "one pick a trip, 300 trips": one_pick(step_alone, stop_early=False),
        "one pick a trip, stopping early": one_pick(step_alone, stop_early=True),
        "OpenCV for each class": lambda photo: opencv(photo.classes),
    }
    postprocessors = {
        "Gaussian at 0.001, all of it": low_postprocessing(),
        "our selection + 300 trips": one_pick(low_postprocessing, stop_early=False),
        "our selection + stopping early": one_pick(low_postprocessing, stop_early=True),
        "NumPy selection + OpenCV": lambda photo: opencv(opencv_inputs(photo.head)),
    }
    static = {"Gaussian at 0.001, `--static`": ours(**LOW, static=True)}
    times = in_turns(alone | postprocessors | static, map(Photo, heads(2)))
    ms = {name: np.median(each) for name, each in times.items()}
    pairs = [(own, peer) for own, *peers in (alone, postprocessors) for peer in peers]
    pairs.append((*static, next(iter(postprocessors))))
    rows = [(a, ms[a], b, ms[b], f"{ms[b] / ms[a]:.2f}×") for a, b in pairs]
    print_table(["Ours", "ms", "Against", "ms", "Our speed"], rows)


def by_batch() -> None:
    rows, tensors = [], heads(1)
    for kind in ("hard", "soft-gaussian"):
        source = zoo() / "models" / "yolov8n_dynamic.onnx"
        run = runner(onnxpost.attach(source, standalone=True, verify=False, nms=kind))

        def in_batches(size: int, images: np.ndarray, run: Callable = run) -> None:
            for start in range(0, len(images), size):
                run({"output0": images[start : start + size]})

        sizes = {str(size): partial(in_batches, size) for size in (1, 4, 32)}
        groups = (np.concatenate(tensors[start : start + 32]) for start in range(0, 192, 32))
        rows.append([kind, *(np.median(ms) / 32 for ms in in_turns(sizes, groups).values())])
    print_table(["ms an image", "batch 1", "batch 4", "batch 32"], rows)


if __name__ == "__main__":
    cv2.setNumThreads(1)
    tables = {"usual": at_usual_score, "low": at_low_score, "batch": by_batch}
    for table in sys.argv[1:] or tables:
        tables[table]()
