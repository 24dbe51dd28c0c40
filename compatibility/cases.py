"""The rows of the table. Each stands for several models, and is right only if all are."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import onnxpost
from compatibility import detectors
from compatibility.detectors import SIDE, BareDetector
from onnxpost.inference.layouts import to_padded
from onnxpost.model.runtime import Session, Tensors
from onnxpost.spec.recipe import read_recipe

_KINDS = ("hard", "soft-linear", "soft-gaussian", "matrix")
# The lowest that we write, those at which operators changed, and the highest of onnxruntime 1.16.
_OPSETS = (11, 13, 19)
# Small real detectors that decode from grids, from bins, from priors and from distances.
_REAL = {
    "yolox_nano": "bus.jpg",
    "nanodet_m": "bus.jpg",
    "ultraface_raw": "faces.jpg",
    "scrfd_500m": "faces.jpg",
}
_THRESHOLDS = {
    "score_threshold": np.array(0.6, np.float32),
    "iou_threshold": np.array(0.9, np.float32),
}

Variants = dict[str, tuple[BareDetector, dict[str, Any]]]


@dataclass(frozen=True)
class Case:
    row: str
    variant: str
    model: onnx.ModelProto
    frames: list[Tensors]
    expected: list[Tensors]
    static: bool


def build_cases(static: bool, word: str = "") -> list[Case]:
    """Those of the default rows, or of the static ones, whose title contains `word`."""
    cases = []
    for title, variants in _rows(static):
        row = f"`--static`, {title}" if static else title
        for variant, (detector, options) in variants.items() if word in row else ():
            join = onnxpost.chain if detector.heads else onnxpost.attach
            cap = {"top_k": 200} if static and options.get("nms") == "matrix" else {}
            options = {"iou": 0.5, "static": static, "verify": False} | cap | options
            model = join(detector.model, *detector.heads, **options)
            fed = _THRESHOLDS if options.get("require_thresholds") else {}
            frames = [frame | fed for frame in detector.frames]
            expected = _proven(detector._replace(frames=frames), model)
            cases.append(Case(row, variant, model, frames, expected, static))
    return cases


def _proven(detector: BareDetector, model: onnx.ModelProto) -> list[Tensors]:
    """This onnxruntime's answers, once the model has agreed with the NumPy reference in it."""
    report = onnxpost.verify(detector.model, model, detector.photos)
    assert report.ok, report
    answers = list(map(Session(model, threads=1), detector.frames))
    counts = [to_padded(answer, read_recipe(model))["count"].sum() for answer in answers]
    assert [index for index, count in enumerate(counts) if not count] == [1], counts
    return answers


def _rows(static: bool) -> Iterator[tuple[str, Variants]]:
    for kind in _KINDS:
        yield f"{kind} NMS", _suppression(kind, static)
    yield "equal scores", _equal_scores()
    yield "a crowd", _crowd()
    yield "`--preprocess`", _preprocessing()
    yield "`--pixels nv12`, `grey`", _camera_frames()
    tight = {"preprocess": True, "fit": "tight", "size": (SIDE, SIDE)}
    yield (
        "`--fit tight`",
        {f"batch {n}": (detectors.shapes_on_frames(batch=n), tight) for n in (1, None)},
    )
    for extra in ("keypoints", "angles", "masks"):
        yield extra, _with_extra(extra)
    if not static:
        yield "`--fuse`", _fused()
        yield "`chain`", _chained()
        yield "`--tile`", {"tiles": (detectors.shapes_on_mosaics(), {"tile": SIDE, "max_det": 50})}
    yield (
        "`--size`, `--batch`",
        {"resized": (detectors.shapes_resized(), {"size": (96, 128), "batch": 2})},
    )
    yield "a replaced NMS", {"swapped": (detectors.shapes_with_nms(), {"nms": "soft-linear"})}
    layouts = ["ultralytics", "efficientnms"] + ["flat"] * (not static)
    yield (
        "`--layout`",
        {layout: (detectors.shapes(), {"layout": layout}) for layout in layouts},
    )
    if os.environ.get("ONNXPOST_ZOO"):
        real = {name: detectors.real(name, photo) for name, photo in _REAL.items()}
        yield (
            "other heads",
            {name: (detector, {"preprocess": True}) for name, detector in real.items()},
        )
    yield "`--require-thresholds`", {"hard": (detectors.shapes(), {"require_thresholds": True})}
    yield "`--class-score`, `--min-size`", _own_thresholds()


def _suppression(kind: str, static: bool) -> Variants:
    every, opsets = {"nms": kind, "multi_label": True}, _OPSETS if kind == "hard" else _OPSETS[:1]
    return {
        "one image": (detectors.shapes(), {"nms": kind}),
        "a batch": (detectors.shapes(3 if static else None), every | {"classes": [0, 2]}),
        **{f"opset {opset}": (detectors.synthetic(opset), every) for opset in opsets},
    }


def _equal_scores() -> Variants:
    """As a quantised detector gives them: at each cap, and among overlapping boxes."""
    detector, variants = detectors.synthetic(17, 3, ties=True), {}
    for kind in _KINDS:
        variants[kind] = detector, {"nms": kind, "multi_label": True, "top_k": 51}
    variants["capped"] = detector, {"top_k": 30, "max_det": 7}
    variants["per class"] = detector, {"multi_label": True, "top_k": 11, "top_k_per": "class"}
    variants["none"] = detector, {"nms": "none", "max_det": 7}
    return variants


def _crowd() -> Variants:
    """So many pass that a graph must leave its quick paths, and take more than its best."""
    options = {"max_det": 20, "multi_label": True}
    return {
        "hard": (detectors.crowd(), options),
        "soft": (detectors.crowd(), options | {"nms": "soft-linear"}),
        "any batch": (detectors.shapes(None), options | {"score": 0.002}),
    }


def _own_thresholds() -> Variants:
    own = {"score": 0.5, "class_score": {0: 0.3, 2: 0.7}, "min_size": 20}
    return {
        "hard": (detectors.shapes_on_frames(), own | {"preprocess": True}),
        "soft": (detectors.synthetic(11), own | {"nms": "soft-gaussian", "multi_label": True}),
    }


def _preprocessing() -> Variants:
    return {
        "rgb": (detectors.shapes_on_frames(), {"preprocess": True}),
        "rgba": (
            detectors.shapes_on_frames("rgba"),
            {"preprocess": True, "pixels": "rgba", "fit": "stretch"},
        ),
    }


def _camera_frames() -> Variants:
    return {
        pixels: (detectors.shapes_on_frames(pixels), {"preprocess": True, "pixels": pixels})
        for pixels in ("nv12", "grey")
    }


def _fused() -> Variants:
    return {
        "a batch": (detectors.shapes(None), {"fuse": True}),
        "preprocessed": (
            detectors.shapes_on_frames(),
            {"fuse": True, "preprocess": True, "nms": "matrix"},
        ),
    }


def _chained() -> Variants:
    few = {"score": 0.3, "max_det": 10}
    return {
        "torchvision": (detectors.two_stage(11, 5), few | {"style": "torchvision"}),
        "detectron2": (
            detectors.two_stage(17, 4),
            few | {"style": "detectron2", "nms": "soft-linear"},
        ),
    }


def _with_extra(extra: str) -> Variants:
    return {
        "a batch": (detectors.shapes(3, extra), {"max_det": 12, "nms": "soft-gaussian"}),
        "preprocessed": (
            detectors.shapes_on_frames("rgb", extra),
            {"max_det": 12, "preprocess": True},
        ),
    }
