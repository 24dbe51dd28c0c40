"""Saving a model atomically: as one file, or beside its weights where it exceeds 2 GB."""

import hashlib
import math
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import external_data_helper, helper

from onnxpost.model.structure import copy_of, stored_tensors
from onnxpost.utils.files import PathLike, replacing

# Protobuf stops at 2 GB; the rest is room for the nodes.
MOST_INLINE_BYTES = 2_000_000_000
_LEAST_EXTERNAL_BYTES = 1024
_PAGE = 4096


def fits_one_file(model: onnx.ModelProto) -> bool:
    return sum(map(_size, stored_tensors(model))) < MOST_INLINE_BYTES


def save_model(model: onnx.ModelProto, path: PathLike) -> None:
    if not fits_one_file(model):
        # The weights get a name of their own, so that an older model at `path` keeps its file.
        digest, target = hashlib.sha256(), Path(path).resolve()
        for tensor in stored_tensors(model):
            digest.update(tensor.raw_data)
        name = f"{target.name}.{digest.hexdigest()[:8]}.data"
        with replacing(target.with_name(name)) as stream:
            model = write_weights(model, stream, name)
    with replacing(path) as stream:
        stream.write(model.SerializeToString(deterministic=True))


def write_weights(model: onnx.ModelProto, stream: BinaryIO, location: str) -> onnx.ModelProto:
    """A copy of the model that finds its large tensors in `stream`, a file called `location`."""
    model = copy_of(model)
    for tensor in stored_tensors(model):
        if _size(tensor) >= _LEAST_EXTERNAL_BYTES:
            offset = stream.seek(-stream.tell() % _PAGE, 1)
            length = stream.write(tensor.raw_data)
            external_data_helper.set_external_data(tensor, location, offset, length)
            tensor.ClearField("raw_data")
    return copy_of(model)  # protobuf frees cleared fields only with their whole message


def _size(tensor: onnx.TensorProto) -> int:
    """At least the bytes of its raw data, which Python could not measure without copying them."""
    if not tensor.HasField("raw_data"):
        return 0
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
