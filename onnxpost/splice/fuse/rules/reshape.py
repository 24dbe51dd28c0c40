"""Operators that keep every number and its place in memory."""

from onnxpost.splice.fuse.layout import Spread
from onnxpost.splice.fuse.site import Site


def reshape(site: Site) -> list[Spread]:
    return [site.source.reshaped(site.shape())]


# Only float32 tensors are followed, so a Cast between two of them does nothing.
RULES = dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast"], reshape)
