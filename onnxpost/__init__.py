"""Splice verified box decoding, NMS and Soft-NMS onto ONNX detectors."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxpost.errors import OnnxpostError as OnnxpostError
from onnxpost.errors import VerificationError as VerificationError

if TYPE_CHECKING:
    from onnxpost import graphs as graphs
    from onnxpost import reference as reference
    from onnxpost import testing as testing
    from onnxpost.inference.detector import Detector as Detector
    from onnxpost.inference.result import Result as Result
    from onnxpost.spec.options import Options as Options
    from onnxpost.workflows.attach import attach as attach
    from onnxpost.workflows.chain import chain as chain
    from onnxpost.workflows.demo import demo as demo
    from onnxpost.workflows.diff import diff as diff
    from onnxpost.workflows.diff_runs import diff_runs as diff_runs
    from onnxpost.workflows.dump import dump as dump
    from onnxpost.workflows.evaluate import evaluate as evaluate
    from onnxpost.workflows.inspect import inspect as inspect
    from onnxpost.workflows.run import run as run
    from onnxpost.workflows.tune import tune as tune
    from onnxpost.workflows.verify import verify as verify

# Loaded on first use, so that `onnxpost --help` waits for neither NumPy nor ONNX.
_PACKAGES = ("graphs", "reference", "testing")
_HOMES = {
    "Detector": "inference.detector",
    "Options": "spec.options",
    "Result": "inference.result",
    "attach": "workflows.attach",
    "chain": "workflows.chain",
    "demo": "workflows.demo",
    "diff": "workflows.diff",
    "diff_runs": "workflows.diff_runs",
    "dump": "workflows.dump",
    "evaluate": "workflows.evaluate",
    "inspect": "workflows.inspect",
    "run": "workflows.run",
    "tune": "workflows.tune",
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
