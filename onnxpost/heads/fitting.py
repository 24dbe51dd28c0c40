"""Every way in which a head's tensors can be laid over a model's outputs, going by shapes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, product
from typing import Any, NamedTuple, get_args

from onnxpost.heads.facts import Facts, Output
from onnxpost.heads.pictures import ImageSize
from onnxpost.spec.head import ROOM_FOR_LABELS, SHARING_AXES, Axes, Head, Tensor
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
_USUAL_KEYPOINTS = (17 * 3, 5 * 2, 5 * 3, 4 * 2)  # their columns
_FEW_CLASSES = (1, 2, 3, 4)
_USUAL_BINS, _MOST_BINS = (16, 8, 11, 17), 64
_MOST_CHOICES = 24  # among outputs of equal shapes
_MOST_TRIES = 2048


class Level(NamedTuple):
    """What the outputs of one level, or of all levels joined, must be like. None: anything."""

    per_cell: int = 1
    anchors: tuple[int, ...] | None = None  # in each run
    sides: ImageSize | None = None


class Grid(NamedTuple):
    priors: Priors | None  # with strides; None where the anchors fill no grid
    levels: tuple[Level, ...]
    assumed_size: ImageSize | None  # of a model that takes no image


@dataclass(frozen=True)
class Fit:
    sizes: dict[str, Any]  # the head's keys that the shapes settle: tensors, num_classes, ...
    outputs: tuple[Output, ...]  # in the head's order
    other_level: Output | None = None  # one that is left out, and looks like another level


class _Table(NamedTuple):
    """An output under one meaning of its axes."""

    output: Output
    axes: Axes
    channels: int
    stacked: int  # anchors that share the axis C


@lru_cache(256)
def grids(priors: Priors | None, facts: Facts, input_size: ImageSize | None = None) -> list[Grid]:
    """The strides at which some outputs have these priors' anchors, level by level or joined."""
    stated = input_size or facts.stated_size
    fed = () if input_size else facts.image_sizes
    known, found = fed or ((stated,) if stated else ()), []
    for each in _with_strides(priors):
        for sizes in [known] if known else ((size,) for size in _sizes_to_try(each, facts)):
            apart = _levels(each, sizes)
            totals = map(sum, zip(*(level.anchors or () for level in apart), strict=True))
            joined = (Level(apart[0].per_cell, tuple(totals)),)
            # By their number alone, the anchors of one level or of single cells fit too much.
            by_chance = len(apart) == 1 or sum(level.sides == (1, 1) for level in apart) > 1
            flat = bool(each.sizes) or not by_chance
            for levels in [apart, joined][: 1 + (flat and len(apart) > 1)]:
                tables = [_tables(facts, lv, False) + _tables(facts, lv, True) for lv in levels]
                if all(tables) and (
                    flat or len(apart) > 1 or any("H" in t.axes for t in tables[0])
                ):
                    found.append(Grid(each, levels, None if fed else sizes[0]))
    return found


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
    if any(None in output.shape[len(output.shape) > 2 :] for output in facts.outputs):
        return []  # the grids would vary, and nothing would say how
    strides = [stride for stride, _ in priors.levels]
    shapes = [output.shapes_seen[0] for output in facts.outputs]
    sides = [shape[at : at + 2] for shape in shapes if len(shape) > 3 for at in (2, 1)]
    sizes = [(rows * strides[0], columns * strides[0]) for rows, columns in dict.fromkeys(sides)]
    if (strides[0] != 8 or len(strides) < 3) and not priors.sizes:
        return sizes
    lengths, smallest = {n for shape in shapes for n in shape}, 32 if len(strides) == 3 else 256
    for size in _LIKELY_SIZES:
        counts = [level.anchors[0] for level in _levels(priors, (size,)) if level.anchors]
        if size[1] >= smallest and lengths & {counts[0], sum(counts)}:
            sizes.append(size)
    return sizes


@lru_cache(4096)
def _levels(priors: Priors, sizes: tuple[ImageSize, ...]) -> tuple[Level, ...]:
    levels = []
    for stride, shapes in priors.levels:
        sides = [(priors.side(h, stride), priors.side(w, stride)) for h, w in sizes]
        anchors = tuple(rows * columns * len(shapes) for rows, columns in sides)
        levels.append(Level(len(shapes), anchors, sides[0]))
    return tuple(levels)


@lru_cache(4096)
def _tables(facts: Facts, level: Level, shared_classes: bool) -> list[_Table]:
    """Each output that has this level's anchors, under each meaning of its axes that gives them."""
    tables = []
    for output, axes in product(facts.outputs, get_args(Axes)):
        if len(output.shape) != len(axes) or (shared_classes and axes not in SHARING_AXES):
            continue
        runs = [dict(zip(axes, shape, strict=False)) for shape in output.shapes_seen]
        channels = dict(zip(axes, output.shape, strict=True)).get("C", 1)
        stacked = level.per_cell if axes in ("BCHW", "BHWC") or shared_classes else 1
        anchors = [stacked * math.prod(run.get(letter, 1) for letter in "NAHW") for run in runs]
        if (
            channels
            and (shared_classes or channels % stacked == 0)
            and (
                "H" not in axes
                or level.anchors is None
                or level.sides == (runs[0]["H"], runs[0]["W"])
            )
            and all(a == b for a, b in zip(anchors, level.anchors or (), strict=False))
            and runs[0].get("A", 1) in (1, level.per_cell if axes != "BNAC" else 1)
            and runs[0].get("B", 1) in (1, facts.batch)
        ):
            tables.append(_Table(output, axes, channels, stacked))
    return tables


def fits(head: Head, levels: Sequence[Level], facts: Facts, any_axes: bool) -> Iterator[Fit]:
    """The ways to give each tensor of each level an output of its own."""
    prototypes: tuple[Output, ...] = ()
    if head.has("coefficients"):
        if not (maps := [output for output in facts.outputs if len(output.shape) == 4]):
            return
        prototypes = (max(reversed(maps), key=lambda each: math.prod(each.shapes_seen[0][2:])),)
        head = head.model_copy(update={"coefficients": prototypes[0].shapes_seen[0][1]})
    tables = [
        [t for t in _tables(facts, level, head.shared_classes) if t.output not in prototypes]
        for level in levels
    ]
    options = [
        [t for t in tables[0] if (any_axes or t.axes == tensor.axes) and _could_be(head, tensor, t)]
        for tensor in head.tensors
    ]
    choices = (first for first in islice(product(*options), _MOST_TRIES) if _go_together(first))
    for first in islice(choices, _MOST_CHOICES):
        tensors = tuple(
            _with_axes(t, table.axes) for t, table in zip(head.tensors, first, strict=True)
        )
        if outputs := _other_levels(head, first, tables, facts.ordered):
            other_level = _level_left_out(first, outputs + prototypes, facts)
            for counts in _counts(head, first, facts):
                sizes = counts | {"tensors": tensors, "coefficients": head.coefficients}
                yield Fit(sizes, outputs + prototypes, other_level)


@lru_cache(1024)
def _with_axes(tensor: Tensor, axes: Axes) -> Tensor:
    return tensor.model_copy(update={"axes": axes})


def _could_be(head: Head, tensor: Tensor, table: _Table) -> bool:
    return next(_counts_in(head, tensor, table, None), None) is not None


def _go_together(tables: Sequence[_Table]) -> bool:
    def rows(table: _Table) -> tuple[bool, int]:
        anchors = math.prod(table.output.shapes_seen[0]) // table.channels * table.stacked
        return "B" in table.axes, anchors

    return len({table.output for table in tables}) == len(tables) and len({*map(rows, tables)}) == 1


def _other_levels(
    head: Head, first: Sequence[_Table], tables: Sequence[Sequence[_Table]], ordered: bool
) -> tuple[Output, ...] | None:
    """The outputs of all levels. Among equal shapes, every level makes the first one's choice."""

    def width(table: _Table) -> int:
        return table.channels // (1 if head.shared_classes else table.stacked)

    def alike(table: _Table, level: Sequence[_Table], used: Sequence[Output]) -> list[Output]:
        same = [t.output for t in level if (t.axes, width(t)) == (table.axes, width(table))]
        # Exporters list outputs in any order, but scores differ from boxes on every level alike.
        same.sort(key=lambda output: 0 if ordered else output.mean or 0)
        return [output for output in same if output not in used]

    outputs = [table.output for table in first]
    places = [alike(table, tables[0], ()).index(table.output) for table in first]
    for level in tables[1:]:
        free = [alike(table, level, outputs) for table in first]
        if any(place >= len(each) for place, each in zip(places, free, strict=True)):
            return None
        outputs += [each[place] for place, each in zip(places, free, strict=True)]
    return tuple(outputs)


def _level_left_out(first: Sequence[_Table], used: Sequence[Output], facts: Facts) -> Output | None:
    """An output with the columns of one that is read, and about 4 times or 1/4 of its anchors."""

    def sizes(outputs: Iterable[Output], table: _Table) -> dict[Output, int]:
        return {
            each: max(math.prod(each.shapes_seen[0]), 1)
            for each in outputs
            if len(each.shape) == len(table.axes)
            and dict(zip(table.axes, each.shape, strict=True)).get("C", 1) == table.channels
        }

    unread = [output for output in facts.outputs if output not in used]
    for table in first:
        for (output, a), b in product(sizes(unread, table).items(), sizes(used, table).values()):
            if 1.2 < max(a, b) / min(a, b) < 5:
                return output
    return None


def _counts(head: Head, tables: Sequence[_Table], facts: Facts) -> Iterator[dict[str, Any]]:
    """The numbers of classes, bins and keypoints that give these tables their widths."""
    labels = head.num_classes or facts.modulus or facts.named_classes or ROOM_FOR_LABELS
    pairs = zip(head.tensors, tables, strict=True)
    for parts in product(*(_counts_in(head, tensor, table, facts) for tensor, table in pairs)):
        yield {"num_classes": labels} | {key: n for part in parts for key, n in part.items()}


def _counts_in(
    head: Head, tensor: Tensor, table: _Table, facts: Facts | None
) -> Iterator[dict[str, Any]]:
    left_open = {"box": head.bins, "keypoints": head.keypoints, "classes": head.num_classes}
    unknown = [name for name, count in left_open.items() if not count and name in tensor.columns]
    spare = table.channels // table.stacked
    if head.shared_classes and "classes" in tensor.columns:
        own = sum(head.width(column) for column in tensor.columns if column != "classes")
        spare = table.channels - own * (table.stacked - 1)
    spare -= sum(head.width(column) for column in tensor.columns if column not in unknown)
    boxes, points = [0], [(0, 0)]
    if "box" in unknown:
        boxes = [spare] if len(unknown) == 1 else [4 * bins for bins in _USUAL_BINS]
        if head.name != "custom" and unknown == ["box", "classes"]:  # a family can afford any
            boxes = [*range(8, spare, 4)]
    for box in boxes:
        if "keypoints" in unknown:
            points = _keypoint_shapes(spare - box, "classes" in unknown, facts)
        for shape in points:
            classes = spare - box - math.prod(shape)
            enough = classes > (head.background != "none") if "classes" in unknown else classes == 0
            if enough and ("box" not in unknown or box in range(4, 4 * _MOST_BINS + 1, 4)):
                read = {"box": ("bins", box // 4), "keypoints": ("keypoints", shape)}
                yield dict((read | {"classes": ("num_classes", classes)})[name] for name in unknown)


def _keypoint_shapes(
    columns: int, with_classes: bool, facts: Facts | None
) -> list[tuple[int, int]]:
    """The shapes that keypoints can have in so many columns, which they may share with classes."""
    if facts and facts.keypoints:
        return [facts.keypoints]
    widths = [columns]
    if with_classes:
        classes = (*_FEW_CLASSES, (facts and facts.named_classes) or 1)
        widths = [*(columns - count for count in classes), *_USUAL_KEYPOINTS]
    shapes = [(n // each, each) for n in widths for each in (3, 2) if n % each == 0 and n >= each]
    return list(dict.fromkeys(shapes))


def why_no_fit(head: Head, facts: Facts) -> str:
    """What the shapes lack that this head needs."""
    if head.has("coefficients") and all(len(output.shape) != 4 for output in facts.outputs):
        return "it has no mask prototypes [B, C, H, W]"
    if len(facts.outputs) < len(head.tensors):
        return f"that has at least {len(head.tensors)} outputs"
    for grid in grids(head.priors, facts, head.input_size):
        for fit in fits(head, grid.levels, facts, any_axes=False):
            if fit.other_level:
                return f"{fit.other_level.name} looks like another level"
    tables = _tables(facts, Level(), False)
    for output in facts.outputs:
        if output.shape[-2:] == (None, None):
            return (
                f"the columns of {output.name} vary with the input, but the number of classes must "
                "be known. Export the model with that axis fixed"
            )
    for tensor in head.tensors:
        if not (suiting := [table for table in tables if table.axes == tensor.axes]):
            return f"no output is [{', '.join(tensor.axes)}] with C fixed"
        if not (tensor.is_map or any(_could_be(head, tensor, table) for table in suiting)):
            least = head.model_copy(update={"num_classes": head.num_classes or 1})
            more = "at least " * ("classes" in tensor.columns and not head.num_classes)
            return f"{suiting[0].output.name} should have {more}{least.row_width(tensor)} columns"
    if head.priors is None or not head.coded:
        return "the outputs differ in their number of anchors"
    if not (sizes := (head.input_size,) if head.input_size else facts.image_sizes):
        return "the model takes no image, and no usual size gives these grids (set input_size)"
    on = "on {1}×{0}".format(*sizes[0])
    if head.priors.strides is None:
        return f"the outputs fill no pyramid of grids {on}"
    counts = [level.anchors[0] for level in _levels(head.priors, sizes) if level.anchors]
    return f"its priors {on} number {' + '.join(map(str, counts))} = {sum(counts)}"
