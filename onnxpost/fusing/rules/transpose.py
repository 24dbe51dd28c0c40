"""Transpose moves the axes, and the cells with them."""

from onnxpost.fusing.index_map import IndexMap
from onnxpost.fusing.node_view import NodeView


def transpose(view: NodeView) -> list[IndexMap]:
    return [view.source.transposed(view.attributes.get("perm", range(view.source.rank)[::-1]))]


RULES = {"Transpose": transpose}
