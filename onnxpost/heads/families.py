"""The built-in heads: named combinations of parts. A name's first entry is its usual form."""

from typing import Any, NamedTuple

from onnxpost.heads import parts
from onnxpost.heads.parts import MEDIAPIPE, Part, keypoint_coding, tensors, with_priors
from onnxpost.spec.head import Head

IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # RGB
CAFFE_MEAN = (104, 117, 123)  # BGR


def _form(name: str, base: Part, axes: str, *columns: str, **changes: Any) -> Part:
    return base | {"name": name} | tensors(axes, *columns) | changes


def _image(fit: str, mean: Any, std: Any, channels: str = "rgb", fill: Any = 0) -> Part:
    mean, std = ([each] * 3 if isinstance(each, int | float) else each for each in (mean, std))
    return {"fit": fit, "fill": fill, "channels": channels, "mean": mean, "std": std}


def _defaults(score: float, iou: float, image: Part, **others: Any) -> Part:
    return {"defaults": {"score": score, "iou": iou} | image | others}


def _torchvision(score: float, iou: float, image: Part, most: int, top_k: int, per: str) -> Part:
    caps = {"max_det": most, "top_k": top_k, "top_k_per": per}
    return {"clip": True} | _defaults(score, iou, image, multi_label=True, **caps)


_IMAGENET = _image("stretch", IMAGENET_MEAN, IMAGENET_STD)
_PADDED_IMAGENET = _IMAGENET | {"fit": "corner", "fill": "mean"}
_SIGNED = _image("stretch", 127.5, 127.5)
_BGR_0_TO_1 = _image("stretch", 0, 255, "bgr")
_LOGITS: Part = {"activation": "sigmoid"}
_SOFTMAX: Part = {"activation": "softmax"}
_BACKGROUND: Part = {"background": "first"}

_YOLOV8: Part = {"box": "cxcywh", "priors": parts.CENTRED}
_RAW_POSE = keypoint_coding("centre", "prior", 2, -0.5) | {"bins": 16}
_YOLOV10: Part = {"defaults": {"nms": "none"}}
_YOLOV5_RAW = parts.YOLOV5 | {"defaults": {"iou": 0.45}}
_YOLOV5 = _YOLOV5_RAW | {"box": "cxcywh"}
_FACES: Part = {"defaults": {"score": 0.6, "iou": 0.5}}
_YOLOV5_FACE = with_priors(_YOLOV5_RAW, sizes=parts.YOLO_ANCHORS["face"]) | _LOGITS | _FACES
_YOLOV5_FACE |= keypoint_coding("cell", "prior")
_DARKNET = _defaults(0.25, 0.45, _image("stretch", 0, 255))
_YOLOV2 = with_priors(parts.YOLOV3, sizes=parts.YOLO_ANCHORS["yolov2-voc"])
_YOLOV2 |= _SOFTMAX | _defaults(0.3, 0.45, _image("stretch", 0, 255))
_FASTESTV2 = with_priors(parts.YOLOV5, sizes=parts.YOLO_ANCHORS["fastestv2"])
_FASTESTV2 |= {"shared_classes": True} | _defaults(0.3, 0.4, _BGR_0_TO_1)
_FASTESTDET = parts.FASTESTDET | {"powers": (0.6, 0.4)}
_FASTESTDET |= _defaults(0.65, 0.45, _BGR_0_TO_1, agnostic=True)
_YOLOX = parts.YOLOX | _defaults(0.3, 0.45, _image("corner", 0, 1, "bgr", fill=114))
_PICODET = parts.BINS | _defaults(0.4, 0.5, _IMAGENET)
# With other bins, a third map is more likely the angle of a rotated YOLO.
_PICODET_CUT = _PICODET | _LOGITS | {"square_root": True, "bins": 8}
_BGR_IMAGENET = _image("letterbox", IMAGENET_MEAN[::-1], IMAGENET_STD[::-1], "bgr")
_NANODET = parts.BINS | {"clip": True} | _defaults(0.35, 0.6, _BGR_IMAGENET)
_NANODET_PLUS: Part = _NANODET | {"priors": {}}
_NANODET_PLUS |= _defaults(0.35, 0.6, _BGR_IMAGENET | {"fit": "stretch"})

_RTMDET = parts.RTMDET | _LOGITS
_RTMDET |= _defaults(0.3, 0.65, _BGR_IMAGENET | {"fit": "corner", "fill": 114})
_ULTRAFACE_RAW = parts.ULTRAFACE | _BACKGROUND | _defaults(0.7, 0.3, _image("stretch", 127, 128))
_ULTRAFACE = _ULTRAFACE_RAW | {"box": "xyxy", "weights": (1, 1, 1, 1), "normalised": True}
_CAFFE = _image("corner", CAFFE_MEAN, 1, "bgr")
_RETINAFACE = parts.RETINAFACE | _BACKGROUND | {"keypoint_gain": 0.1} | _defaults(0.6, 0.4, _CAFFE)
_FACEBOXES = parts.FACEBOXES | _BACKGROUND | _defaults(0.6, 0.3, _CAFFE, max_det=750)
_SCRFD = {"box": "distances"} | _defaults(0.5, 0.4, _image("corner", 127.5, 128))
_YUNET = with_priors(parts.YOLOX, sides="pooled") | {"square_root": True}
_YUNET |= _defaults(0.9, 0.3, _image("corner", 0, 1, "bgr"))
_YUNET_2021 = _YUNET | with_priors(parts.SLIM_FACE, sides="pooled") | _BACKGROUND
_YUNET_2021 |= {"keypoint_gain": 0.1} | _defaults(0.6, 0.3, _image("stretch", 0, 1, "bgr"))
_BLAZEFACE = _LOGITS | _defaults(0.5, 0.3, _SIGNED | {"fit": "letterbox"})
_CENTERFACE = with_priors(parts.YOLOX, offset=0.5) | keypoint_coding("box", "box")
_CENTERFACE |= {"y_first": True} | _defaults(0.35, 0.3, _image("corner", 0, 1))

_SSD_CODING = _BACKGROUND | _SOFTMAX | {"max_growth": 62.5}
_VGG = _image("stretch", CAFFE_MEAN[::-1], 1)
_SSD = parts.SSD | _SSD_CODING | _torchvision(0.01, 0.45, _VGG, 200, 400, "class")
_SSDLITE = parts.SSDLITE | _SSD_CODING | _torchvision(0.001, 0.55, _SIGNED, 300, 300, "class")
_TENSORFLOW = _BACKGROUND | _defaults(0.3, 0.6, _SIGNED)
_EFFICIENTDET = parts.EFFICIENTDET | _defaults(0.3, 0.5, _PADDED_IMAGENET)
_RETINANET = parts.RETINANET | _LOGITS | {"max_growth": 62.5}
_RETINANET |= _torchvision(0.05, 0.5, _PADDED_IMAGENET, 300, 1000, "level")
_FCOS = parts.FCOS | _LOGITS | {"square_root": True}
_FCOS |= _torchvision(0.2, 0.6, _PADDED_IMAGENET, 100, 1000, "level")

_QUERIES: Part = {"box": "cxcywh", "normalised": True}
_DETR = _QUERIES | {"activation": "softmax", "background": "last"}
_DETR["defaults"] = {"nms": "none", "score": 0.5} | _IMAGENET
_UNSUPPRESSED: Part = {"nms": "none", "score": 0.5, "multi_label": True}
_CLIP = _image("stretch", (122.771, 116.746, 104.094), (68.501, 66.632, 70.323))
_OWLVIT = _QUERIES | _LOGITS | {"defaults": {"nms": "none", "score": 0.1} | _CLIP}
_RTDETR = _QUERIES | {"defaults": _UNSUPPRESSED | _image("stretch", 0, 255)}


def _yolov8_cuts(name: str, activation: str) -> list[Part]:
    base = parts.BINS | {"activation": activation}
    return [
        _form(name, base, "BCHW", "box", "classes"),
        _form(name, base, "BCHW", "box classes", bins=16),
        _form(name, base, "BCHW", "box", "classes", "coefficients"),
        _form(name, base | _RAW_POSE, "BCHW", "box", "classes", "keypoints"),
        _form(name, base | _RAW_POSE, "BCHW", "box classes keypoints"),
        _form(name, base, "BCHW", "box", "classes", "keypoints", bins=1),  # YOLO26
    ]


def _yolov5_maps(name: str, sizes: Any = None) -> list[Part]:
    base = with_priors(_YOLOV5_RAW, sizes=sizes)
    return [_form(name, base | each, "BCHW", "box objectness classes") for each in (_LOGITS, {})]


_FORMS = [
    _form("boxes", {}, "BNC", "box", "classes"),
    _form("yolov8", _YOLOV8, "BCN", "box classes"),
    _form("yolov8-seg", _YOLOV8, "BCN", "box classes coefficients"),
    _form("yolov8-pose", _YOLOV8, "BCN", "box classes keypoints"),
    _form("yolov8-obb", _YOLOV8, "BCN", "box classes angle"),
    _form("yolov8-corners", _YOLOV8, "BCN", "box classes", box="xyxy"),
    *_yolov8_cuts("yolov8-cut", "sigmoid"),
    *_yolov8_cuts("yolov8-cut-sigmoid", "none"),
    _form("yolov10", _YOLOV10, "BNC", "box score label"),
    _form("yolov10-seg", _YOLOV10, "BNC", "box score label coefficients"),
    _form("yolov10-pose", _YOLOV10, "BNC", "box score label keypoints"),
    _form("yolov10-obb", _YOLOV10, "BNC", "box score label angle", box="cxcywh"),
    _form("yolov5", _YOLOV5, "BNC", "box objectness classes"),
    _form("yolov5-seg", _YOLOV5, "BNC", "box objectness classes coefficients"),
    _form("yolov5-pose", _YOLOV5, "BNC", "box objectness classes keypoints"),
    _form("yolov5-face", _YOLOV5, "BNC", "box objectness keypoints classes", **_FACES),
    *_yolov5_maps("yolov5-raw"),
    _form("yolov5-raw", parts.YOLOV3_LOGITS | _DARKNET, "BHWAC", "box objectness classes"),
    _form("darknet", parts.YOLOV3 | _DARKNET | _LOGITS, "BCHW", "box objectness classes"),
    _form("yolov5-face-raw", _YOLOV5_FACE, "BAHWC", "box objectness keypoints classes"),
    _form("yolov6", _YOLOV5, "BNC", "box unused classes", priors=parts.CENTRED),
    _form("yolov2", _YOLOV2, "BCHW", "box objectness classes"),
    _form("yolofastestv2", _FASTESTV2, "BHWC", "box objectness classes"),
    _form("yolofastestv2", _FASTESTV2 | _SOFTMAX, "BCHW", "box", "objectness", "classes"),
    _form("fastestdet", _FASTESTDET, "BCHW", "objectness box classes"),
    _form("yolox", _YOLOX, "BNC", "box objectness classes"),
    _form("yolox-decoded", _YOLOX, "BNC", "box objectness classes", box="cxcywh"),
    _form("picodet", _PICODET, "BNC", "classes", "box"),
    _form("picodet", _PICODET_CUT, "BCHW", "classes", "box", "centreness"),
    _form("nanodet", _NANODET, "BNC", "classes", "box"),
    _form("nanodet", _NANODET, "BNC", "classes box"),
    _form("nanodet", _NANODET | _LOGITS, "BNC", "classes box"),
    _form("nanodet-plus", _NANODET_PLUS, "BNC", "classes box"),
    _form("nanodet-plus", _NANODET_PLUS | _LOGITS, "BNC", "classes box"),
    _form("rtmdet", _RTMDET, "BCHW", "classes", "box"),
    _form("ultraface", _ULTRAFACE, "BNC", "classes", "box"),
    _form("ultraface-raw", _ULTRAFACE_RAW, "BNC", "classes", "box"),
    _form("retinaface", _RETINAFACE, "BNC", "box", "classes", "keypoints"),
    _form("retinaface", _RETINAFACE, "BNC", "box", "classes", "keypoints", activation="softmax"),
    _form("faceboxes", _FACEBOXES, "BNC", "box", "classes"),
    *(
        _form("scrfd", with_priors(_SCRFD, per_cell=per_cell), "BNC", *columns)
        for per_cell in (2, 1)
        for columns in (("classes", "box", "keypoints"), ("classes", "box"))
    ),
    _form("yunet", _YUNET, "BNC", "classes", "objectness", "box", "keypoints"),
    _form("yunet-2021", _YUNET_2021, "NC", "box keypoints", "classes", "iou"),
    _form("yunet-2021", _YUNET_2021, "NC", "box keypoints", "classes", "iou", activation="softmax"),
    *(_form("blazeface", _BLAZEFACE | box, "BNC", "classes", "box keypoints") for box in MEDIAPIPE),
    _form("centerface", _CENTERFACE, "BCHW", "classes", "size", "position", "keypoints"),
    _form("ssd", _SSD, "BNC", "classes", "box"),
    _form("ssdlite", _SSDLITE, "BNC", "classes", "box"),
    *(
        _form("tensorflow-ssd", priors | _TENSORFLOW | scores, "BNC", "classes", "box")
        for priors in (parts.TENSORFLOW_SSD, parts.TENSORFLOW_FPN)
        for scores in (_LOGITS, {})
    ),
    _form("efficientdet", _EFFICIENTDET, "BNC", "classes", "box"),
    _form("retinanet", _RETINANET, "BNC", "classes", "box"),
    _form("fcos", _FCOS, "BNC", "classes", "box", "centreness"),
    _form("detr", _DETR, "BNC", "classes", "box"),
    _form("rtdetr", _RTDETR | _LOGITS, "BNC", "classes", "box"),
    _form("rtdetr-seg", _RTDETR | _LOGITS, "BNC", "classes", "box", query_masks=True),
    _form("owlvit", _OWLVIT, "BNC", "classes", "box"),
    _form("rtdetr", _RTDETR, "BNC", "box classes"),
    _form("rtdetr", _RTDETR, "BNC", "box score label"),
    _form("rtdetr", _RTDETR, "BNC", "box", "score", "label", box="xyxy", normalised=False),
]
# What `auto` starts from.
RECOGNISABLE = [Head.parse(form) for form in _FORMS]
# With these names, the user vouches for the anchors.
_STOCK = [_yolov5_maps(f"{name}-stock", parts.YOLO_ANCHORS[name]) for name in ("yolov5", "yolov7")]
_PRESETS = [Head.parse(form) for forms in _STOCK for form in forms]
# The usual form of each name.
HEADS: dict[str, Head] = {}
for _head in RECOGNISABLE + _PRESETS:
    HEADS.setdefault(_head.name, _head)


class Traits(NamedTuple):
    """What is known of a family besides its decoding and its defaults."""

    # What tells apart families that are otherwise made of the same parts.
    levels: tuple[int, ...] = ()
    bins: tuple[int, ...] = ()
    lacks: str | None = None  # an operator that its networks do not have
    reads_text: bool = False
    is_lookalike: bool = False  # a commoner family has its shapes, so only values can show it
    has_objectness_of_1: bool = False  # in its unused column
    takes_any_values: bool = False  # it stands for no network, and so has no makers
    # With its number of anchors, these show its network behind any other decoding.
    marks: frozenset[str] | None = None
    # Its makers' conventions that the defaults cannot hold.
    # The pixels behind wide first filters, which show a backbone that was trained elsewhere.
    borrowed_scaling: Part | None = None
    unpadded_size: tuple[int, int] | None = None  # photos keep their aspect ratio within it
    may_skip_single_class: bool = False  # YOLOv7 never trains the column of a lone class
    may_be_normalised: bool = False  # as exports for TensorFlow Lite are


_BY_ANCHORS_ALONE = Traits(marks=frozenset())
_YOLO = Traits(may_be_normalised=True)
_YOLOV7 = Traits(may_skip_single_class=True)
_TRANSFORMER = Traits(is_lookalike=True, marks=frozenset({"MatMul"}))
_QUERY_FAMILY = _TRANSFORMER._replace(borrowed_scaling={"mean": IMAGENET_MEAN, "std": IMAGENET_STD})
TRAITS = {name: _YOLO for name in HEADS if name.startswith("yolo")} | {
    "boxes": Traits(takes_any_values=True),
    "yolov8": _YOLO._replace(marks=frozenset({"16 bins"})),
    "yolov8-corners": _YOLO._replace(is_lookalike=True),
    **dict.fromkeys(["yolov8-cut", "yolov8-cut-sigmoid"], Traits(bins=(1, 16))),
    "yolov5": _YOLO._replace(marks=frozenset({"Pow"}), may_skip_single_class=True),
    **dict.fromkeys(["yolov5-raw", "yolov5-stock", "yolov7-stock"], _YOLOV7),
    "yolov6": _YOLO._replace(is_lookalike=True, has_objectness_of_1=True),
    "yolox-decoded": _YOLO._replace(is_lookalike=True, marks=frozenset({"Exp"})),
    "picodet": Traits(levels=(4,), bins=(8,)),
    "nanodet": Traits(levels=(3,), bins=(8, 11), lacks="GlobalAveragePool"),
    "nanodet-plus": Traits(levels=(4,), bins=(8,)),
    **dict.fromkeys(["ultraface", "faceboxes", "blazeface", "tensorflow-ssd"], _BY_ANCHORS_ALONE),
    "detr": _TRANSFORMER._replace(unpadded_size=(800, 1333)),
    **dict.fromkeys(["rtdetr", "rtdetr-seg"], _QUERY_FAMILY),
    "owlvit": _TRANSFORMER._replace(reads_text=True),
}


def traits_of(head: Head) -> Traits:
    return TRAITS.get(head.extends or head.name, Traits())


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
    "rfdetr": ("rtdetr",),
}


def family(name: str) -> list[Head]:
    """The heads that a name accepts; none if it is no name.

    >>> [head.name for head in family("ultraface")]
    ['ultraface', 'ultraface-raw']
    """
    stems = [f"{stem}-" for stem in RELATIVES.get(name, (name,))]
    variants = [head for stem in stems for head in RECOGNISABLE if f"{head.name}-".startswith(stem)]
    return [head for head in _PRESETS if head.name == name] + variants
