"""Every way in which a head's tensors can be laid over a model's outputs, going by shapes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, product
from typing import Any

from onnxpost.heads.evidence import Evidence, ImageSize, Misfit, Output
from onnxpost.reference.decode.tables import as_table
from onnxpost.spec.head import Head, Tensor
from onnxpost.spec.priors import Priors

# Runs of doubling strides, the commonest first.
_PYRAMIDS = [
    *(tuple(finest << level for level in range(n)) for finest in (8, 4, 16) for n in (3, 4, 5)),
    (4, 8, 16, 32, 64, 128),
    (16, 32),
    (8, 16),
]
# By their number alone, the anchors of one level would fit too much.
_LONE_MAPS: list[tuple[int, ...]] = [(stride,) for stride in (8, 4, 16, 32)]
# What a model that takes no image is tried at: squares, then 4:3.
_LIKELY_SIZES = [(n, n) for n in (*range(32, 2049, 32), 300)] + [(240, 320), (480, 640)]
_ROOM_FOR_LABELS = 2048  # where nothing tells how many classes there are
_COCO_KEYPOINTS = (17, 3)
_MOST_CHOICES = 24  # among outputs of equal shapes
_MOST_TRIES = 512


@dataclass(frozen=True)
class Fit:
    head: Head  # with nothing left to read from the model
    # For each level, the ways to choose its outputs, the model's own order first.
    choices: list[list[tuple[Output, ...]]]
    prototypes: tuple[Output, ...]
    off_grid: bool  # the anchors do not fill the grids that this head has
    assumed_size: ImageSize | None


@dataclass(frozen=True)
class _Level:
    """What an output must be like. None: anything."""

    per_cell: int = 1
    anchors: tuple[int, ...] | None = None  # in each run
    sides: ImageSize | None = None


def fits(head: Head, evidence: Evidence) -> list[Fit]:
    """At least one, or a Misfit."""
    outputs, prototypes = list(evidence.outputs), tuple[Output, ...]()
    if head.has("coefficients"):
        if not (maps := [output for output in outputs if len(output.shape) == 4]):
            raise Misfit("it has no mask prototypes [B, C, H, W]")
        prototypes = (max(reversed(maps), key=lambda each: math.prod(each.values.shape[2:])),)
        outputs.remove(prototypes[0])
        head = head.model_copy(update={"coefficients": prototypes[0].values.shape[1]})
    _check_axes(head, outputs)
    found: list[Fit] = []
    misfits: list[Misfit] = []
    for priors, levels, assumed in _geometries(head, evidence, len(outputs)):
        if len(found) >= _MOST_CHOICES:
            break
        whole = found and len(found[-1].choices) * len(head.tensors) == len(outputs)
        if (found and priors is None) or (whole and assumed and assumed != found[-1].assumed_size):
            break  # no grids, or a less likely size, are last resorts
        for first in _choices(head, outputs, levels[0]):
            try:
                sized = _sized(head, first, levels[0], evidence)
            except Misfit as misfit:
                misfits.append(misfit)
                continue
            rest = [output for output in outputs if output not in first]
            choices = [[first], *(_choices(sized, rest, level, sized=True) for level in levels[1:])]
            if all(choices):
                sized = sized.replace(priors=priors, input_size=head.input_size or assumed)
                off_grid = head.priors is not None and priors is None
                found.append(Fit(sized, choices, prototypes, off_grid, assumed))
    if found:
        return found
    if misfits:
        raise misfits[0]
    if head.priors is None or not head.coded:
        raise Misfit("the outputs differ in their number of anchors")
    raise Misfit(_expectation(head, head.priors, evidence))


def _check_axes(head: Head, outputs: Sequence[Output]) -> None:
    """What rules a head out whatever its grids."""
    usable = set()
    for tensor in head.tensors:
        if not (suiting := {output for output in outputs if _suits(output, tensor, _Level())}):
            raise Misfit(f"no output is [{', '.join(tensor.axes)}] with C fixed")
        usable |= suiting
    if len(outputs) < len(head.tensors):
        raise Misfit(f"that has at least {len(head.tensors)} outputs")
    varying = [
        output for output in outputs if output not in usable and output.shape[-1:] == (None,)
    ]
    if varying and len(usable) < len(head.tensors):
        raise Misfit(
            f"the columns of {varying[0].name} vary with the input, but the number of classes must "
            "be known. Export the model with that axis fixed"
        )


def _expectation(head: Head, priors: Priors, evidence: Evidence) -> str:
    if not (sizes := (head.input_size,) if head.input_size else evidence.image_sizes):
        return "the model takes no image, and no usual size gives these grids (set input_size)"
    height, width = sizes[0]
    if priors.strides is None:
        return f"the outputs fill no pyramid of grids on {width}×{height}"
    counts = [level.anchors[0] for level in _levels(priors, sizes) if level.anchors]
    return f"its priors on {width}×{height} number {' + '.join(map(str, counts))} = {sum(counts)}"


def _geometries(
    head: Head, evidence: Evidence, available: int
) -> Iterator[tuple[Priors | None, list[_Level], ImageSize | None]]:
    """Priors, what they demand of each level's outputs, and the image size if it is assumed."""
    stated = head.input_size or evidence.stated_size
    fed = () if head.input_size else evidence.image_sizes
    known = fed or ((stated,) if stated else ())
    maps = any(tensor.is_map for tensor in head.tensors)
    for priors in _with_strides(head.priors, _PYRAMIDS + _LONE_MAPS if maps else _PYRAMIDS):
        for sizes in [known] if known else ((size,) for size in _sizes_to_try(priors, evidence)):
            levels, assumed = _levels(priors, sizes), None if fed else sizes[0]
            if len(levels) * len(head.tensors) <= available:
                yield priors, levels, assumed
            if len(levels) > 1 and not maps:
                totals = map(sum, zip(*(level.anchors or () for level in levels), strict=True))
                yield priors, [_Level(anchors=tuple(totals))], assumed
    if not head.coded:
        # Without grids, only a user's list of outputs can tell of several levels.
        count = available // len(head.tensors) if evidence.ordered else 1
        yield None, [_Level()] * count, None if fed else stated


def _sizes_to_try(priors: Priors, evidence: Evidence) -> list[ImageSize]:
    """For a model that takes no image: maps tell the size, and flat tensors narrow it down."""
    for output in evidence.outputs:
        has_batch = len(output.shape) > 2
        if None in (output.shape[1:] if has_batch else output.shape):
            return []  # the grids would vary, and nothing would say how
    strides = [stride for stride, _ in priors.levels]
    shapes = [output.values.shape for output in evidence.outputs]
    sides = [shape[at : at + 2] for shape in shapes if len(shape) > 3 for at in (2, 1)]
    sizes = [(rows * strides[0], columns * strides[0]) for rows, columns in dict.fromkeys(sides)]
    if strides[0] != 8 and not priors.sizes:
        return sizes
    lengths, smallest = {n for shape in shapes for n in shape}, 32 if len(strides) == 3 else 256
    for size in _LIKELY_SIZES:
        counts = [level.anchors[0] for level in _levels(priors, (size,)) if level.anchors]
        if size[1] >= smallest and lengths & {counts[0], sum(counts)}:
            sizes.append(size)
    return sizes


def _with_strides(priors: Priors | None, pyramids: list[tuple[int, ...]]) -> list[Priors]:
    if priors is None or priors.strides:
        return [priors] if priors else []
    possible = [each for each in pyramids if not priors.sizes or len(each) == len(priors.sizes)]
    return [priors.model_copy(update={"strides": strides}) for strides in possible]


@lru_cache(4096)
def _levels(priors: Priors, sizes: tuple[ImageSize, ...]) -> list[_Level]:
    levels = []
    for stride, shapes in priors.levels:
        sides = [
            (priors.side(height, stride), priors.side(width, stride)) for height, width in sizes
        ]
        anchors = tuple(rows * columns * len(shapes) for rows, columns in sides)
        levels.append(_Level(len(shapes), anchors, sides[0]))
    return levels


def _choices(
    head: Head, outputs: list[Output], level: _Level, sized: bool = False
) -> list[tuple[Output, ...]]:
    """The ways to give each of the head's tensors an output of its own."""
    suiting = []
    for tensor in head.tensors:
        own = [output for output in outputs if _suits(output, tensor, level)]
        if sized or not _open_columns(head, tensor):
            wanted = head.row_width(tensor)
            matching = [output for output in own if _width(output, tensor, level) == wanted]
            own = matching if sized else matching or own  # `_sized` will say what is wrong
        if not own:
            return []
        suiting.append(own)

    def go_together(choice: tuple[Output, ...]) -> bool:
        pairs = zip(head.tensors, choice, strict=True)
        anchors = {_anchors(output.values.shape, tensor, level) for tensor, output in pairs}
        return len(set(choice)) == len(choice) and len(anchors) == 1

    return list(islice(filter(go_together, islice(product(*suiting), _MOST_TRIES)), _MOST_CHOICES))


def _suits(output: Output, tensor: Tensor, level: _Level) -> bool:
    if len(output.shape) != len(tensor.axes) or not output.shape[tensor.axes.index("C")]:
        return False
    if level.anchors is None:
        return True
    lengths = dict(zip(tensor.axes, output.values.shape, strict=True))
    if tensor.is_map and (lengths["H"], lengths["W"]) != level.sides:
        return False
    return lengths["C"] % _stacked(tensor, level) == 0 and all(
        _anchors(shape, tensor, level) == count
        for shape, count in zip(output.shapes_seen, level.anchors, strict=False)
    )


def _stacked(tensor: Tensor, level: _Level) -> int:
    """How many anchors share the axis C."""
    return level.per_cell if tensor.axes in ("BCHW", "BHWC") else 1


def _anchors(shape: tuple[int, ...], tensor: Tensor, level: _Level) -> int:
    lengths = (n for letter, n in zip(tensor.axes, shape, strict=False) if letter not in "BC")
    return math.prod(lengths) * _stacked(tensor, level)


def _width(output: Output, tensor: Tensor, level: _Level) -> int:
    return output.values.shape[tensor.axes.index("C")] // _stacked(tensor, level)


def _open_columns(head: Head, tensor: Tensor) -> list[str]:
    """Those whose width is still to be read from the model."""
    unknown = {"box": head.bins, "keypoints": head.keypoints, "classes": head.num_classes}
    return [name for name, value in unknown.items() if value is None and name in tensor.columns]


def _sized(head: Head, outputs: Sequence[Output], level: _Level, evidence: Evidence) -> Head:
    """The head with the numbers of classes, bins and keypoints that these outputs imply."""
    for tensor, output in zip(head.tensors, outputs, strict=True):
        width, unknown = _width(output, tensor, level), _open_columns(head, tensor)
        spare = width - sum(head.width(c) for c in tensor.columns if c not in unknown)
        read: dict[str, Any] = {}
        if "box" in unknown:
            read["bins"] = max(spare // 4, 1)
        if "keypoints" in unknown:
            read["keypoints"] = _keypoints(head, tensor, output, spare, evidence)
            spare -= math.prod(read["keypoints"])
        if "classes" in unknown:
            read["num_classes"] = max(spare, 1 + (head.background != "none"))
        head = head.model_copy(update=read)
        if width != head.row_width(tensor):
            least = "at least " if "classes" in unknown else ""
            columns = head.row_width(tensor) * _stacked(tensor, level)
            raise Misfit(f"{output.name} should have {least}{columns} columns")
    if head.num_classes is None:
        count = evidence.modulus or evidence.named_classes or _ROOM_FOR_LABELS
        return head.model_copy(update={"num_classes": count})
    return head


def _keypoints(
    head: Head, tensor: Tensor, output: Output, spare: int, evidence: Evidence
) -> tuple[int, int]:
    """Their shape, given `spare` columns that they may share with classes."""
    if evidence.keypoints:
        return evidence.keypoints
    shared = "classes" in _open_columns(head, tensor)
    if head.coded and not shared:
        return (spare // 3, 3) if spare % 3 == 0 else (max(spare // 2, 1), 2)
    if not output.computed or tensor.is_map or spare < 2:
        return _COCO_KEYPOINTS
    with suppress(ValueError):  # no rows, or no column in pixels
        table = as_table(output.values, tensor.axes, output.values.shape[tensor.axes.index("C")])
        # After the classes come x and y, which exceed any score, and perhaps a score.
        in_pixels = list(table[..., -spare:].max((0, 1)) > 8)
        own = in_pixels[in_pixels.index(True) :]
        for pattern in ([True, True, False], [True, True]):
            if own == pattern * (len(own) // len(pattern)):
                return len(own) // len(pattern), len(pattern)
    raise Misfit(f"{output.name} has no columns of keypoints (set keypoints in a head file)")
