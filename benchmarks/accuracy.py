"""AP and AR of each kind of NMS, and `eval` against pycocotools.

python -m benchmarks.accuracy [kinds] [agreement]
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnxpost
from benchmarks.harness import print_table, zoo
from onnxpost.check.evaluation.labels import LabelFiles
from onnxpost.check.evaluation.metrics import Metrics, measure
from onnxpost.check.evaluation.outcomes import Outcomes
from onnxpost.check.evaluation.search import Estimate, bootstrap
from onnxpost.check.evaluation.sweep import Sweep
from onnxpost.check.evaluation.task import FAIR_SCORE, Task
from onnxpost.check.evaluation.truth import COCO_DETECTIONS
from onnxpost.model.interface import class_names
from onnxpost.model.load import load_model
from onnxpost.workflows.demo import bundled_detector
from onnxpost.workflows.prepare import prepare
from tests.support.labelled import (
    pycocotools_stats,
    write_coco,
    write_scenes,
    write_voc,
    write_yolo,
)

DETECTORS = ("yolov8n", "yolov5n", "yolox_nano", "picodet_s", "nanodet_m")
SCENES = 1000
BASELINE = "hard 0.7"
KINDS = {
    "hard 0.7, best class": {"iou": 0.7, "multi_label": False},
    BASELINE: {"iou": 0.7},
    "hard 0.5": {"iou": 0.5},
    "linear 0.5": {"nms": "soft-linear", "iou": 0.5},
    "Gaussian 0.5": {"nms": "soft-gaussian", "sigma": 0.5},
    "Matrix 0.5": {"nms": "matrix", "sigma": 0.5},
}


def compare_kinds(path: Path, images: Path, labels: Path) -> tuple[list[str], list[str]]:
    """For each kind: AP / AR100, and its gain in AP over the baseline with a 95% margin."""
    fair = {"score": FAIR_SCORE, "max_det": COCO_DETECTIONS, "multi_label": True}
    prepared = prepare(load_model(path), fair)
    bare, recipe = prepared.detector, prepared.recipe
    settings = [recipe.options.replace(**each) for each in KINDS.values()]
    task = Task(recipe, class_names(bare.model), LabelFiles(images, labels), None)
    found = list(Sweep(bare, recipe, settings)(image.path for image in task.dataset.images))
    by_kind, truth = dict(zip(KINDS, zip(*found, strict=True), strict=True)), task.truth
    metrics = [Metrics(**measure(truth, own)) for own in by_kind.values()]
    draws, figures = bootstrap(np.arange(len(found)), len(found), np.random.default_rng(0)), {}
    for kind, own in by_kind.items():
        overlaps = [truth.overlaps(*each) for each in enumerate(own)]
        figures[kind] = Outcomes(overlaps, truth).average_precision(draws)
    gains = [Estimate.of(figures[k] - figures[BASELINE], -1) for k in KINDS if k != BASELINE]
    return (
        [f"{each.AP:.3f} / {each.AR100:.3f}" for each in metrics],
        [f"{each.value:+.3f} ± {each.high - each.value:.3f}" for each in gains],
    )


def kinds(scratch: Path) -> None:
    photos = zoo() / "coco" / "images", zoo() / "coco" / "instances.json"
    rows = {name: compare_kinds(zoo() / "models" / f"{name}.onnx", *photos) for name in DETECTORS}
    scenes = scratch / "images", write_coco(scratch / "scenes.json", write_scenes(scratch, SCENES))
    rows["shapes, crowded scenes"] = compare_kinds(bundled_detector(), *scenes)
    print_table(["AP / AR100", *KINDS], [[name, *row[0]] for name, row in rows.items()])
    header = [f"AP over {BASELINE}", *(kind for kind in KINDS if kind != BASELINE)]
    print_table(header, [[name, *row[1]] for name, row in rows.items()])


def agreement(scratch: Path) -> None:
    images, saved, rows = zoo() / "coco" / "images", scratch / "found.json", []
    for name, file, kind in [
        ("yolov8n", "instances.json", "boxes"),
        ("yolov8n_seg", "instances.json", "masks"),
        ("yolo11n_pose", "person_keypoints.json", "keypoints"),
    ]:
        labels = zoo() / "coco" / file
        result = onnxpost.evaluate(zoo() / "models" / f"{name}.onnx", images, labels, save=saved)
        ours = getattr(result, kind, result)
        with contextlib.redirect_stdout(io.StringIO()):
            theirs = pycocotools_stats(labels, saved, kind)
        gap = max(abs(getattr(ours, key) - value) for key, value in theirs.items())
        rows.append([f"{name}, {kind}", f"{ours.AP:.6f}", f"{theirs['AP']:.6f}", gap])
    print_table(["", "AP", "pycocotools", "largest gap in any AP or AR"], rows)

    coco = json.loads((zoo() / "coco" / "instances.json").read_text())
    coco["annotations"] = [each for each in coco["annotations"] if not each["iscrowd"]]
    rows = []
    for write in (write_coco, write_yolo, write_voc):
        labels = write(scratch / write.__name__, coco)
        result = onnxpost.evaluate(zoo() / "models" / "yolox_nano.onnx", images, labels)
        rows.append([write.__name__.removeprefix("write_").upper(), f"{result.AP:.6f}"])
    print_table(["yolox_nano, without crowds", "AP"], rows)


if __name__ == "__main__":
    for part in (kinds, agreement):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))
