"""From a head's tensors to boxes and scores, for only the anchors that might pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxpost.graphs import ops
from onnxpost.graphs.boxes import convert_boxes
from onnxpost.graphs.tables import Table
from onnxpost.graphs.value import Size, Value
from onnxpost.heads.spec import Column, Head

# Room for rounding in a bound: half-precision sums, and sigmoids that dip below 0.
_RELATIVE_MARGIN = 0.995
_ABSOLUTE_MARGIN = 2e-5


@dataclass(frozen=True)
class Rows:
    """Some anchors of one image."""

    anchors: Value  # [n], ascending, counted over all levels
    columns: dict[Column, Value]  # [n, width]


def screen(head: Head, tables: Sequence[Table], threshold: Value) -> list[Value]:
    """For each level [B, N]: true for each anchor above the threshold, and for a few more."""
    column: Column = "objectness" if head.has("objectness") else "classes"
    with threshold.graph.scope("screen"):
        floor = threshold * _RELATIVE_MARGIN - _ABSOLUTE_MARGIN
        return [
            ~(table.upper_bound(head.spans(tensor)[column], signed=False) < floor)  # NaN passes
            for level in head.by_level(tables)
            for tensor, table in level
            if column in tensor.columns
        ]


def gather(head: Head, tables: Sequence[Table], screened: Sequence[Value], image: Size) -> Rows:
    """The rows of one image that passed the screen."""
    anchors: list[Value] = []
    first_anchor: Size = 0
    parts: list[list[Value]] = [[] for _ in head.tensors]
    for level, passed in zip(head.by_level(tables), screened, strict=True):
        with passed.graph.scope("gather"):
            local = ops.nonzero(passed if isinstance(image, int) else passed[image])
            anchors.append(local + first_anchor)
            for part, (_, table) in zip(parts, level, strict=True):
                part.append(table.rows(image, local))
            first_anchor = first_anchor + table.anchors
    columns: dict[Column, Value] = {}
    for tensor, part in zip(head.tensors, parts, strict=True):
        groups = ops.split(ops.concat(part), [head.width(column) for column in tensor.columns])
        columns |= zip(tensor.columns, groups, strict=True)
    return Rows(ops.concat(anchors), columns)


def decode(head: Head, rows: Rows) -> tuple[Value, Value]:
    """Corner boxes [n, 4] and class scores [n, C]."""
    with rows.anchors.graph.scope("decode"):
        scores = rows.columns["classes"]
        if head.has("objectness"):
            scores = scores * rows.columns["objectness"]
        return convert_boxes(rows.columns["box"], head.box, "xyxy"), scores
