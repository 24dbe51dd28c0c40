"""From a head's tensors to boxes and scores, for only the anchors that might pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.decode import coders
from onnxpost.graphs.decode.coders import InputSize as InputSize
from onnxpost.graphs.decode.priors import level_sizes
from onnxpost.graphs.decode.tables import DenseTable, Table
from onnxpost.spec.head import Column, Head, Tensor

# Room for rounding in a bound: half-precision sums, and sigmoids that dip below 0.
_RELATIVE_MARGIN = 0.995
_ABSOLUTE_MARGIN = 2e-5
_LONG_MASK = 16_000


@dataclass(frozen=True)
class Rows:
    """Some anchors of one image."""

    anchors: Value  # [n], counted over all levels
    columns: dict[Column, Value]  # [n, width]

    def __getitem__(self, positions: Value) -> "Rows":
        columns = {name: values[positions] for name, values in self.columns.items()}
        return Rows(self.anchors[positions], columns)


def prefilter(head: Head, tables: Sequence[Table], threshold: Value) -> list[Value]:
    """For each level [B, N]: true for each anchor above the threshold, and for a few more."""
    reported = head.foreground.stop - head.foreground.start
    single = head.activation != "softmax" and (head.deciding_column != "classes" or reported == 1)
    with threshold.graph.scope("screen"):
        floor = threshold * threshold if head.square_root else threshold
        if head.powers != (1, 1):
            floor = floor ** (1 / head.powers[0])
        # Under a root the absolute margin would let all pass, and a sigmoid is computed exactly.
        exact = head.square_root and (head.activation == "sigmoid" or single)
        floor = floor * _RELATIVE_MARGIN - _ABSOLUTE_MARGIN * (not exact)
        if head.activation != "none":
            floor = ops.log(ops.relu(floor) / (1 - floor))
        bounds = [
            _bound(head, tensor, table)
            for level in head.by_level(tables)
            for tensor, table in level
            if head.deciding_column in tensor.columns
        ]
        # Among several columns a NaN must pass, since it hides the others.
        return [bound > floor if single else ~(bound < floor) for bound in bounds]


def _bound(head: Head, tensor: Tensor, table: Table) -> Value:
    """At least an anchor's best score or, if scores are still to be activated, its logit."""
    span, logits = head.spans(tensor)[head.deciding_column], head.activation != "none"
    if head.deciding_column != "classes":
        return table.upper_bound(span, signed=logits)
    reported = slice(span.start + head.foreground.start, span.start + head.foreground.stop)
    bound = table.upper_bound(reported, signed=logits)
    if head.activation != "softmax":
        return bound
    if head.background == "none":
        return abs(bound) + math.inf
    # No class gets more than it would against the background alone.
    at = span.start if head.background == "first" else span.stop - 1
    return bound - table.upper_bound(slice(at, at + 1), signed=True)


def gather(head: Head, tables: Sequence[Table], prefiltered: Sequence[Value], image: Size) -> Rows:
    """The rows of one image that passed the prefilter, and that of its last anchor.

    So there is always a row: on WebGPU, many operators fail on empty tensors.
    """
    anchors: list[Value] = []
    first_anchor: Size = 0
    parts: list[list[Value]] = [[] for _ in head.tensors]
    for level, passed in zip(head.by_level(tables), prefiltered, strict=True):
        with passed.graph.scope("gather"):
            if passed is prefiltered[-1]:
                count = passed.size(1)
                passed = passed | ops.arange(passed.graph, count).equals(count - 1)
            local = _positions(passed if isinstance(image, int) else passed[image])
            anchors.append(local + first_anchor)
            for part, (_, table) in zip(parts, level, strict=True):
                part.append(table.rows(image, local))
            first_anchor = first_anchor + table.anchors
    with prefiltered[0].graph.scope("gather"):
        return join_rows(head, parts, ops.concat(anchors))


def _positions(passed: Value) -> Value:
    """`nonzero` of a sparse mask. NonZero is slow, so a long mask is first searched in blocks."""
    length = passed.shape[-1] or 0
    block = next((n for n in range(64, 15, -1) if length % n == 0), None)
    if length < _LONG_MASK or block is None:
        return ops.nonzero(passed)
    blocks = passed.reshape(-1, block).astype(np.float32)
    occupied = ops.nonzero(ops.reduce_sum(blocks, 1))
    places = ops.arange(passed.graph, length).reshape(-1, block)[occupied].reshape(-1)
    return ops.take_along(places, ops.nonzero(blocks[occupied]))


def gather_each(head: Head, tables: Sequence[Table], chosen: Sequence[Value]) -> tuple[Rows, Size]:
    """The rows `chosen` [B, n] on each level, image by image, and their number in an image."""
    graph, batch = chosen[0].graph, tables[0].batch
    anchors: list[Value] = []
    first_anchor: Size = 0
    parts: list[list[Value]] = [[] for _ in head.tensors]
    with graph.scope("gather"):
        for level, local in zip(head.by_level(tables), chosen, strict=True):
            anchors.append(local + first_anchor)
            images = (local * 0 + ops.arange(graph, batch)[:, None]).reshape(-1)
            for part, (tensor, table) in zip(parts, level, strict=True):
                rows = table.rows(0 if local.shape[0] == 1 else images, local.reshape(-1))
                part.append(rows.reshape(batch, -1, head.row_width(tensor)))
            first_anchor = first_anchor + table.anchors
        joined = [
            [ops.concat(part, 1).reshape(-1, head.row_width(tensor))]
            for tensor, part in zip(head.tensors, parts, strict=True)
        ]
        every = ops.concat(anchors, 1)
        return join_rows(head, joined, every.reshape(-1)), every.size(1)


def gather_all(head: Head, tables: Sequence[Table], blanks: int = 0) -> Rows:
    """Every row of the batch, image by image, each followed by `blanks` rows of NaN."""
    dense = cast(Sequence[DenseTable], tables)  # the options that come here exclude --fuse
    graph, columns = dense[0].graph, dict[Column, Value]()
    for level_by_level in zip(*head.by_level(dense), strict=True):
        for column, span in head.spans(level_by_level[0][0]).items():
            parts = [table.all_rows(span) for _, table in level_by_level]
            shape = [parts[0].size(0), blanks, head.width(column)]
            rows = ops.concat([*parts, *[ops.full(graph, shape, math.nan)] * blanks], 1)
            columns[column] = rows.reshape(-1, head.width(column))
    batch, count = rows.size(0), rows.size(1)
    return Rows(ops.broadcast_to(ops.arange(graph, count), batch, count).reshape(-1), columns)


def join_rows(head: Head, parts: Sequence[Sequence[Value]], anchors: Value) -> Rows:
    """`parts` has, for each of the head's tensors, its rows at each level."""
    columns: dict[Column, Value] = {}
    for tensor, part in zip(head.tensors, parts, strict=True):
        groups = ops.split(ops.concat(part), [head.width(column) for column in tensor.columns])
        columns |= zip(tensor.columns, groups, strict=True)
    return Rows(anchors, columns)


def decode(head: Head, rows: Rows, size: InputSize) -> tuple[Value, Value]:
    """Corner boxes [n, 4], before any rotation, and class scores [n, C]."""
    with rows.anchors.graph.scope("decode"):
        boxes = coders.boxes(head, rows.columns, rows.anchors, size)
        return boxes, coders.scores(head, rows.columns)


def decode_extras(head: Head, rows: Rows, size: InputSize) -> dict[str, Value]:
    """Of keypoints [n, P, 2 or 3], angles [n] and mask coefficients [n, C], those of this head."""
    extras = {}
    if head.keypoints:
        extras["keypoints"] = coders.keypoints(head, rows.columns, rows.anchors, size)
    if head.has("angle"):
        extras["angles"] = rows.columns["angle"].squeeze(1)
    if head.query_masks:
        own = abs(rows.anchors.astype(np.float32)[:, None] - np.arange(head.coefficients)) < 0.5
        extras["coefficients"] = own.astype(np.float32)
    elif head.has("coefficients"):
        extras["coefficients"] = rows.columns["coefficients"]
    return extras


def levels_of(head: Head, tables: Sequence[Table], rows: Rows, size: InputSize) -> list[Value]:
    """For each level of the pyramid, which rows [n] lie on it."""
    counts = [level[0][1].anchors for level in head.by_level(tables)]
    if head.priors and len(counts) == 1:
        counts = level_sizes(head.priors, coders.known_size(head, size))
    ends = accumulate(counts)
    return [(rows.anchors >= start) & (rows.anchors < end) for start, end in pairwise([0, *ends])]
