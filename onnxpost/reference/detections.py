"""The whole post-processing of a batch."""

from typing import Unpack, cast

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.suppression import matrix
from onnxpost.reference.suppression.candidates import Pairs, select
from onnxpost.reference.suppression.greedy import greedy_nms
from onnxpost.spec.conventions import Decay
from onnxpost.spec.keywords import NmsKeywords, SelectionKeywords, nms_choices
from onnxpost.spec.nms_kinds import NmsName
from onnxpost.spec.options import Options

# boxes [B, K, 4], scores [B, K], labels [B, K], count [B], and the anchors [B, K] they came from.
Detections = dict[str, Array]


def nms(boxes: Array, scores: Array, **options: Unpack[NmsKeywords[float]]) -> Detections:
    """`graphs.nms` in NumPy: suppress among `boxes` [B, N, 4 or 5] with `scores` [B, N, C].

    >>> boxes, scores = np.array([[[0, 0, 10, 10], [0, 0, 10, 5]]]), np.array([[[0.9], [0.8]]])
    >>> reference.nms(boxes, scores, iou=0.4, max_det=2)["anchors"].tolist()
    [[0, -1]]
    """
    return detect(boxes, scores, Options.choose(nms_choices(options)))


def suppress(boxes: Array, found: Pairs, options: Options) -> Pairs:
    """The detections of one image, best first."""
    algorithm = matrix.matrix_nms if options.nms_kind.algorithm == "matrix" else greedy_nms
    return algorithm(boxes, found, options)


def detect(boxes: Array, scores: Array, options: Options) -> Detections:
    """`nms`, with options that are complete."""
    boxes, scores = np.asarray(boxes, np.float32), np.asarray(scores, np.float32)
    shape = (len(boxes), options.max_det)
    result: Detections = {
        "boxes": np.zeros((*shape, boxes.shape[2]), np.float32),
        "scores": np.zeros(shape, np.float32),
        "labels": np.full(shape, -1, np.int32),
        "count": np.zeros(len(boxes), np.int32),
        "anchors": np.full(shape, -1, np.int64),
    }
    for image, (own_boxes, own_scores) in enumerate(zip(boxes, scores, strict=True)):
        kept = suppress(own_boxes, select(own_boxes, own_scores, options), options)
        result["count"][image] = count = len(kept.scores)
        for name, values in {"boxes": own_boxes[kept.anchors], **kept._asdict()}.items():
            result[name][image, :count] = values
    if boxes.shape[2] == 5:
        result["boxes"], result["angles"] = result["boxes"][..., :4], result["boxes"][..., 4]
    return result


def soft_nms(
    boxes: Array,
    scores: Array,
    decay: Decay = "gaussian",
    **options: Unpack[SelectionKeywords[float]],
) -> Detections:
    """`graphs.soft_nms` in NumPy: `nms` with the "linear" or the "gaussian" `decay` of scores.

    >>> boxes, scores = np.array([[[0, 0, 10, 10], [0, 0, 10, 5]]]), np.array([[[0.9], [0.8]]])
    >>> print(reference.soft_nms(boxes, scores, "linear", iou=0.3, max_det=2)["scores"])
    [[0.9 0.4]]
    """
    return nms(boxes, scores, nms=cast(NmsName, f"soft-{decay}"), **options)


def matrix_nms(
    boxes: Array, scores: Array, **options: Unpack[SelectionKeywords[float]]
) -> Detections:
    """`graphs.matrix_nms` in NumPy: `nms` in which all scores decay at once.

    >>> boxes, scores = np.array([[[0, 0, 10, 10], [0, 0, 10, 5]]]), np.array([[[0.9], [0.8]]])
    >>> print(reference.matrix_nms(boxes, scores, max_det=2)["scores"].round(2))
    [[0.9  0.49]]
    """
    return nms(boxes, scores, nms="matrix", **options)
