"""The whole post-processing of a batch."""

from collections.abc import Sequence
from typing import Unpack, cast

import numpy as np

from onnxpost.reference.arrays import Array
from onnxpost.reference.decode import decode, decode_extras
from onnxpost.reference.suppression import select, suppress
from onnxpost.spec.conventions import Decay
from onnxpost.spec.head import Head, check_decodable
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


def decode_head(
    head: Head, outputs: Sequence[Array], size: tuple[int, int] | None = None
) -> Detections:
    """`graphs.decode_head` in NumPy: every anchor's box, scores and whatever else the head has.

    >>> head = onnxpost.Head(
    ...     name="own", box="cxcywh", num_classes=1,
    ...     tensors=[{"axes": "BNC", "columns": ["box", "classes"]}],
    ... )
    >>> reference.decode_head(head, [np.array([[[5, 5, 4, 2, 0.9]]])])["boxes"].tolist()
    [[[3.0, 4.0, 7.0, 6.0]]]
    """
    check_decodable(head, len(outputs), size)
    size = size or head.input_size or (0, 0)
    boxes, scores = decode(head, outputs, size)
    return {"boxes": boxes, "scores": scores} | decode_extras(head, outputs, size)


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
