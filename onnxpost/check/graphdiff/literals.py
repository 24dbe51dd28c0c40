"""Constants, attributes and types, each with one spelling however it is stored.

Snapshots hold these spellings, so none may depend on how NumPy or onnx print things.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from onnxpost.errors import OnnxpostError

_MOST_SPELLED_VALUES = 8
_HASH_DIGITS = 16
_SPELLED_TYPES = re.compile(r"bool|string|u?int(8|16|32|64)|float(16|32|64)")
_PLAIN = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
_TYPE_NAMES = {number: name.lower() for name, number in TensorProto.DataType.items()} | {
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
}
_CONSTANT_TYPES = {
    "value_float": TensorProto.FLOAT,
    "value_int": TensorProto.INT64,
    "value_string": TensorProto.STRING,
}


@dataclass(frozen=True, slots=True)
class Literal:
    """Equal literals have equal `text`. Those of one `form` differ only in their values."""

    text: str
    form: str = field(default="", compare=False)
    values: Callable[[], NDArray[Any]] | None = field(default=None, compare=False)
    hashed: bool = field(default=False, compare=False)  # too large to spell out
    shape: tuple[int, ...] | None = field(default=None, compare=False)  # of a tensor
    trained: bool = field(default=False, compare=False)  # where it is read as a weight
    fault: str = field(default="", compare=False)  # of a weight, such as "all zeros"


GRAPH = Literal("graph")  # a body, whose nodes are compared one by one


@dataclass(frozen=True)
class Tolerance:
    """Floats are equal if |after - before| <= atol + rtol * |before|. Integers never bend."""

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        check_tolerances(atol=self.atol, rtol=self.rtol)

    def accepts(self, before: Literal, after: Literal) -> bool:
        bends = (self.atol or self.rtol) and before.form == after.form and "float" in before.form
        return before.text == after.text or bool(bends and self.are_close(before, after))

    def are_close(self, before: Literal, after: Literal) -> bool:
        """Whether both have numbers, of one shape and any type, that are within this tolerance."""
        if not (before.values and after.values) or "string" in before.form + after.form:
            return False
        with np.errstate(all="ignore"):
            kind = complex if "complex" in before.form + after.form else float
            old, new = before.values().astype(kind), after.values().astype(kind)
            return np.allclose(new, old, self.rtol, self.atol, equal_nan=True)


def check_tolerances(**tolerances: float) -> None:
    for name, value in tolerances.items():
        if not 0 <= value < math.inf:
            raise OnnxpostError(f"{name} is {value}: give a finite tolerance of 0 or more")


def damaged(cause: str) -> OnnxpostError:
    return OnnxpostError(f"{cause}. Export the model again")


def digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:_HASH_DIGITS]


def quote(text: str | bytes) -> str:
    """In ASCII, on one line."""
    return json.dumps(text if isinstance(text, str) else text.decode(errors="surrogateescape"))


def word(text: str | bytes) -> str:
    """A name, in quotes unless it is plain. Protobuf gives bytes for one that is not UTF-8."""
    return text if isinstance(text, str) and _PLAIN.fullmatch(text) else quote(text)


def values_of(tensor: TensorProto) -> NDArray[Any]:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(f"the tensor {tensor.name!r} is damaged ({error})") from None


def _tensor_literal(tensor: TensorProto) -> Literal:
    dtype, shape = _type_name(tensor.data_type), tuple(tensor.dims)
    form = dtype + (listed(shape) if shape else "")
    if tensor.data_location == TensorProto.EXTERNAL:
        return Literal(f"{form} external", form, shape=shape)
    values = partial(values_of, tensor)
    if math.prod(shape) <= _MOST_SPELLED_VALUES and _SPELLED_TYPES.fullmatch(dtype):
        items = map(quote, tensor.string_data) if dtype == "string" else map(_number, values().flat)
        text = f"{form} {listed(items) if shape else ''.join(items)}"
        return Literal(text, form, values, shape=shape)
    if dtype == "string":
        contents = listed(map(quote, tensor.string_data)).encode()
    else:
        contents = tensor.raw_data or numpy_helper.from_array(values()).raw_data
    return Literal(f"{form} #{digest(contents)}", form, values, hashed=True, shape=shape)


def literal_of(value: Any, as_tensor: bool = False) -> Literal:
    """Of a tensor, an attribute or its value. `as_tensor` gives what a Constant node would."""
    match value:
        case TensorProto():
            return _tensor_literal(value)
        case AttributeProto() if value.ref_attr_name:
            return Literal(f"@{word(value.ref_attr_name)}")
        case AttributeProto(type=AttributeProto.UNDEFINED):
            raise damaged(f"the attribute {value.name!r} has no type")
        case AttributeProto():
            held = helper.get_attribute_value(value)
            if element := as_tensor and _CONSTANT_TYPES.get(value.name.removesuffix("s")):
                dims, values = ([len(held)], held) if isinstance(held, list) else ([], [held])
                held = helper.make_tensor("", element, dims, values)
            return literal_of(held)
        case float() | [float(), *_]:
            array = np.array(value, np.float32)
            text = listed(map(_number, array)) if array.ndim else _number(array[()])
            return Literal(text, f"floats{array.shape}", lambda: array)
        case list():
            return Literal(listed(literal_of(item).text for item in value))
        case onnx.SparseTensorProto():
            stored, indices = literal_of(value.values), literal_of(value.indices)
            where = f"sparse{listed(value.dims)} at {indices.text} of "
            return replace(stored, text=where + stored.text, form=where + stored.form)
        case onnx.TypeProto():
            return Literal(type_text(value))
        case onnx.GraphProto():
            return GRAPH
    return Literal(quote(value) if isinstance(value, bytes) else str(value))


def type_text(declared: onnx.TypeProto, axis_names: bool = True) -> str:
    """Such as float32[batch,84,?]; with no brackets where the rank is unknown."""
    if (kind := declared.WhichOneof("value")) is None:
        return "?"
    inner, name = getattr(declared, kind), kind.removesuffix("_type")
    if name in ("sequence", "optional"):
        return f"{name}({type_text(inner.elem_type, axis_names)})"
    if name == "map":
        return f"map({_type_name(inner.key_type)},{type_text(inner.value_type, axis_names)})"
    if name == "opaque":
        return f"opaque({word(inner.domain)},{word(inner.name)})"
    dims = (getattr(dim, dim.WhichOneof("value") or "dim_param") for dim in inner.shape.dim)
    lengths = (n if isinstance(n, int) else word(n) if n and axis_names else "?" for n in dims)
    text = _type_name(inner.elem_type) + (listed(lengths) if inner.HasField("shape") else "")
    return text if name == "tensor" else f"sparse({text})"


def _number(value: Any) -> str:
    """A NumPy scalar, in the fewest digits that give it back."""
    if not isinstance(value, np.floating):
        return str(value.item()).lower()
    return repr(float(np.format_float_scientific(value, unique=True)))


def _type_name(element: int) -> str:
    if element not in _TYPE_NAMES:
        raise OnnxpostError(f"onnx {onnx.__version__} knows no data type {element}: upgrade onnx")
    return _TYPE_NAMES[element]


def listed(items: Iterable[object]) -> str:
    return f"[{','.join(map(str, items))}]"
