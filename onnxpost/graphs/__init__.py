"""Post-processing as ONNX subgraphs. Each function takes Values of a Graph and returns Values."""

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.detections import decode_head, matrix_nms, nms, soft_nms
from onnxpost.graphs.frames.preprocess import letterbox
from onnxpost.graphs.geometry import convert_boxes, decode_boxes, encode_boxes, iou, rotated_iou
from onnxpost.graphs.masks import class_masks, paste_masks
from onnxpost.graphs.two_stage.box_head import box_detections
from onnxpost.graphs.two_stage.proposals import make_anchors, match_anchors, rpn_proposals
from onnxpost.graphs.two_stage.roi import roi_align, roi_levels, roi_pool

__all__ = [
    "Graph",
    "Value",
    "box_detections",
    "class_masks",
    "convert_boxes",
    "decode_boxes",
    "decode_head",
    "encode_boxes",
    "iou",
    "letterbox",
    "make_anchors",
    "match_anchors",
    "matrix_nms",
    "nms",
    "ops",
    "paste_masks",
    "roi_align",
    "roi_levels",
    "roi_pool",
    "rotated_iou",
    "rpn_proposals",
    "soft_nms",
]
