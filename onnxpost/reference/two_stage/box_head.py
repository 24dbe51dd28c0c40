"""From the box head's outputs to detections."""

from typing import Unpack

import numpy as np

from onnxpost.reference.arrays import Array, softmax
from onnxpost.reference.detections import Detections, detect
from onnxpost.reference.suppression import thresholds
from onnxpost.reference.two_stage.proposals import has_sides, refine, whole_input
from onnxpost.spec.keywords import NmsKeywords, nms_choices
from onnxpost.spec.options import Options
from onnxpost.spec.style import STYLES, BoxStyle, Style


def box_detections(
    regions: Array,
    logits: Array,
    deltas: Array,
    size: tuple[int, int],
    style: Style = STYLES["torchvision"],
    images: Array | None = None,
    batch: int = 1,
    **options: Unpack[NmsKeywords[float]],
) -> Detections:
    """Padded detections from regions [R, 4], logits [R, K] and deltas [R, 4 a class, or 4].

    The arguments are those of `graphs.box_detections`, as arrays.

    >>> region, logits = np.float32([[0, 0, 9, 9]]), np.float32([[0, 0, 9]])
    >>> reference.box_detections(region, logits, np.zeros((1, 12)), (64, 64))["labels"][0, :2]
    array([ 2, -1], dtype=int32)
    """
    rules, results = style.options(nms_choices(options)), []
    for image in range(batch):
        own = np.flatnonzero(np.equal(np.zeros(len(regions)) if images is None else images, image))
        given = regions[own], logits[own], deltas[own]
        boxes, scores, rows = pairs(*given, whole_input(size), style.boxes, rules)
        found = detect(boxes[None], scores[None], rules)
        results.append(found | {"anchors": np.append(own[rows], -1)[found["anchors"]]})
    return {name: np.concatenate([each[name] for each in results]) for name in results[0]}


@np.errstate(all="ignore")
def pairs(
    regions: Array, logits: Array, deltas: Array, bounds: Array, style: BoxStyle, options: Options
) -> tuple[Array, Array, Array]:
    """A row for each (region, class) that is near the score threshold or above it.

    Returns boxes [n, 4], scores [n, K] that are 0 for the other classes, and the regions [n].
    """
    classes = logits.shape[1]
    scores = softmax(logits)
    foreground = np.isin(np.arange(classes), style.foreground(classes))
    wanted = foreground & np.isfinite(logits).all(1, keepdims=True)
    if not options.multi_label:
        wanted &= np.arange(classes) == np.where(foreground, logits, -np.inf).argmax(1)[:, None]
    rows, labels = np.nonzero(wanted & (scores > thresholds(options, np.arange(classes)) * 0.999))
    moves = deltas.reshape(len(deltas), deltas.shape[1] // 4, 4)
    moves = moves[rows, labels if moves.shape[1] > 1 else 0]
    boxes = refine(regions[rows], moves, style.weights, bounds)
    table = np.zeros((len(rows), classes), np.float32)
    table[np.arange(len(rows)), labels] = scores[rows, labels] * has_sides(boxes, style.min_side)
    return boxes, table, rows
