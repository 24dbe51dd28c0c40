"""A tensor in a graph under construction, with NumPy's operators and indexing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import helper

if TYPE_CHECKING:
    from onnxpost.graphs.core.builder import Graph

Shape: TypeAlias = tuple[int | None, ...]
Operand: TypeAlias = "Value | float | Sequence[float] | NDArray[Any]"
# A length: an int where it is known while building, else an int64 tensor of shape [1].
Size: TypeAlias = "Value | int"
Index: TypeAlias = "Value | int | slice | list[int] | EllipsisType | None"

Operator: TypeAlias = "Callable[[Value, Operand], Value]"
S = TypeVar("S", bound=Size)

_END = np.iinfo(np.int64).max
_CONVERT = "x.astype(np.float32) or x.astype(np.int64) first"


def _operator(
    op_type: str, neutral: int | None = None, kinds: str = "iuf", advice: str = _CONVERT
) -> Operator:
    """An operator for these `kinds` of types. With its `neutral` number, it emits no node."""

    def apply(x: Value, other: Operand) -> Value:
        operand = of_kind(x, kinds, advice).like(other)
        is_neutral = isinstance(other, int | float) and other == neutral
        return x if is_neutral else x.graph.op(op_type, x, operand)

    return apply


def _reflected(apply: Operator) -> Operator:
    return lambda x, other: apply(x.like(other), x)


def _or_equal(op_type: str) -> Operator:
    """Before opset 16, onnxruntime loses the shape of the single operator."""
    strict, single = _operator(op_type), _operator(f"{op_type}OrEqual")
    return lambda x, y: single(x, y) if x.graph.opset >= 16 else strict(x, y) | x.equals(y)


@dataclass(eq=False)
class Edge:
    """A tensor as the graph records it. Values are views of it, and only its naming can change."""

    label: str
    scope: str = ""
    body: object = None  # the graph or subgraph that holds it; None for a constant
    name: str | None = None  # set where the outside world knows the tensor by name
    tag: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor of known type and rank. `shape` has None where a length is found at run time.

    Each operator and method gives what NumPy gives, or raises a TypeError that says what to write.
    Types are never promoted: convert with `astype` first. A Value never changes.

    >>> x = Graph().input("x", ["n", 4], "int64")
    >>> x[:, :2].astype("float32") * 1.5
    Value(mul: float32[None, 2])
    """

    graph: Graph
    dtype: np.dtype[Any]
    shape: Shape
    edge: Edge
    known: NDArray[Any] | None = None  # the contents of a constant

    __array_ufunc__ = None  # makes `array * value` come here

    def __repr__(self) -> str:
        return f"Value({self.edge.name or self.edge.label}: {self.dtype}{list(self.shape)})"

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth while the graph is built; use Graph.branch or where")

    def __iter__(self) -> Any:
        raise TypeError("a Value cannot be iterated; use ops.split")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("== and != do not compare Values: write x.equals(y) or ~x.equals(y)")

    __hash__ = object.__hash__

    @property
    def rank(self) -> int:
        return len(self.shape)

    def named(self, label: str) -> Value:
        """Name the tensor and its node for whoever reads the graph."""
        self.edge.label = label
        return self

    def tagged(self, tag: str) -> Value:
        """Name the tensor, and list it under that tag in `Graph.tags` once it is written."""
        self.edge.tag = tag
        return self.named(tag)

    def shaped(self, *shape: int | None) -> Value:
        """The same tensor, with lengths that ONNX cannot infer. This emits nothing."""
        pairs = zip(self.shape, shape, strict=False)
        if len(shape) != self.rank or any(None not in (a, b) and a != b for a, b in pairs):
            raise TypeError(f"{self} cannot have the shape {list(shape)}: use reshape")
        return replace(self, shape=shape)

    def axis(self, axis: int) -> int:
        """An axis, counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise TypeError(f"{self} has no axis {axis}")
        return axis % self.rank

    def size(self, axis: int = 0) -> Size:
        """The length of an axis."""
        if (length := self.shape[self.axis(axis)]) is not None:
            return length
        lengths = self.graph.op("Shape", self)
        return lengths if self.rank == 1 else lengths[[self.axis(axis)]]

    def astype(self, dtype: DTypeLike) -> Value:
        if np.dtype(dtype) == self.dtype:
            return self
        return self.graph.op("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *sizes: Size | Sequence[Size]) -> Value:
        """As in NumPy, but as in ONNX a length of 0 keeps that axis, even if it is computed."""
        lengths = _unpacked(sizes)
        shape = [length if isinstance(length, int) else None for length in lengths]
        shape = [self.shape[self.axis(at)] if n == 0 else n for at, n in enumerate(shape)]
        given = [n for n in shape if n != -1]
        fits = len(shape) - len(given) < 2 and all(n is None or n >= 0 for n in given)
        if fits and None not in (*self.shape, *shape):
            whole, part = (math.prod(n or 0 for n in each) for each in (self.shape, given))
            fits = whole == part if given == shape else part > 0 and whole % part == 0
            shape = [whole // max(part, 1) if n == -1 else n for n in shape]
        if not fits:
            raise TypeError(f"{self} cannot be reshaped to {list(lengths)}")
        if tuple(shape) == self.shape and None not in shape:
            return self
        inferred = all(isinstance(length, int) for length in lengths)
        stated = None if inferred else tuple(None if n == -1 else n for n in shape)
        return self.graph.op("Reshape", self, self.graph.pack(lengths), shape=stated)

    def transpose(self, *axes: int | Sequence[int]) -> Value:
        """With its axes in this order, or else reversed."""
        order = [*map(self.axis, _unpacked(axes) if axes else range(self.rank)[::-1])]
        if sorted(order) != [*range(self.rank)]:
            raise TypeError(f"{order} does not name each axis of {self} once")
        return self if order == sorted(order) else self.graph.op("Transpose", self, perm=order)

    def squeeze(self, *axes: int | Sequence[int]) -> Value:
        """Without these axes, or else without all axes of length 1."""
        if not axes and None in self.shape:
            raise TypeError(f"the axes of {self} that have length 1 are not known: name them")
        ones = [at for at, length in enumerate(self.shape) if length == 1]
        dropped = sorted(map(self.axis, _unpacked(axes) if axes else ones))
        if len({*dropped}) < len(dropped) or any(self.shape[at] not in (1, None) for at in dropped):
            raise TypeError(f"{self} cannot lose the axes {dropped}: each must have length 1")
        return self.graph.op_on_axes("Squeeze", self, dropped) if dropped else self

    def take(self, indices: Operand, axis: int = 0) -> Value:
        """The entries at `indices` along an axis."""
        if _kind(indices) not in "iu":
            raise TypeError("indices must be integers: for a mask, write x[ops.nonzero(mask)]")
        indices, length = self.graph.constant(indices, np.int64), self.shape[self.axis(axis)]
        known = np.zeros(0) if indices.known is None else indices.known
        if length is not None and ((known < -length) | (known >= length)).any():
            raise IndexError(f"{known} is out of range for axis {axis} of {self}")
        return self.graph.op("Gather", self, indices, axis=self.axis(axis))

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Value:
        """Slices, None, an ellipsis and integers, and one list or Value of indices."""
        keys = list(key) if isinstance(key, tuple) else [key]
        _refuse_paired_indices(keys)
        for at in [at for at, index in enumerate(keys) if index is Ellipsis][:1]:
            consumed = sum(index is not None for index in keys) - 1
            keys[at : at + 1] = [slice(None)] * (self.rank - consumed)
        result, axis, new_axes = self, 0, list[int]()
        for index in keys:
            if index is None:
                new_axes.append(axis + len(new_axes))
            elif isinstance(index, slice):
                result, axis = result._slice(index, axis), axis + 1
            elif index is not Ellipsis:
                taken = result.take(index, axis)
                result, axis = taken, axis + 1 + taken.rank - result.rank
        return self.graph.op_on_axes("Unsqueeze", result, new_axes) if new_axes else result

    def _slice(self, span: slice, axis: int) -> Value:
        if span.step is not None and span.step <= 0:
            raise TypeError("slices step forwards only: index with a list of positions")
        start = 0 if span.start is None else span.start
        stop = _END if span.stop is None else span.stop
        if span.start is None and span.stop is None and span.step is None:
            return self
        length, whole = None, self.shape[self.axis(axis)]
        if whole is not None and isinstance(start, int) and isinstance(stop, int):
            length = len(range(whole)[span])
            if length == whole:
                return self
        bounds = [self.graph.pack([bound]) for bound in (start, stop, axis, span.step or 1)]
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.graph.op("Slice", self, *bounds, shape=shape)

    def like(self, other: Operand) -> Value:
        """`other` as a Value of this tensor's type, which must be able to hold it."""
        if isinstance(other, Value):
            fits = other.dtype == self.dtype
        else:
            fits = self.dtype.kind == "f" or (
                _kind(other) in "biu"
                and np.array_equal(np.asarray(other).astype(self.dtype), other)
            )
        if not fits:
            raise TypeError(
                f"{self} cannot be combined with {other}, since types are not promoted: convert "
                "one side first, as in x.astype(np.float32)"
            )
        return self.graph.constant(other, self.dtype)

    def equals(self, other: Operand) -> Value:
        return self.graph.op("Equal", self, self.like(other))

    def __floordiv__(self, other: Operand) -> Value:
        return quotient(self - of_kind(self, "iu", "ops.floor(x / y)") % other, other)

    def __mod__(self, other: Operand) -> Value:
        # The first sum stops onnxruntime from fusing (1 / b) * b, and the second gives b's sign.
        shifted = of_kind(self, "iu", "x - y * ops.floor(x / y)") + other
        return remainder(remainder(shifted, other) + other, other)

    def __neg__(self) -> Value:
        return self.graph.op("Neg", of_kind(self, "if", "~x for bool, or x.astype(np.int64) first"))

    def __abs__(self) -> Value:
        return self.graph.op("Abs", self) if self.dtype.kind in "if" else self

    def __invert__(self) -> Value:
        return self.graph.op("Not", of_kind(self, "b", "a comparison first, as in ~(x > 0)"))

    __add__ = __radd__ = _operator("Add", 0)
    __sub__ = _operator("Sub", 0)
    __mul__ = __rmul__ = _operator("Mul", 1)
    __truediv__ = _operator("Div", 1, "f", "x // y, or x.astype(np.float32) / y")
    __pow__ = _operator("Pow", 1, "f", "x.astype(np.float32) first")
    __matmul__ = _operator("MatMul")
    __rsub__ = _reflected(__sub__)
    __rtruediv__ = _reflected(__truediv__)
    __rfloordiv__ = _reflected(__floordiv__)
    __rmod__ = _reflected(__mod__)
    __rpow__ = _reflected(__pow__)
    __rmatmul__ = _reflected(__matmul__)
    __gt__ = _operator("Greater")
    __lt__ = _operator("Less")
    __ge__ = _or_equal("Greater")
    __le__ = _or_equal("Less")
    __and__ = __rand__ = _operator("And", True, "b", "a comparison first, as in (x > 0) & y")
    __or__ = __ror__ = _operator("Or", None, "b", "a comparison first, as in (x > 0) | y")


def of_kind(x: Value, kinds: str, advice: str = "x.astype(np.float32) first") -> Value:
    """`x`, which must be a Value whose type is of one of these NumPy kinds."""
    if not isinstance(x, Value) or x.dtype.kind not in kinds:
        raise TypeError(f"this operation does not take {x!r:.60}: write {advice}")
    return x


def quotient(a: S, b: Operand) -> S:
    """`a // b` for integers that are not negative, such as indices, in one node."""
    x: Any = b.like(a) if isinstance(b, Value) else a
    return cast(S, _operator("Div", 1)(x, b) if isinstance(x, Value) else x // b)


def remainder(a: S, b: Operand) -> S:
    """`a % b` for integers that are not negative. Qualcomm's NPU computes Mod in float16."""
    return cast(S, a - cast(Any, quotient(a, b)) * b)


def _unpacked(arguments: Sequence[Any]) -> Sequence[Any]:
    """Integers and Values, given one by one or as one sequence."""
    if len(arguments) == 1 and isinstance(arguments[0], Sequence | np.ndarray):
        arguments = [*arguments[0]]
    return [each if isinstance(each, Value) else operator.index(each) for each in arguments]


def _kind(operand: Operand) -> str:
    return (operand if isinstance(operand, Value) else np.asarray(operand)).dtype.kind


def _refuse_paired_indices(keys: Sequence[Index]) -> None:
    """NumPy pairs up index arrays, and moves their axis first if a slice stands between them."""
    ranks = {
        at: key.rank if isinstance(key, Value) else np.ndim(key)
        for at, key in enumerate(keys)
        if not isinstance(key, slice | EllipsisType | None)
    }
    arrays = sum(rank > 0 for rank in ranks.values())
    if arrays > 1 or (arrays and max(ranks) - min(ranks) >= len(ranks)):
        raise TypeError("index one axis at a time with arrays, as in x[rows][:, columns]")
