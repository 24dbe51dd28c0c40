"""Deciding what the host goes on computing whole, and what waits for the candidates."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxpost.heads import Head, Tensor
from onnxpost.model.structure import upstream
from onnxpost.splice.fuse.costs import patches_pay
from onnxpost.splice.fuse.layout import Grid, Spread
from onnxpost.splice.fuse.monotonic import peel
from onnxpost.splice.fuse.shapes import redirect_shapes
from onnxpost.splice.fuse.survey import Survey, UnprovenError, fixed
from onnxpost.splice.fuse.terms import (
    Convolution,
    Stored,
    Term,
    terms_in,
    terms_under,
    windows_under,
)
from onnxpost.splice.fuse.trace import Trace, trace


@dataclass(frozen=True)
class Plan:
    model: onnx.ModelProto  # the host, ready for the tail
    tables: dict[str, Spread]  # [B, N, C], for each of the head's tensors that could be followed
    terms: list[Term]  # all that the tables read
    left: list[str]  # where the rules stopped, and why


def plan(model: onnx.ModelProto, survey: Survey, head: Head, outputs: Sequence[str]) -> Plan:
    tensors = {name: tensor for level in head.by_level(outputs) for tensor, name in level}
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    maps = {name for node in convolutions for name in (node.input[0], node.output[0])}

    # First, just far enough to find the convolutions that the screen reads.
    kernels = {node.output[0]: survey.shapes.get(node.input[1]) for node in convolutions}
    wide = {name for name, shape in kernels.items() if shape is not None and (shape[2:] > 1).any()}
    tables, _ = _tables(trace(model, survey, tensors, wide, {}), head, tensors)
    roots, shared = _screened(head, tensors, tables)
    roots += [node.input[0] for node in convolutions if node.output[0] in shared]
    needed = upstream(model.graph, [*roots, *(set(outputs) - set(tensors))])
    model = redirect_shapes(model, survey, needed)

    # Where a rule stops, all above stays whole, and other branches can start from there too.
    whole, left = needed & maps, list[str]()
    while True:
        found = trace(model, survey, tensors, whole, shared)
        tables, unfollowed = _tables(found, head, tensors)
        terms = terms_under(terms_in(*(p.columns for t in tables.values() for p in t.pieces)))
        stored = [term.name for term in terms if isinstance(term, Stored)]
        stopped = found.obstacles.keys() - needed
        left += [found.obstacles[name] for name in stored if name in stopped]
        roots = [*stored, *(set(outputs) - set(tables))]
        for grid, windows in _too_cheap(tables.values()).items():
            roots += [term.name for term in windows]
            sides = "×".join(str(grid.length(letter)[0]) for letter in "HW")
            left.append(f"the convolutions on the {sides} map, which cost too little to skip")
        if not (more := upstream(model.graph, roots) & maps - whole):
            return Plan(model, tables, terms, list(dict.fromkeys(unfollowed + left)))
        whole |= more


def _tables(
    found: Trace, head: Head, tensors: dict[str, Tensor]
) -> tuple[dict[str, Spread], list[str]]:
    tables, left = {}, []
    for name, tensor in tensors.items():
        try:
            if name not in found.spreads:
                raise UnprovenError("it comes from no feature map")
            tables[name] = _as_table(found.spreads[name], tensor, head.row_width(tensor))
        except UnprovenError as error:
            left.append(found.obstacles.get(name, f"{name}: {error}"))
    return tables, left


def _as_table(spread: Spread, tensor: Tensor, width: int) -> Spread:
    """[B, N, C], with the cells of each piece row by row along N."""
    shape = spread.shape
    one = np.ones_like(shape[0])
    batch = shape[0] if "B" in tensor.axes else one
    if not tensor.axes.endswith("C"):
        # Maps may stack several anchors of a cell along the channels.
        stacked = one * (fixed(shape[1]) // width)
        spread = spread.reshaped(np.array([batch, stacked, one * width, shape[2:].prod(0)]))
        spread = spread.transposed([0, 1, 3, 2])
    spread = spread.reshaped(np.array([batch, shape.prod(0) // batch // width, one * width]))
    for piece in spread.pieces:
        usual = [piece.grid.only("B"), piece.grid.only("HW"), ""]
        if [axis.letters for axis in piece.axes] != usual or len(piece.columns) > 1:
            raise UnprovenError("its anchors are not the cells of a map, row by row")
        sources = terms_under(terms_in(piece.columns))
        if not any(isinstance(term, Stored) and term.is_map for term in sources):
            raise UnprovenError("it comes from no feature map")
    if spread.joint not in (None, 1):
        raise UnprovenError("its parts are not levels")
    return spread


def _screened(
    head: Head, tensors: dict[str, Tensor], tables: dict[str, Spread]
) -> tuple[list[str], dict[str, list[int]]]:
    """What the screen needs at every cell: tensors, and some channels of 1×1 convolutions."""
    roots, shared = list[str](), dict[str, list[int]]()
    column = head.deciding_column
    for name, tensor in tensors.items():
        if column in tensor.columns and name not in tables:
            roots.append(name)
        elif column in tensor.columns:
            for piece in tables[name].pieces:
                columns, _ = peel(piece.columns[..., head.spans(tensor)[column]])
                for term in terms_in(columns):
                    own = sorted({each.index for each in columns.flat if each.term is term})
                    if isinstance(term, Convolution) and term.groups == 1 and len(own) < term.width:
                        shared[term.name] = own
                    else:
                        sources = terms_under([term], lambda t: isinstance(t, Convolution))
                        roots += [t.name for t in sources if isinstance(t, Convolution | Stored)]
    return roots, shared


def _too_cheap(tables: Iterable[Spread]) -> dict[Grid, list[Convolution]]:
    """The convolutions of those levels on which patches would cost more than they save."""
    windows = defaultdict[Grid, list[Convolution]](list)
    for piece in (piece for table in tables for piece in table.pieces):
        windows[piece.grid] += windows_under(terms_in(piece.columns))
    return {
        grid: terms
        for grid, terms in windows.items()
        if terms and not patches_pay(terms, int(grid.length("HW")[0]))
    }
