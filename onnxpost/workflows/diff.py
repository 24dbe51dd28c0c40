"""What differs between two graphs."""

from collections.abc import Sequence

from onnxpost.check.graphdiff.canonical import canonical_models
from onnxpost.check.graphdiff.compare import compare
from onnxpost.check.graphdiff.literals import Tolerance
from onnxpost.check.graphdiff.report import Difference
from onnxpost.model.load import ModelSource, load_model


def diff(
    a: ModelSource,
    b: ModelSource,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore: Sequence[str] = (),
) -> Difference:
    """The changes that lead from `a` to `b`, whatever their inner names and node order.

    Floats within `atol + rtol * |a|` count as equal. `ignore` holds patterns of fields to leave
    out, such as "metadata.date" or "producer_*". The result is true if the models differ.

    >>> found = onnxpost.diff("yolov8n.onnx", "detector.onnx")
    >>> found.equal, found.detector_unchanged
    (False, True)
    """
    old, new = canonical_models(load_model(a), load_model(b), ignore=ignore)
    return compare(old, new, Tolerance(atol, rtol))
