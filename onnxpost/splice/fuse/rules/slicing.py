"""Taking some of each cell's numbers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from onnxpost.splice.fuse.layout import Spread
from onnxpost.splice.fuse.site import Site
from onnxpost.splice.fuse.survey import UnprovenError, fixed


def slice_(site: Site) -> list[Spread]:
    spread, starts, ends = site.source, site.setting(1), site.setting(2)
    axes, steps = site.setting(3, range(len(starts))), site.setting(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:
            raise UnprovenError("it steps backwards")
        if (site.shape()[axis] != spread.shape[axis]).any():
            length = fixed(spread.shape[spread.within_cells(axis)])
            spread = _take(spread, axis, range(length)[start:end:step])
        elif spread.crosses_cells(axis % spread.rank) and (start or step > 1 or end < 2**31 - 1):
            raise UnprovenError("it could cut cells from a larger input")
    return [spread]


def split(site: Site) -> list[Spread]:
    axis = site.source.within_cells(site.attributes.get("axis", 0))
    ends = accumulate(fixed(site.shape(output)[axis]) for output in range(len(site.node.output)))
    return [_take(site.source, axis, range(*span)) for span in pairwise([0, *ends])]


def gather(site: Site) -> list[Spread]:
    taken = _take(site.source, site.attributes.get("axis", 0), site.setting(1))
    return [taken.reshaped(site.shape())]


def _take(spread: Spread, axis: int, indices: Sequence[int]) -> Spread:
    axis = spread.within_cells(axis)
    return spread.each(lambda columns: columns.take(np.ravel(indices), axis))


RULES = {"Slice": slice_, "Split": split, "Gather": gather}
