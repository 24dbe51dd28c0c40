"""The libraries that come with the extra `eval`."""

import importlib
from typing import Any

from onnxpost.errors import OnnxpostError


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OnnxpostError(
            f"this needs the extra `eval` ({error}). In the clone: pip install '.[eval]'"
        ) from None
