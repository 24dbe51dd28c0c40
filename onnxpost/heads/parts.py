"""The parts that heads are made of. Each is some keys of a `Head`, and any may meet any other."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise, product
from typing import Any

from onnxpost.spec.head import Head

Part = dict[str, Any]
Sizes = list[list[tuple[float, float]]]


def tensors(axes: str, *columns: str) -> Part:
    """A tensor with these axes for each string of column names."""
    return {"tensors": [{"axes": axes, "columns": names.split()} for names in columns]}


def _squares(*levels: Iterable[float]) -> Sizes:
    return [[(side, side) for side in level] for level in levels]


def _pairs(text: str) -> Sizes:
    """Sizes as YOLO's configurations write them, with a slash between levels."""
    levels = [[pair.partition(",") for pair in level.split()] for level in text.split("/")]
    return [[(float(width), float(height)) for width, _, height in level] for level in levels]


def _oblong(side: float, ratio: float) -> tuple[float, float]:
    return side * math.sqrt(ratio), side / math.sqrt(ratio)


def _ssd_sizes(scales: Sequence[float], ratios: Sequence[Sequence[int]]) -> Sizes:
    """Two squares, then a wide and a tall box for each ratio; none larger than the image."""
    levels = []
    for scale, following, own in zip(scales, scales[1:], ratios, strict=False):
        stretches = [math.sqrt(ratio) ** power for ratio in own for power in (1, -1)]
        oblongs = [(min(scale * each, 1), min(scale / each, 1)) for each in stretches]
        levels.append(_squares([scale, min(math.sqrt(scale * following), 1)])[0] + oblongs)
    return levels


def _tensorflow_ssd_sizes() -> Sizes:
    scales = (0.35, 0.5, 0.65, 0.8, 0.95, 1)
    levels = [[(0.1, 0.1), _oblong(0.2, 2), _oblong(0.2, 0.5)]]
    for scale, following in pairwise(scales):
        oblongs = [_oblong(scale, ratio) for ratio in (1, 2, 0.5, 3, 1 / 3)]
        levels.append([*oblongs, _oblong((scale * following) ** 0.5, 1)])
    return levels


def _retinanet_sizes(base: int) -> list[tuple[float, float]]:
    """Three ratios of three sides, with corners on whole pixels."""
    sides = [int(base * 2 ** (third / 3)) for third in range(3)]
    shapes = (_oblong(side, ratio) for ratio in (2, 1, 0.5) for side in sides)
    return [(2 * round(width / 2), 2 * round(height / 2)) for width, height in shapes]


def _efficientdet(scale: int) -> Part:
    """Nine priors a cell, the smallest `scale` strides wide."""
    shapes = [(scale * 2 ** (third / 3), ratio) for third in range(3) for ratio in (1, 2, 0.5)]
    sizes = [[_oblong(side * stride, ratio) for side, ratio in shapes] for stride in _PYRAMID]
    priors = CENTRED | {"strides": _PYRAMID, "sizes": sizes, "step": "spread"}
    return {"box": "deltas", "y_first": True, "priors": priors}


def _dense(count: int) -> list[tuple[float, float]]:
    return [(x / count, y / count) for y in range(count) for x in range(count)]


def with_priors(box: Part, **priors: Any) -> Part:
    """A box coding with some keys of its priors changed."""
    return box | {"priors": box.get("priors", {}) | priors}


# Box codings, each with the priors that it is used with.

CENTRED: Part = {"offset": 0.5}
DISTANCES: Part = {"box": "distances", "priors": CENTRED}
BINS = DISTANCES | {"bins": None}
RTMDET: Part = {"box": "distances", "priors": {"sizes": _squares([1], [1], [1])}}  # in pixels
YOLOX: Part = {"box": "deltas", "priors": {}}
YOLOV5: Part = {"box": "yolov5", "priors": CENTRED | {"per_cell": 3, "order": "prior"}}
YOLOV3 = YOLOV5 | {"box": "yolov3"}
# The same, for exports that apply the sigmoid to the scores and not to the boxes.
YOLOV3_LOGITS = YOLOV5 | {"box": "custom", "coding": {"centre": "sigmoid", "unit": "step"}}
VARIANCES: Part = {"box": "deltas", "weights": (10, 10, 5, 5), "priors": CENTRED}
FASTESTDET: Part = {
    "box": "custom",
    "coding": {"centre": "tanh", "unit": "step", "size": "sigmoid"},
    "priors": {"sizes": [[(1, 1)]], "relative": True},
}

YOLO_ANCHORS = {
    "yolov5": _pairs("10,13 16,30 33,23 / 30,61 62,45 59,119 / 116,90 156,198 373,326"),
    "yolov7": _pairs("12,16 19,36 40,28 / 36,75 76,55 72,146 / 142,110 192,243 459,401"),
    "face": _pairs("4,5 8,10 13,16 / 23,29 43,55 73,105 / 146,217 231,300 335,433"),
    "p6": _pairs(
        "19,27 44,40 38,94 / 96,68 86,152 180,137 / 140,301 303,264 238,542 / "
        "436,615 739,380 925,792"
    ),
    "tiny": _pairs("10,14 23,27 37,58 / 81,82 135,169 344,319"),
    "yolov4-tiny": _pairs("23,27 37,58 81,82 / 81,82 135,169 344,319"),
    "fastest": _pairs("12,18 37,49 52,132 / 115,73 119,199 242,238"),
    "fastestv2": _pairs(
        "12.64,19.39 37.88,51.48 55.71,138.31 / 126.91,78.23 131.57,214.55 279.92,258.87"
    ),
    "yolov2-voc": _pairs("34.56,38.08 109.44,141.12 212.16,364.16 301.44,163.52 531.84,336.64"),
    "yolov2-coco": _pairs("18.33,21.68 59.98,66 106.83,175.18 252.25,112.89 312.66,293.38"),
}

# Stock sizes for deltas: RetinaFace's, and those of its forks for number plates and small faces.
FACE_SIZES = [
    _squares((16, 32), (64, 128), (256, 512)),
    _squares((24, 48), (96, 192), (384, 768)),
    _squares((10, 20), (32, 64), (128, 256)),
]

_PYRAMID = (8, 16, 32, 64, 128)
RETINAFACE = with_priors(VARIANCES, strides=(8, 16, 32), sizes=FACE_SIZES[0])
# RetinaFace's slim networks and the first YuNet have UltraFace's sizes on whole strides.
_SLIM_SIZES = _squares((10, 16, 24), (32, 48), (64, 96), (128, 192, 256))
SLIM_FACE = with_priors(VARIANCES, strides=(8, 16, 32, 64), sizes=_SLIM_SIZES)
ULTRAFACE = with_priors(SLIM_FACE, step="spread", clamp=True)
FACEBOXES = with_priors(
    VARIANCES,
    strides=(32, 64, 128),
    sizes=_squares([32] * 16 + [64] * 4 + [128], [256], [512]),
    offsets=[[*_dense(4), *_dense(2), (0.5, 0.5)], [(0.5, 0.5)], [(0.5, 0.5)]],
)
_SSD_RATIOS = ([2], [2, 3], [2, 3], [2, 3], [2], [2])
_SSD_SIZES = _ssd_sizes((0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05), _SSD_RATIOS)
SSD = with_priors(VARIANCES, strides=(8, 16, 32, 64, 100, 300), sizes=_SSD_SIZES, relative=True)
_LITE_SIZES = _ssd_sizes((0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1), [[2, 3]] * 6)
SSDLITE = with_priors(SSD, strides=(16, 32, 64, 128, 256, 512), sizes=_LITE_SIZES, step="spread")
TENSORFLOW_SSD = with_priors(SSDLITE, sizes=_tensorflow_ssd_sizes()) | {"y_first": True}
FCOS: Part = {"box": "distances", "priors": {"strides": _PYRAMID, "step": "spread-floor"}}
RETINANET = with_priors(FCOS, sizes=[_retinanet_sizes(4 * s) for s in _PYRAMID]) | {"box": "deltas"}
_FPN_SIZES = [
    [_oblong(4 * stride * scale, ratio) for ratio in (1, 2, 0.5) for scale in (1, 2**0.5)]
    for stride in _PYRAMID
]
TENSORFLOW_FPN = with_priors(VARIANCES, strides=_PYRAMID, sizes=_FPN_SIZES) | {"y_first": True}
EFFICIENTDET = _efficientdet(4)
# Offsets and sizes in pixels, for so many priors in a cell of each level.
_IN_PIXELS: Part = {"box": "custom", "coding": {"size": "linear"}, "priors": CENTRED}
MEDIAPIPE = [
    with_priors(_IN_PIXELS, sizes=[[(1, 1)] * count for count in per_cell])
    for per_cell in ((2, 6), (1,), (2, 2, 6))
]


def _on_any_grid(box: Part, *per_cell: int) -> list[Part]:
    offsets = (0.5,) if box["box"].startswith("yolo") or "weights" in box else (0, 0.5)
    cells = [{"per_cell": n, "order": order} for n in per_cell for order in ("cell", "prior")[:n]]
    return [with_priors(box, offset=offset, **cell) for cell in cells for offset in offsets]


def _either(switch: str, *boxes: Part) -> list[Part]:
    return [box | {switch: value} for box in boxes for value in (False, True)]


_PLAIN = [{"box": box} for box in ("xyxy", "cxcywh", "xywh")]
BOXES: list[Part] = [
    *_either("y_first", *_either("normalised", *_PLAIN)),
    *_on_any_grid(BINS, 1),
    *_on_any_grid(DISTANCES, 1, 2),
    *_on_any_grid(YOLOX, 1),
    *_on_any_grid(YOLOX | {"y_first": True}, 1),
    *_on_any_grid(RTMDET, 1),
    {"box": "custom", "coding": {"size": "linear"}, "priors": {}},  # CenterNet's, in cells
    *MEDIAPIPE,
    *_either("y_first", EFFICIENTDET, _efficientdet(3), SSDLITE, TENSORFLOW_SSD),
    with_priors(SLIM_FACE, sides="pooled"),
    *(FASTESTDET, ULTRAFACE, SLIM_FACE, FACEBOXES, SSD, FCOS, RETINANET, RETINAFACE),
    # These need sizes, which no raw export holds: those of a stock set, or fitted ones.
    *_on_any_grid(YOLOV5, 1, 2, 3, 4),
    *_on_any_grid(YOLOV3, 3, 5),
    *_on_any_grid(VARIANCES, 1, 2, 3, 4, 6),
    *_on_any_grid(with_priors(VARIANCES, step="spread"), 2, 3, 4, 6),
]

# The columns of each output, in orders that no built-in family has.
OTHER_COLUMNS = [
    ("box classes objectness",),
    ("box objectness classes keypoints",),
    ("box keypoints objectness classes",),
    ("box objectness classes angle",),
    ("box label score",),
    ("label score box",),
    ("score label box",),
    ("box", "objectness", "classes"),
    ("box", "score label"),
    ("box score", "label"),
    ("box", "score", "label", "keypoints"),
    ("classes", "position", "size"),
    ("box", "classes", "centreness", "keypoints"),
]

SCORES: list[Part] = [{"activation": "none"}, {"activation": "sigmoid"}]
SCORES_OF_SEVERAL: list[Part] = [{"activation": "softmax"}] + [
    {"activation": activation, "background": background}
    for activation, background in product(("none", "softmax"), ("first", "last"))
]


def keypoint_coding(origin: str, unit: str, gain: float = 1, shift: float = 0) -> Part:
    """A keypoint is origin + (value · gain + shift) · unit."""
    keys = ("keypoint_origin", "keypoint_unit", "keypoint_gain", "keypoint_shift")
    return dict(zip(keys, (origin, unit, gain, shift), strict=True))


KEYPOINT_CODINGS = [
    keypoint_coding("centre", "prior"),  # SCRFD, YuNet, MediaPipe, YOLO26
    keypoint_coding("centre", "prior", 0.1),  # RetinaFace
    keypoint_coding("cell", "prior"),  # YOLOv5-face
    keypoint_coding("cell", "step"),
    keypoint_coding("cell", "step", 2),  # YOLOv8
    keypoint_coding("cell", "step", 2, -0.5),  # YOLOv7
    keypoint_coding("box", "box"),  # CenterFace
]


def variations(head: Head) -> list[Part]:
    """Other formulas for the score, and GFL's first cell centres, which count pixels from 0."""
    found: list[Part] = [{"square_root": root, "powers": (1, 1)} for root in (False, True)]
    if head.box == "distances" and (priors := head.priors) and not priors.sizes:
        strides, sizes = zip(*priors.levels, strict=True)
        offsets = [[(0.5 - 0.5 / stride,) * 2] * priors.per_cell for stride in strides]
        found.append({"priors": priors.replace(sizes=sizes, offsets=offsets)})
    return found
