"""The operations of `onnxpost.graphs` in plain NumPy: slow, short, and independent of them."""

from onnxpost.reference.detections import decode_head, matrix_nms, nms, soft_nms
from onnxpost.reference.frames.preprocess import letterbox
from onnxpost.reference.geometry import convert_boxes, decode_boxes, encode_boxes, iou, rotated_iou
from onnxpost.reference.masks import class_masks, paste_masks
from onnxpost.reference.two_stage.box_head import box_detections
from onnxpost.reference.two_stage.proposals import make_anchors, match_anchors, rpn_proposals
from onnxpost.reference.two_stage.roi import roi_align, roi_levels, roi_pool

__all__ = [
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
    "paste_masks",
    "roi_align",
    "roi_levels",
    "roi_pool",
    "rotated_iou",
    "rpn_proposals",
    "soft_nms",
]
