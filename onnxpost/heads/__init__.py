"""Heads as data, and recognising them."""

from onnxpost.heads.families import HEADS
from onnxpost.heads.lookup import HeadSource
from onnxpost.spec.head import Head, Priors, Tensor

__all__ = ["HEADS", "Head", "HeadSource", "Priors", "Tensor"]
