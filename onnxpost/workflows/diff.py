"""What differs between two graphs."""

from collections.abc import Sequence

from onnxpost.graphdiff.compare import compare
from onnxpost.graphdiff.literals import Tolerance
from onnxpost.graphdiff.outline import outlines_of
from onnxpost.graphdiff.report import Difference
from onnxpost.model.load import ModelSource, load_model


def diff(
    a: ModelSource,
    b: ModelSource,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore: Sequence[str] = (),
) -> Difference:
    """The changes that lead from `a` to `b`, blind to inner names and to the order of nodes.

    Floats within `atol + rtol * |a|` count as equal. `ignore` holds patterns of fields to leave
    out, such as "metadata.date" or "producer_*". The result is true if the models differ.
    """
    tolerance = Tolerance(atol, rtol)
    old, new = outlines_of(load_model(a), load_model(b), ignore=ignore)
    return compare(old, new, tolerance)
