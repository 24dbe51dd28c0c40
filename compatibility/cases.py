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
from onnxpost.inference.frames import from_rgb
from onnxpost.inference.layouts import to_padded
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import declared_shape
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import Recipe, read_recipe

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

Variant = tuple[BareDetector, dict[str, Any]]
Variants = dict[str, Variant]


@dataclass(frozen=True)
class Case:
    row: str
    variant: str
    model: onnx.ModelProto
    frames: list[Tensors]
    expected: list[Tensors]
    graph: str  # default, static or portable
    recipe: Recipe
    on_npu: str  # what an NPU must take: "all", each "Conv", or nothing in particular


def build_cases(graph: str, word: str = "", most: int | None = None) -> list[Case]:
    """Those rows of one kind of graph whose title contains `word`, with `most` models each."""
    cases = []
    for title, variants in _rows(graph):
        row = title if graph == "default" else f"`--{graph}`, {title}"
        for variant, (detector, options) in [*variants.items()][:most] if word in row else ():
            join = onnxpost.chain if detector.heads else onnxpost.attach
            options = {"iou": 0.5, "verify": False} | _switches(graph, options) | options
            model = join(detector.model, *detector.heads, **options)
            fed = _THRESHOLDS if options.get("require_thresholds") else {}
            frames = [frame | fed for frame in detector.frames]
            expected = _proven(detector._replace(frames=frames), model)
            recipe, on_npu = read_recipe(model), _on_npu(detector, options)
            cases.append(Case(row, variant, model, frames, expected, graph, recipe, on_npu))
    return cases


def _on_npu(detector: BareDetector, options: dict[str, Any]) -> str:
    if options["portable"]:
        return "all"
    is_dynamic = any(isinstance(n, str) for n in declared_shape(detector.model.graph.input[0]))
    leaves_it = options.get("fuse") or options.get("tile") or options.get("fit") == "tight"
    return "" if is_dynamic or leaves_it or detector.heads else "Conv"


def _switches(graph: str, options: dict[str, Any]) -> dict[str, Any]:
    needs_cap = graph == "portable" or (graph == "static" and options.get("nms") == "matrix")
    return {name: graph == name for name in ("static", "portable")} | (
        {"top_k": 200} if needs_cap else {}
    )


def _proven(detector: BareDetector, model: onnx.ModelProto) -> list[Tensors]:
    """This onnxruntime's answers, once the model has agreed with the NumPy reference in it."""
    report = onnxpost.verify(detector.model, model, detector.photos)
    assert report.ok, report
    answers = list(map(Session(model, threads=1), detector.frames))
    counts = [to_padded(answer, read_recipe(model))["count"].sum() for answer in answers]
    assert [index for index, count in enumerate(counts) if not count] == [1], (
        counts,
        read_recipe(model).options,
    )
    return answers


def _rows(graph: str) -> Iterator[tuple[str, Variants]]:
    is_default, is_portable = graph == "default", graph == "portable"
    for kind in _KINDS:
        yield f"{kind} NMS", _suppression(kind, not is_default)
    yield "equal scores", _equal_scores(is_portable)
    yield "`--frame`", _fixed_frames()
    if not is_portable:
        yield "a crowd", _crowd()
        yield "`--preprocess`", _preprocessing()
        tight = {"preprocess": True, "fit": "tight", "size": (SIDE, SIDE)}
        variants = {f"batch {n}": (detectors.shapes_on_frames(batch=n), tight) for n in (1, None)}
        yield "`--fit tight`", variants
    yield "`--pixels`", _camera_frames(is_portable)
    for extra in ("keypoints", "angles", "masks"):
        yield extra, _with_extra(extra, is_portable)
    if is_default:
        yield "`--fuse`", _fused()
        yield "`chain`", _chained()
        yield "`--tile`", {"tiles": (detectors.shapes_on_mosaics(), {"tile": SIDE, "max_det": 50})}
    resized = detectors.shapes_resized(), {"size": (96, 128), "batch": 2}
    yield "`--size`, `--batch`", {"resized": resized}
    yield "a replaced NMS", {"swapped": (detectors.shapes_with_nms(), {"nms": "soft-linear"})}
    layouts = ["ultralytics", "efficientnms"] + ["flat"] * is_default
    yield "`--layout`", {layout: (detectors.shapes(), {"layout": layout}) for layout in layouts}
    if os.environ.get("ONNXPOST_ZOO"):
        real = {name: detectors.real(name, photo) for name, photo in _REAL.items()}
        options = {"top_k": 512} if is_portable else {}
        yield (
            "other heads",
            {name: _framed(each, is_portable, options) for name, each in real.items()},
        )
    yield "`--require-thresholds`", {"hard": (detectors.shapes(), {"require_thresholds": True})}
    yield "`--class-score`, `--min-size`", _own_thresholds(is_portable)


def _framed(detector: BareDetector, is_fixed: bool, options: dict[str, Any]) -> Variant:
    """With `--preprocess`, or with `--frame` and only the frames of the first one's size."""
    if not is_fixed:
        return detector, options | {"preprocess": True}
    height, width = (first := detector.photos[0]).shape[:2]
    frame = (width, height) if options.get("rotate", 0) % 180 else (height, width)
    camera = Options.choose(options | {"frame": frame}).camera
    frames = [{"image": from_rgb(rgb, camera)[None]} for rgb in (first, first * 0 + 200, first)]
    # Padding of the empty frame's own colour leaves no edge to be taken for an object.
    return detector._replace(frames=frames), options | {"frame": frame, "fill": 200}


def _suppression(kind: str, static: bool) -> Variants:
    every, opsets = {"nms": kind, "multi_label": True}, _OPSETS if kind == "hard" else _OPSETS[:1]
    return {
        "one image": (detectors.shapes(), {"nms": kind}),
        "a batch": (detectors.shapes(3 if static else None), every | {"classes": [0, 2]}),
        **{f"opset {opset}": (detectors.synthetic(opset), every) for opset in opsets},
    }


def _equal_scores(is_portable: bool) -> Variants:
    """As a quantised detector gives them: at each cap, and among overlapping boxes."""
    detector, variants = detectors.synthetic(17, 3, ties=True), {}
    for kind in _KINDS:
        cap = {} if is_portable else {"top_k": 51}
        variants[kind] = detector, {"nms": kind, "multi_label": True} | cap
    variants["none"] = detector, {"nms": "none", "max_det": 7}
    if not is_portable:  # which at its cap would call the image incomplete
        variants["capped"] = detector, {"top_k": 30, "max_det": 7}
        variants["per class"] = detector, {"multi_label": True, "top_k": 11, "top_k_per": "class"}
    return variants


def _crowd() -> Variants:
    """So many pass that a graph must leave its quick paths, and take more than its best."""
    options = {"max_det": 20, "multi_label": True}
    return {
        "hard": (detectors.crowd(), options),
        "soft": (detectors.crowd(), options | {"nms": "soft-linear"}),
        "any batch": (detectors.shapes(None), options | {"score": 0.002}),
    }


def _own_thresholds(is_fixed: bool) -> Variants:
    own = {"score": 0.5, "class_score": {0: 0.3, 2: 0.7}, "min_size": 20}
    return {
        "hard": _framed(detectors.shapes_on_frames(), is_fixed, own),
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


def _fixed_frames() -> Variants:
    """Each size takes its own path."""
    detector = detectors.shapes_on_frames()
    photos = {"{}x{}".format(*each.shape): each for each in detector.photos[::-1] if each.std() > 1}
    return {name: _framed(detector._replace(photos=[x]), True, {}) for name, x in photos.items()}


def _camera_frames(is_fixed: bool) -> Variants:
    variants = {
        pixels: _framed(detectors.shapes_on_frames(pixels), is_fixed, {"pixels": pixels})
        for pixels in ("nv12", "grey", "i420", "yuyv")
    }
    doubled = detectors.shapes_on_frames().photos[3]
    phone = {"pixels": "nv21", "rotate": 90, "pitch": 384}
    return variants | {
        "a phone": _framed(detectors.shapes_on_frames()._replace(photos=[doubled]), True, phone)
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


def _with_extra(extra: str, is_fixed: bool) -> Variants:
    return {
        "a batch": (detectors.shapes(3, extra), {"max_det": 12, "nms": "soft-gaussian"}),
        "preprocessed": _framed(
            detectors.shapes_on_frames("rgb", extra), is_fixed, {"max_det": 12}
        ),
    }
