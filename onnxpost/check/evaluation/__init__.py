"""Measuring detections against labels, and searching the suppression's settings."""

import importlib
from typing import Any

from onnxpost.errors import OnnxpostError


def require(module: str) -> Any:
    """One of the libraries that come with the extra `eval`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OnnxpostError(
            f"this needs the extra `eval` ({error}). In the clone: pip install '.[eval]'"
        ) from None
