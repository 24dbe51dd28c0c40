"""A model as canonical text."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from onnxpost.check.graphdiff.canonical import (
    FORMAT_VERSION,
    canonical_models,
    only_post_processing,
)
from onnxpost.check.graphdiff.text import Line, lines_of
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
    lines = dump_lines(model, post_processing, ignore, skip_external)
    return "".join(f"{line.annotated() if names else line.text}\n" for line in lines)


def dump_lines(
    model: ModelSource,
    post_processing: bool,
    ignore: Sequence[str],
    skip_external: bool = False,
    version: int = FORMAT_VERSION,
) -> list[Line]:
    if not skip_external:
        model = load_model(model)
    elif not isinstance(model, onnx.ModelProto):
        model = parse_model(Path(model))
    (canonical,) = canonical_models(model, ignore=ignore, version=version)
    return lines_of(only_post_processing(canonical) if post_processing else canonical)
