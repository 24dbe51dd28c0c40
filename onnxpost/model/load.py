"""Loading a model, and saying what a file is when it is none."""

from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.structure import stored_tensors
from onnxpost.utils.files import PathLike, reading

ModelSource: TypeAlias = onnx.ModelProto | PathLike

_EXPORT = "Export the detector to ONNX first"
_LOOKALIKES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`",
    b"PK\x03\x04": f"is a zip archive, such as a PyTorch checkpoint. {_EXPORT}",
    b"\x80": f"is a pickle, such as a PyTorch checkpoint. {_EXPORT}",
    b"<": "is a web page, not the model. Download the raw file",
}


def load_model(source: ModelSource) -> onnx.ModelProto:
    """A model with its external weights read in. A ModelProto is returned as it is."""
    if isinstance(source, onnx.ModelProto):
        if any(map(external_data_helper.uses_external_data, stored_tensors(source))):
            raise OnnxpostError("the model's external data is not loaded: pass its path instead")
        return source
    path = Path(source)
    model = parse_model(path)
    try:
        # ONNX itself refuses a location outside this folder.
        external_data_helper.load_external_data_for_model(model, str(path.absolute().parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise OnnxpostError(
            f"cannot read the external data of {path}: {error}\n"
            "Keep the whole data file, as a plain file, in the model's folder"
        ) from None
    return model


def files_of(source: ModelSource) -> list[Path]:
    """The files that hold a model: its own, and those of its external data."""
    if isinstance(source, onnx.ModelProto):
        return []
    path = Path(source)
    locations = {
        entry.value
        for tensor in stored_tensors(parse_model(path))
        for entry in tensor.external_data
        if entry.key == "location"
    }
    return [path, *(path.parent / location for location in locations)]


def parse_model(path: Path) -> onnx.ModelProto:
    """A model without its external data."""
    with reading(path):
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise OnnxpostError(f"{path} is over 2 GB, which no ONNX file is. Use external data")
        contents = path.read_bytes()
    if not contents:
        raise OnnxpostError(f"{path} is empty. Export or download it again")
    for start, explanation in _LOOKALIKES.items():
        if contents.startswith(start):
            raise OnnxpostError(f"{path} {explanation}")
    try:
        model = onnx.load_model_from_string(contents)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise OnnxpostError(
            f"{path} is truncated, damaged, not an ONNX model, or has graphs nested over 30 deep. "
            "Export or download it again"
        )
    return model
