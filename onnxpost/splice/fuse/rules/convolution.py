"""A convolution that keeps the size of its map needs only the cells around each cell."""

from dataclasses import replace

import numpy as np

from onnxpost.splice.fuse.layout import Columns, Piece, Spread
from onnxpost.splice.fuse.rules.linear import along
from onnxpost.splice.fuse.site import Site
from onnxpost.splice.fuse.survey import UnprovenError
from onnxpost.splice.fuse.terms import Convolution, Everywhere, Grouped, terms_in, terms_under


def convolution(site: Site) -> list[Spread]:
    source, weights, attributes = site.source, site.weights(1), site.attributes
    dilations = np.array(attributes.get("dilations", [1] * (weights.ndim - 2)))
    spans = (np.array(weights.shape[2:]) - 1) * dilations
    pads = {
        b"SAME_UPPER": np.r_[spans // 2, spans - spans // 2],
        b"SAME_LOWER": np.r_[spans - spans // 2, spans // 2],
    }.get(attributes.get("auto_pad", b""), np.array(attributes.get("pads", [0, 0] * len(spans))))
    if max(attributes.get("strides", [1])) > 1 or (pads.reshape(2, -1).sum(0) != spans).any():
        raise UnprovenError("it changes the size of the map")

    piece = source.pieces[0]
    on_map = source.joint is None and piece.is_map
    if on_map and not any(isinstance(t, Grouped) for t in terms_under(terms_in(piece.columns))):
        bias = site.weights(2) if site.has(2) else np.zeros(len(weights), np.float32)
        window = tuple(pads.tolist()), tuple(dilations.tolist())
        term = Convolution(site.name, len(weights), piece.columns.ravel(), weights, bias, *window)
        channels = term.columns
        if screened := site.screened.get(site.name):
            others = np.setdiff1d(range(term.width), screened).tolist()
            dense = _some_channels(term, screened)
            channels[screened] = Everywhere(site.name, len(dense), dense, piece.grid).columns
            channels[others] = _some_channels(term, others)
        return [Spread((Piece.of_map(piece.grid, channels),))]
    if spans.any() or site.has(2) or attributes.get("group", 1) > 1:
        raise UnprovenError("its input is no plain feature map")
    return [along(site, 1, weights.reshape(weights.shape[:2]).T)]


def _some_channels(term: Convolution, which: list[int]) -> Columns:
    return replace(
        term, width=len(which), weights=term.weights[which], bias=term.bias[which]
    ).columns


RULES = {"Conv": convolution}
