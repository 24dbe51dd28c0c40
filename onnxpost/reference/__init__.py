"""The operations of `onnxpost.graphs` in plain NumPy: slow, short, and independent of them."""

from onnxpost.reference.detections import decode_head as decode_head
from onnxpost.reference.detections import matrix_nms as matrix_nms
from onnxpost.reference.detections import nms as nms
from onnxpost.reference.detections import soft_nms as soft_nms
from onnxpost.reference.frames.preprocess import letterbox as letterbox
from onnxpost.reference.geometry import convert_boxes as convert_boxes
from onnxpost.reference.geometry import decode_boxes as decode_boxes
from onnxpost.reference.geometry import encode_boxes as encode_boxes
from onnxpost.reference.geometry import iou as iou
from onnxpost.reference.geometry import rotated_iou as rotated_iou
from onnxpost.reference.masks import class_masks as class_masks
from onnxpost.reference.masks import paste_masks as paste_masks
from onnxpost.reference.two_stage.box_head import box_detections as box_detections
from onnxpost.reference.two_stage.proposals import make_anchors as make_anchors
from onnxpost.reference.two_stage.proposals import match_anchors as match_anchors
from onnxpost.reference.two_stage.proposals import rpn_proposals as rpn_proposals
from onnxpost.reference.two_stage.roi import roi_align as roi_align
from onnxpost.reference.two_stage.roi import roi_levels as roi_levels
from onnxpost.reference.two_stage.roi import roi_pool as roi_pool
