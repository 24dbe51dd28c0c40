"""What differs between two graphs, and a graph as canonical text."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from onnxpost.check.graphdiff.canonical import CanonicalModel
from onnxpost.check.graphdiff.compare import compare
from onnxpost.check.graphdiff.literals import Tolerance, type_text
from onnxpost.check.graphdiff.report import Change, Difference
from onnxpost.check.graphdiff.text import lines_of
from onnxpost.model.load import ModelSource, load_model, parse_model
from onnxpost.model.structure import all_graphs


def diff(
    a: ModelSource, b: ModelSource, *, atol: float = 0, rtol: float = 0, ignore: Sequence[str] = ()
) -> Difference:
    """The changes that lead from `a` to `b`, whatever their inner names and node order.

    Floats within `atol + rtol * |a|` count as equal. `ignore` holds patterns of fields to leave
    out, such as "metadata.date" or "producer_*", and "weights" for the values of trained weights.
    The result is true if the models differ.

    >>> found = onnxpost.diff("yolov8n.onnx", "detector.onnx")
    >>> found.equal, found.detector_unchanged
    (False, True)
    """
    within, models = Tolerance(atol, rtol), (load_model(a), load_model(b))
    found = compare(CanonicalModel(*models, ignore), CanonicalModel(*models[::-1], ignore), within)
    # The declared types of inner tensors mean nothing, unless one is so wrong that loading fails.
    types = [_declared_types(model) for model in models] if found.equal else [set(), set()]
    for own, states in ((0, ("refused", "loads")), (1, ("loads", "refused"))):
        refusal = refusal_of(models[own]) if types[own] - types[1 - own] else ""
        if refusal and not refusal_of(models[1 - own]):
            return replace(found, changes=[Change("changed", "in onnxruntime", *states, refusal)])
    return found


def dump(
    model: ModelSource,
    *,
    post_processing: bool = False,
    names: bool = False,
    skip_external: bool = False,
    ignore: Sequence[str] = (),
) -> str:
    """Text that is the same for models that `diff` finds equal, with large weights as hashes.

    `post_processing` leaves the detector out. `names` adds what the model calls each node, as a
    comment. `skip_external` reads no data file, and so gives no hash for the weights in one.
    `ignore` is as in `diff`.

    >>> onnxpost.dump("detector.onnx", post_processing=True).splitlines()[0]
    'onnxpost graph, format 2'
    """
    if not skip_external:
        model = load_model(model)
    elif not isinstance(model, onnx.ModelProto):
        model = parse_model(Path(model))
    canonical = CanonicalModel(model, ignore=ignore)
    if post_processing:
        canonical.keep_post_processing()
    return "".join(f"{line}\n" for line in lines_of(canonical, names))


def refusal_of(model: onnx.ModelProto) -> str:
    """Why onnxruntime does not load a model. Empty if it does."""
    from onnxpost.model.runtime import RuntimeRefusal, Session  # most diffs need no runtime

    try:
        Session(model, threads=1)
    except RuntimeRefusal as error:
        return str(error).splitlines()[0]
    return ""


def _declared_types(model: onnx.ModelProto) -> set[tuple[str, str]]:
    values = (value for graph in all_graphs(model.graph) for value in graph.value_info)
    return {(value.name, type_text(value.type, axis_names=False)) for value in values}
