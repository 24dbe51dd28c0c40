"""Every way in which a head can be laid over a model's outputs, going by their shapes."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice, product
from typing import Any, NamedTuple, get_args

from onnxpost.heads.facts import Facts, ImageSize, Output
from onnxpost.heads.tuning import FINALISTS
from onnxpost.spec.head import ROOM_FOR_LABELS, SHARING_AXES, Axes, Head, Tensor
from onnxpost.spec.priors import Priors

# Runs of doubling strides, the commonest first.
_PYRAMIDS = [tuple(finest << at for at in range(n)) for finest in (8, 4, 16) for n in (3, 4, 5)]
_PYRAMIDS += [(4, 8, 16, 32, 64, 128), (16, 32), (8, 16), (8,), (4,), (16,), (32,)]
# What a model that takes no image is tried at: squares, then 4:3.
_LIKELY_SIZES = [(n, n) for n in (*range(32, 2049, 32), 300)] + [(240, 320), (480, 640)]
_USUAL_KEYPOINTS = (17 * 3, 5 * 2, 5 * 3, 4 * 2)  # their columns
_FEW_CLASSES = (1, 2, 3, 4)
_USUAL_BINS, _ANY_BINS = (16, 8, 11, 17), range(1, 65)
# The head's keys that the shapes settle, such as tensors and num_classes, and its outputs in order.
Fit = tuple[dict[str, Any], tuple[Output, ...]]


class Level(NamedTuple):
    """What the outputs of one level, or of all levels joined, must be like."""

    per_cell: int = 1
    anchors: tuple[int, ...] = ()  # in each run; any number will do if there are none
    sides: ImageSize | None = None


class Grid(NamedTuple):
    priors: Priors | None  # with strides; None where the anchors fill no grid
    levels: tuple[Level, ...]
    assumed_size: ImageSize | None  # of a model that takes no image


class _Table(NamedTuple):
    """An output under one meaning of its axes."""

    output: Output
    axes: Axes
    channels: int
    stacked: int  # anchors that share the axis C
    rows: int


@lru_cache(256)
def grids(priors: Priors | None, facts: Facts, input_size: ImageSize | None = None) -> list[Grid]:
    """The strides at which some outputs have these priors' anchors, level by level or joined."""
    if priors is None:
        return []
    if priors.strides is None:
        suiting = (p for p in _PYRAMIDS if not priors.sizes or len(p) == len(priors.sizes))
        placed = (priors.model_copy(update={"strides": strides}) for strides in suiting)
        return [grid for each in placed for grid in grids(each, facts, input_size)]
    if facts.image_sizes and not input_size:
        return [Grid(priors, each, None) for each in _filled(priors, facts.image_sizes, facts)]
    stated = input_size or facts.stated_size
    sizes = [stated] if stated else _sizes_to_try(priors, facts)
    return [Grid(priors, each, size) for size in sizes for each in _filled(priors, (size,), facts)]


def without_grid(head: Head, facts: Facts) -> Grid:
    """For plain boxes, which need none. Only a user's list of outputs tells of several levels."""
    levels = (len(facts.outputs) - head.has("coefficients")) // len(head.tensors)
    assumed = None if facts.image_sizes else head.input_size or facts.stated_size
    return Grid(None, (Level(),) * (max(levels, 1) if facts.ordered else 1), assumed)


def _filled(priors: Priors, sizes: Sequence[ImageSize], facts: Facts) -> list[tuple[Level, ...]]:
    """The levels of these priors, apart and then joined, if each has an output of its shape."""

    def is_met(level: Level) -> bool:
        tables = _tables(facts, level, False) + _tables(facts, level, True)
        # By their number alone, the anchors of one level fit too much.
        return any(len(apart) > 1 or priors.sizes or "H" in table.axes for table in tables)

    apart = _levels(priors, sizes)
    totals = map(sum, zip(*(level.anchors for level in apart), strict=True))
    joins = len(apart) > 1 and (priors.sizes or sum(level.sides == (1, 1) for level in apart) <= 1)
    ways = [apart, *[(Level(apart[0].per_cell, tuple(totals)),)] * bool(joins)]
    return [levels for levels in ways if all(map(is_met, levels))]


def _sizes_to_try(priors: Priors, facts: Facts) -> list[ImageSize]:
    """For a model that takes no image: maps tell the size, and flat tensors narrow it down."""
    if any(None in each.shape[len(each.shape) > 2 :] for each in facts.outputs):
        return []  # the grids would vary, and nothing would say how
    strides = [stride for stride, _ in priors.levels]
    shapes = [output.shapes_seen[0] for output in facts.outputs]
    sides = [shape[at : at + 2] for shape in shapes if len(shape) > 3 for at in (2, 1)]
    sizes = [(rows * strides[0], columns * strides[0]) for rows, columns in dict.fromkeys(sides)]
    is_usual = priors.sizes or (strides[0] == 8 and len(strides) >= 3)
    lengths, smallest = {n for shape in shapes for n in shape}, 32 if len(strides) == 3 else 256
    for size in _LIKELY_SIZES if is_usual else ():
        counts = [level.anchors[0] for level in _levels(priors, [size])]
        if size[1] >= smallest and lengths & {counts[0], sum(counts)}:
            sizes.append(size)
    return sizes


def _levels(priors: Priors, sizes: Sequence[ImageSize]) -> tuple[Level, ...]:
    levels = []
    for stride, shapes in priors.levels:
        sides = [(priors.side(h, stride), priors.side(w, stride)) for h, w in sizes]
        levels.append(Level(len(shapes), tuple(h * w * len(shapes) for h, w in sides), sides[0]))
    return tuple(levels)


@lru_cache(4096)
def _tables(facts: Facts, level: Level, shared_classes: bool) -> list[_Table]:
    """Each output that has this level's anchors, under each meaning of its axes that gives them."""
    tables = []
    for output, axes in product(facts.outputs, SHARING_AXES if shared_classes else get_args(Axes)):
        if len(output.shape) != len(axes):
            continue
        runs = [dict(zip(axes, shape, strict=False)) for shape in output.shapes_seen]
        first, channels = runs[0], output.shape[axes.index("C")] if "C" in axes else 1
        stacked = level.per_cell if axes in ("BCHW", "BHWC") or shared_classes else 1
        rows = [stacked * math.prod(run.get(letter, 1) for letter in "NAHW") for run in runs]
        has_anchors = all(a == b for a, b in zip(rows, level.anchors, strict=False))
        has_sides = not (level.anchors and "H" in axes) or level.sides == (first["H"], first["W"])
        per_cell = 1 if axes == "BNAC" else level.per_cell
        is_usual = first.get("A", 1) in (1, per_cell) and first.get("B", 1) in (1, facts.batch)
        has_rows = has_anchors and has_sides and is_usual
        if has_rows and channels and (shared_classes or channels % stacked == 0):
            tables.append(_Table(output, axes, channels, stacked, rows[0]))
    return tables


def fits(head: Head, levels: Sequence[Level], facts: Facts, any_axes: bool) -> Iterator[Fit]:
    """The ways to give each tensor of each level an output of its own."""
    prototypes: tuple[Output, ...] = ()
    if head.has("coefficients"):
        if not (maps := [output for output in facts.outputs if len(output.shape) == 4]):
            return
        prototypes = (max(reversed(maps), key=lambda each: math.prod(each.shapes_seen[0][2:])),)
        head = head.model_copy(update={"coefficients": prototypes[0].shapes_seen[0][1]})
        queries = {output.shape[1] for output in facts.outputs if len(output.shape) == 3}
        if head.query_masks and head.coefficients not in queries:
            return
    every = (_tables(facts, level, head.shared_classes) for level in levels)
    tables = [[each for each in level if each.output not in prototypes] for level in every]
    options = [
        [t for t in tables[0] if (any_axes or t.axes == tensor.axes) and _counts(head, tensor, t)]
        for tensor in head.tensors
    ]
    labels = head.num_classes or facts.modulus or facts.named_classes or ROOM_FOR_LABELS
    choices = filter(_go_together, islice(product(*options), FINALISTS**2))
    for first in islice(choices, FINALISTS):
        if outputs := _of_all_levels(head, first, tables, facts.ordered):
            pairs = [*zip(head.tensors, first, strict=True)]
            tensors = tuple(each.model_copy(update={"axes": table.axes}) for each, table in pairs)
            keys = {"tensors": tensors, "coefficients": head.coefficients, "num_classes": labels}
            for counts in product(*(_counts(head, *pair, facts) for pair in pairs)):
                yield keys | {k: each[k] for each in counts for k in each}, outputs + prototypes


def _go_together(tables: Sequence[_Table]) -> bool:
    are_apart = len({table.output for table in tables}) == len(tables)
    return are_apart and len({("B" in table.axes, table.rows) for table in tables}) == 1


def _of_all_levels(
    head: Head, first: Sequence[_Table], tables: Sequence[Sequence[_Table]], ordered: bool
) -> tuple[Output, ...]:
    """The outputs, or none. Among equal shapes, every level makes the first one's choice."""

    def form(table: _Table) -> tuple[Axes, int]:
        return table.axes, table.channels // (1 if head.shared_classes else table.stacked)

    def alike(table: _Table, level: Sequence[_Table]) -> list[Output]:
        same = [t.output for t in level if form(t) == form(table) and t.output not in outputs]
        # Exporters list outputs in any order, but scores differ from boxes on every level alike.
        return same if ordered else sorted(same, key=lambda output: output.mean)

    outputs: list[Output] = []
    places = [(table, alike(table, tables[0]).index(table.output)) for table in first]
    for level in tables:
        outputs += [each for table, at in places for each in alike(table, level)[at : at + 1]]
    return tuple(outputs) if len(outputs) == len(tables) * len(first) else ()


def _counts(head: Head, tensor: Tensor, table: _Table, facts: Facts | None = None) -> list[Any]:
    """The keys bins, keypoints and num_classes, in each way that gives the table its width."""
    left_open = {"box": head.bins, "keypoints": head.keypoints, "classes": head.num_classes}
    unknown = [name for name, count in left_open.items() if not count and name in tensor.columns]
    spare, found = table.channels // table.stacked, []
    if head.shared_classes and "classes" in tensor.columns:
        own = sum(head.width(column) for column in tensor.columns if column != "classes")
        spare = table.channels - own * (table.stacked - 1)
    spare -= sum(head.width(column) for column in tensor.columns if column not in unknown)
    # A family can afford to try any number of bins.
    is_free = unknown == ["box"] or (head.name != "custom" and unknown == ["box", "classes"])
    for bins in (_ANY_BINS if is_free else _USUAL_BINS) if "box" in unknown else [0]:
        rest, shapes = spare - 4 * bins, [(0, 0)]
        if "keypoints" in unknown:
            shapes = _keypoint_shapes(rest, "classes" in unknown, facts)
        for shape in shapes if bins != 1 or unknown == ["box"] else ():
            classes = rest - math.prod(shape)
            if classes > (head.background != "none") if "classes" in unknown else classes == 0:
                keys = {"bins": bins, "keypoints": shape[0] and shape, "num_classes": classes}
                found.append({key: count for key, count in keys.items() if count})
    return found


def _keypoint_shapes(columns: int, with_classes: bool, facts: Facts | None) -> list[ImageSize]:
    """The shapes that keypoints can have in so many columns, which they may share with classes."""
    if facts and facts.keypoints:
        return [facts.keypoints]
    classes = (*_FEW_CLASSES, (facts and facts.named_classes) or 1)
    widths = [*(columns - n for n in classes), *_USUAL_KEYPOINTS] if with_classes else [columns]
    shapes = [(n // each, each) for n in widths for each in (3, 2) if n % each == 0 and n >= each]
    return list(dict.fromkeys(shapes))


def why_no_fit(head: Head, facts: Facts) -> str:
    """What the shapes lack that this head needs."""
    if head.has("coefficients") and all(len(output.shape) != 4 for output in facts.outputs):
        return "it has no mask prototypes [B, C, H, W]"
    if len(facts.outputs) < len(head.tensors):
        return f"that has at least {len(head.tensors)} outputs"
    if varying := [output.name for output in facts.outputs if output.shape[-2:] == (None, None)]:
        return (
            f"the columns of {varying[0]} vary with the input, but the number of classes must be "
            "known. Export the model with that axis fixed"
        )
    for tensor in head.tensors:
        if not (suiting := [t for t in _tables(facts, Level(), False) if t.axes == tensor.axes]):
            return f"no output is [{', '.join(tensor.axes)}] with C fixed"
        if not (tensor.is_map or any(_counts(head, tensor, table) for table in suiting)):
            least = head.model_copy(update={"num_classes": head.num_classes or 1})
            more = "at least " if "classes" in tensor.columns and not head.num_classes else ""
            return f"{suiting[0].output.name} should have {more}{least.row_width(tensor)} columns"
    if head.priors is None or not head.coded:
        return "the outputs differ in their number of anchors"
    if not (sizes := (head.input_size,) if head.input_size else facts.image_sizes):
        return "no image can be fed to it, and no usual size gives these grids (set input_size)"
    on = "on {1}×{0}".format(*sizes[0])
    if head.priors.strides is None:
        return f"the outputs fill no pyramid of grids {on}"
    counts = [level.anchors[0] for level in _levels(head.priors, sizes)]
    return f"its priors {on} number {' + '.join(map(str, counts))} = {sum(counts)}"
