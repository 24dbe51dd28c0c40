"""Concat joins either levels or the numbers of each cell."""

import numpy as np

from onnxpost.splice.fuse.layout import Spread
from onnxpost.splice.fuse.site import Site
from onnxpost.splice.fuse.survey import UnprovenError


def concat(site: Site) -> list[Spread]:
    names = site.node.input
    axis, followed = site.attributes["axis"] % len(site.shape()), site.followed(names)
    if len(names) == 1:
        return followed
    grids = {piece.grid for spread in followed for piece in spread.pieces}
    if all(spread.joint in (None, axis) for spread in followed) and (
        len(grids) > 1 or any(spread.crosses_cells(axis) for spread in followed)
    ):
        if len(followed) < len(names):
            raise UnprovenError("one of its inputs comes from no feature map")
        return [Spread(tuple(piece for spread in followed for piece in spread.pieces), axis)]
    parts = site.aligned(names)
    parts[0].within_cells(axis)
    pieces = tuple(
        level[0].holding(np.concatenate([piece.columns for piece in level], axis))
        for level in zip(*(part.pieces for part in parts), strict=True)
    )
    return [Spread(pieces, parts[0].joint)]


RULES = {"Concat": concat}
