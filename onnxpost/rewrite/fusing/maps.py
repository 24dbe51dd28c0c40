"""The dense tensors, rearranged as tables with a row for each cell."""

import math
from collections.abc import Callable, Sequence

from onnxpost.graphs import Graph, Value
from onnxpost.graphs.core.value import Size
from onnxpost.rewrite.fusing.expressions import DenseChannels, DenseTensor, Expression
from onnxpost.rewrite.fusing.index_map import Grid
from onnxpost.rewrite.fusing.tensor_info import TensorInfo


class Maps:
    """Those tables and the sizes of their grids. Make it outside the loop over images."""

    def __init__(
        self,
        graph: Graph,
        info: TensorInfo,
        exprs: Sequence[Expression],
        rename: Callable[[str], str],
    ) -> None:
        self.graph, self._info, self._rename = graph, info, rename
        self._sizes: dict[Grid, dict[str, Size]] = {}
        self.tables: dict[DenseTensor | DenseChannels, Value] = {}  # [cells, width]
        stored = [expr for expr in exprs if isinstance(expr, DenseTensor)]
        for expr in sorted(stored, key=lambda expr: not expr.is_map):
            table = self._from_map(expr) if expr.is_map else self._rearranged(expr)
            self.add(expr, table)

    def add(self, expr: DenseTensor | DenseChannels, values: Value) -> None:
        """Store an expression's values, which are ordered cell by cell."""
        # onnxruntime crashes on moving a DequantizeLinear into a subgraph. Flatten stops that move.
        table = self.graph.op("Flatten", values.reshape(-1, expr.width))
        self.tables[expr] = table.named("cells")

    def size(self, grid: Grid, dims: str) -> Size:
        """The product of these lengths of a grid."""
        return math.prod(self._sizes[grid][dim] for dim in dims)

    def _tensor(self, name: str) -> Value:
        shape = [None if len({*each}) > 1 else each[0] for each in self._info.shapes[name].tolist()]
        return self.graph.existing(self._rename(name), shape, self._info.dtypes[name])

    def _from_map(self, expr: DenseTensor) -> Value:
        # onnxruntime folds this into the step that leaves its NCHWc format.
        table = self._tensor(expr.name).transpose(0, 2, 3, 1)
        self._sizes.setdefault(expr.grid, {dim: table.size(i) for i, dim in enumerate("BHW")})
        return table

    def _rearranged(self, expr: DenseTensor) -> Value:
        tensor = self._tensor(expr.name)
        if (at := expr.concat_axis) is not None:
            start = sum(self.size(grid, dims) * count for grid, dims, count in expr.before)
            length = self.size(expr.grid, expr.axes[at].dims) * expr.counts[at]
            axis_in_tensor = at - (len(expr.axes) - tensor.rank)  # it may have been broadcast
            tensor = tensor[(*[slice(None)] * axis_in_tensor, slice(start, start + length))]
        factors: list[str | int] = []
        for axis, count in zip(expr.axes, expr.counts, strict=True):
            factors += [f for f in (count // axis.inner, *axis.dims, axis.inner) if f != 1]
        if not expr.dims:
            return tensor
        sizes = [self.size(expr.grid, f) if isinstance(f, str) else f for f in factors]
        cells = [factors.index(dim) for dim in "BHW" if dim in factors]
        numbers = [at for at, factor in enumerate(factors) if isinstance(factor, int)]
        return tensor.reshape(*sizes).transpose(*cells, *numbers)
