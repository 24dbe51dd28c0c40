"""Post-processing as ONNX subgraphs. Each function takes Values of a Graph and returns Values."""

from onnxpost.graphs import ops as ops
from onnxpost.graphs.core.builder import Graph as Graph
from onnxpost.graphs.core.value import Value as Value
from onnxpost.graphs.detections import decode_head as decode_head
from onnxpost.graphs.detections import matrix_nms as matrix_nms
from onnxpost.graphs.detections import nms as nms
from onnxpost.graphs.detections import soft_nms as soft_nms
from onnxpost.graphs.frames.preprocess import letterbox as letterbox
from onnxpost.graphs.geometry import convert_boxes as convert_boxes
from onnxpost.graphs.geometry import decode_boxes as decode_boxes
from onnxpost.graphs.geometry import encode_boxes as encode_boxes
from onnxpost.graphs.geometry import iou as iou
from onnxpost.graphs.geometry import rotated_iou as rotated_iou
from onnxpost.graphs.masks import class_masks as class_masks
from onnxpost.graphs.masks import paste_masks as paste_masks
from onnxpost.graphs.two_stage.box_head import box_detections as box_detections
from onnxpost.graphs.two_stage.proposals import make_anchors as make_anchors
from onnxpost.graphs.two_stage.proposals import match_anchors as match_anchors
from onnxpost.graphs.two_stage.proposals import rpn_proposals as rpn_proposals
from onnxpost.graphs.two_stage.roi import roi_align as roi_align
from onnxpost.graphs.two_stage.roi import roi_levels as roi_levels
from onnxpost.graphs.two_stage.roi import roi_pool as roi_pool
