"""Each head's post-processing against NumPy + OpenCV doing the same, on real photos' tensors.

Each model gets the first photos in which it finds something.
Arguments, if any, choose the rows whose names contain them.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import cv2
import numpy as np
import onnx

import onnxpost
from benchmarks.by_hand import ByHand
from benchmarks.harness import in_turns, photo_feeds, print_table, runner, zoo
from onnxpost.check.verification.synthetic.cases import Objects
from onnxpost.check.verification.synthetic.encode import encode_objects
from onnxpost.graphs import Graph
from onnxpost.heads import HEADS
from onnxpost.model.interface import image_input
from onnxpost.model.runtime import Tensors
from onnxpost.reference.decode import decode, prior_levels
from onnxpost.rewrite.splicing.bare_detector import examine
from onnxpost.spec.options import SIZE_INPUT, Options
from onnxpost.spec.recipe import read_recipe

PHOTOS = 10
THRESHOLDS = (0.25, 0.001)
V8_CONVOLUTIONS = [
    f"/model.22/cv{branch}.{level}/cv{branch}.{level}.2/Conv_output_0"
    for level in range(3)
    for branch in (2, 3)
]
# Name: the model, and what `attach` is told.
TRAINED = {
    "YOLOv8": ("yolov8n", {}),
    "YOLOv8, cut": ("yolov8n", {"outputs": V8_CONVOLUTIONS}),
    "YOLO11 pose": ("yolo11n_pose", {}),
    "YOLOv5": ("yolov5n", {}),
    "YOLOv5, raw": ("yolov5n_raw", {"head": "yolov5-stock"}),
    "YOLOX": ("yolox_nano", {}),
    "PicoDet": ("picodet_s", {}),
    "NanoDet": ("nanodet_m", {}),
    "UltraFace": ("ultraface", {}),
    "UltraFace, raw": ("ultraface_raw", {}),
    "SCRFD": ("scrfd_500m", {}),
    "YuNet": ("yunet_dynamic", {}),
}
# Heads with no trained model in the zoo get what yolov8n sees in the photos, in their own coding.
# Name: the head, its input's side, its classes, and its rows where it has no priors.
SYNTHETIC = {
    "YOLOv10*": ("yolov10", 640, 80, 300),
    "NanoDet-Plus*": ("nanodet-plus", 416, 80, None),
    "RetinaFace*": ("retinaface", 640, 2, None),
    "SSD*": ("ssd", 300, 91, None),
    "SSDlite*": ("ssdlite", 320, 91, None),
    "RetinaNet*": ("retinanet", 512, 91, None),
    "FCOS*": ("fcos", 512, 91, None),
    "DETR*": ("detr", 640, 92, 100),
    "RT-DETR*": ("rtdetr", 640, 80, 300),
}


class Case(NamedTuple):
    detector: onnx.ModelProto
    told: dict
    size: tuple[int, int]
    inputs: list[Tensors]


def trained(name: str, told: dict, count: int = PHOTOS) -> Case:
    model = onnx.load(zoo() / "models" / f"{name}.onnx")
    detector = examine(model, **told)
    options = Options.parse(detector.recognition.head.defaults)
    head, names, size = (
        detector.recognition.head,
        detector.recognition.outputs,
        image_input(model).size,
    )

    def shows_something(tensors: Tensors) -> bool:
        return decode(head, [tensors[name] for name in names], size)[1].max() > THRESHOLDS[0]

    inputs = filter(shows_something, map(detector.probe, photo_feeds(model, options)))
    return Case(model, told, size, list(islice(inputs, count)))


def synthetic(name: str, side: int, classes: int, rows: int | None, seen: list[Objects]) -> Case:
    head, size = HEADS[name].replace(num_classes=classes, input_size=(side, side)), (side, side)
    if any("keypoints" in tensor.columns for tensor in head.tensors):
        head = head.replace(keypoints=(5, 2))
    if head.priors:
        strides = head.priors.strides or (8, 16, 32, 64)
        head = head.replace(priors=head.priors.replace(strides=strides))
        rows = sum(map(len, prior_levels(head, size)))
    like = [np.zeros((1, rows, head.row_width(tensor)), np.float32) for tensor in head.tensors]
    graph, names = Graph(), [f"tensor{index}" for index in range(len(like))]
    for own, example in zip(names, like, strict=True):
        graph.output(own, graph.input(f"{own}_in", example.shape))
    inputs = []
    for boxes, scores in seen:
        own = np.zeros((len(boxes), classes))
        own[:, head.foreground][:, :80] = scores[:, : len(range(classes)[head.foreground])]
        tensors = encode_objects(head, like, [Objects(boxes * side / 640, own)], size)
        inputs.append(dict(zip(names, tensors, strict=True)))
    return Case(graph.to_model(), {"head": head, "outputs": names}, size, inputs)


def seen_by_yolov8() -> list[Objects]:
    """In each photo, the anchors that score above 0.0005, best first."""
    head, seen = HEADS["yolov8"].replace(num_classes=80), []
    for tensors in trained("yolov8n", {}).inputs:
        (boxes,), (scores,) = decode(head, [tensors["output0"]], (640, 640))
        order = np.argsort(-scores.max(1))[: (scores.max(1) > 0.0005).sum()]
        seen.append(Objects(boxes[order], scores[order]))
    return seen


def measure(case: Case, score: float) -> list[object]:
    model = onnxpost.attach(case.detector, standalone=True, verify=False, score=score, **case.told)
    recipe, run = read_recipe(model), runner(model)
    by_hand = ByHand(recipe.head, recipe.options, case.size)
    sized = any(value.name == SIZE_INPUT for value in model.graph.input)
    inputs = [
        (
            {recipe.spliced_name(name): tensors[name] for name in recipe.outputs}
            | ({SIZE_INPUT: np.array(case.size)} if sized else {}),
            [tensors[name] for name in recipe.outputs],
        )
        for tensors in case.inputs
    ]
    # The same job: both must find the same number, give or take a tie.
    ours, theirs = (
        sum(run(feeds)[3][0] for feeds, _ in inputs),
        sum(by_hand(tensors)[0] for _, tensors in inputs),
    )
    assert ours > 0 and abs(ours - theirs) <= 0.01 * ours, (recipe.head.name, ours, theirs)
    contenders = {"ours": lambda item: run(item[0]), "theirs": lambda item: by_hand(item[1])}
    repeats = 7 if score == THRESHOLDS[0] else 3
    ms = {name: np.median(each) for name, each in in_turns(contenders, inputs, repeats).items()}
    return [ms["ours"], ms["theirs"], f"{ms['theirs'] / ms['ours']:.2f}×"]


def rows(words: list[str]) -> Iterator[list[object]]:
    seen: list[Objects] = []
    for name, recipe in (TRAINED | SYNTHETIC).items():
        if words and not any(word in name for word in words):
            continue
        if name in SYNTHETIC:
            seen = seen or seen_by_yolov8()
        case = trained(*recipe) if name in TRAINED else synthetic(*recipe, seen)
        yield [name, *(cell for score in THRESHOLDS for cell in measure(case, score))]


if __name__ == "__main__":
    cv2.setNumThreads(1)
    columns = [(f"Ours at {t}, ms", "NumPy + OpenCV, ms", "Our speed") for t in THRESHOLDS]
    print_table(["Head", *(name for group in columns for name in group)], rows(sys.argv[1:]))
