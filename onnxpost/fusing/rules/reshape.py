"""Operators that keep every number and its place in memory."""

from onnxpost.fusing.index_map import IndexMap
from onnxpost.fusing.node_view import NodeView


def reshape(view: NodeView) -> list[IndexMap]:
    return [view.source.reshaped(view.shape())]


# Only float32 tensors are followed, so a Cast between two of them does nothing.
RULES = dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast"], reshape)
