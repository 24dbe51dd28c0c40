"""A model as canonical text."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from onnxpost.check.graphdiff.canonical import CanonicalModel
from onnxpost.check.graphdiff.text import lines_of
from onnxpost.model.load import ModelSource, load_model, parse_model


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
