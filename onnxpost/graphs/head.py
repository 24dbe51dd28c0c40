"""From a head's tensors to boxes and scores, for only the anchors that might pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from onnxpost.graphs import ops
from onnxpost.graphs.boxes import convert_boxes
from onnxpost.graphs.tables import Table
from onnxpost.graphs.value import Size, Value
from onnxpost.heads.spec import Column, Head

# The height and width of the detector's input; None where the head does not need them.
InputSize = tuple[Size, Size] | None
# Room for rounding in a bound: half-precision sums, and sigmoids that dip below 0.
_RELATIVE_MARGIN = 0.995
_ABSOLUTE_MARGIN = 2e-5


@dataclass(frozen=True)
class Rows:
    """Some anchors of one image."""

    anchors: Value  # [n], counted over all levels
    columns: dict[Column, Value]  # [n, width]

    def __getitem__(self, positions: Value) -> "Rows":
        columns = {name: values[positions] for name, values in self.columns.items()}
        return Rows(self.anchors[positions], columns)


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
    return _join(head, parts, ops.concat(anchors))


def gather_all(head: Head, tables: Sequence[Table], image: Size) -> Rows:
    """Every row of one image."""
    levels = [[table.all_rows(image) for _, table in level] for level in head.by_level(tables)]
    count = sum(level[0].size() for level in levels)
    return _join(head, list(zip(*levels, strict=True)), ops.arange(levels[0][0].graph, count))


def _join(head: Head, parts: Sequence[Sequence[Value]], anchors: Value) -> Rows:
    """`parts` has, for each of the head's tensors, its rows at each level."""
    columns: dict[Column, Value] = {}
    for tensor, part in zip(head.tensors, parts, strict=True):
        groups = ops.split(ops.concat(part), [head.width(column) for column in tensor.columns])
        columns |= zip(tensor.columns, groups, strict=True)
    return Rows(anchors, columns)


def decode(head: Head, rows: Rows, size: InputSize) -> tuple[Value, Value]:
    """Corner boxes [n, 4], before any rotation, and class scores [n, C]."""
    with rows.anchors.graph.scope("decode"):
        scores = rows.columns["classes"]
        if head.has("objectness"):
            scores = scores * rows.columns["objectness"]
        return convert_boxes(rows.columns["box"], head.box, "xyxy"), scores


def decode_extras(head: Head, rows: Rows, size: InputSize) -> dict[str, Value]:
    """Of keypoints [n, P, 2 or 3], angles [n] and mask coefficients [n, C], those of this head."""
    extras = {}
    if head.keypoints:
        extras["keypoints"] = rows.columns["keypoints"].reshape(-1, *head.keypoints)
    if head.has("angle"):
        extras["angles"] = rows.columns["angle"].squeeze(1)
    if head.has("coefficients"):
        extras["coefficients"] = rows.columns["coefficients"]
    return extras


def levels_of(head: Head, tables: Sequence[Table], rows: Rows, size: InputSize) -> list[Value]:
    """For each level of the pyramid, which rows [n] lie on it."""
    ends = accumulate(level[0][1].anchors for level in head.by_level(tables))
    return [(rows.anchors >= start) & (rows.anchors < end) for start, end in pairwise([0, *ends])]
