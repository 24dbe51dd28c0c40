"""Heads as data, and recognising them."""

from onnxpost.heads.families import HEADS
from onnxpost.heads.head_files import HeadSource
from onnxpost.spec.head import Head, Tensor
from onnxpost.spec.priors import Coding, Priors

__all__ = ["HEADS", "Coding", "Head", "HeadSource", "Priors", "Tensor"]
