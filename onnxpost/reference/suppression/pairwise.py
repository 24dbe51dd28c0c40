"""The pairwise IoU of candidates."""

from functools import partial

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.geometry.iou import iou
from onnxpost.reference.geometry.rotated import rotated_iou
from onnxpost.reference.suppression.candidates import Pairs
from onnxpost.spec.options import Options


@np.errstate(invalid="ignore")
def overlaps_with(pick: int, boxes: Array, found: Pairs, options: Options) -> Array:
    """The IoU of one candidate with each, or 0 where their classes keep them apart."""
    compared = options.agnostic | (found.labels == found.labels[pick])
    overlaps = np.zeros(len(compared), np.float32)
    measure = partial(rotated_iou if boxes.shape[1] == 5 else iou, plus_one=options.plus_one)
    own, anchors = boxes[found.anchors[pick], None], found.anchors[compared]
    if len(anchors) > len(boxes):  # many classes share each box
        overlaps[compared] = measure(own, boxes)[0, anchors]
    else:
        overlaps[compared] = measure(own, boxes[anchors])[0]
    return overlaps
