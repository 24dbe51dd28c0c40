"""Listing the readings that a model's shapes allow: the families, and combinations of parts."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from onnxpost.heads import parts
from onnxpost.heads.facts import Facts
from onnxpost.heads.families import RECOGNISABLE
from onnxpost.heads.readings import Reading, is_yolo_coding, needs_sizes
from onnxpost.heads.shapes import Fit, Grid, Level, fits, grids, without_grid
from onnxpost.spec.head import Head
from onnxpost.spec.priors import Priors

_BOX_KEYS = ("box", "coding", "weights", "normalised", "y_first")


def of_families(families: Sequence[Head], facts: Facts, any_axes: bool) -> Iterator[Reading]:
    """The families as they are, with the counts that the shapes give."""
    for family in families:
        taken = set[object]()  # plain boxes do without a grid only if they fill none
        plain = [] if family.coded else [without_grid(family, facts)]
        for grid in grids(family.priors, facts, family.input_size) + plain:
            for keys, outputs in fits(family, grid.levels, facts, any_axes):
                if grid.priors:
                    taken.add((keys["tensors"], outputs))
                if grid.priors or (keys["tensors"], outputs) not in taken:
                    yield _reading(family, grid, (keys, outputs), facts, family)


def of_parts(facts: Facts, has_scores: Callable[[Reading], bool]) -> Iterator[Reading]:
    """Every combination of columns, scores, box coding and priors that the shapes allow.

    There are very many, so only those are completed with boxes for which `has_scores` holds.
    """

    @cache
    def with_scores(levels: tuple[Level, ...], bins: int | None) -> list[Reading]:
        sharing = len({level.per_cell for level in levels}) == 1 and levels[0].per_cell > 1
        grid = Grid(Priors(per_cell=levels[0].per_cell), levels, None)
        found = [
            _reading(head, grid, fit, facts)
            for head in _column_orders(bins)
            if sharing or not head.shared_classes
            for fit in fits(head, levels, facts, any_axes=True)
            if bins or fit[0].get("bins", 1) > 1
        ]
        scored = (each.changed(**part) for each in found for part in _score_parts(each.head))
        return [*filter(has_scores, scored)]

    usual = [grid for count in (1, 3, 2) for grid in grids(Priors(per_cell=count), facts)]
    for box in _boxes():
        keys, taken = {key: getattr(box, key) for key in _BOX_KEYS}, set()
        for grid in grids(box.priors, facts) if box.coded else [*usual, without_grid(box, facts)]:
            for each in with_scores(grid.levels, box.bins):
                if box.coded or not (each.head.shared_classes or each.score_key in taken):
                    taken.add(each.score_key)
                    yield _reading(each.head, grid, (keys, each.outputs), facts)


def _score_parts(head: Head) -> list[parts.Part]:
    has_several = head.has("classes") and head.width("classes") > 1
    return parts.SCORES + parts.SCORES_OF_SEVERAL * has_several


def _reading(head: Head, grid: Grid, fit: Fit, facts: Facts, family: Head | None = None) -> Reading:
    size, (keys, outputs) = head.input_size or grid.assumed_size, fit
    head = head.model_copy(update=keys | {"priors": grid.priors, "input_size": size})
    reading = Reading(head, outputs, facts, family)
    if not (grid.priors and needs_sizes(head)):
        return reading
    # Until they are fitted: from two strides wide, each prior of a cell larger than the last.
    sizes = [
        [(stride * 2 ** (1 + 2 * at / len(shapes)),) * 2 for at in range(len(shapes))]
        for stride, shapes in grid.priors.levels
    ]
    return reading.with_sizes(sizes, "placeholder")


def with_stock_sizes(reading: Reading) -> list[Reading]:
    """With each stock set of prior sizes that is made for its coding and its grid."""
    own = reading.head.priors and reading.head.priors.sizes
    stock = parts.YOLO_ANCHORS.values() if is_yolo_coding(reading.head) else parts.FACE_SIZES
    suiting = (each for each in stock if [*map(len, each)] == [*map(len, own or ())])
    return [reading.with_sizes(sizes, "stock") for sizes in suiting]


@cache
def _boxes() -> list[Head]:
    base = {"name": "custom"} | parts.tensors("BNC", "box classes")
    return [Head.parse(base | box) for box in parts.BOXES]


@cache
def _column_orders(bins: int | None) -> list[Head]:
    """A head for each order of columns that a family has, or that is known from elsewhere."""
    usable = (head for head in RECOGNISABLE if not head.has("unused"))
    known = [([" ".join(t.columns) for t in head.tensors], head.shared_classes) for head in usable]
    known += [([*columns], False) for columns in parts.OTHER_COLUMNS]
    distinct = {(tuple(sorted(columns)), shared) for columns, shared in known}
    base = {"name": "custom", "priors": {}}
    keys = (parts.tensors("BNC", *each) | {"shared_classes": s} for each, s in sorted(distinct))
    return [Head.parse(base | each).model_copy(update={"bins": bins}) for each in keys]
