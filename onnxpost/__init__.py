"""Splice verified box decoding, NMS and Soft-NMS onto ONNX detectors."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxpost.errors import OnnxpostError as OnnxpostError
from onnxpost.errors import VerificationError as VerificationError

if TYPE_CHECKING:
    from onnxpost import graphs as graphs
    from onnxpost import reference as reference
    from onnxpost import testing as testing
    from onnxpost.check.evaluation.metrics import Metrics as Metrics
    from onnxpost.check.graphdiff.detections import DetectionDifference as DetectionDifference
    from onnxpost.check.graphdiff.report import Difference as Difference
    from onnxpost.check.verification.report import Verification as Verification
    from onnxpost.inference.detector import Detector as Detector
    from onnxpost.inference.result import Result as Result
    from onnxpost.spec.head import Head as Head
    from onnxpost.spec.options import Options as Options
    from onnxpost.spec.recipe import Recipe as Recipe
    from onnxpost.workflows.attach import attach as attach
    from onnxpost.workflows.chain import chain as chain
    from onnxpost.workflows.demo import demo as demo
    from onnxpost.workflows.diff import diff as diff
    from onnxpost.workflows.diff_runs import diff_runs as diff_runs
    from onnxpost.workflows.dump import dump as dump
    from onnxpost.workflows.evaluate import Evaluation as Evaluation
    from onnxpost.workflows.evaluate import evaluate as evaluate
    from onnxpost.workflows.inspect import Inspection as Inspection
    from onnxpost.workflows.inspect import inspect as inspect
    from onnxpost.workflows.run import ImageReport as ImageReport
    from onnxpost.workflows.run import run as run
    from onnxpost.workflows.splice import splice as splice
    from onnxpost.workflows.split import Halves as Halves
    from onnxpost.workflows.split import split as split
    from onnxpost.workflows.tune import Tuning as Tuning
    from onnxpost.workflows.tune import tune as tune
    from onnxpost.workflows.verify import verify as verify

# Loaded on first use, so that `onnxpost --help` waits for neither NumPy nor ONNX.
_PACKAGES = ("graphs", "reference", "testing")
_EXPORTS = {
    "check.evaluation.metrics": ["Metrics"],
    "check.graphdiff.detections": ["DetectionDifference"],
    "check.graphdiff.report": ["Difference"],
    "inference.detector": ["Detector"],
    "inference.result": ["Result"],
    "spec.head": ["Head"],
    "spec.options": ["Options"],
    "spec.recipe": ["Recipe"],
    "check.verification.report": ["Verification"],
    "workflows.attach": ["attach"],
    "workflows.chain": ["chain"],
    "workflows.demo": ["demo"],
    "workflows.diff": ["diff"],
    "workflows.diff_runs": ["diff_runs"],
    "workflows.dump": ["dump"],
    "workflows.evaluate": ["Evaluation", "evaluate"],
    "workflows.inspect": ["Inspection", "inspect"],
    "workflows.run": ["ImageReport", "run"],
    "workflows.splice": ["splice"],
    "workflows.split": ["Halves", "split"],
    "workflows.tune": ["Tuning", "tune"],
    "workflows.verify": ["verify"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = ["OnnxpostError", "VerificationError"]
__all__ += [*_PACKAGES, *_HOMES]

if not TYPE_CHECKING:  # a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return importlib.import_module(f"onnxpost.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"onnxpost.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'onnxpost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
