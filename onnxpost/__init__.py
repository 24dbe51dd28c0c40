"""Splice verified box decoding, NMS and Soft-NMS onto ONNX detectors."""

import lazy_loader

# The names of __init__.pyi load on first use, so that `onnxpost --help` does not wait for ONNX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
