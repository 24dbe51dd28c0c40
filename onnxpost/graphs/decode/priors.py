"""The prior of an anchor, worked out from its number."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value, quotient, remainder
from onnxpost.spec.head import Head
from onnxpost.spec.priors import Priors


class PriorBoxes(NamedTuple):
    """Each is [n, 2]: x then y, in pixels."""

    centres: Value
    sizes: Value
    steps: Value  # from one cell to the next


def level_sizes(priors: Priors, size: tuple[Size, Size]) -> list[Size]:
    """The number of anchors on each level, for an input of (height, width)."""
    return [
        priors.side(size[0], stride, quotient)
        * priors.side(size[1], stride, quotient)
        * len(shapes)
        for stride, shapes in priors.levels
    ]


@scoped("prior_boxes")
def prior_boxes(head: Head, anchors: Value, size: tuple[Size, Size]) -> PriorBoxes:
    """The priors of `anchors` [n], for an input of (height, width)."""
    assert head.priors is not None
    if any(isinstance(side, Value) for side in size):
        return _compute(head, head.priors, anchors, size)
    # Runtimes fold these into tables as they load the model, and the file stays small.
    every = ops.arange(anchors.graph, sum(level_sizes(head.priors, size)))
    return PriorBoxes(*(table[anchors] for table in _compute(head, head.priors, every, size)))


def _compute(head: Head, priors: Priors, anchors: Value, size: tuple[Size, Size]) -> PriorBoxes:
    graph, image = anchors.graph, anchors.graph.pack(size[::-1])
    strides = np.array([[stride] for stride, _ in priors.levels])
    per_cell = [len(shapes) for _, shapes in priors.levels]

    sides = priors.side(image, strides, quotient)  # [levels, 2]
    columns, cells = sides[:, 0], ops.reduce_prod(sides, 1)
    earlier = np.tri(len(per_cell), k=-1, dtype=np.int64)
    starts = ops.reduce_sum(cells * (earlier * per_cell), 1)
    level = ops.reduce_sum((anchors[:, None] > starts - 1).astype(np.int64), 1) - 1
    cell, shape = anchors - starts[level], level

    if max(per_cell) > 1:
        period = (cells if head.prior_by_prior else anchors.like(per_cell))[level]
        outer, inner = quotient(cell, period), remainder(cell, period)
        cell, prior = (inner, outer) if head.prior_by_prior else (outer, inner)
        shape = anchors.like([*accumulate(per_cell, initial=0)])[level] + prior
    place = ops.stack([remainder(cell, columns[level]), quotient(cell, columns[level])], 1)

    extent = image.astype(np.float32)
    steps = {
        "stride": graph.constant(strides.repeat(2, 1)),
        "spread": extent / sides.astype(np.float32),
        "spread-floor": quotient(image, sides).astype(np.float32),
    }[priors.step][level]
    offset = graph.constant(np.concatenate(priors.offsets))[shape] if priors.offsets else None
    centres = (place.astype(np.float32) + (priors.offset if offset is None else offset)) * steps
    sizes = graph.constant(np.concatenate([shapes for _, shapes in priors.levels]))
    if priors.relative:
        sizes = sizes * (head.export_size[::-1] if head.export_size else extent)
    if priors.clamp:
        centres, sizes = ops.minimum(centres, extent), ops.minimum(sizes, extent)
    return PriorBoxes(centres, sizes[shape], steps)
