"""Following the cells from feature maps to the head's tensors, to decide which stay dense."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from onnxpost.heads import Head, Tensor
from onnxpost.model.operators import CONVOLUTIONS, QUANTISING, WEIGHTS_AT
from onnxpost.model.runtime import Tensors
from onnxpost.model.structure import attributes_of, copy_of, opset_of, producers, upstream
from onnxpost.model.view import GraphView
from onnxpost.rewrite.axes import CannotRewrite, length, merged, multiple, unfolded, varies
from onnxpost.rewrite.fusing import expressions
from onnxpost.rewrite.fusing.costs import patches_pay
from onnxpost.rewrite.fusing.expressions import Convolution, DenseTensor, Expression
from onnxpost.rewrite.fusing.index_map import ONE_CELL, IndexMap, Segment
from onnxpost.rewrite.fusing.rules import NodeView, apply_rule, has_rule
from onnxpost.rewrite.fusing.tensor_info import EIGHT_BITS, CellGrid, Lengths, TensorInfo

Tables = dict[str, list[Segment]]  # for each of the head's tensors that could be followed
_MOST_NODES_IN_A_ROW = 80  # expressions are evaluated by recursion


class Plan(NamedTuple):
    model: onnx.ModelProto  # the detector, ready for the post-processing
    info: TensorInfo
    tables: Tables
    exprs: list[Expression]  # all that the tables read
    left: list[str]  # where the rules stopped, and why


def plan(
    model: onnx.ModelProto, feeds: Sequence[Tensors], head: Head, outputs: Sequence[str]
) -> Plan:
    info = TensorInfo(model, _traceable(model.graph, outputs), feeds)
    tensors = {name: tensor for level in head.by_level(outputs) for tensor, name in level}
    convolutions = [node for node in model.graph.node if node.op_type in CONVOLUTIONS]

    def dequantised(names: Iterable[str]) -> set[str]:
        """With their quantised and dequantised forms: reading between these slows the detector."""
        found = set(names)
        for node in model.graph.node:
            if node.op_type in QUANTISING and node.input[0] in found:
                found.add(node.output[0])
        return found

    def follow(dense: set[str]) -> tuple[Tables, dict[str, str]]:
        """The tables that start from these maps, and the obstacles on the way."""
        (index_maps, obstacles), tables = _trace(model, info, tensors, dense), Tables()
        for name, tensor in tensors.items():
            try:
                if name not in index_maps or info.dtypes[name] != np.float32:
                    raise CannotRewrite("it comes from no float32 feature map")
                rows = _as_rows(index_maps[name], info.shapes[name], head, tensor, info)
                tables[name] = [*_segments(rows)]
            except CannotRewrite as error:
                obstacles.setdefault(name, f"{name}: {error}")
        return tables, obstacles

    # First, just far enough to find the convolutions that the prefilter reads.
    kernels = {n.output[0]: info.shapes.get(n.input[WEIGHTS_AT[n.op_type]]) for n in convolutions}
    wide = {name for name, shape in kernels.items() if shape is not None and (shape[2:] > 1).any()}
    roots = [*_prefilter_inputs(model.graph, head, tensors, follow(dequantised(wide))[0])]
    needed = dequantised(upstream(model.graph, [*roots, *(set(outputs) - set(tensors))]))
    model = _redirect_shapes(model, info, needed)

    # Where a rule stops, all before it stays dense, and other branches can start from there too.
    maps = dequantised(name for node in convolutions for name in (node.input[0], node.output[0]))
    dense, left = needed & maps, list[str]()
    while True:
        tables, obstacles = follow(dense)
        segments = [segment for table in tables.values() for segment in table]
        exprs = expressions.under(expressions.of(*(segment.columns for segment in segments)))
        roots = [expr.name for expr in exprs if isinstance(expr, DenseTensor)]
        left += [obstacles[name] for name in roots if name in obstacles and name not in needed]
        for grid, windows in _windows(segments).items():
            height, width = (np.ravel(length(axis, info.dims))[0] for axis in grid[1:])
            if windows and not patches_pay(windows, height * width):
                roots += [expr.name for expr in windows]
                cheap = f"the convolutions on the {height}×{width} map"
                left.append(f"{cheap}, which cost too little to skip")
        roots += set(outputs) - set(tables)
        if not (more := dequantised(upstream(model.graph, roots)) & maps - dense):
            unfollowed = [obstacles[name] for name in tensors if name not in tables]
            return Plan(model, info, tables, exprs, list(dict.fromkeys(unfollowed + left)))
        dense |= more


def _traceable(
    graph: onnx.GraphProto, outputs: Iterable[str], dense: Collection[str] = ()
) -> set[str]:
    """The tensors that lead to `outputs` through nodes that have a rule."""
    made_by = producers(graph)
    stop = {name for name, node in made_by.items() if not has_rule(node)}.union(dense)
    names = upstream(graph, outputs, stop)
    nodes = (made_by[name] for name in names - stop if name in made_by)
    return names | {name for node in nodes for name in node.output if name}


def _trace(
    model: onnx.ModelProto, info: TensorInfo, outputs: Iterable[str], dense: Collection[str]
) -> tuple[dict[str, IndexMap], dict[str, str]]:
    """Apply the rules to the nodes between the maps `dense` and `outputs`.

    Returns the tensors' index maps and, for those after a node where the rules stopped, the reason.
    """
    graph, opset = GraphView(model.graph), opset_of(model)
    wanted = _traceable(model.graph, outputs, dense) & info.from_pixels
    # Where no rule leads to it, any float32 or 8-bit map can still be read cell by cell.
    index_maps = {}
    for name, grid in info.grids.items():
        if name in wanted and info.dtypes[name] in (np.float32, *EIGHT_BITS):
            expr = DenseTensor(name, int(info.shapes[name][1, 0]), (), grid)
            index_maps[name] = IndexMap.of_map(expr.columns, grid)
    obstacles, depths = dict[str, str](), dict[str, int]()
    for node in model.graph.node:
        if wanted.isdisjoint(node.output) or any(name in dense for name in node.output):
            continue
        # The first obstacle on a path is the cause of those after it.
        reasons = [obstacles[name] for name in node.input if name in obstacles]
        depth = 1 + max((depths.get(name, 0) for name in node.input), default=0)
        try:
            if depth > _MOST_NODES_IN_A_ROW:
                raise CannotRewrite(f"it ends a chain of over {_MOST_NODES_IN_A_ROW} nodes")
            results = apply_rule(NodeView(node, graph, opset, info, index_maps))
            index_maps.update(zip(node.output, results, strict=True))
            depths.update(dict.fromkeys(node.output, depth))
        except CannotRewrite as error:
            reasons.append(f"{node.op_type} {node.name or node.output[0]}: {error}")
        obstacles.update({name: reasons[0] for name in node.output if reasons})
    return index_maps, obstacles


def _redirect_shapes(
    model: onnx.ModelProto, info: TensorInfo, dense: Collection[str]
) -> onnx.ModelProto:
    """A dynamic export reads the shapes of maps that fusing removes. A copy reads `dense` ones."""
    model = copy_of(model)
    view, grid = GraphView(model.graph, "onnxpost/fuse"), info.grids.get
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


def _as_rows(
    index_map: IndexMap, shape: Lengths, head: Head, tensor: Tensor, info: TensorInfo
) -> IndexMap:
    """One of the head's tensors as [B, N, C]."""
    if head.shared_classes:
        raise CannotRewrite("the anchors of a cell share their class scores")
    shape = shape if "B" in tensor.axes else np.vstack([np.ones_like(shape[0]), shape])
    batch, width = shape[0], np.full_like(shape[0], head.row_width(tensor))
    if not tensor.axes.endswith("C"):  # maps may stack several anchors of a cell along the channels
        stacks = np.array([batch, shape[1] // width, width, shape[2:].prod(0)])
        index_map = index_map.reshaped(stacks, info).transposed([0, 1, 3, 2])
    return index_map.reshaped(np.array([batch, shape.prod(0) // batch // width, width]), info)


def _segments(rows: IndexMap) -> Iterator[Segment]:
    """The levels of a table [B, N, C], which must follow each other with their cells row by row."""
    batch, anchors, row = rows.axes
    levels = unfolded(rows.columns[0], [anchors, (rows.columns.shape[2],)], ONE_CELL)
    if [column for part, _ in levels for column in part.flat] != [*rows.columns.flat]:
        raise CannotRewrite("its parts are not levels")
    for part, factors in levels:
        columns = part.reshape(-1, part.shape[-1])
        grid, own = expressions.grid_of(part), merged(factors[:-1])
        adjacent = multiple(own[-1:]) if grid.plane else 1
        usual = merged([len(columns) // adjacent, *grid.plane, adjacent])
        if batch != grid.batch or own != usual or varies(row):
            raise CannotRewrite("its anchors are not the cells of a map, row by row")
        sources = expressions.under(expressions.of(columns))
        if not any(isinstance(expr, DenseTensor) and expr.is_map for expr in sources):
            raise CannotRewrite("it comes from no feature map")
        yield Segment(columns, grid, adjacent)


def _prefilter_inputs(
    graph: onnx.GraphProto, head: Head, tensors: dict[str, Tensor], tables: Tables
) -> Iterator[str]:
    """The tensors that the prefilter needs at every cell."""
    column, made_by = head.deciding_column, producers(graph)
    for name in (name for name in tensors if column in tensors[name].columns):
        if name not in tables:
            yield name
        for segment in tables.get(name, ()):
            scores = segment.columns[:, head.spans(tensors[name])[column]]
            logits, _ = expressions.split_increasing(scores)
            partial, exprs = expressions.partly_read(logits), expressions.of(logits)
            for expr in expressions.under(exprs, lambda each: isinstance(each, Convolution)):
                if expr in partial:  # it computes these channels itself
                    yield made_by[expr.name].input[0]
                elif isinstance(expr, Convolution | DenseTensor):
                    yield expr.name


def _windows(segments: Iterable[Segment]) -> dict[CellGrid, list[Expression]]:
    """For each level, the last convolutions with a kernel above 1×1."""
    found = defaultdict[CellGrid, list[Expression]](list)
    for segment in segments:
        exprs = expressions.under(expressions.of(segment.columns), lambda expr: expr.radius)
        found[segment.grid] += [expr for expr in exprs if expr.radius]
    return found
