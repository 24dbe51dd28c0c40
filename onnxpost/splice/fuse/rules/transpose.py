"""Transpose moves the axes, and the cells with them."""

from onnxpost.splice.fuse.layout import Spread
from onnxpost.splice.fuse.site import Site


def transpose(site: Site) -> list[Spread]:
    return [site.source.transposed(site.attributes.get("perm", range(site.source.rank)[::-1]))]


RULES = {"Transpose": transpose}
