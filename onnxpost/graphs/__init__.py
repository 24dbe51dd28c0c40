"""Post-processing as ONNX subgraphs. Each function takes Values of a Graph and returns Values."""

from onnxpost.graphs import ops
from onnxpost.graphs.boxes import convert_boxes, decode_boxes, encode_boxes
from onnxpost.graphs.builder import Graph
from onnxpost.graphs.detections import matrix_nms, nms, soft_nms
from onnxpost.graphs.overlap import iou
from onnxpost.graphs.rotated import rotated_iou
from onnxpost.graphs.value import Value

__all__ = [
    "Graph",
    "Value",
    "convert_boxes",
    "decode_boxes",
    "encode_boxes",
    "iou",
    "matrix_nms",
    "nms",
    "ops",
    "rotated_iou",
    "soft_nms",
]
