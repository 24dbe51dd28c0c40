"""A model's outputs against the reference's, image by image."""

from collections.abc import Mapping

import numpy as np

from onnxpost.check.verification.compare.rounding import Answer, Decoded, replay
from onnxpost.check.verification.report import Fault, Verification
from onnxpost.check.verification.tolerances import boxes_agree, scores_agree
from onnxpost.reference.arrays import Array
from onnxpost.reference.detections import suppress
from onnxpost.reference.suppression.candidates import Pairs, select
from onnxpost.spec.options import Options


def compare(
    outputs: Mapping[str, Array],
    boxes: Array,
    scores: Array,
    options: Options,
    report: Verification,
    exact: bool = False,
    *,
    levels: Array | None = None,
    shown: Array | None = None,
) -> list[Pairs]:
    """Check padded `outputs` against boxes [B, N, 4] and scores [B, N, C], or raise a Fault.

    Boxes [B, N, 5] are rotated. `levels` [N] has each anchor's level, for a cap that counts by
    level. `shown` has the boxes as the model reports them, if that is in other coordinates.
    Returns, for each image, the anchors and classes that the model's rows stand for.
    """
    matched, shown = [], boxes if shown is None else shown
    for image, answer in enumerate(_answers(outputs, boxes.shape, options.max_det)):
        own = Decoded(boxes[image], shown[image], scores[image], levels)
        kept = suppress(
            own.boxes, select(own.boxes, own.scores, options, levels, own.shown), options
        )
        if not _agree(answer, own.shown, kept):
            try:
                kept = replay(answer, own, options, exact)
            except Fault as fault:
                counts = f"the model has {len(answer.scores)}, the reference {len(kept.scores)}"
                raise Fault(f"{fault} ({counts})") from None
            report.rounding_differences += 1
        box_errors = abs(answer.boxes - own.shown[kept.anchors])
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


def _answers(
    outputs: Mapping[str, Array], anchors_shape: tuple[int, ...], rows: int
) -> list[Answer]:
    """The detections of each image, once the layout itself is found right."""
    batch, _, columns = anchors_shape
    layout = {
        "boxes": ("float32", (batch, rows, 4), 0),
        "scores": ("float32", (batch, rows), 0),
        "labels": ("int32", (batch, rows), -1),
        "count": ("int32", (batch,), None),
        **({"angles": ("float32", (batch, rows), 0)} if columns == 5 else {}),
    }
    for name, (dtype, shape, _) in layout.items():
        if name not in outputs or (outputs[name].dtype.name, outputs[name].shape) != (dtype, shape):
            raise Fault(f"the output {name} should be {dtype} {list(shape)}")
    if columns == 5:
        outputs = {**outputs, "boxes": np.dstack([outputs["boxes"], outputs["angles"]])}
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
