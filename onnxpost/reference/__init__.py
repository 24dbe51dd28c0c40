"""The operations of `onnxpost.graphs` in plain NumPy: slow, short, and independent of them."""

from onnxpost.reference.boxes import convert_boxes, decode_boxes, encode_boxes
from onnxpost.reference.detections import matrix_nms, nms, soft_nms
from onnxpost.reference.overlap import iou
from onnxpost.reference.rotated import rotated_iou

__all__ = [
    "convert_boxes",
    "decode_boxes",
    "encode_boxes",
    "iou",
    "matrix_nms",
    "nms",
    "rotated_iou",
    "soft_nms",
]
