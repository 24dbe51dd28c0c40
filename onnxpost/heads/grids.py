"""The pyramids of grids whose anchors a model's outputs have, going by their shapes."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple, get_args

from onnxpost.heads.facts import Facts, Output
from onnxpost.heads.pictures import ImageSize
from onnxpost.spec.head import SHARING_AXES, Axes, Head
from onnxpost.spec.priors import Priors

# Runs of doubling strides, the commonest first.
_PYRAMIDS = [
    *(tuple(finest << level for level in range(n)) for finest in (8, 4, 16) for n in (3, 4, 5)),
    (4, 8, 16, 32, 64, 128),
    (16, 32),
    (8, 16),
    *((stride,) for stride in (8, 4, 16, 32)),
]
# What a model that takes no image is tried at: squares, then 4:3.
_LIKELY_SIZES = [(n, n) for n in (*range(32, 2049, 32), 300)] + [(240, 320), (480, 640)]


class Level(NamedTuple):
    """What the outputs of one level, or of all levels joined, must be like. None: anything."""

    per_cell: int = 1
    anchors: tuple[int, ...] | None = None  # in each run
    sides: ImageSize | None = None


class Grid(NamedTuple):
    priors: Priors | None  # with strides; None where the anchors fill no grid
    levels: tuple[Level, ...]
    assumed_size: ImageSize | None  # of a model that takes no image


class OutputTable(NamedTuple):
    """An output under one meaning of its axes."""

    output: Output
    axes: Axes
    channels: int
    stacked: int  # anchors that share the axis C


@lru_cache(256)
def grids(priors: Priors | None, facts: Facts, input_size: ImageSize | None = None) -> list[Grid]:
    """The strides at which some outputs have these priors' anchors, level by level or joined."""
    is_fed = bool(facts.image_sizes) and not input_size
    stated, found = input_size or facts.stated_size, []
    for each in _with_strides(priors):
        if is_fed:
            found += [
                Grid(each, levels, None) for levels in _filled(each, facts.image_sizes, facts)
            ]
            continue
        for size in [stated] if stated else _sizes_to_try(each, facts):
            found += [Grid(each, levels, size) for levels in _filled(each, (size,), facts)]
    return found


def _filled(
    priors: Priors, sizes: tuple[ImageSize, ...], facts: Facts
) -> Iterator[tuple[Level, ...]]:
    """The levels of these priors, apart and then joined, if each has an output of its shape."""

    def tables(level: Level) -> list[OutputTable]:
        return tables_of(facts, level, False) + tables_of(facts, level, True)

    apart = levels_of(priors, sizes)
    # By their number alone, the anchors of one level or of single cells fit too much.
    if len(apart) == 1:
        if any(priors.sizes or "H" in table.axes for table in tables(apart[0])):
            yield apart
        return
    if all(map(tables, apart)):
        yield apart
    totals = map(sum, zip(*(level.anchors or () for level in apart), strict=True))
    joined = Level(apart[0].per_cell, tuple(totals))
    if (priors.sizes or sum(level.sides == (1, 1) for level in apart) <= 1) and tables(joined):
        yield (joined,)


def without_grid(head: Head, facts: Facts) -> Grid:
    """For plain boxes, which need none. Only a user's list of outputs tells of several levels."""
    levels = (len(facts.outputs) - head.has("coefficients")) // len(head.tensors)
    assumed = None if facts.image_sizes else head.input_size or facts.stated_size
    return Grid(None, (Level(),) * (max(levels, 1) if facts.ordered else 1), assumed)


def _with_strides(priors: Priors | None) -> list[Priors]:
    if priors is None or priors.strides:
        return [priors] if priors else []
    possible = [each for each in _PYRAMIDS if not priors.sizes or len(each) == len(priors.sizes)]
    return [priors.model_copy(update={"strides": strides}) for strides in possible]


def _sizes_to_try(priors: Priors, facts: Facts) -> list[ImageSize]:
    """For a model that takes no image: maps tell the size, and flat tensors narrow it down."""
    unbatched = (each.shape[1:] if len(each.shape) > 2 else each.shape for each in facts.outputs)
    if any(None in shape for shape in unbatched):
        return []  # the grids would vary, and nothing would say how
    strides = [stride for stride, _ in priors.levels]
    shapes = [output.shapes_seen[0] for output in facts.outputs]
    sides = [shape[at : at + 2] for shape in shapes if len(shape) > 3 for at in (2, 1)]
    sizes = [(rows * strides[0], columns * strides[0]) for rows, columns in dict.fromkeys(sides)]
    if (strides[0] != 8 or len(strides) < 3) and not priors.sizes:
        return sizes
    lengths, smallest = {n for shape in shapes for n in shape}, 32 if len(strides) == 3 else 256
    for size in _LIKELY_SIZES:
        counts = [level.anchors[0] for level in levels_of(priors, (size,)) if level.anchors]
        if size[1] >= smallest and lengths & {counts[0], sum(counts)}:
            sizes.append(size)
    return sizes


@lru_cache(4096)
def levels_of(priors: Priors, sizes: tuple[ImageSize, ...]) -> tuple[Level, ...]:
    levels = []
    for stride, shapes in priors.levels:
        sides = [(priors.side(h, stride), priors.side(w, stride)) for h, w in sizes]
        anchors = tuple(rows * columns * len(shapes) for rows, columns in sides)
        levels.append(Level(len(shapes), anchors, sides[0]))
    return tuple(levels)


@lru_cache(4096)
def tables_of(facts: Facts, level: Level, shared_classes: bool) -> list[OutputTable]:
    """Each output that has this level's anchors, under each meaning of its axes that gives them."""
    tables = []
    for output, axes in product(facts.outputs, get_args(Axes)):
        if len(output.shape) != len(axes) or (shared_classes and axes not in SHARING_AXES):
            continue
        runs = [dict(zip(axes, shape, strict=False)) for shape in output.shapes_seen]
        channels = dict(zip(axes, output.shape, strict=True)).get("C", 1)
        stacked = level.per_cell if axes in ("BCHW", "BHWC") or shared_classes else 1
        if not channels or (channels % stacked and not shared_classes):
            continue
        per_cell = 1 if axes == "BNAC" else level.per_cell
        usual = runs[0].get("A", 1) in (1, per_cell) and runs[0].get("B", 1) in (1, facts.batch)
        if usual and _has_anchors(runs, stacked, level):
            tables.append(OutputTable(output, axes, channels, stacked))
    return tables


def _has_anchors(runs: Sequence[dict[str, int]], stacked: int, level: Level) -> bool:
    """Whether a tensor, whose axes had these lengths in each run, has the anchors of a level."""
    if level.anchors is None:
        return True
    if "H" in runs[0] and level.sides != (runs[0]["H"], runs[0]["W"]):
        return False
    counts = [stacked * math.prod(run.get(letter, 1) for letter in "NAHW") for run in runs]
    return all(a == b for a, b in zip(counts, level.anchors, strict=False))
