"""Following the rows that old post-processing selects back to tensors with a row for each anchor.

Exports filter by score, take the top k and run NMS, and may decode or rescale boxes between those
steps. Leaving out each selection, and repeating the arithmetic, gives the same for every anchor.
"""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.operators import COMPARISONS, GATHERS, MOVING, RESHAPING, SHAPE_ONLY
from onnxpost.model.runtime import Tensors
from onnxpost.model.structure import attributes_of, copy_of, downstream, subgraphs, upstream
from onnxpost.model.tensors import Watcher
from onnxpost.model.view import GraphView

_INDEXING = {"NonMaxSuppression", "NonZero", "TopK"}
_FILLING = {"", "Constant", "ConstantOfShape"}  # the first stands for an initializer


class Unreadable(Exception):
    """The old post-processing does something that we cannot follow. The message says what."""


def is_nms(node: onnx.NodeProto) -> bool:
    """ONNX's operator, or what may be a plugin such as TensorRT's EfficientNMS_TRT."""
    return "NonMaxSuppression" in node.op_type or "NMS" in node.op_type.upper()


def holds_nms(node: onnx.NodeProto) -> bool:
    return is_nms(node) or any(is_nms(inner) for body in subgraphs(node) for inner in body.node)


class Selection(GraphView):
    """The old post-processing of a model, in a copy to which the nodes for all anchors are added.

    `nms` holds the outputs of the nodes that suppress.
    """

    def __init__(self, original: onnx.ModelProto, nms: Collection[str]) -> None:
        self.original, self.model = original, copy_of(original)
        super().__init__(graph := self.model.graph, "restored")
        network = self.network(nms)
        computed = downstream(graph, (name for name in network if self.is_layer(self.source(name))))
        for node in [n for n in graph.node if n.op_type == "If" and network.isdisjoint(n.output)]:
            # It guards against empty input, and one branch does the work.
            for branch in attributes_of(node).values():
                if any(inner.op_type in {*_INDEXING, "ReduceSum"} for inner in branch.node):
                    self.inline(node, branch, [])
                    break
        after = (node for node in graph.node if network.isdisjoint(node.output))
        self.nodes = nodes = [node for node in after if node.op_type != "Constant"]
        self._filters = {n.output[0] for n in nodes if self.threshold(n) and n.input[0] in computed}
        self._filters |= {node.output[0] for node in nodes if node.op_type == "TopK"}
        starts = [n for n in nodes if n.op_type in _INDEXING or self._unpadded(n) != n.input[:]]
        self.selected = downstream(graph, {*self._filters, *(o for n in starts for o in n.output)})
        self.picks = downstream(graph, [*nms, *(n.output[0] for n in self.nodes if is_nms(n))])
        self._joins = {node.output[0] for node in self.nodes if self._joins_levels(node)}
        self._copies: dict[bytes, list[str]] = {}
        self.twins: dict[str, str] = {}  # for each tensor for all anchors, the one that it repeats

    def threshold(self, node: onnx.NodeProto) -> float | None:
        """The float constant with which a comparison compares."""
        limit = self.scalar(node.input, 1) if node.op_type in COMPARISONS else None
        return limit if isinstance(limit, float) else None

    def is_selecting(self, node: onnx.NodeProto) -> bool:
        """Whether a node takes rows at indices that depend on the scores."""
        return node.op_type in GATHERS and node.input[1] in self.selected

    def data_inputs(self, node: onnx.NodeProto) -> list[str]:
        """The inputs whose values reach a node's output: no indices, shapes, masks or padding."""
        is_zeroed = node.op_type == "Mul" and self.scalar(node.input, 1) == 0
        if node.op_type in SHAPE_ONLY | COMPARISONS or is_zeroed:
            return []
        if node.op_type in {*MOVING, *GATHERS, "TopK", "Pad"} - {"Concat"}:
            return node.input[:1]
        if masks := self.masks(node):
            others = (name for name in node.input if name not in masks)
            return [name for name in others if self.source(name, MOVING).op_type not in _FILLING]
        return [name for name in self._unpadded(node) if name]

    def masks(self, node: onnx.NodeProto) -> list[str]:
        """The inputs by which a Mul or a Where blanks out rows."""
        operands = node.input if node.op_type in ("Mul", "Where") else []
        through = RESHAPING | {"Not", "Expand"}
        tests = COMPARISONS | {"Equal", "And"}
        return [name for name in operands if self.source(name, through).op_type in tests]

    def is_label(self, name: str) -> bool:
        """Whether a tensor holds class numbers or indices."""
        node = self.source(name := self.origin(name, MOVING | GATHERS))
        if (table := self.value(name)) is not None:
            return table.size > 1 and table.dtype.kind == "i"
        is_index = node.op_type == "TopK" and name == node.output[1]
        return is_index or node.op_type in ("ArgMax", "Mod", "ConstantOfShape", "Range", "NonZero")

    def levels(self, name: str) -> int:
        """In how many separately selected parts the rows of a tensor come."""
        needed = upstream(self.graph, [name])
        return max((len(self.made_by[join].input) for join in self._joins & needed), default=1)

    def all_rows(self, name: str, level: int) -> str:
        """A tensor that has for each anchor of a level what `name` has for the selected ones."""
        while name in self.selected:
            node = self.made_by[name]
            if (earlier := self._passed_on(node, name, level)) or node.op_type in RESHAPING:
                name = earlier or node.input[0]
            else:
                return self._repeat(name, level, {})
        return name

    def all_rows_of_output(self, name: str, level: int, boxes: Collection[str]) -> str:
        """As `all_rows`, with 0 in the columns that do not derive from `boxes`, such as labels."""
        known: dict[str, str] = {}
        for node in self.nodes:
            if node.op_type == "Concat" and node.output[0] in boxes:
                own = next(each for each in node.input if each in boxes)
                for other in {*node.input} & self.picks - {*boxes}:
                    rows = self._repeat(own, level, known)
                    column = self.add("Gather", rows, np.array([0]), axis=-1)
                    known[other] = self.add("Sub", column, column)
        return self._repeat(name, level, known)

    def _repeat(self, name: str, level: int, known: dict[str, str]) -> str:
        if name in self.selected and name not in known:
            node = self.made_by[name]
            if earlier := self._passed_on(node, name, level):
                known[name] = self._like_selected(self._repeat(earlier, level, known), node)
            elif node.op_type in {*_INDEXING, *COMPARISONS, "If", "Loop", "Unique"}:
                raise Unreadable(f"its boxes or scores come out of a {node.op_type} node")
            else:
                inputs = [self._repeat(each, level, known) for each in node.input]
                twin = helper.make_node(node.op_type, inputs, [""] * len(node.output))
                twin.attribute.extend(node.attribute)
                key = twin.SerializeToString()  # SSD selects for each class among the same boxes
                self._copies[key] = self._copies.get(key) or self.append(twin)
                known |= zip(node.output, self._copies[key], strict=True)
                self.twins[known[name]] = name
        return known.get(name, name)

    def _passed_on(self, node: onnx.NodeProto, name: str, level: int) -> str | None:
        """The input of which a node's output `name` holds some rows, if that is all it does."""
        if node.output[0] in self._joins:
            return node.input[level % len(node.input)]
        data = self.data_inputs(node)
        masked = node.op_type in ("Mul", "Where", "Concat") and len(data) == 1 < len(node.input)
        top = node.op_type == "TopK" and name == node.output[0]
        return data[0] if masked or top or self.is_selecting(node) else None

    def _like_selected(self, rows: str, node: onnx.NodeProto) -> str:
        """All `rows`, with the axes that a gather gives to some of them."""
        if node.op_type not in ("Gather", "GatherND") or node.output[0] not in self._gathered:
            return rows
        result, indices = self._gathered[node.output[0]], self._gathered[node.input[1]]
        if node.op_type == "Gather" and indices.ndim == 1:
            return rows
        axis = attributes_of(node).get("axis", 0) % (result.ndim - indices.ndim + 1 or 1)
        last = axis + indices.ndim - (1 if node.op_type == "Gather" else 2)
        shape = [*[1] * last, -1, *result.shape[last + 1 :]]
        key = repr((rows, shape)).encode()
        self._copies[key] = self._copies.get(key) or [self.add("Reshape", rows, np.array(shape))]
        return self._copies[key][0]

    @cached_property
    def _gathered(self) -> Tensors:
        """The indices and results of the gathers, from one run."""
        gathers = [node for node in self.original.graph.node if self.is_selecting(node)]
        names = sorted({name for node in gathers for name in (node.input[1], node.output[0])})
        return Watcher(self.original, names)(made_up_feeds(self.original))

    def _joins_levels(self, node: onnx.NodeProto) -> bool:
        parts = self._unpadded(node) if node.op_type == "Concat" else []
        if len(parts) < 2 or node.output[0] not in self.selected - self.picks:
            return False
        if {self.source(name, MOVING).op_type for name in parts} & {*SHAPE_ONLY, "Constant", ""}:
            return False
        filters = [upstream(self.graph, [name]) & self._filters for name in parts[:2]]
        return filters[0] != filters[1]

    def _unpadded(self, node: onnx.NodeProto) -> list[str]:
        if node.op_type != "Concat" or self.source(node.input[0]).op_type == "ConstantOfShape":
            return list(node.input)
        return [name for name in node.input if self.source(name).op_type != "ConstantOfShape"]
