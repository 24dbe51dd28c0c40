"""Every way in which a head's tensors can be laid over a model's outputs, going by shapes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, product
from typing import Any

from onnxpost.heads.facts import Facts, Output
from onnxpost.heads.grids import (
    Level,
    OutputTable,
    grids,
    levels_of,
    tables_of,
)
from onnxpost.spec.head import ROOM_FOR_LABELS, Axes, Head, Tensor

_USUAL_KEYPOINTS = (17 * 3, 5 * 2, 5 * 3, 4 * 2)  # their columns
_FEW_CLASSES = (1, 2, 3, 4)
_USUAL_BINS, _MOST_BINS = (16, 8, 11, 17), 64
_MOST_CHOICES = 24  # among outputs of equal shapes
_MOST_TRIES = 2048


@dataclass(frozen=True)
class Fit:
    sizes: dict[str, Any]  # the head's keys that the shapes settle: tensors, num_classes, ...
    outputs: tuple[Output, ...]  # in the head's order
    other_level: Output | None = None  # one that is left out, and looks like another level


def fits(head: Head, levels: Sequence[Level], facts: Facts, any_axes: bool) -> Iterator[Fit]:
    """The ways to give each tensor of each level an output of its own."""
    prototypes: tuple[Output, ...] = ()
    if head.has("coefficients"):
        if not (maps := [output for output in facts.outputs if len(output.shape) == 4]):
            return
        prototypes = (max(reversed(maps), key=lambda each: math.prod(each.shapes_seen[0][2:])),)
        head = head.model_copy(update={"coefficients": prototypes[0].shapes_seen[0][1]})
        if head.query_masks and all(
            head.coefficients not in o.shape[1:2] for o in facts.outputs if len(o.shape) == 3
        ):
            return
    tables = [
        [t for t in tables_of(facts, level, head.shared_classes) if t.output not in prototypes]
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


def _could_be(head: Head, tensor: Tensor, table: OutputTable) -> bool:
    return next(_counts_in(head, tensor, table, None), None) is not None


def _go_together(tables: Sequence[OutputTable]) -> bool:
    def rows(table: OutputTable) -> tuple[bool, int]:
        anchors = math.prod(table.output.shapes_seen[0]) // table.channels * table.stacked
        return "B" in table.axes, anchors

    return len({table.output for table in tables}) == len(tables) and len({*map(rows, tables)}) == 1


def _other_levels(
    head: Head, first: Sequence[OutputTable], tables: Sequence[Sequence[OutputTable]], ordered: bool
) -> tuple[Output, ...] | None:
    """The outputs of all levels. Among equal shapes, every level makes the first one's choice."""

    def width(table: OutputTable) -> int:
        return table.channels // (1 if head.shared_classes else table.stacked)

    def alike(
        table: OutputTable, level: Sequence[OutputTable], used: Sequence[Output]
    ) -> list[Output]:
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


def _level_left_out(
    first: Sequence[OutputTable], used: Sequence[Output], facts: Facts
) -> Output | None:
    """An output with the columns of one that is read, and about 4 times or 1/4 of its anchors."""

    def sizes(outputs: Iterable[Output], table: OutputTable) -> dict[Output, int]:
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


def _counts(head: Head, tables: Sequence[OutputTable], facts: Facts) -> Iterator[dict[str, Any]]:
    """The numbers of classes, bins and keypoints that give these tables their widths."""
    labels = head.num_classes or facts.modulus or facts.named_classes or ROOM_FOR_LABELS
    pairs = zip(head.tensors, tables, strict=True)
    for parts in product(*(_counts_in(head, tensor, table, facts) for tensor, table in pairs)):
        yield {"num_classes": labels} | {key: n for part in parts for key, n in part.items()}


def _counts_in(
    head: Head, tensor: Tensor, table: OutputTable, facts: Facts | None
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
    return _wrong_columns(head, facts) or _wrong_anchors(head, facts)


def _wrong_columns(head: Head, facts: Facts) -> str | None:
    tables = tables_of(facts, Level(), False)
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
            more = "at least " if "classes" in tensor.columns and not head.num_classes else ""
            return f"{suiting[0].output.name} should have {more}{least.row_width(tensor)} columns"
    return None


def _wrong_anchors(head: Head, facts: Facts) -> str:
    if head.priors is None or not head.coded:
        return "the outputs differ in their number of anchors"
    if not (sizes := (head.input_size,) if head.input_size else facts.image_sizes):
        return "no image can be fed to it, and no usual size gives these grids (set input_size)"
    on = "on {1}×{0}".format(*sizes[0])
    if head.priors.strides is None:
        return f"the outputs fill no pyramid of grids {on}"
    counts = [level.anchors[0] for level in levels_of(head.priors, sizes) if level.anchors]
    return f"its priors {on} number {' + '.join(map(str, counts))} = {sum(counts)}"
