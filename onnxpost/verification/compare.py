"""A model's outputs against the reference's, image by image."""

from collections.abc import Mapping

import numpy as np

from onnxpost.options import Options
from onnxpost.reference.arrays import Array
from onnxpost.reference.suppression import Pairs, select, suppress
from onnxpost.verification.replay import Answer, Fault, replay
from onnxpost.verification.report import Verification
from onnxpost.verification.tolerances import boxes_agree, scores_agree


def compare(
    outputs: Mapping[str, Array],
    boxes: Array,
    scores: Array,
    options: Options,
    report: Verification,
    exact: bool = False,
) -> list[Pairs]:
    """Check padded `outputs` against boxes [B, N, 4] and scores [B, N, C], or raise a Fault.

    Returns, for each image, the anchors and classes that the model's rows stand for.
    """
    matched = []
    for image, answer in enumerate(_answers(outputs, len(boxes), options.max_det)):
        own_boxes, own_scores = boxes[image], scores[image]
        kept = suppress(own_boxes, select(own_boxes, own_scores, options), options)
        if not _agree(answer, own_boxes, kept):
            try:
                kept = replay(answer, own_boxes, own_scores, options, exact)
            except Fault as fault:
                counts = f"the model has {len(answer.scores)}, the reference {len(kept.scores)}"
                raise Fault(f"{fault} ({counts})") from None
            report.flips += 1
        box_errors = abs(answer.boxes - own_boxes[kept.anchors])
        report.compared += len(kept.scores)
        report.box_error = float(box_errors.max(initial=report.box_error))
        report.score_error = float(abs(answer.scores - kept.scores).max(initial=report.score_error))
        matched.append(kept)
    return matched


def _agree(answer: Answer, boxes: Array, kept: Pairs) -> bool:
    return (
        np.array_equal(answer.labels, kept.labels)
        and bool(scores_agree(answer.scores, kept.scores).all())
        and bool(boxes_agree(answer.boxes, boxes[kept.anchors]).all())
    )


def _answers(outputs: Mapping[str, Array], batch: int, rows: int) -> list[Answer]:
    """The detections of each image, once the layout itself is found right."""
    layout = {
        "boxes": ("float32", (batch, rows, 4), 0),
        "scores": ("float32", (batch, rows), 0),
        "labels": ("int32", (batch, rows), -1),
        "count": ("int32", (batch,), None),
    }
    for name, (dtype, shape, _) in layout.items():
        if name not in outputs or (outputs[name].dtype.name, outputs[name].shape) != (dtype, shape):
            raise Fault(f"the output {name} should be {dtype} {list(shape)}")
    counts = outputs["count"]
    if counts.min() < 0 or counts.max() > rows:
        raise Fault(f"count is {counts}, outside 0 to {rows}")
    padding = np.arange(rows) >= counts[:, None]
    for name in Answer._fields:
        if (outputs[name][padding] != layout[name][2]).any():
            raise Fault(f"the rows of {name} past count should be {layout[name][2]}")
    return [
        Answer(*(outputs[name][image, :count] for name in Answer._fields))
        for image, count in enumerate(counts)
    ]
