"""`attach --int8`: its time and its AP, and beside what Ultralytics exports from the same weights.

    python -m benchmarks.int8 accuracy --keep DIR   # writes the models, or shows the refusal
    python -m benchmarks.int8 speed --keep DIR      # of the models that were written
    python -m benchmarks.int8 peer_accuracy --keep DIR   # needs openvino and nncf
    python -m benchmarks.int8 peer_speed --keep DIR

Each model gets the same 40 photos, and AP is measured on the other 166.
"""

import argparse
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import cv2
import numpy as np
import onnx
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import onnxpost
from benchmarks.harness import photo_feeds, photos, print_table, runner, zoo
from benchmarks.padding import Bench, fresh_export, fresh_network, predictor
from onnxpost.reference import convert_boxes
from onnxpost.rewrite.quantising import quantised_like
from onnxpost.rewrite.splicing.build import build
from onnxpost.spec.recipe import read_recipe
from onnxpost.workflows.attach import attach_and_report
from onnxpost.workflows.evaluate import FAIR_OPTIONS

os.environ |= {"NNCF_CI": "1", "CI": "true", "YOLO_OFFLINE": "1"}  # no telemetry

SIZE = 384, 640
FOR_FRAMES = {"size": SIZE, "fuse": True, "preprocess": True}
TARGETS = "yolov8n", "yolo11n_pose", "yolov8n_seg"  # which get those options
UNLABELLED = "scrfd", "ultraface", "yunet"


def folders(bench: Bench) -> tuple[Path, Path]:
    """The photos that `--int8` is given, and the others."""
    given, unseen = bench.folder / "given", bench.folder / "unseen"
    chosen = photos()[::5][:40]
    for path in photos():
        (folder := given if path in chosen else unseen).mkdir(exist_ok=True)
        shutil.copyfile(path, folder / path.name)
    return given, unseen


def accuracy(bench: Bench, names: list[str]) -> None:
    given, unseen = folders(bench)

    def row(name: str) -> list[object]:
        options, start = FOR_FRAMES if name in TARGETS else {}, time.process_time()
        path = bench.folder / f"{name} int8.onnx"
        try:
            made = attach_and_report(bench.export(name), path, images=given, int8=True, **options)
        except onnxpost.OnnxpostError as refusal:
            return [name, time.process_time() - start, " ".join(str(refusal).split()), "", "", ""]
        seconds, report, bare = time.process_time() - start, made.quantisation, made.prepared
        pair = bare.detector.model, quantised_like(made.model, bare.detector.model)
        fair = {} if name.startswith(UNLABELLED) else FAIR_OPTIONS
        recipe = made.recipe.replace(options=made.recipe.options.replace(fuse=False, **fair))
        before, after = (build(replace(bare.detector, model=each), recipe) for each in pair)
        layers = f"{report.layers - len(report.float_layers)} of {report.layers}"
        return [name, seconds, layers, report.agreement.value, *compare(name, before, after)]

    def compare(name: str, *models: onnx.ModelProto) -> list[str]:
        if name.startswith(UNLABELLED):
            before, lost = [*map(len, onnxpost.Detector(models[0])([*unseen.iterdir()]))], "lost"
            return [
                f"{sum(before)} found",
                f"{onnxpost.diff_runs(*models, unseen).counts[lost]} lost",
            ]
        labels = zoo() / "coco" / ("person_keypoints.json" if "pose" in name else "instances.json")
        results = (onnxpost.evaluate(each, unseen, labels, skip_missing=True) for each in models)
        kinds = ([each, each.masks, each.keypoints] for each in results)
        return [", ".join(f"{kind.AP:.4f}" for kind in each if kind) for each in kinds]

    header = ["Model", "To attach, s", "Convolutions in int8", "Agreement"]
    names = names or sorted(path.stem for path in (zoo() / "models").iterdir())
    print_table([*header, "AP in float", "In int8"], map(row, names))


def speed(bench: Bench, names: list[str]) -> None:
    def row(name: str) -> list[object]:
        model = onnx.load(bench.folder / f"{name} int8.onnx")
        recipe = read_recipe(model)
        chosen = dict(recipe.options) | {"int8": False, "head": recipe.head, "verify": False}
        make = partial(onnxpost.attach, bench.export(name), outputs=recipe.outputs, **chosen)
        runs = runner(onnx.load(bench.kept(f"{name} float", make))), runner(model)
        if recipe.options.preprocess:
            feeds = {id(frame): {"image": frame} for frame in bench.frames}
        else:
            feeds = dict(
                zip(map(id, bench.frames), photo_feeds(model, recipe.options), strict=False)
            )
        contenders = {
            "bare": bench.alone(bench.export(name)),
            "float": lambda frame: runs[0](feeds[id(frame)]),
            "int8": lambda frame: runs[1](feeds[id(frame)]),
        }
        bare, in_float, in_int8 = bench.shares(contenders)
        return [name, bare, in_float, in_int8, in_int8 / in_float]

    written = sorted(path.stem.split()[0] for path in bench.folder.glob("* int8.onnx"))
    header = ["Model", "Bare, ms", "Share of that in float", "In int8", "int8 over float"]
    print_table(header, map(row, names or written))


def openvino_predictor(bench: Bench) -> Callable[..., Any]:
    """Ultralytics' predictor on its own int8 export, calibrated on the same 40 photos."""
    import openvino
    from ultralytics import YOLO

    if not (path := bench.folder / "fresh_int8_openvino_model").exists():
        given, data = str(folders(bench)[0].absolute()), bench.folder / "data.yaml"
        data.write_text(json.dumps({"train": given, "val": given, "nc": 80}))
        with mock.patch("ultralytics.data.utils.check_font"):  # which it would download
            fresh_network(bench).export(format="openvino", imgsz=SIZE, quantize=8, data=data)
    core = openvino.Core()
    core.set_property("CPU", {"INFERENCE_NUM_THREADS": bench.threads})
    predict = partial(YOLO(path, task="detect").predict, imgsz=SIZE, verbose=False)
    with mock.patch("openvino.Core", lambda: core):  # it has no setting for the number of threads
        assert len(predict(cv2.imread(str(zoo() / "images" / "bus.jpg")))[0].boxes)
    return lambda frame, **settings: predict(frame[0], **settings)


def peers(bench: Bench) -> dict[str, Callable[..., Any]]:
    exported = bench.kept("fresh", partial(fresh_export, bench, SIZE))
    return {
        "Ultralytics, int8 in OpenVINO": openvino_predictor(bench),
        "Ultralytics, float in onnxruntime": predictor(bench, exported),
    }


def peer_speed(bench: Bench, names: list[str]) -> None:
    ours = runner(onnx.load(bench.folder / "yolov8n int8.onnx"))
    contenders = {"onnxpost `--int8`": lambda frame: ours({"image": frame}), **peers(bench)}
    first, *others = bench.shares(contenders)
    rows = ([name, first * s, s] for name, s in zip(contenders, [1.0, *others], strict=True))
    print_table(["Pipeline", "ms", "Over ours"], rows)


def peer_accuracy(bench: Bench, names: list[str]) -> None:
    """With each anchor's best class, which is all that Ultralytics' predictor offers."""
    given, unseen = folders(bench)
    low = {"score": 0.001, "max_det": 100, "pixels": "bgr", **FOR_FRAMES}
    make = partial(onnxpost.attach, bench.export("yolov8n"), images=given, int8=True, **low)
    detector = onnxpost.Detector(bench.kept("yolov8n for AP", make))

    def ours(image: np.ndarray) -> np.ndarray:
        found = detector(image)
        return np.c_[found.boxes, found.scores, found.labels]

    def theirs(predict: Callable[..., Any], image: np.ndarray) -> np.ndarray:
        return predict(image[None], conf=0.001, max_det=100)[0].boxes.data.numpy()

    ways = {"onnxpost `--int8`": ours} | {k: partial(theirs, v) for k, v in peers(bench).items()}
    rows, paths = [], sorted(unseen.iterdir())
    with redirect_stdout(None):
        labels = COCO(zoo() / "coco" / "instances.json")
        for name, detect in ways.items():
            found = [
                [int(path.stem), *convert_boxes(row[:4], "xyxy", "xywh"), row[4], category]
                for path in paths
                for row in detect(cv2.imread(str(path)))
                for category in [sorted(labels.cats)[int(row[5])]]
            ]
            scoring = COCOeval(labels, labels.loadRes(np.array(found)), "bbox")
            scoring.params.imgIds = [int(path.stem) for path in paths]
            for step in (scoring.evaluate, scoring.accumulate, scoring.summarize):
                step()
            rows.append([name, f"{scoring.stats[0]:.4f}"])
    print_table(["Pipeline", "AP"], rows)


def main() -> None:
    tables = {table.__name__: table for table in (accuracy, speed, peer_accuracy, peer_speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--keep", type=Path, required=True)
    parser.add_argument("--photos", type=int, default=40)
    arguments = parser.parse_args()
    arguments.keep.mkdir(exist_ok=True)
    bench = Bench(arguments.keep, (1080, 1920), arguments.photos, 1)
    tables[arguments.table](bench, arguments.models)


if __name__ == "__main__":
    main()
