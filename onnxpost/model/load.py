"""Loading a model, and saying what a file is when it is none."""

from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from onnxpost.errors import OnnxpostError
from onnxpost.model.structure import all_nodes, in_order, metadata_of, stored_tensors
from onnxpost.spec.recipe import RECIPE_KEY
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
    """A model with its external weights read in, and its nodes in topological order."""
    model = source if isinstance(source, onnx.ModelProto) else parse_model(Path(source))
    for tensor in filter(external_data_helper.uses_external_data, stored_tensors(model)):
        if isinstance(source, onnx.ModelProto):
            raise OnnxpostError("the model's external data is not loaded: pass its path instead")
        try:
            _read_external(tensor, Path(source))
        except (OSError, ValueError, RuntimeError) as error:
            raise OnnxpostError(
                f"cannot read the external data of {source}: {error}\n"
                "Keep the whole data file in the model's folder"
            ) from None
    if RECIPE_KEY in metadata_of(model) and (change := _changed_precision(model)):
        raise OnnxpostError(
            f"this model was {change} after onnxpost attached its post-processing, which breaks "
            "that post-processing. Convert the original detector first, and attach last"
        )
    return in_order(model)


def files_of(source: ModelSource) -> list[Path]:
    """The files that hold a model: its own, and those of its external data."""
    if isinstance(source, onnx.ModelProto):
        return []
    path = Path(source)
    entries = (entry for each in stored_tensors(parse_model(path)) for entry in each.external_data)
    return [path, *{path.parent / entry.value for entry in entries if entry.key == "location"}]


def parse_model(path: Path) -> onnx.ModelProto:
    """A model without its external data."""
    with reading(path):
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise OnnxpostError(f"{path} is over 2 GB, which no ONNX file is. Use external data")
        contents = path.read_bytes()
    if not contents:
        raise OnnxpostError(f"{path} is empty. Export or download it again")
    if contents[4:8] == b"ORTM":
        raise OnnxpostError(
            f"{path} is in onnxruntime's .ort format, which cannot be read back. Give the .onnx "
            "file that it was made from, and convert to .ort last"
        )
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


def _read_external(tensor: onnx.TensorProto, model_path: Path) -> None:
    """Read a tensor's data from where onnxruntime would; ONNX's own loader follows no link.

    That is inside the model's folder or, if the model is a link as in Hugging Face's cache, inside
    the folder of its target.
    """
    stored = external_data_helper.ExternalDataInfo(tensor)
    location, folder = Path(stored.location), model_path.absolute().parent
    target = (folder / location).resolve()
    inside = any(map(target.is_relative_to, (folder.resolve(), model_path.resolve().parent)))
    if location.is_absolute() or ".." in location.parts or not inside:
        raise ValueError(f"{stored.location!r} leads out of the model's folder")
    start, end = stored.offset or 0, target.stat().st_size
    length = end - start if stored.length is None else stored.length
    if not (target.is_file() and 0 <= start <= start + length <= end):
        raise ValueError(f"{stored.location!r} does not hold all of the weights")
    with target.open("rb") as stream:
        stream.seek(start)
        tensor.raw_data = stream.read(length)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _changed_precision(model: onnx.ModelProto) -> str | None:
    """What a converter did to our constants, some of which we always write in float32."""
    nodes = list(all_nodes(model))
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    types |= {n.output[0]: n.attribute[0].t.data_type for n in nodes if n.op_type == "Constant"}
    ours = {name: each for name, each in types.items() if name.startswith("onnxpost/")}
    if any(node.op_type == "QuantizeLinear" and node.input[0] in ours for node in nodes):
        return "quantised"
    floats = {*ours.values()} & {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}
    return "converted to float16" if floats == {onnx.TensorProto.FLOAT16} else None
