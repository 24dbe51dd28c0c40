"""From a head's tensors to boxes and scores, for only the anchors that might pass."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import Graph, scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.decode.coders import InputSize as InputSize
from onnxpost.graphs.decode.coders import Rows, level_sizes
from onnxpost.graphs.decode.tables import DenseTable, Table
from onnxpost.spec.head import Column, Head, Tensor

# Room for rounding in a bound: half-precision sums, and sigmoids that dip below 0.
_RELATIVE_MARGIN = 0.995
_ABSOLUTE_MARGIN = 2e-5
_LONG_MASK = 16_000


class HeadOutputs:
    """The tables of a head, level by level, and the ways to take rows from them."""

    def __init__(self, graph: Graph, head: Head, tables: Sequence[Table], size: InputSize) -> None:
        self.graph, self.head, self.size = graph, head, head.input_size or size
        self.levels, self.batch = list(head.by_level(tables)), tables[0].batch
        self.counts = [level[0][1].anchors for level in self.levels]

    @property
    def dense_levels(self) -> list[list[tuple[Tensor, DenseTable]]]:
        """For the options that exclude --fuse."""
        return cast(list[list[tuple[Tensor, DenseTable]]], self.levels)

    @scoped("screen")
    def prefilter(self, threshold: Value) -> list[Value]:
        """For each level [B, N]: true for each anchor above the threshold, and for a few more."""
        head, reported = self.head, self.head.foreground.stop - self.head.foreground.start
        one_column = head.deciding_column != "classes" or reported == 1
        single = one_column and head.activation != "softmax"
        floor = threshold * threshold if head.square_root else threshold
        if head.powers != (1, 1):
            floor = floor ** (1 / head.powers[0])
        # Under a root the absolute margin would let all pass, and a sigmoid is computed exactly.
        exact = head.square_root and (head.activation == "sigmoid" or single)
        floor = floor * _RELATIVE_MARGIN - _ABSOLUTE_MARGIN * (not exact)
        if head.activation != "none":
            floor = ops.log(ops.relu(floor) / (1 - floor))
        pairs = [pair for level in self.levels for pair in level]
        bounds = [_bound(head, *pair) for pair in pairs if head.deciding_column in pair[0].columns]
        # Among several columns a NaN must pass, since it hides the others.
        return [bound > floor if single else ~(bound < floor) for bound in bounds]

    @scoped("gather")
    def gather(self, prefiltered: Sequence[Value], image: Size) -> Rows:
        """The rows of one image that passed the prefilter, and that of its last anchor.

        So there is always a row: on WebGPU, many operators fail on empty tensors.
        """
        *others, last = prefiltered
        last = last | ops.arange(self.graph, last.size(1)).equals(last.size(1) - 1)
        chosen = [_positions(x if isinstance(image, int) else x[image]) for x in (*others, last)]
        return self._rows(chosen, lambda table, local, _: table.rows(image, local))

    @scoped("gather")
    def gather_each(self, chosen: Sequence[Value]) -> tuple[Rows, Size]:
        """The rows `chosen` [B, n] on each level, image by image, and their number in an image."""

        def read(table: Table, local: Value, width: int) -> Value:
            images = (local * 0 + ops.arange(self.graph, self.batch)[:, None]).reshape(-1)
            rows = table.rows(0 if local.shape[0] == 1 else images, local.reshape(-1))
            return rows.reshape(self.batch, -1, width)

        return self._rows(chosen, read), sum(local.size(1) for local in chosen)

    @scoped("gather")
    def gather_all(self, blanks: int = 0) -> Rows:
        """Every row of the batch, image by image, each followed by `blanks` rows of NaN."""
        graph, head, columns = self.graph, self.head, dict[Column, Value]()
        for level_by_level in zip(*self.dense_levels, strict=True):
            for column, span in head.spans(level_by_level[0][0]).items():
                parts = [table.all_rows(span) for _, table in level_by_level]
                shape = [parts[0].size(0), blanks, head.width(column)]
                rows = ops.concat([*parts, *[ops.full(graph, shape, math.nan)] * blanks], 1)
                columns[column] = rows.reshape(-1, head.width(column))
        anchors = ops.broadcast_to(ops.arange(graph, rows.size(1)), rows.size(0), rows.size(1))
        return Rows(head, self.size, anchors.reshape(-1), columns)

    def levels_of(self, rows: Rows) -> list[Value]:
        """For each level of the pyramid, which rows [n] lie on it."""
        priors = self.head.priors
        counts = level_sizes(priors, rows.size) if priors and len(self.counts) == 1 else self.counts
        spans = pairwise([0, *accumulate(counts)])
        return [(rows.anchors >= start) & (rows.anchors < end) for start, end in spans]

    def _rows(self, chosen: Sequence[Value], read: Callable[[Table, Value, int], Value]) -> Rows:
        """`read` gives a table's rows [..., n, width] at the anchors [..., n] of its level."""
        head, columns, firsts = self.head, dict[Column, Value](), [0, *accumulate(self.counts)]
        anchors = ops.concat([x + first for x, first in zip(chosen, firsts, strict=False)], -1)
        for at, tensor in enumerate(head.tensors):
            width, levels = head.row_width(tensor), zip(self.levels, chosen, strict=True)
            rows = ops.concat([read(level[at][1], local, width) for level, local in levels], -2)
            rows = rows if rows.rank == 2 else rows.reshape(-1, width)
            groups = ops.split(rows, [*map(head.width, tensor.columns)])
            columns |= zip(tensor.columns, groups, strict=True)
        return Rows(head, self.size, anchors if anchors.rank == 1 else anchors.reshape(-1), columns)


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
