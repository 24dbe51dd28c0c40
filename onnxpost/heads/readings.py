"""The readings that a model's shapes allow: a head, and the outputs that it reads."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from onnxpost.heads import parts
from onnxpost.heads.facts import Facts, Output
from onnxpost.heads.families import RECOGNISABLE, USUAL_COUNTS
from onnxpost.heads.fitting import Fit, Grid, Level, fits, grids, without_grid
from onnxpost.spec.head import FACTORS, Head
from onnxpost.spec.priors import MOST_LEVELS, Priors

_MOST_QUERIES = 1500
_BOX_KEYS = ("box", "coding", "weights", "normalised", "y_first")
# How much it counts that a reading differs from a family in a part. Others count 1.
_DISTANCES = {
    "axes": 0.25,
    "levels": 0.25,
    "bins": 0.5,
    "number of rows": 2,
    "columns": 1.5,
    "box coding": 1.5,
}


@dataclass(frozen=True, eq=False)
class Reading:
    head: Head  # with nothing left to read from the model
    outputs: tuple[Output, ...]  # in the head's order
    facts: Facts
    family: Head | None = None  # that it was made from; None if it was put together from parts
    guessed_sizes: bool = False  # its priors' sizes only stand in for ones that are yet to be found
    fixed: bool = False  # the user has set its anchors and its keypoints' coding

    @property
    def is_blind(self) -> bool:
        """Whether some output only passes an input on or is all 0, so that values say nothing."""
        return any(output.mean is None for output in self.outputs)

    @property
    def is_transposed(self) -> bool:
        """Whether its one flat tensor has the columns where its family has the anchors."""
        axes = {each.tensors[0].axes for each in (self.head, self.nearest)}
        return len(self.head.tensors) == 1 and axes == {"BNC", "BCN"}

    @property
    def is_dense(self) -> bool:
        """Whether it has too many rows for queries, so that neighbours see the same object."""
        first = self.head.tensors[0]
        rows = math.prod(
            self.outputs[0].shapes_seen[0]["B" in first.axes :]
        ) // self.head.row_width(first)
        return self.head.priors is not None or rows > _MOST_QUERIES

    @property
    def has_anchors(self) -> bool:
        """Whether its priors have sizes in pixels that training may have changed."""
        priors = self.head.priors
        return (
            _is_anchored(self.head)
            and priors is not None
            and not (priors.relative or priors.offsets)
        )

    @cached_property
    def score_key(self) -> Hashable:
        """Equal for readings whose rows and scores are equal, however they decode boxes."""
        head = self.head
        widths = head.num_classes, head.bins, head.keypoints, head.shared_classes
        formula = head.name, head.activation, head.background, head.square_root, head.powers
        return self.outputs, tuple((t.axes, t.columns) for t in head.tensors), widths, formula

    def changed(self, **keys: Any) -> "Reading":
        return replace(self, head=self.head.model_copy(update=keys))

    @cached_property
    def nearest(self) -> Head:
        """The family that this reading differs least from."""
        if self.family:
            return self.family
        return min(RECOGNISABLE, key=lambda family: _distance(self._differences(family)))

    @cached_property
    def differences(self) -> list[str]:
        """The parts in which it is not like that family."""
        return self._differences(self.nearest)

    @property
    def is_trained_alike(self) -> bool:
        """Whether it is that family, at most at another size or cut elsewhere for the export."""
        return {*self.differences} <= {"axes", "levels", "bins", "scores"}

    @cached_property
    def unread(self) -> list[Output]:
        """The outputs that it leaves out, apart from RKNN's sums of the scores."""
        others = [output for output in self.facts.outputs if output not in self.outputs]
        return [output for output in others if "ReduceSum" not in output.last_operators]

    @property
    def may_miss_columns(self) -> bool:
        """Whether an unread output could belong to it. Feature maps add nothing to plain rows."""
        head = self.head
        if head.coded or head.priors is None or any(each.is_map for each in head.tensors):
            return bool(self.unread)
        rows = {
            output.shapes_seen[0][tensor.axes.index("N")]
            for level in head.by_level(self.outputs)
            for tensor, output in level
        }
        return any(rows & {*each.shapes_seen[0]} for each in self.unread)

    @cached_property
    def oddness(self) -> float:
        """How far it is from a family that explains all outputs."""
        return _distance(self.differences) + self.unread_cost

    @cached_property
    def unread_cost(self) -> int:
        """What the unread outputs add to the oddness. Auxiliary heads come last."""
        first_unread = min(
            map(self.facts.outputs.index, self.unread), default=len(self.facts.outputs)
        )
        later = any(self.facts.outputs.index(output) > first_unread for output in self.outputs)
        return min(len(self.unread), 3) + later

    def _differences(self, family: Head) -> list[str]:
        own, usual = self._parts, _parts_of_family(family)
        found = [name for name, part in usual.items() if part not in (None, own[name])]
        counts = {
            "levels": self.head.priors and len(self.head.priors.levels),
            "bins": self.head.bins,
        }
        if family.defaults.get("nms") == "none" and self.is_dense:
            found.append("number of rows")
        counted = USUAL_COUNTS.get(family.name, {})
        return found + [name for name, count in counted.items() if counts[name] not in count]

    @cached_property
    def _parts(self) -> dict[str, Any]:
        return _parts_of(self.head)

    def finished(self) -> Head:
        """The head, validated, with the name and the conventions of the nearest family."""
        family, head = self.nearest, self.head
        if self.family is None:
            taken = ["defaults", "clip", "name"]
            if all(head.has(factor) == family.has(factor) for factor in FACTORS):
                taken += ["square_root", "powers"]
            head = head.model_copy(update={key: getattr(family, key) for key in taken})
            if self.is_dense and head.defaults.get("nms") == "none":
                head = head.model_copy(update={"defaults": head.defaults | {"nms": "hard"}})
        return Head.parse(head.model_dump())


def _distance(differences: Sequence[str]) -> float:
    return sum(_DISTANCES.get(name, 1) for name in differences)


def _parts_of(head: Head) -> dict[str, Any]:
    priors = head.priors
    return {
        "columns": (sorted(tensor.columns for tensor in head.tensors), head.shared_classes),
        "axes": {tensor.axes.lstrip("B") for tensor in head.tensors},
        "box coding": (head.box, head.coding, head.weights, head.bins == 1),
        "units": head.normalised,
        "order of x and y": head.y_first,
        "grid": priors and (head.coded or _per_cell(priors)),
        "priors": head.coded and priors and (priors.offset, priors.step, _per_cell(priors)),
        "anchors": priors.sizes or () if head.coded and priors else (),
        "scores": head.activation,
        "background": head.background,
    }


_FAMILY_PARTS: dict[int, dict[str, Any]] = {}


def _parts_of_family(family: Head) -> dict[str, Any]:
    """None for the parts that a family leaves open."""
    usual = _FAMILY_PARTS.get(id(family)) or _parts_of(family)
    return usual | {"anchors": None} if _needs_sizes(family) else usual


def _per_cell(priors: Priors) -> int:
    return len(priors.sizes[0]) if priors.sizes else priors.per_cell


def is_yolo_coding(head: Head) -> bool:
    """Whether a sigmoid keeps a box's centre near its cell."""
    return head.coded and head.box != "distances" and "sigmoid" in head.box_coding.centre


def _is_anchored(head: Head) -> bool:
    return is_yolo_coding(head) or head.weights != (1, 1, 1, 1)


def _needs_sizes(head: Head) -> bool:
    """Whether it has no sizes, or priors of one pixel that only say how many a cell has."""
    sizes = head.priors.sizes if head.priors else None
    return _is_anchored(head) and (sizes is None or sizes[0][0] == (1, 1))


def of_families(families: Sequence[Head], facts: Facts, any_axes: bool) -> list[Reading]:
    """The families as they are, with the counts that the shapes give."""
    readings = []
    for family in families:
        own = [
            _reading(family, grid, fit, facts, family)
            for grid in grids(family.priors, facts, family.input_size)
            for fit in fits(family, grid.levels, facts, any_axes)
            if not fit.other_level
        ]
        if not family.coded:
            grid, taken = without_grid(family, facts), {(r.outputs, r.head.tensors) for r in own}
            own += [
                _reading(family, grid, fit, facts, family)
                for fit in fits(family, grid.levels, facts, any_axes)
                if (fit.outputs, fit.sizes["tensors"]) not in taken and not fit.other_level
            ]
        readings += own
    return readings


def of_parts(facts: Facts, has_scores: Callable[[Reading], bool]) -> Iterator[Reading]:
    """Every combination of columns, scores, box coding and priors that the shapes allow.

    There are very many, so only those are completed with boxes for which `has_scores` holds.
    """

    @cache
    def with_scores(levels: tuple[Level, ...], bins: int | None) -> list[Reading]:
        sharing = len({level.per_cell for level in levels}) == 1 and levels[0].per_cell > 1
        heads = [
            h.model_copy(update={"bins": bins})
            for h in _column_orders()
            if sharing or not h.shared_classes
        ]
        grid = Grid(Priors(per_cell=levels[0].per_cell), levels, None)
        found = [
            _reading(head, grid, fit, facts)
            for head in heads
            for fit in fits(head, levels, facts, any_axes=True)
            if (bins or fit.sizes.get("bins", 1) > 1) and not fit.other_level
        ]
        scored = (each.changed(**part) for each in found for part in _score_parts(each.head))
        return [*filter(has_scores, scored)]

    usual = [grid for count in (1, 3, 2) for grid in grids(Priors(per_cell=count), facts)]
    for box in _known_boxes() + _boxes_in_graph(facts):
        own = grids(box.priors, facts) if box.coded else [*usual, without_grid(box, facts)]
        keys, taken = {key: getattr(box, key) for key in _BOX_KEYS}, set()
        for grid in own:
            for each in with_scores(grid.levels, box.bins):
                if box.coded or not (each.head.shared_classes or each.score_key in taken):
                    taken.add(each.score_key)
                    yield _reading(each.head, grid, Fit(keys, each.outputs), facts)


def _score_parts(head: Head) -> list[parts.Part]:
    several = head.has("classes") and head.width("classes") > 1
    return [
        part
        for part in parts.SCORES
        if several or (part["activation"] != "softmax" and part["background"] == "none")
    ]


def _reading(head: Head, grid: Grid, fit: Fit, facts: Facts, family: Head | None = None) -> Reading:
    size = head.input_size or grid.assumed_size
    head = head.model_copy(update=fit.sizes | {"priors": grid.priors, "input_size": size})
    reading = Reading(head, fit.outputs, facts, family)
    if not (grid.priors and _needs_sizes(head)):
        return reading
    # Until they are fitted: from two strides wide, each prior of a cell larger than the last.
    sizes = tuple(
        tuple((stride * 2 ** (1 + 2 * at / len(shapes)),) * 2 for at in range(len(shapes)))
        for stride, shapes in grid.priors.levels
    )
    priors = grid.priors.model_copy(update={"sizes": sizes})
    return replace(reading.changed(priors=priors), guessed_sizes=True)


def with_stock_anchors(reading: Reading) -> list[Reading]:
    """The reading with each stock set of anchors that is made for its coding and its grid."""
    head, priors = reading.head, reading.head.priors
    if not (priors and priors.sizes and _is_anchored(head)):
        return []
    coding = head.box_coding, head.weights
    stock = [h.priors for h in _stock_anchors() if (h.box_coding, h.weights) == coding]
    return [
        replace(
            reading.changed(priors=priors.model_copy(update={"sizes": sizes})), guessed_sizes=False
        )
        for sizes in dict.fromkeys(each.sizes for each in stock if each and each.sizes)
        if [*map(len, sizes)] == [*map(len, priors.sizes)]
    ]


def _heads(boxes: Iterable[parts.Part]) -> list[Head]:
    base = {"name": "custom"} | parts.tensors("BNC", "box classes")
    return [Head.parse(base | part) for part in boxes]


@cache
def _stock_anchors() -> list[Head]:
    return _heads(parts.STOCK_ANCHORS)


@cache
def _known_boxes() -> list[Head]:
    return _heads(parts.PLAIN_BOXES + parts.CODED_BOXES + parts.ANCHORED_BOXES)


def _boxes_in_graph(facts: Facts) -> list[Head]:
    """Codings for uneven numbers of priors in a cell, which the last layers' channels show."""
    counts = {
        tuple(channels // width for channels in output.last_channels)
        for output in facts.outputs
        if (width := output.shape[-1]) and not any(each % width for each in output.last_channels)
    }
    uneven = sorted(each for each in counts if len({*each}) > 1 and len(each) <= MOST_LEVELS)
    return _heads(box for per_cell in uneven for box in parts.for_priors(per_cell))


@cache
def _column_orders() -> list[Head]:
    """A head for each order of columns that a family has, or that is known from elsewhere."""
    known = [
        (tuple(" ".join(tensor.columns) for tensor in head.tensors), head.shared_classes)
        for head in RECOGNISABLE
        if not head.has("unused")
    ] + [(columns, False) for columns in parts.OTHER_COLUMNS]
    distinct = {(tuple(sorted(columns)), shared) for columns, shared in known}
    base = {"name": "custom", "priors": {}}
    return [
        Head.parse(base | parts.tensors("BNC", *columns) | {"shared_classes": shared})
        for columns, shared in sorted(distinct)
    ]


_FAMILY_PARTS.update({id(head): _parts_of(head) for head in RECOGNISABLE})
