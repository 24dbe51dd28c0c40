"""A softmax within each cell: over the bins of a box's side, or over the classes."""

from onnxpost.splice.fuse.layout import Spread
from onnxpost.splice.fuse.rules.linear import along
from onnxpost.splice.fuse.site import Site
from onnxpost.splice.fuse.survey import UnprovenError


def softmax(site: Site) -> list[Spread]:
    flattens = site.opset < 13  # then it spans every axis from its own to the last
    axis = site.attributes.get("axis", 1 if flattens else -1) % site.source.rank
    if flattens and (site.shape()[axis + 1 :] != 1).any():
        raise UnprovenError("it spans several axes")
    return [along(site, axis, None)]


RULES = {"Softmax": softmax}
