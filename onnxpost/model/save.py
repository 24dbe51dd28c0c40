"""Saving a model atomically: as one file, or beside its weights where it exceeds 2 GB."""

import hashlib
from pathlib import Path

import onnx
from onnx import external_data_helper

from onnxpost.files import PathLike, replacing
from onnxpost.model.structure import copy_of, stored_tensors

# Protobuf stops at 2 GB; the rest is room for the nodes.
MOST_INLINE_BYTES = 2_000_000_000
_LEAST_EXTERNAL_BYTES = 1024
_PAGE = 4096


def fits_one_file(model: onnx.ModelProto) -> bool:
    return sum(len(tensor.raw_data) for tensor in stored_tensors(model)) < MOST_INLINE_BYTES


def save_model(model: onnx.ModelProto, path: PathLike) -> None:
    if not fits_one_file(model):
        model = _without_weights(model, Path(path).resolve())
    with replacing(path) as stream:
        stream.write(model.SerializeToString(deterministic=True))


def _without_weights(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Write the weights under a name of their own, so an older model at `path` keeps its file."""
    model = copy_of(model)
    large = [t for t in stored_tensors(model) if len(t.raw_data) >= _LEAST_EXTERNAL_BYTES]
    digest = hashlib.sha256()
    for tensor in large:
        digest.update(tensor.raw_data)
    data_path = path.with_name(f"{path.name}.{digest.hexdigest()[:8]}.data")
    with replacing(data_path) as stream:
        for tensor in large:
            offset = stream.seek(-stream.tell() % _PAGE, 1)
            length = stream.write(tensor.raw_data)
            external_data_helper.set_external_data(tensor, data_path.name, offset, length)
            tensor.ClearField("raw_data")
    return model
