"""Heads as data, and recognising them."""

from onnxpost.heads.families import HEADS
from onnxpost.heads.spec import Head, Tensor

__all__ = ["HEADS", "Head", "Tensor"]
