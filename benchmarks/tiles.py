"""`--tile` beside SAHI, with yolov8n on 4K mosaics of the COCO photos and on enlarged ones."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import onnxpost
from benchmarks.harness import in_turns, photos, print_table, zoo

COLUMNS, ROWS, CELL = 6, 4, (640, 540)
MOSAICS, SCORE, MOST = 8, 0.05, 1000
MERGES = [(kind, metric) for kind in ("NMS", "NMM", "GREEDYNMM") for metric in ("IOU", "IOS")]
WAYS = {"The whole frame alone": {"preprocess": True}, "`--tile 640`": {"tile": 640}}
Detect = Callable[[np.ndarray], np.ndarray]  # a frame to rows of x1, y1, x2, y2, score, class


def labelled(path: Path, frame: int, gain: float, corner: tuple[int, int] = (0, 0)) -> list[dict]:
    """A photo's objects in COCO's form, after it was scaled and put at a corner of a frame."""
    labels = coco_labels()
    classes = sorted(category["id"] for category in labels["categories"])
    objects = []
    for each in (each for each in labels["annotations"] if each["image_id"] == int(path.stem)):
        box = np.multiply(each["bbox"], gain) + np.array([*corner, 0, 0])
        placed = {"image_id": frame, "bbox": box, "area": box[2:].prod()}
        objects.append(each | placed | {"category_id": classes.index(each["category_id"])})
    return objects


@cache
def coco_labels() -> dict:
    return json.loads((zoo() / "coco" / "instances.json").read_text("utf-8"))


def scaled(path: Path, room: tuple[int, int]) -> tuple[Image.Image, float]:
    photo = Image.open(path).convert("RGB")
    gain = min(np.divide(room, photo.size))
    size = round(photo.width * gain), round(photo.height * gain)
    return photo.resize(size, Image.Resampling.BILINEAR), gain


def mosaics(count: int = MOSAICS) -> tuple[list[np.ndarray], list[dict]]:
    """Frames of 3840 by 2160 with 24 photos each, and their labels."""
    frames, objects = [Image.new("RGB", (3840, 2160), (114,) * 3) for _ in range(count)], []
    for index, path in enumerate(photos()[: count * COLUMNS * ROWS]):
        frame, row, column = map(int, np.unravel_index(index, (count, ROWS, COLUMNS)))
        (photo, gain), corner = scaled(path, CELL), (column * CELL[0], row * CELL[1])
        frames[frame].paste(photo, corner)
        objects += labelled(path, frame, gain, corner)
    return [np.asarray(frame) for frame in frames], objects


def average_precision(found: list[np.ndarray], objects: list[dict]) -> str:
    rows = np.vstack([np.c_[np.full(len(each), index), each] for index, each in enumerate(found)])
    rows[:, 3:5] -= rows[:, 1:3]
    with redirect_stdout(None):
        labels = COCO()
        images, classes = ([{"id": n} for n in range(count)] for count in (len(found), 80))
        labels.dataset = {"images": images, "categories": classes, "annotations": objects}
        labels.createIndex()
        scoring = COCOeval(labels, labels.loadRes(rows), "bbox")
        scoring.params.maxDets, scoring.params.areaRng = [MOST], scoring.params.areaRng[:1]
        scoring.evaluate()
        scoring.accumulate()
    precision = scoring.eval["precision"]
    return f"{precision[precision >= 0].mean():.3f}"


def ours(**options: object) -> Detect:
    source = zoo() / "models" / "yolov8n.onnx"
    model = onnxpost.attach(source, score=SCORE, max_det=MOST, verify=False, **options)
    detector = onnxpost.Detector(model, threads=1)

    def detect(frame: np.ndarray) -> np.ndarray:
        found = detector(frame)
        return np.c_[found.boxes, found.scores, found.labels]

    return detect


class Sahi:
    """SAHI on Ultralytics' predictor, on the same ONNX file and on one thread."""

    def __init__(self) -> None:
        os.environ["YOLO_OFFLINE"] = "1"
        import cv2
        import torch
        from sahi import AutoDetectionModel

        cv2.setNumThreads(1)
        torch.set_num_threads(1)
        options, real = onnxruntime.SessionOptions(), onnxruntime.InferenceSession
        options.intra_op_num_threads = 1
        with mock.patch("onnxruntime.InferenceSession", lambda path, *_, **__: real(path, options)):
            self.model = AutoDetectionModel.from_pretrained(
                "ultralytics",
                str(zoo() / "models" / "yolov8n.onnx"),
                confidence_threshold=SCORE,
                device="cpu",
            )
            self(np.zeros((64, 64, 3), np.uint8))  # the predictor opens its session now

    def objects(self, frame: np.ndarray, kind: str, metric: str, threshold: float = 0.5) -> list:
        from sahi.predict import get_sliced_prediction

        merge = {"type": kind, "match_metric": metric, "match_threshold": threshold}
        return get_sliced_prediction(
            frame,
            self.model,
            slice_height=640,
            slice_width=640,
            overlap_height_ratio=0.2,
            overlap_width_ratio=0.2,
            verbose=0,
            force_postprocess_type=True,
            **{f"postprocess_{name}": value for name, value in merge.items()},
        ).object_prediction_list

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        return rows_of(self.objects(frame, "NMS", "IOU"))


def rows_of(objects: list) -> np.ndarray:
    return np.array(
        [[*each.bbox.to_xyxy(), each.score.value, each.category.id] for each in objects]
    )


def accuracy() -> None:
    from sahi.predict import POSTPROCESS_NAME_TO_CLASS

    (frames, objects), sahi = mosaics(), Sahi()
    rows = [
        [name, average_precision([*map(ours(fuse=True, **options), frames)], objects)]
        for name, options in WAYS.items()
    ]
    unmerged = [sahi.objects(frame, "NMS", "IOU", 1.0) for frame in frames]
    for kind, metric in MERGES:
        for threshold in (0.5, 0.7):
            merge = POSTPROCESS_NAME_TO_CLASS[kind](threshold, metric, False)
            found = [rows_of(merge(list(each))) for each in unmerged]
            rows.append([f"SAHI, {kind}, {metric} {threshold}", average_precision(found, objects)])
    print_table(["Method", "AP"], rows)


def enlarged() -> None:
    """Large objects, in which tiles must not find others."""
    frames, objects, rows = [], [], []
    for index, path in enumerate(photos()[::4]):
        photo, gain = scaled(path, (1920, 1920))
        frames.append(np.asarray(photo))
        objects += labelled(path, index, gain)
    for name, options in WAYS.items():
        found = [*map(ours(fuse=True, **options), frames)]
        confident = sum((each[:, 4] > 0.25).sum() for each in found)
        rows.append([name, average_precision(found, objects), confident])
    print_table(["Method", "AP", "Boxes above 0.25"], rows)


def speed() -> None:
    contenders = {
        "SAHI, NMS": Sahi(),
        "`--tile 640`": ours(tile=640),
        "`--tile 640 --fuse`": ours(tile=640, fuse=True),
    }
    times = in_turns(contenders, mosaics(3)[0], repeats=1)
    rows = [
        [name, np.median(each) / 1000, f"{np.median(times['SAHI, NMS'] / each):.2f}×"]
        for name, each in times.items()
    ]
    print_table(["Method", "Seconds a frame", "Speed"], rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("accuracy", "enlarged", "speed"):
        {"accuracy": accuracy, "enlarged": enlarged, "speed": speed}[part]()
