"""The tensors that stay whole, as tables with a row for each cell."""

import math
from collections.abc import Callable, Sequence

from onnxpost.graphs import Graph, Value
from onnxpost.graphs.value import Size
from onnxpost.splice.fuse.layout import Grid
from onnxpost.splice.fuse.survey import Survey
from onnxpost.splice.fuse.terms import Everywhere, Stored, Term


class Maps:
    """Make it outside the loop over images, so that a batch is rearranged only once."""

    def __init__(
        self, graph: Graph, survey: Survey, terms: Sequence[Term], rename: Callable[[str], str]
    ) -> None:
        self.graph, self._survey, self._rename = graph, survey, rename
        self._sizes: dict[Grid, dict[str, Size]] = {}
        self.tables: dict[Stored | Everywhere, Value] = {}  # [cells, width]
        stored = [term for term in terms if isinstance(term, Stored)]
        for term in sorted(stored, key=lambda term: not term.is_map):
            table = self._from_map(term) if term.is_map else self._rearranged(term)
            self.tables[term] = table.reshape(-1, term.width).named("cells")

    def size(self, grid: Grid, letters: str) -> Size:
        """The product of these lengths of a grid."""
        return math.prod(self._sizes[grid][letter] for letter in letters)

    def _tensor(self, name: str) -> Value:
        shape = [
            None if len({*each}) > 1 else each[0] for each in self._survey.shapes[name].tolist()
        ]
        return self.graph.existing(self._rename(name), shape, self._survey.dtypes[name])

    def _from_map(self, term: Stored) -> Value:
        # onnxruntime folds this into the step that leaves its blocked layout.
        table = self._tensor(term.name).transpose(0, 2, 3, 1)
        self._sizes.setdefault(term.grid, {letter: table.size(i) for i, letter in enumerate("BHW")})
        return table

    def _rearranged(self, term: Stored) -> Value:
        tensor = self._tensor(term.name)
        if term.joint is not None:
            joint = term.joint - (len(term.axes) - tensor.rank)  # it may have been broadcast
            start = sum(self.size(grid, letters) * count for grid, letters, count in term.before)
            length = self.size(term.grid, term.axes[term.joint].letters) * term.counts[term.joint]
            tensor = tensor[(*[slice(None)] * joint, slice(start, start + length))]
        factors: list[str | int] = []
        for axis, count in zip(term.axes, term.counts, strict=True):
            factors += [f for f in (count // axis.inner, *axis.letters, axis.inner) if f != 1]
        if not term.letters:
            return tensor
        sizes = [self.size(term.grid, f) if isinstance(f, str) else f for f in factors]
        cells = [factors.index(letter) for letter in "BHW" if letter in factors]
        numbers = [at for at, factor in enumerate(factors) if isinstance(factor, int)]
        return tensor.reshape(*sizes).transpose(*cells, *numbers)
