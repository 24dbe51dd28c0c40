"""One rule for each operator that can be computed for single cells.

A rule takes a node whose inputs have index maps, and returns that of its output. If it cannot, it
raises CannotRewrite, and the node stays as it is.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.model.operators import ALIASING, MOVING, QUANTISED_OPERANDS, RESULT_SCALE_AT
from onnxpost.model.structure import STANDARD_DOMAINS, attributes_of
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import CannotRewrite, Concatenated, length, varies
from onnxpost.rewrite.fusing import expressions
from onnxpost.rewrite.fusing.expressions import Columns, Convolution, Quantisation, Quantiser
from onnxpost.rewrite.fusing.index_map import IndexMap
from onnxpost.rewrite.fusing.tensor_info import EIGHT_BITS, Lengths, TensorInfo


class NodeView(NamedTuple):
    """A node with all that a rule needs to know about its inputs and outputs."""

    node: onnx.NodeProto
    graph: GraphView
    opset: int
    info: TensorInfo
    index_maps: Mapping[str, IndexMap]

    @property
    def name(self) -> str:
        return self.node.output[0]

    @property
    def attributes(self) -> dict[str, Any]:
        return attributes_of(self.node)

    @property
    def source(self) -> IndexMap:
        """The first input."""
        return self.followed(self.node.input[:1])[0]

    def followed(self, names: Sequence[str]) -> list[IndexMap]:
        """The index maps of those of these inputs that have one. At least one must."""
        if not (found := [self.index_maps[name] for name in names if name in self.index_maps]):
            raise CannotRewrite("it reads no float32 feature map")
        return found

    def shape(self, output: int = 0) -> Lengths:
        return self.info.shapes[self.node.output[output]]

    def has(self, index: int) -> bool:
        return any(self.node.input[index : index + 1])

    def weights(self, index: int) -> NDArray[Any]:
        if (values := self.info.constant(self.node.input[index])) is None:
            raise CannotRewrite("its weights are not constant")
        return values

    def quantiser(self, index: int) -> Quantiser:
        """The scale at input `index`, and the zero point after it."""
        scale, zero = self.weights(index), self.weights(index + 1) if self.has(index + 1) else None
        if zero is None or zero.dtype not in EIGHT_BITS or scale.size > 1:
            raise CannotRewrite("its activations do not have one scale and an 8-bit zero point")
        unsigned = zero.item() + 128 * (zero.dtype == np.int8)
        return Quantiser(np.array(scale.item(), np.float32), np.array(unsigned, np.uint8))

    def setting(self, index: int, default: Any = None) -> Any:
        """An input such as axes or bounds, as plain numbers."""
        if not self.has(index):
            return default
        if (values := self.info.setting(self.node.input[index])) is None:
            raise CannotRewrite("its settings change with the input")
        return values.tolist()

    def aligned(self) -> tuple[IndexMap, list[NDArray[Any]]]:
        """The input that has the output's cells, and the columns of each input at those cells."""
        fullest = max(self.followed(self.node.input), key=self._count_cells)
        for at, lengths in enumerate(self.shape(), -len(self.shape())):
            axis = fullest.cells.get(at, (int(lengths[0]),))
            if (lengths != length(axis, self.info.dims)).any():
                raise CannotRewrite("it repeats cells")
        names, shapes, maps = self.node.input, self.info.shapes, self.index_maps
        own = {n: maps[n].columns for n in names if n in maps and maps[n].cells == fullest.cells}
        return fullest, [own[n] if n in own else fullest.of_dense(n, shapes[n]) for n in names]

    def _count_cells(self, index_map: IndexMap) -> float:
        size = length(sum(index_map.axes, ()), self.info.dims)
        return float(np.max(size)) / index_map.columns.size


def has_rule(node: onnx.NodeProto) -> bool:
    theirs = node.domain == "com.microsoft" and "Linear" in node.op_type  # from its quantiser
    return node.op_type in _RULES and (node.domain in STANDARD_DOMAINS or theirs)


def apply_rule(view: NodeView) -> list[IndexMap]:
    """The index map of each of a node's outputs."""
    if not has_rule(view.node):
        raise CannotRewrite("there is no rule for this operator")
    if any(name not in view.info.shapes for name in (*view.node.input, view.name) if name):
        raise CannotRewrite("the rank of a tensor changes with the input")
    if not all(view.shape(output).all() for output in range(len(view.node.output))):
        raise CannotRewrite("it gives an empty tensor")
    # A Cast to or from 8 bits is no quantisation, and integers do not add like their real values.
    keeps_scale = view.node.op_type in MOVING - {"Cast"} or "Linear" in view.node.op_type
    dtypes = {view.info.dtypes[name] for name in (view.name, view.node.input[0])}
    if any(dtype != np.float32 and not (keeps_scale and dtype in EIGHT_BITS) for dtype in dtypes):
        raise CannotRewrite("it does not compute in float32")
    result = _RULES[view.node.op_type](view)
    return result if isinstance(result, list) else [result]


def reshape(view: NodeView) -> IndexMap:
    """Every number keeps its place in memory."""
    return view.source.reshaped(view.shape(), view.info)


def transpose(view: NodeView) -> IndexMap:
    return view.source.transposed(view.attributes.get("perm", range(view.source.rank)[::-1]))


def concat(view: NodeView) -> IndexMap:
    """Joins either the numbers of each cell, or levels."""
    at, parts = view.attributes["axis"], view.followed(view.node.input)
    if len(view.node.input) == 1 or not any(varies(part.axes[at]) for part in parts):
        fullest, columns = view.aligned()
        return fullest.with_columns(np.concatenate(columns, at))
    if len(parts) < len(view.node.input):
        raise CannotRewrite("one of its inputs comes from no feature map")
    axes = [part.axes for part in parts]
    joined = Concatenated(tuple(each[at] for each in axes))
    for each in axes:
        each[at] = (joined,)
    if any(each != axes[0] for each in axes):
        raise CannotRewrite("its inputs are not laid out alike")
    return IndexMap.of(np.concatenate([part.columns for part in parts], at), axes[0])


def slice_(view: NodeView) -> IndexMap:
    source, starts, ends = view.source, view.setting(1), view.setting(2)
    axes, steps = view.setting(3, range(len(starts))), view.setting(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:
            raise CannotRewrite("it steps backwards")
        if not varies(source.axes[axis]):
            source = _take(source, axis, range(source.columns.shape[axis])[start:end:step])
        elif start != 0 or step != 1 or end < 2**31 - 1:
            raise CannotRewrite("it cuts cells, or would from a larger input")
    return source


def split(view: NodeView) -> list[IndexMap]:
    axis = view.source.within_cells(view.attributes.get("axis", 0))
    ends = np.cumsum([view.shape(output)[axis, 0] for output in range(len(view.node.output))])
    return [*map(view.source.with_columns, np.split(view.source.columns, ends[:-1], axis))]


def gather(view: NodeView) -> IndexMap:
    taken = _take(view.source, view.attributes.get("axis", 0), view.setting(1))
    return taken.reshaped(view.shape(), view.info)


def _take(source: IndexMap, axis: int, indices: Sequence[int]) -> IndexMap:
    return source.with_columns(source.columns.take(np.ravel(indices), source.within_cells(axis)))


def pointwise(view: NodeView) -> IndexMap:
    fullest, operands = view.aligned()
    cells = fullest.cells
    for index, values in enumerate(map(view.info.constant, view.node.input)):
        # A constant that is the same for every cell needs no looking up.
        if values is not None and all(at < -values.ndim or values.shape[at] == 1 for at in cells):
            operands[index] = values
    return fullest.with_columns(_elementwise(view, view.node.op_type, operands, **view.attributes))


def clip(view: NodeView) -> IndexMap:
    bounds = [view.weights(index) if view.has(index) else None for index in (1, 2)]
    return view.source.with_columns(_elementwise(view, "Clip", [view.source.columns, *bounds]))


def batch_normalisation(view: NodeView) -> IndexMap:
    view.source.within_cells(1)
    if len(view.node.output) > 1 or view.attributes.get("training_mode"):
        raise CannotRewrite("it is in training mode")
    stored = (view.weights(index).astype(float) for index in range(1, 5))
    scale, shift, mean, variance = (x.reshape(-1, *[1] * (view.source.rank - 2)) for x in stored)
    gain = scale / np.sqrt(variance + view.attributes.get("epsilon", 1e-5))
    scaled = _elementwise(view, "Mul", [view.source.columns, gain.astype(np.float32)])
    bias = (shift - mean * gain).astype(np.float32)
    return view.source.with_columns(_elementwise(view, "Add", [scaled, bias]))


def _elementwise(
    view: NodeView, op_type: str, operands: Sequence[NDArray[Any] | None], **attributes: Any
) -> Columns:
    """One expression for each that the first operand reads, which saves concatenating them."""
    shape = np.broadcast_shapes(*(each.shape for each in operands if each is not None))
    first = next(each for each in operands if each is not None and each.dtype == object)
    first = np.broadcast_to(first, shape).ravel()
    results = np.empty(len(first), object)
    for source in expressions.of(first):
        places = [at for at, column in enumerate(first) if column.expr is source]
        places.sort(key=lambda at: first[at].index)
        own = [None if each is None else _part(each, shape, places) for each in operands]
        expr = expressions.Pointwise(view.name, len(places), own, op_type, attributes)
        results[places] = expr.columns
    return results.reshape(shape)


def _part(operand: NDArray[Any], shape: tuple[int, ...], places: list[int]) -> NDArray[Any]:
    part = np.broadcast_to(operand, shape).ravel()[places]
    return np.array(part[0]) if part.dtype != object and (part == part[0]).all() else part


def matmul(view: NodeView) -> IndexMap:
    if (matrix := view.weights(1)).ndim > 2:
        raise CannotRewrite("it has a stack of matrices")
    return _along(view, [-1], matrix.reshape(len(matrix), -1))


def reduce_sum(view: NodeView) -> IndexMap:
    axes = view.attributes.get("axes") or view.setting(1) or range(view.source.rank)
    return _along(view, axes, np.ones((view.source.columns.shape[axes[0]], 1), np.float32))


def softmax(view: NodeView) -> IndexMap:
    """Over the bins of a box's side, or over the classes."""
    flattens = view.opset < 13  # then it spans every axis from its own to the last
    axis = view.attributes.get("axis", 1 if flattens else -1) % view.source.rank
    further = [at for at in range(axis + 1, view.source.rank) if flattens and view.source.axes[at]]
    return _along(view, [axis, *further], None)


def _along(view: NodeView, axes: Sequence[int], matrix: NDArray[np.float32] | None) -> IndexMap:
    """The first input with one axis taken through a matrix or, for None, a softmax."""
    if len(axes) > 1:
        raise CannotRewrite("it spans several axes")
    moved = np.moveaxis(view.source.columns, view.source.within_cells(axes[0]), -1)
    groups = moved.reshape(-1, moved.shape[-1])
    results = np.empty((len(groups), (groups if matrix is None else matrix).shape[1]), object)
    grids = [*map(expressions.grid_of, groups)]
    for level in dict.fromkeys(grids):
        own = [grid == level for grid in grids]
        expr = expressions.Grouped(view.name, results[own].size, [groups[own]], matrix)
        results[own] = expr.columns.reshape(sum(own), -1)
    columns = np.moveaxis(results.reshape(*moved.shape[:-1], -1), -1, axes[0])
    return view.source.with_columns(columns).reshaped(view.shape(), view.info)


def dequantise(view: NodeView, index: int = 0) -> IndexMap:
    """The values that an 8-bit input stands for. Only dense tensors still hold integers."""
    view.quantiser(index + 1)
    parameters = [view.weights(at).reshape(()) for at in (index + 1, index + 2)]
    (source,) = view.followed([view.node.input[index]])
    columns = source.columns.copy()
    for expr in expressions.of(columns):
        if isinstance(expr, expressions.DenseTensor) and view.info.dtypes[expr.name] in EIGHT_BITS:
            own = expr.among(columns)
            columns[own] = _elementwise(view, "DequantizeLinear", [columns[own], *parameters])
    return source.with_columns(columns)


def quantise(view: NodeView, index: int = 1, source: IndexMap | None = None) -> IndexMap:
    """The first input, or `source`, rounded to what the quantiser at input `index` can store."""
    source, quantiser = source or view.source, view.quantiser(index)
    exprs = expressions.of(source.columns)
    done = (expr.quantisation if isinstance(expr, Convolution) else None for expr in exprs)
    if all(each and each.result == quantiser for each in done):
        return source
    if any(isinstance(e, Convolution) and not e.quantisation for e in expressions.under(exprs)):
        raise CannotRewrite("it rounds the sums of a float convolution, whose order matters")
    stored = _elementwise(view, "QuantizeLinear", [source.columns, *quantiser])
    return source.with_columns(_elementwise(view, "DequantizeLinear", [stored, *quantiser]))


def q_linear(view: NodeView) -> IndexMap:
    names, operands = view.node.input, QUANTISED_OPERANDS[view.node.op_type]
    sources = {names[at]: dequantise(view, at) for at in range(len(names))[operands]}
    op_type = view.node.op_type.removeprefix("QLinear")
    node = onnx.helper.make_node(op_type, names[operands], view.node.output, **view.attributes)
    rule = concat if op_type == "Concat" else pointwise
    computed = rule(view._replace(node=node, index_maps=sources))
    exprs = expressions.under(expressions.of(computed.columns))
    dense = (expr for expr in exprs if isinstance(expr, expressions.DenseTensor))
    if any(not expr.is_map and expr.name in sources for expr in dense):
        raise CannotRewrite("its inputs are not laid out alike")
    return quantise(view, RESULT_SCALE_AT[view.node.op_type], computed)


def convolution(view: NodeView) -> IndexMap:
    """One between DequantizeLinear and QuantizeLinear nodes runs on integers."""
    around = [*map(view.graph.source, view.node.input[:2]), *view.graph.readers(view.name)]
    found = None
    if [node.op_type for node in around] == ["DequantizeLinear"] * 2 + ["QuantizeLinear"]:
        source, weights, result = (view._replace(node=node) for node in around)
        found = _quantisation(weights, 0, source.quantiser(1), result.quantiser(1))
    bias = view.weights(2) if view.has(2) else None
    return _convolve(view, view.source, view.weights(1), bias, found)


def q_linear_convolution(view: NodeView) -> IndexMap:
    found = _quantisation(view, 3, view.quantiser(1), view.quantiser(6))
    scales = found.weight_scales
    weights = ((view.weights(3).astype(np.float32) - found.weight_zero).T * scales).T
    bias = view.weights(8) * scales * found.source.scale if view.has(8) else None
    return _convolve(view, dequantise(view), weights, bias, found)


def _convolve(
    view: NodeView,
    source: IndexMap,
    weights: NDArray[np.float32],
    bias: NDArray[np.float32] | None,
    quantisation: Quantisation | None,
) -> IndexMap:
    attributes, channels = view.attributes, source.columns.ravel()
    dilations = np.array(attributes.get("dilations", [1] * (weights.ndim - 2)))
    spans = (np.array(weights.shape[2:]) - 1) * dilations
    pads = {
        b"SAME_UPPER": np.r_[spans // 2, spans - spans // 2],
        b"SAME_LOWER": np.r_[spans - spans // 2, spans // 2],
    }.get(attributes.get("auto_pad", b""), np.array(attributes.get("pads", [0, 0] * len(spans))))
    if max(attributes.get("strides", [1])) > 1 or (pads.reshape(2, -1).sum(0) != spans).any():
        raise CannotRewrite("it changes the size of the map")
    if source.axes == IndexMap.of_map(channels, grid := expressions.grid_of(channels)).axes:
        bias = np.zeros(len(weights), np.float32) if bias is None else bias
        kernel = weights, bias, pads.tolist(), dilations.tolist()
        expr = Convolution(view.name, len(weights), [channels], *kernel, quantisation)
        return IndexMap.of_map(expr.columns, grid)
    if spans.any() or quantisation or bias is not None or attributes.get("group", 1) > 1:
        raise CannotRewrite("its input is no plain feature map")
    return _along(view, [1], weights.reshape(weights.shape[:2]).T)


def _quantisation(view: NodeView, index: int, source: Quantiser, result: Quantiser) -> Quantisation:
    """With the weights at input `index`, followed by their scales and zero points."""
    stored, scales = view.weights(index), view.weights(index + 1)
    zeros = view.weights(index + 2) if view.has(index + 2) else np.zeros(1, stored.dtype)
    by_output = scales.size == 1 or (scales.ndim == 1 and not view.attributes.get("axis"))
    if stored.dtype not in EIGHT_BITS or np.ptp(zeros) or not by_output:
        raise CannotRewrite("its weights do not have 8 bits and a scale for each output channel")
    return Quantisation(source, result, np.resize(scales, len(stored)), np.array(zeros.flat[0]))


_OPERATORS: dict[Callable[[NodeView], IndexMap | list[IndexMap]], str] = {
    # Only float32 tensors are followed, so a Cast between two of them does nothing.
    reshape: " ".join([*ALIASING, "Cast"]),
    transpose: "Transpose",
    concat: "Concat",
    slice_: "Slice",
    split: "Split",
    gather: "Gather",
    pointwise: "Abs Add Celu Cos Div Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Max Min "
    "Mish Mul Neg Pow PRelu Reciprocal Relu Selu Sigmoid Sin Softplus Softsign Sqrt Sub Sum Tanh",
    clip: "Clip",
    batch_normalisation: "BatchNormalization",
    matmul: "MatMul",
    reduce_sum: "ReduceSum",
    softmax: "Softmax",
    convolution: "Conv",
    q_linear_convolution: "QLinearConv",
    q_linear: "QLinearAdd QLinearConcat QLinearLeakyRelu QLinearMul QLinearSigmoid",
    dequantise: "DequantizeLinear",
    quantise: "QuantizeLinear",
}
_RULES = {op_type: rule for rule, names in _OPERATORS.items() for op_type in names.split()}
