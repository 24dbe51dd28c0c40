"""One rule for each operator that can be computed for single cells.

A rule takes a node whose inputs have index maps, and returns those of its outputs. If it cannot, it
raises CannotRewrite, and the node stays as it is.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from onnxpost.model.operators import ALIASING, QUANTISED_OPERANDS, RESULT_SCALE_AT
from onnxpost.rewrite.axes import CannotRewrite, dims_of
from onnxpost.rewrite.fusing.expressions import (
    EIGHT_BITS,
    Convolution,
    DenseChannels,
    DenseTensor,
    Grouped,
    Pointwise,
    Quantisation,
    Quantiser,
    expressions_in,
    expressions_under,
)
from onnxpost.rewrite.fusing.index_map import Columns, IndexMap, Segment
from onnxpost.rewrite.fusing.node_view import NodeView, Rule
from onnxpost.rewrite.fusing.tensor_info import fixed


def reshape(view: NodeView) -> list[IndexMap]:
    """Every number keeps its place in memory."""
    return [view.source.reshaped(view.shape())]


def transpose(view: NodeView) -> list[IndexMap]:
    return [view.source.transposed(view.attributes.get("perm", range(view.source.rank)[::-1]))]


def concat(view: NodeView) -> list[IndexMap]:
    """Joins either levels or the numbers of each cell."""
    names = view.node.input
    axis, followed = view.attributes["axis"] % len(view.shape()), view.followed(names)
    if len(names) == 1:
        return followed
    grids = {segment.grid for index_map in followed for segment in index_map.segments}
    joins_levels = len(grids) > 1 or any(each.crosses_cells(axis) for each in followed)
    if joins_levels and all(each.concat_axis in (None, axis) for each in followed):
        if len(followed) < len(names):
            raise CannotRewrite("one of its inputs comes from no feature map")
        return [IndexMap(tuple(segment for each in followed for segment in each.segments), axis)]
    parts = view.aligned(names)
    parts[0].within_cells(axis)
    segments = tuple(
        level[0].with_columns(np.concatenate([segment.columns for segment in level], axis))
        for level in zip(*(part.segments for part in parts), strict=True)
    )
    return [IndexMap(segments, parts[0].concat_axis)]


def slice_(view: NodeView) -> list[IndexMap]:
    index_map, starts, ends = view.source, view.setting(1), view.setting(2)
    axes, steps = view.setting(3, range(len(starts))), view.setting(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0:
            raise CannotRewrite("it steps backwards")
        takes_all = start == 0 and step == 1 and end >= 2**31 - 1
        if (view.shape()[axis] != index_map.shape[axis]).any():
            length = fixed(index_map.shape[index_map.within_cells(axis)])
            index_map = _take(index_map, axis, range(length)[start:end:step])
        elif not takes_all and index_map.crosses_cells(axis % index_map.rank):
            raise CannotRewrite("it could cut cells from a larger input")
    return [index_map]


def split(view: NodeView) -> list[IndexMap]:
    axis = view.source.within_cells(view.attributes.get("axis", 0))
    ends = accumulate(fixed(view.shape(output)[axis]) for output in range(len(view.node.output)))
    return [_take(view.source, axis, range(*span)) for span in pairwise([0, *ends])]


def gather(view: NodeView) -> list[IndexMap]:
    taken = _take(view.source, view.attributes.get("axis", 0), view.setting(1))
    return [taken.reshaped(view.shape())]


def _take(index_map: IndexMap, axis: int, indices: Sequence[int]) -> IndexMap:
    axis = index_map.within_cells(axis)
    return index_map.map_columns(lambda columns: columns.take(np.ravel(indices), axis))


def pointwise(view: NodeView) -> list[IndexMap]:
    parts, segments = view.aligned(view.node.input), []
    for level in zip(*(part.segments for part in parts), strict=True):
        operands = [_constant_if_uniform(view, segment.columns) for segment in level]
        fullest = max(level, key=lambda segment: len(dims_of(*segment.axes)))
        segments.append(
            fullest.with_columns(elementwise(view, view.node.op_type, operands, view.attributes))
        )
    return [IndexMap(tuple(segments), parts[0].concat_axis)]


def clip(view: NodeView) -> list[IndexMap]:
    bounds = [view.weights(index) if view.has(index) else None for index in (1, 2)]
    return [
        view.source.map_columns(lambda columns: elementwise(view, "Clip", [columns, *bounds], {}))
    ]


def batch_normalisation(view: NodeView) -> list[IndexMap]:
    view.source.within_cells(1)
    if len(view.node.output) > 1 or view.attributes.get("training_mode"):
        raise CannotRewrite("it is in training mode")
    scale, shift, mean, variance = (
        view.weights(index).astype(float).reshape(-1, *[1] * (view.source.rank - 2))
        for index in range(1, 5)
    )
    gain = scale / np.sqrt(variance + view.attributes.get("epsilon", 1e-5))

    def normalise(columns: Columns) -> Columns:
        scaled = elementwise(view, "Mul", [columns, gain.astype(np.float32)], {})
        return elementwise(view, "Add", [scaled, (shift - mean * gain).astype(np.float32)], {})

    return [view.source.map_columns(normalise)]


def _constant_if_uniform(view: NodeView, columns: Columns) -> NDArray[Any]:
    """The values themselves, where they are constant and the same for every cell."""
    expr = columns.flat[0].expr
    uniform = isinstance(expr, DenseTensor) and not expr.dims and expr.concat_axis is None
    values = view.info.constant(expr.name) if uniform else None
    return columns if values is None else values.reshape(columns.shape)


def elementwise(
    view: NodeView,
    op_type: str,
    operands: Sequence[NDArray[Any] | None],
    attributes: dict[str, Any],
) -> Columns:
    """One expression for each that the first operand reads, which saves concatenating them."""
    shape = np.broadcast_shapes(*(each.shape for each in operands if each is not None))
    first = next(each for each in operands if each is not None and each.dtype == object)
    first = np.broadcast_to(first, shape).ravel()
    results = np.empty(len(first), object)
    for source in expressions_in(first):
        positions = [at for at, column in enumerate(first) if column.expr is source]
        positions.sort(key=lambda at: first[at].index)
        own = tuple(None if each is None else _part(each, shape, positions) for each in operands)
        results[positions] = Pointwise(view.name, len(positions), op_type, attributes, own).columns
    return results.reshape(shape)


def _part(operand: NDArray[Any], shape: tuple[int, ...], positions: list[int]) -> NDArray[Any]:
    part = np.broadcast_to(operand, shape).ravel()[positions]
    return np.array(part[0]) if part.dtype != object and (part == part[0]).all() else part


def along(view: NodeView, axis: int, matrix: NDArray[np.float32] | None) -> IndexMap:
    """The first input with one axis taken through a matrix or, for None, a softmax."""
    axis = view.source.within_cells(axis)

    def apply(columns: Columns) -> Columns:
        moved = np.moveaxis(columns, axis, -1)
        groups = moved.reshape(-1, moved.shape[-1])
        width = groups.size if matrix is None else len(groups) * matrix.shape[1]
        results = Grouped(view.name, width, groups, matrix).columns
        return np.moveaxis(results.reshape(*moved.shape[:-1], -1), -1, axis)

    return view.source.map_columns(apply)


def matmul(view: NodeView) -> list[IndexMap]:
    if (matrix := view.weights(1)).ndim > 2:
        raise CannotRewrite("it has a stack of matrices")
    return [along(view, -1, matrix.reshape(len(matrix), -1)).reshaped(view.shape())]


def reduce_sum(view: NodeView) -> list[IndexMap]:
    axes = view.attributes.get("axes") or view.setting(1, [])
    if len(axes) != 1:
        raise CannotRewrite("it spans several axes")
    length = fixed(view.source.shape[view.source.within_cells(axes[0])])
    return [along(view, axes[0], np.ones((length, 1), np.float32)).reshaped(view.shape())]


def softmax(view: NodeView) -> list[IndexMap]:
    """Over the bins of a box's side, or over the classes."""
    flattens = view.opset < 13  # then it spans every axis from its own to the last
    axis = view.attributes.get("axis", 1 if flattens else -1) % view.source.rank
    if flattens and (view.shape()[axis + 1 :] != 1).any():
        raise CannotRewrite("it spans several axes")
    return [along(view, axis, None)]


def real(view: NodeView, index: int = 0) -> IndexMap:
    """The values that an 8-bit input stands for. Only dense tensors still hold integers."""
    view.quantiser(view.node, index + 1)
    parameters = [view.weights(at).reshape(()) for at in (index + 1, index + 2) if view.has(at)]

    def dequantise(columns: Columns) -> Columns:
        stored = [
            isinstance(expr, DenseTensor) and view.info.dtypes[expr.name] in EIGHT_BITS
            for expr in expressions_in(columns)
        ]
        if any(stored) != all(stored):
            raise CannotRewrite("only a part of its input is computed for single cells")
        if not any(stored):
            return columns
        return elementwise(view, "DequantizeLinear", [columns, *parameters], {})

    return view.followed([view.node.input[index]])[0].map_columns(dequantise)


def rounded(view: NodeView, source: IndexMap, quantiser: Quantiser) -> IndexMap:
    """`source` rounded to the values that a quantiser can store."""

    def round_(columns: Columns) -> Columns:
        exprs = expressions_in(columns)
        if all(isinstance(e, Convolution) and e.rounds_to(quantiser) for e in exprs):
            return columns
        if any(isinstance(e, Convolution) and not e.quantisation for e in expressions_under(exprs)):
            raise CannotRewrite("it rounds the sums of a float convolution, whose order matters")
        stored = elementwise(view, "QuantizeLinear", [columns, *quantiser.arrays], {})
        return elementwise(view, "DequantizeLinear", [stored, *quantiser.arrays], {})

    return source.map_columns(round_)


def q_linear(view: NodeView) -> list[IndexMap]:
    operands, result = QUANTISED_OPERANDS[view.node.op_type], RESULT_SCALE_AT[view.node.op_type]
    sources = {view.node.input[at]: real(view, at) for at in range(len(view.node.input))[operands]}
    op_type = view.node.op_type.removeprefix("QLinear")
    node = helper.make_node(op_type, view.node.input[operands], view.node.output, **view.attributes)
    rule = concat if op_type == "Concat" else pointwise
    (computed,) = rule(replace(view, node=node, index_maps=sources))
    exprs = expressions_under(expressions_in(*(each.columns for each in computed.segments)))
    if any(isinstance(e, DenseTensor) and not e.is_map and e.name in sources for e in exprs):
        raise CannotRewrite("its inputs are not laid out alike")
    return [rounded(view, computed, view.quantiser(view.node, result))]


def convolution(view: NodeView) -> list[IndexMap]:
    weights = view.weights(1)
    bias = view.weights(2) if view.has(2) else None
    return _convolve(view, view.source, weights, bias, _quantisation_around(view))


def q_linear_convolution(view: NodeView) -> list[IndexMap]:
    found = _quantisation(view, 3, view.quantiser(view.node, 1), view.quantiser(view.node, 6))
    scales = found.weight_scales
    weights = ((view.weights(3).astype(np.float32) - found.weight_zero).T * scales).T
    bias = view.weights(8) * scales * found.source.scale if view.has(8) else None
    return _convolve(view, real(view), weights, bias, found)


def _convolve(
    view: NodeView,
    source: IndexMap,
    weights: NDArray[np.float32],
    bias: NDArray[np.float32] | None,
    quantisation: Quantisation | None,
) -> list[IndexMap]:
    attributes = view.attributes
    dilations = np.array(attributes.get("dilations", [1] * (weights.ndim - 2)))
    spans = (np.array(weights.shape[2:]) - 1) * dilations
    pads = {
        b"SAME_UPPER": np.r_[spans // 2, spans - spans // 2],
        b"SAME_LOWER": np.r_[spans - spans // 2, spans // 2],
    }.get(attributes.get("auto_pad", b""), np.array(attributes.get("pads", [0, 0] * len(spans))))
    if max(attributes.get("strides", [1])) > 1 or (pads.reshape(2, -1).sum(0) != spans).any():
        raise CannotRewrite("it changes the size of the map")

    segment = source.segments[0]
    earlier = expressions_under(expressions_in(segment.columns))
    on_map = source.concat_axis is None and segment.is_map
    if on_map and not any(isinstance(each, Grouped) for each in earlier):
        bias = np.zeros(len(weights), np.float32) if bias is None else bias
        settings = tuple(pads.tolist()), tuple(dilations.tolist()), quantisation
        expr = Convolution(
            view.name, len(weights), segment.columns.ravel(), weights, bias, *settings
        )
        channels = expr.columns
        if prefiltered := view.prefiltered.get(view.name):
            others = np.setdiff1d(range(expr.width), prefiltered).tolist()
            dense = expr.only(prefiltered).columns
            looked_up = DenseChannels(view.name, len(dense), dense, segment.grid)
            channels[prefiltered] = looked_up.columns
            channels[others] = expr.only(others).columns
        return [IndexMap((Segment.of_map(segment.grid, channels),))]
    if spans.any() or quantisation or bias is not None or attributes.get("group", 1) > 1:
        raise CannotRewrite("its input is no plain feature map")
    return [along(view, 1, weights.reshape(weights.shape[:2]).T)]


def _quantisation_around(view: NodeView) -> Quantisation | None:
    """That of a Conv between DequantizeLinear and QuantizeLinear nodes, which runs on integers."""
    before = [view.graph.source(name) for name in view.node.input[:2]]
    after = view.graph.readers(view.name)
    op_types = [node.op_type for node in (*before, *after)]
    if op_types != ["DequantizeLinear", "DequantizeLinear", "QuantizeLinear"]:
        return None
    source, result = view.quantiser(before[0], 1), view.quantiser(after[0], 1)
    return _quantisation(replace(view, node=before[1]), 0, source, result)


def _quantisation(view: NodeView, index: int, source: Quantiser, result: Quantiser) -> Quantisation:
    """With the weights at input `index`, followed by their scales and zero points."""
    stored, scales = view.weights(index), view.weights(index + 1)
    zeros = view.weights(index + 2) if view.has(index + 2) else np.zeros(1, stored.dtype)
    by_output = scales.size == 1 or (scales.ndim == 1 and not view.attributes.get("axis"))
    if stored.dtype not in EIGHT_BITS or np.ptp(zeros) or not by_output:
        raise CannotRewrite("its weights do not have 8 bits and a scale for each output channel")
    return Quantisation(source, result, np.resize(scales, len(stored)), np.array(zeros.flat[0]))


_OPERATORS: dict[Rule, str] = {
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
    lambda view: [real(view)]: "DequantizeLinear",
    lambda view: [rounded(view, view.source, view.quantiser(view.node, 1))]: "QuantizeLinear",
}
RULES = {op_type: rule for rule, names in _OPERATORS.items() for op_type in names.split()}
