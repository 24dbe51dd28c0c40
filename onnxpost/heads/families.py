"""The built-in heads."""

from onnxpost.heads.spec import Head, Tensor

BOXES = Head(
    name="boxes",
    tensors=(Tensor(axes="BNC", columns=("box",)), Tensor(axes="BNC", columns=("classes",))),
)
YOLOV8 = Head(
    name="yolov8",
    tensors=(Tensor(axes="BCN", columns=("box", "classes")),),
    box="cxcywh",
)
YOLOV5 = Head(
    name="yolov5",
    tensors=(Tensor(axes="BNC", columns=("box", "objectness", "classes")),),
    box="cxcywh",
    defaults={"iou": 0.45},
)

HEADS = {head.name: head for head in (BOXES, YOLOV8, YOLOV5)}
