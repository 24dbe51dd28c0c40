"""Listing the readings that a model's shapes allow: the families, and combinations of parts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from onnxpost.heads import parts
from onnxpost.heads.facts import Facts
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.fitting import Fit, fits
from onnxpost.heads.grids import Grid, Level, grids, without_grid
from onnxpost.heads.readings import Reading, is_anchored, needs_sizes
from onnxpost.spec.head import Head
from onnxpost.spec.priors import MOST_LEVELS, Priors

_BOX_KEYS = ("box", "coding", "weights", "normalised", "y_first")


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
    if not (grid.priors and needs_sizes(head)):
        return reading
    # Until they are fitted: from two strides wide, each prior of a cell larger than the last.
    sizes = tuple(
        tuple((stride * 2 ** (1 + 2 * at / len(shapes)),) * 2 for at in range(len(shapes)))
        for stride, shapes in grid.priors.levels
    )
    priors = grid.priors.model_copy(update={"sizes": sizes})
    return replace(reading.changed(priors=priors), sizes="placeholder")


def with_stock_anchors(reading: Reading) -> list[Reading]:
    """The reading with each stock set of anchors that is made for its coding and its grid."""
    head, priors = reading.head, reading.head.priors
    if not (priors and priors.sizes and is_anchored(head)):
        return []
    coding = head.box_coding, head.weights
    stock = [h.priors for h in _stock_anchors() if (h.box_coding, h.weights) == coding]
    return [
        replace(reading.changed(priors=priors.model_copy(update={"sizes": sizes})), sizes="stock")
        for sizes in dict.fromkeys(each.sizes for each in stock if each and each.sizes)
        if [*map(len, sizes)] == [*map(len, priors.sizes)] and sizes != priors.sizes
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
