"""A softmax within each cell: over the bins of a box's side, or over the classes."""

from onnxpost.fusing.index_map import IndexMap
from onnxpost.fusing.node_view import NodeView
from onnxpost.fusing.rules.linear import along
from onnxpost.fusing.tensor_info import NotFusableError


def softmax(view: NodeView) -> list[IndexMap]:
    flattens = view.opset < 13  # then it spans every axis from its own to the last
    axis = view.attributes.get("axis", 1 if flattens else -1) % view.source.rank
    if flattens and (view.shape()[axis + 1 :] != 1).any():
        raise NotFusableError("it spans several axes")
    return [along(view, axis, None)]


RULES = {"Softmax": softmax}
