"""The whole post-processing: screen, decode, select, suppress, pad."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxpost.conventions import Decay
from onnxpost.errors import OnnxpostError
from onnxpost.graphs import hard, ops, soft
from onnxpost.graphs.batch import for_each_image
from onnxpost.graphs.builder import scoped
from onnxpost.graphs.candidates import Candidates, Rules, select
from onnxpost.graphs.head import InputSize, decode, gather, screen
from onnxpost.graphs.tables import DenseTable, Table
from onnxpost.graphs.value import Size, Value
from onnxpost.heads import HEADS, Head
from onnxpost.options import TUNABLE_INPUTS, Options

# boxes [B, K, 4], scores [B, K], labels [B, K], count [B], and the anchors [B, K] they came from.
Detections = dict[str, Value]

_SUPPRESSORS: dict[str, Callable[[Candidates, Rules], Candidates]] = {
    "hard": hard.hard_nms,
    "soft-linear": soft.soft_nms,
    "soft-gaussian": soft.soft_nms,
    "none": lambda found, _: found,
}


def nms(boxes: Value, scores: Value, **options: Any) -> Detections:
    """Suppress among corner boxes [B, N, 4] with class scores [B, N, C].

    `options` are those of `Options`; `score`, `iou` and `sigma` may be float32 scalar Values.
    Rows past `count` are 0, with label and anchor -1.
    """
    if boxes.rank != 3 or scores.rank != 3 or scores.shape[2] is None:
        raise OnnxpostError(
            f"expected boxes [B, N, 4] and scores [B, N, C] with C fixed, not {boxes} and {scores}"
        )
    inputs = {
        name: options.pop(name) for name in TUNABLE_INPUTS if isinstance(options.get(name), Value)
    }
    head = HEADS["boxes"].replace(num_classes=scores.shape[2])
    rules = Rules.of(boxes.graph, Options.parse(options), **inputs)
    return detect(head, dense_tables(head, [boxes, scores]), rules)


def soft_nms(boxes: Value, scores: Value, decay: Decay = "gaussian", **options: Any) -> Detections:
    """`nms` in which overlap lowers a score: by 1 - IoU above `iou`, or by exp(-IoU² / sigma)."""
    return nms(boxes, scores, nms=f"soft-{decay}", **options)


def dense_tables(head: Head, tensors: Sequence[Value]) -> list[Table]:
    return [
        DenseTable(value, tensor.axes, head.row_width(tensor))
        for level in head.by_level(tensors)
        for tensor, value in level
    ]


def detect(head: Head, tables: Sequence[Table], rules: Rules, size: InputSize = None) -> Detections:
    """The detections of each image of a batch, from the tables of a head."""
    screened = screen(head, tables, rules.score)

    def one_image(image: Size) -> Detections:
        rows = gather(head, tables, screened, image)
        kept = suppress(select(*decode(head, rows, size), rules), rules)
        return pad(kept, rules.options.max_det, rows.anchors)

    return for_each_image(rules.score.graph, tables[0].batch, one_image)


def suppress(found: Candidates, rules: Rules) -> Candidates:
    """The detections of one image, best first."""
    kept = _SUPPRESSORS[rules.options.nms](found, rules)
    with found.graph.scope("rank"):
        return kept.best(rules.options.max_det)


@scoped
def pad(kept: Candidates, rows: int, anchors: Value) -> Detections:
    """One image's detections in tensors of `rows` rows. `anchors` numbers the rows of its boxes."""
    return {
        "boxes": ops.pad_rows(kept.boxes[kept.rows], rows),
        "scores": ops.pad_rows(kept.scores, rows),
        "labels": ops.pad_rows(kept.labels.astype(np.int32), rows, -1),
        "count": kept.graph.pack([kept.scores.size()]).astype(np.int32).squeeze(0),
        "anchors": ops.pad_rows(anchors[kept.rows], rows, -1),
    }
