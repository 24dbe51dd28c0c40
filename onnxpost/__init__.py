"""Splice verified box decoding, NMS and Soft-NMS onto ONNX detectors."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxpost.errors import OnnxpostError as OnnxpostError
from onnxpost.errors import VerificationError as VerificationError

if TYPE_CHECKING:
    from onnxpost import graphs as graphs
    from onnxpost import reference as reference
    from onnxpost.workflows.attach import attach as attach
    from onnxpost.workflows.demo import demo as demo
    from onnxpost.workflows.inspect import inspect as inspect
    from onnxpost.workflows.verify import verify as verify

# Loaded on first use, so that `onnxpost --help` waits for neither NumPy nor ONNX.
_PACKAGES = ("graphs", "reference", "testing")
_HOMES = {
    "attach": "workflows.attach",
    "chain": "workflows.chain",
    "Detector": "workflows.detector",
    "diff": "workflows.diff",
    "diff_runs": "workflows.diff_runs",
    "dump": "workflows.dump",
    "evaluate": "workflows.evaluate",
    "run": "workflows.run",
    "tune": "workflows.tune",
    "demo": "workflows.demo",
    "inspect": "workflows.inspect",
    "verify": "workflows.verify",
}
__all__ = ["OnnxpostError", "VerificationError"]
__all__ += [*_PACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"onnxpost.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"onnxpost.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'onnxpost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
