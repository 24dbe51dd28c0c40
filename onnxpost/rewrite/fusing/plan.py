"""Deciding which tensors stay dense, and which are computed only for the candidates."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxpost.heads import Head, Tensor
from onnxpost.model.operators import CONVOLUTIONS, QUANTISING, WEIGHTS_AT
from onnxpost.model.structure import attributes_of, copy_of, upstream
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import CannotRewrite, dims_of
from onnxpost.rewrite.fusing.costs import patches_pay
from onnxpost.rewrite.fusing.expressions import (
    Convolution,
    DenseTensor,
    Expression,
    expressions_in,
    expressions_under,
    spatial_convolutions,
    split_increasing,
)
from onnxpost.rewrite.fusing.index_map import CellGrid, IndexMap
from onnxpost.rewrite.fusing.tensor_info import TensorInfo, fixed
from onnxpost.rewrite.fusing.trace import Trace, trace


@dataclass(frozen=True)
class Plan:
    model: onnx.ModelProto  # the detector, ready for the post-processing
    tables: dict[str, IndexMap]  # [B, N, C], for each of the head's tensors that could be followed
    exprs: list[Expression]  # all that the tables read
    left: list[str]  # where the rules stopped, and why


def plan(model: onnx.ModelProto, info: TensorInfo, head: Head, outputs: Sequence[str]) -> Plan:
    tensors = {name: tensor for level in head.by_level(outputs) for tensor, name in level}
    convolutions = [node for node in model.graph.node if node.op_type in CONVOLUTIONS]

    def dequantised(names: Iterable[str]) -> set[str]:
        """With their quantised and dequantised forms: reading between these slows the detector."""
        found = set(names)
        for node in model.graph.node:
            if node.op_type in QUANTISING and node.input[0] in found:
                found.add(node.output[0])
        return found

    maps = dequantised(name for node in convolutions for name in (node.input[0], node.output[0]))

    # First, just far enough to find the convolutions that the prefilter reads.
    kernels = {n.output[0]: info.shapes.get(n.input[WEIGHTS_AT[n.op_type]]) for n in convolutions}
    wide = {name for name, shape in kernels.items() if shape is not None and (shape[2:] > 1).any()}
    tables, _ = _tables(trace(model, info, tensors, dequantised(wide), {}), info, head, tensors)
    roots, shared = _prefilter_inputs(head, tensors, tables)
    roots += [node.input[0] for node in convolutions if node.output[0] in shared]
    needed = dequantised(upstream(model.graph, [*roots, *(set(outputs) - set(tensors))]))
    model = _redirect_shapes(model, info, needed)

    # Where a rule stops, all before it stays dense, and other branches can start from there too.
    dense, left = needed & maps, list[str]()
    while True:
        found = trace(model, info, tensors, dense, shared)
        tables, unfollowed = _tables(found, info, head, tensors)
        exprs = expressions_under(
            expressions_in(*(p.columns for t in tables.values() for p in t.segments))
        )
        stored = [expr.name for expr in exprs if isinstance(expr, DenseTensor)]
        stopped = found.obstacles.keys() - needed
        left += [found.obstacles[name] for name in stored if name in stopped]
        roots = [*stored, *(set(outputs) - set(tables))]
        for grid, cheap in _too_cheap(tables.values()).items():
            roots += [expr.name for expr in cheap]
            sides = "×".join(str(grid.length(dim)[0]) for dim in "HW")
            left.append(f"the convolutions on the {sides} map, which cost too little to skip")
        if not (more := dequantised(upstream(model.graph, roots)) & maps - dense):
            return Plan(model, tables, exprs, list(dict.fromkeys(unfollowed + left)))
        dense |= more


def _redirect_shapes(
    model: onnx.ModelProto, info: TensorInfo, dense: Collection[str]
) -> onnx.ModelProto:
    """A dynamic export reads the shapes of maps that fusing removes. A copy reads `dense` ones."""
    model = copy_of(model)
    view = GraphView(model.graph, "onnxpost/fuse")

    def grid(name: str) -> CellGrid | None:
        return CellGrid.of(info.shapes[name]) if info.is_map(name) else None

    for node in [n for n in model.graph.node if n.op_type == "Shape" and grid(n.input[0])]:
        name = source = node.input[0]
        while source and source not in dense:
            source = next((n for n in view.source(source).input if grid(n) == grid(name)), "")
        if source not in ("", name):
            span = attributes_of(node)
            places = np.array([0, 4, 2, 3][span.get("start") : span.get("end")], np.int64)
            with view.before(node):
                shape = view.add("Shape", source)
                lengths = view.add("Concat", shape, info.shapes[name][1, :1], axis=0)
                view.become(node, "Gather", lengths, places)
    return model


def _tables(
    found: Trace, info: TensorInfo, head: Head, tensors: dict[str, Tensor]
) -> tuple[dict[str, IndexMap], list[str]]:
    tables, left = {}, []
    for name, tensor in tensors.items():
        try:
            if head.shared_classes:
                raise CannotRewrite("the anchors of a cell share their class scores")
            if name not in found.index_maps or info.dtypes[name] != np.float32:
                raise CannotRewrite("it comes from no float32 feature map")
            tables[name] = _as_table(found.index_maps[name], tensor, head.row_width(tensor))
        except CannotRewrite as error:
            left.append(found.obstacles.get(name, f"{name}: {error}"))
    return tables, left


def _as_table(index_map: IndexMap, tensor: Tensor, width: int) -> IndexMap:
    """[B, N, C], with the cells of each segment row by row along N."""
    shape = index_map.shape
    one = np.ones_like(shape[0])
    batch = shape[0] if "B" in tensor.axes else one
    if not tensor.axes.endswith("C"):
        # Maps may stack several anchors of a cell along the channels.
        stacked = one * (fixed(shape[1]) // width)
        index_map = index_map.reshaped(np.array([batch, stacked, one * width, shape[2:].prod(0)]))
        index_map = index_map.transposed([0, 1, 3, 2])
    index_map = index_map.reshaped(np.array([batch, shape.prod(0) // batch // width, one * width]))
    for segment in index_map.segments:
        usual = [segment.grid.varying("B"), segment.grid.varying("HW"), ""]
        if [*map(dims_of, segment.axes)] != usual or len(segment.columns) > 1:
            raise CannotRewrite("its anchors are not the cells of a map, row by row")
        sources = expressions_under(expressions_in(segment.columns))
        if not any(isinstance(expr, DenseTensor) and expr.is_map for expr in sources):
            raise CannotRewrite("it comes from no feature map")
    if index_map.concat_axis not in (None, 1):
        raise CannotRewrite("its parts are not levels")
    return index_map


def _prefilter_inputs(
    head: Head, tensors: dict[str, Tensor], tables: dict[str, IndexMap]
) -> tuple[list[str], dict[str, list[int]]]:
    """What the prefilter needs at every cell: tensors, and some channels of 1×1 convolutions."""
    roots, shared = list[str](), dict[str, list[int]]()
    column = head.deciding_column
    for name, tensor in tensors.items():
        if column in tensor.columns and name not in tables:
            roots.append(name)
        elif column in tensor.columns:
            for segment in tables[name].segments:
                columns, _ = split_increasing(segment.columns[..., head.spans(tensor)[column]])
                for expr in expressions_in(columns):
                    own = sorted({each.index for each in columns.flat if each.expr is expr})
                    if isinstance(expr, Convolution) and expr.groups == 1 and len(own) < expr.width:
                        shared[expr.name] = own
                    else:
                        sources = expressions_under([expr], lambda t: isinstance(t, Convolution))
                        roots += [
                            t.name for t in sources if isinstance(t, Convolution | DenseTensor)
                        ]
    return roots, shared


def _too_cheap(tables: Iterable[IndexMap]) -> dict[CellGrid, list[Convolution]]:
    """The convolutions of those levels on which patches would cost more than they save."""
    kernels = defaultdict[CellGrid, list[Convolution]](list)
    for segment in (segment for table in tables for segment in table.segments):
        kernels[segment.grid] += spatial_convolutions(expressions_in(segment.columns))
    return {
        grid: exprs
        for grid, exprs in kernels.items()
        if exprs and not patches_pay(exprs, int(grid.length("HW")[0]))
    }
