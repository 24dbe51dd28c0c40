"""The built-in heads. One name may cover several layouts, of which the first is the usual one."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from onnxpost.spec.head import Head

Spec = dict[str, Any]
Sizes = list[list[tuple[float, float]]]


def _tensors(axes: str, *tensors: str) -> list[Spec]:
    return [{"axes": axes, "columns": columns.split()} for columns in tensors]


def _layouts(base: Spec, name: str, axes: str, *tensors: str, **changes: Any) -> list[Spec]:
    """`base` under a name, once for each of the `axes`."""
    return [
        base | {"name": name, "tensors": _tensors(each, *tensors)} | changes
        for each in axes.split()
    ]


def _squares(*levels: Iterable[float]) -> Sizes:
    return [[(side, side) for side in level] for level in levels]


def _ssd_sizes(scales: Sequence[float], ratios: Sequence[Sequence[int]]) -> Sizes:
    """Two squares, then a wide and a tall box for each ratio; none larger than the image."""
    levels = []
    for scale, following, own in zip(scales, scales[1:], ratios, strict=False):
        stretches = [math.sqrt(ratio) ** power for ratio in own for power in (1, -1)]
        oblongs = [(min(scale * each, 1), min(scale / each, 1)) for each in stretches]
        levels.append(_squares([scale, min(math.sqrt(scale * following), 1)])[0] + oblongs)
    return levels


def _retinanet_sizes(base: int) -> list[tuple[float, float]]:
    """Three ratios of three sides, with corners on whole pixels."""
    sides = [int(base * 2 ** (third / 3)) for third in range(3)]
    return [
        (2 * round(side / math.sqrt(ratio) / 2), 2 * round(side * math.sqrt(ratio) / 2))
        for ratio in (0.5, 1, 2)
        for side in sides
    ]


def _image(fit: str, mean: Any, std: Any, channels: str = "rgb", fill: int = 0) -> Spec:
    mean, std = ([each] * 3 if isinstance(each, int | float) else each for each in (mean, std))
    return {"fit": fit, "fill": fill, "channels": channels, "mean": mean, "std": std}


_MEAN, _STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]  # ImageNet's, RGB

_YOLOV8: Spec = {"box": "cxcywh", "priors": {"offset": 0.5}}
_YOLOV8_CUT = _YOLOV8 | {"box": "distances", "bins": None}
_RAW_POSE = {"bins": 16, "keypoint_gain": 2, "keypoint_shift": -0.5}
_YOLOV10: Spec = {"defaults": {"nms": "none"}}
_YOLOV5: Spec = {
    "box": "cxcywh",
    "priors": {"per_cell": 3, "order": "prior", "offset": 0.5},
    "defaults": {"iou": 0.45},
}
_STOCK_ANCHORS = {
    "yolov5-stock": [
        [(10, 13), (16, 30), (33, 23)],
        [(30, 61), (62, 45), (59, 119)],
        [(116, 90), (156, 198), (373, 326)],
    ],
    "yolov7-stock": [
        [(12, 16), (19, 36), (40, 28)],
        [(36, 75), (76, 55), (72, 146)],
        [(142, 110), (192, 243), (459, 401)],
    ],
}
_YOLOX: Spec = {
    "box": "deltas",
    "priors": {},
    "defaults": {"score": 0.3, "iou": 0.45} | _image("corner", 0, 1, "bgr", fill=114),
}

_PICODET: Spec = {
    "box": "distances",
    "bins": None,
    "priors": {"offset": 0.5},
    "defaults": {"score": 0.4, "iou": 0.5} | _image("stretch", _MEAN, _STD),
}
_NANODET = _PICODET | {
    "defaults": {"score": 0.35, "iou": 0.6} | _image("stretch", _MEAN[::-1], _STD[::-1], "bgr")
}

_SSD_CODING: Spec = {"box": "deltas", "weights": (10, 10, 5, 5), "background": "first"}
_ULTRAFACE: Spec = {
    "background": "first",
    "priors": {
        "strides": (8, 16, 32, 64),
        "sizes": _squares((10, 16, 24), (32, 48), (64, 96), (128, 192, 256)),
        "offset": 0.5,
        "step": "spread",
        "clamp": True,
    },
    "defaults": {"score": 0.7, "iou": 0.3} | _image("stretch", 127, 128),
}
_RETINAFACE = _SSD_CODING | {
    "priors": {
        "strides": (8, 16, 32),
        "sizes": _squares((16, 32), (64, 128), (256, 512)),
        "offset": 0.5,
    },
    "keypoints": (5, 2),
    "keypoint_gain": 0.1,
    "defaults": {"score": 0.6, "iou": 0.4} | _image("corner", [104, 117, 123], 1, "bgr"),
}
_SCRFD: Spec = {
    "box": "distances",
    "defaults": {"score": 0.5, "iou": 0.4} | _image("corner", 127.5, 128),
}
_YUNET: Spec = {
    "box": "deltas",
    "priors": {"sides": "pooled"},
    "square_root": True,
    "keypoints": (5, 2),
    "defaults": {"score": 0.6, "iou": 0.3} | _image("corner", 0, 1, "bgr"),
}


def _torchvision(score: float, iou: float, max_det: int, top_k: int, per: str) -> Spec:
    caps = {"max_det": max_det, "top_k": top_k, "top_k_per": per}
    return {"score": score, "iou": iou, "multi_label": True} | caps


_SSD: Spec = _SSD_CODING | {
    "activation": "softmax",
    "max_growth": 62.5,
    "clip": True,
    "priors": {
        "strides": (8, 16, 32, 64, 100, 300),
        "sizes": _ssd_sizes(
            (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05), ([2], [2, 3], [2, 3], [2, 3], [2], [2])
        ),
        "offset": 0.5,
        "relative": True,
    },
    "defaults": _torchvision(0.01, 0.45, 200, 400, "class") | _image("stretch", [123, 117, 104], 1),
}
_SSDLITE = _SSD | {
    "priors": _SSD["priors"]
    | {
        "strides": (16, 32, 64, 128, 256, 512),
        "sizes": _ssd_sizes((0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1), [[2, 3]] * 6),
        "step": "spread",
    },
    "defaults": _torchvision(0.001, 0.55, 300, 300, "class") | _image("stretch", 127.5, 127.5),
}
_PYRAMID: Spec = {"strides": (8, 16, 32, 64, 128), "step": "spread-floor"}
_RETINANET: Spec = {
    "box": "deltas",
    "activation": "sigmoid",
    "max_growth": 62.5,
    "clip": True,
    "priors": _PYRAMID | {"sizes": [_retinanet_sizes(4 * each) for each in _PYRAMID["strides"]]},
    "defaults": _torchvision(0.05, 0.5, 300, 1000, "level")
    | _image("corner", _MEAN, _STD, fill=114),
}
_FCOS: Spec = {
    "box": "distances",
    "activation": "sigmoid",
    "square_root": True,
    "clip": True,
    "priors": _PYRAMID,
    "defaults": _RETINANET["defaults"] | _torchvision(0.2, 0.6, 100, 1000, "level"),
}

_QUERIES: Spec = {"box": "cxcywh", "normalised": True}
_DETR = _QUERIES | {
    "activation": "softmax",
    "background": "last",
    "defaults": {"nms": "none", "score": 0.5} | _image("stretch", _MEAN, _STD),
}
_RTDETR = _QUERIES | {
    "defaults": {"nms": "none", "score": 0.5, "multi_label": True} | _image("stretch", 0, 255)
}


def _yolov8_cuts(name: str, activation: str) -> list[Spec]:
    base, axes = _YOLOV8_CUT | {"activation": activation}, "BCHW BHWC BCN"
    return [
        *_layouts(base, name, axes, "box", "classes"),
        *_layouts(base, name, axes, "box classes", bins=16),
        *_layouts(base, name, axes, "box", "classes", "coefficients"),
        *_layouts(base | _RAW_POSE, name, axes, "box", "classes", "keypoints"),
        *_layouts(base, name, axes, "box", "classes", "keypoints", bins=1),  # YOLO26
    ]


def _yolov5_maps(name: str, sizes: Any = None) -> list[Spec]:
    base = _YOLOV5 | {"box": "yolov5", "priors": _YOLOV5["priors"] | {"sizes": sizes}}
    return [
        layout
        for activation in ("sigmoid", "none")
        for layout in _layouts(
            base, name, "BCHW BAHWC BHWC", "box objectness classes", activation=activation
        )
    ]


def _scrfd(per_cell: int) -> list[Spec]:
    base = _SCRFD | {"priors": {"per_cell": per_cell}}
    return [
        *_layouts(base, "scrfd", "BNC NC", "classes", "box", "keypoints", keypoints=(5, 2)),
        *_layouts(base, "scrfd", "BNC NC", "classes", "box"),
    ]


_SPECS = [
    *_layouts({}, "boxes", "BNC", "box", "classes"),
    {"name": "boxes", "tensors": _tensors("BNC", "box") + _tensors("BCN", "classes")},
    *_layouts(_YOLOV8, "yolov8", "BCN BNC", "box classes"),
    *_layouts(_YOLOV8, "yolov8-seg", "BCN BNC", "box classes coefficients"),
    *_layouts(_YOLOV8, "yolov8-pose", "BCN BNC", "box classes keypoints"),
    *_layouts(_YOLOV8, "yolov8-obb", "BCN BNC", "box classes angle"),
    *_layouts(_YOLOV8, "yolov8-corners", "BCN BNC", "box classes", box="xyxy"),
    *_yolov8_cuts("yolov8-cut", "sigmoid"),
    *_yolov8_cuts("yolov8-cut-sigmoid", "none"),
    *_layouts(_YOLOV10, "yolov10", "BNC", "box score label"),
    *_layouts(_YOLOV10, "yolov10-seg", "BNC", "box score label coefficients"),
    *_layouts(_YOLOV10, "yolov10-pose", "BNC", "box score label keypoints"),
    *_layouts(_YOLOV10, "yolov10-obb", "BNC", "box score label angle", box="cxcywh"),
    *_layouts(_YOLOV5, "yolov5", "BNC", "box objectness classes"),
    *_layouts(_YOLOV5, "yolov5-seg", "BNC", "box objectness classes coefficients"),
    *_yolov5_maps("yolov5-raw"),
    *_layouts(_YOLOV5, "yolov6", "BNC", "box unused classes", priors={"offset": 0.5}),
    *_layouts(_YOLOX, "yolox", "BNC BCHW", "box objectness classes"),
    *_layouts(_YOLOX, "yolox-decoded", "BNC", "box objectness classes", box="cxcywh"),
    *_layouts(_PICODET, "picodet", "BNC", "classes", "box"),
    *_layouts(_NANODET, "nanodet", "BNC NC", "classes", "box"),
    *_layouts(_NANODET, "nanodet", "BNC", "classes box", bins=8),
    *_layouts(_NANODET, "nanodet-plus", "BNC", "classes box", bins=8, priors={}),
    *_layouts(_ULTRAFACE, "ultraface", "BNC", "classes", "box", normalised=True),
    *_layouts(_ULTRAFACE | _SSD_CODING, "ultraface-raw", "BNC", "classes", "box"),
    *_layouts(_RETINAFACE, "retinaface", "BNC", "box", "classes", "keypoints"),
    *_layouts(
        _RETINAFACE, "retinaface", "BNC", "box", "classes", "keypoints", activation="softmax"
    ),
    *_scrfd(per_cell=2),
    *_scrfd(per_cell=1),
    *_layouts(_YUNET, "yunet", "BNC", "classes", "objectness", "box", "keypoints"),
    *_layouts(_SSD, "ssd", "BNC", "classes", "box"),
    *_layouts(_SSDLITE, "ssdlite", "BNC", "classes", "box"),
    *_layouts(_RETINANET, "retinanet", "BNC", "classes", "box"),
    *_layouts(_FCOS, "fcos", "BNC", "classes", "box", "centreness"),
    *_layouts(_DETR, "detr", "BNC", "classes", "box"),
    *_layouts(_RTDETR, "rtdetr", "BNC", "classes", "box", activation="sigmoid"),
    *_layouts(_RTDETR, "rtdetr", "BNC", "box classes"),
    *_layouts(_RTDETR, "rtdetr", "BNC", "box score label"),
]
# What `auto` chooses among.
RECOGNISABLE = [Head.parse(spec) for spec in _SPECS]
# No model shows that it has these anchors, so only their own names select them.
_PRESETS = [
    Head.parse(s) for name, sizes in _STOCK_ANCHORS.items() for s in _yolov5_maps(name, sizes)
]

# The usual layout of each name.
HEADS: dict[str, Head] = {}
for _head in RECOGNISABLE + _PRESETS:
    HEADS.setdefault(_head.name, _head)

# Names that stand for other families too.
RELATIVES = {
    "yolov5": ("yolov5", "yolov6"),
    "yolov6": ("yolov6", "yolov5"),
    "yolov7": ("yolov5",),
    "yolov9": ("yolov8",),
    "yolo11": ("yolov8",),
    "yolo26": ("yolov10", "yolov8"),
    "ssd": ("ssd", "ssdlite"),
    "yolos": ("detr",),
}


def family(name: str) -> list[Head]:
    """The heads that a name accepts: "yolov8" covers "yolov8-seg" and the like. Empty if none."""
    return [head for head in _PRESETS if head.name == name] + [
        head
        for stem in RELATIVES.get(name, (name,))
        for head in RECOGNISABLE
        if f"{head.name}-".startswith(f"{stem}-")
    ]
