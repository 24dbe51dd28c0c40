"""Finding, by their shapes, how the parts of a two-stage detector fit together."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import onnx

from onnxpost.errors import OnnxpostError, shape_text
from onnxpost.graphs.builder import OLDEST_OPSET
from onnxpost.heads import HEADS
from onnxpost.layouts import output_names
from onnxpost.model.interface import image_input
from onnxpost.model.probe import Probe
from onnxpost.model.structure import opset_of
from onnxpost.options import FRAME_INPUT, TUNABLE_INPUTS, Options
from onnxpost.recipe import Recipe, find_recipe
from onnxpost.splice.append import make_room
from onnxpost.splice.chain.part import Part
from onnxpost.splice.frames import canvas_input
from onnxpost.style import PROPOSALS_INPUT, STYLES, Chain, Style

Shapes = Mapping[str, tuple[int, ...]]
_NAME_THEM = "Name them with --outputs, level by level: feature map, objectness, deltas"


@dataclass(frozen=True)
class Parts:
    backbone: Probe
    box_head: Part
    mask_head: Part | None
    opset: int
    logits_first: bool  # among the box head's outputs


class _Level(NamedTuple):
    stride: float
    features: list[str]
    rpn: list[tuple[str, str]]  # objectness and deltas; levels may share a stride


def fit(
    models: Sequence[onnx.ModelProto], style: Style, options: Options, named: Sequence[str] = ()
) -> tuple[Parts, Recipe]:
    """`models` are the backbone, the box head and any mask head; `named` the backbone's tensors."""
    backbone, opset = models[0], max(OLDEST_OPSET, *map(opset_of, models))
    if any(map(find_recipe, models)):
        raise OnnxpostError("onnxpost wrote one of these models: give the exported networks")
    if image_input(backbone) is None:
        raise OnnxpostError(
            "the backbone takes no image [B, 3, H, W]. Give the parts in the order backbone, box "
            "head, mask head"
        )
    canvas_input(backbone, options)
    box_head = Part("box head", models[1], opset)
    mask_head = Part("mask head", models[2], opset) if len(models) > 2 else None
    classes, logits_first = _read_box_head(box_head, style)
    if mask_head:
        _check_mask_head(mask_head, box_head, classes, style)
    if options.classes:
        _check_classes(options.classes, classes, style)
    probe = Probe(backbone, named or [value.name for value in backbone.graph.output])
    chain = _read_backbone(probe, box_head, mask_head, style, ordered=bool(named))
    ours = [*output_names(options), *[FRAME_INPUT] * options.preprocess]
    ours += TUNABLE_INPUTS.values() if options.tunable else ()
    ours += [] if chain.deltas else [PROPOSALS_INPUT]
    recipe = Recipe(
        head=HEADS["boxes"].replace(name=style.name, num_classes=classes),
        outputs=(*chain.features, *chain.objectness, *chain.deltas),
        options=options,
        renamed=make_room(backbone.graph, ours),
        chain=chain,
    )
    return Parts(probe, box_head, mask_head, opset, logits_first), recipe


def _read_box_head(head: Part, style: Style) -> tuple[int, bool]:
    """K, and whether the logits come first."""
    widths = [sample[0].size for sample in head.samples]

    def readings(candidate: Style) -> list[tuple[int, bool]]:
        orders = [(*widths, True), (*widths[::-1], False)] if len(widths) == 2 else []
        return [
            (classes, bool(first))
            for classes, columns, first in orders
            if classes > 1 and columns in (4, 4 * candidate.boxes.channels(classes))
        ]

    if not (fitting := readings(style)):
        deltas = "4K" if style.boxes.background == "first" else "4(K - 1)"
        others = [f". It fits --style {name}" for name, other in STYLES.items() if readings(other)]
        raise OnnxpostError(
            f"the box head gives {head.gives}, and the {style.name} style needs logits [R, K] and "
            f"deltas [R, {deltas}] or [R, 4]{''.join(others) or '. Export it with those two'}"
        )
    first_name = head.model.graph.output[0].name
    if len(fitting) > 1 and re.search("delta|bbox|reg", first_name, re.IGNORECASE):
        raise OnnxpostError(
            f"either of the box head's {head.gives} could be the logits, and the first is called "
            f"{first_name!r}: export it with the logits first"
        )
    return fitting[0]


def _check_mask_head(head: Part, box_head: Part, classes: int, style: Style) -> None:
    if head.channels != box_head.channels:
        raise OnnxpostError(
            f"the mask head takes {head.takes} and the box head {box_head.takes}, but they pool "
            "the same maps: give the parts of one detector"
        )
    wanted, (sample, *others) = style.boxes.channels(classes), head.samples
    if others or sample.ndim != 4 or sample.shape[1] not in (1, wanted):
        raise OnnxpostError(
            f"the mask head gives {head.gives}, but the box head's {box_head.gives} call for "
            f"[R, {wanted} or 1, h, w]: give the parts of one detector"
        )


def _check_classes(chosen: Sequence[int], classes: int, style: Style) -> None:
    first = int(style.boxes.background == "first")
    if wrong := [label for label in chosen if not first <= label <= first + classes - 2]:
        raise OnnxpostError(
            f"there is no class {wrong[0]} to report: choose classes from {first} to "
            f"{first + classes - 2}"
        )


def _read_backbone(
    probe: Probe, box_head: Part, mask_head: Part | None, style: Style, ordered: bool
) -> Chain:
    shapes = {name: tensor.shape for name, tensor in probe.samples[0].tensors.items()}
    if not any(shape[1:2] == (box_head.channels,) for shape in shapes.values()):
        raise _misfit(box_head, shapes)
    if odd := [name for name, shape in shapes.items() if len(shape) != 4]:
        raise OnnxpostError(
            f"the backbone gives {_listed(odd, shapes)}, and only maps [B, C, h, w] can be read. "
            f"{_NAME_THEM}"
        )
    by_size = sorted(shapes, key=lambda name: shapes[name][2:], reverse=True)
    groups = [list(names) for _, names in groupby(by_size, lambda name: shapes[name][2:])]
    strides = _strides(probe, [shapes[names[0]] for names in groups], style)
    levels = [
        _Level(stride, *_sort_out(names, shapes, box_head, ordered))
        for stride, names in zip(strides, groups, strict=True)
    ]
    if not (maps := [level for level in levels if level.features]):
        raise _misfit(box_head, shapes)
    maps = [level for level in maps if level.stride <= style.regions.coarsest_stride] or maps[:1]
    rpn = [(*pair, level.stride) for level in levels for pair in level.rpn]
    objectness, deltas, rpn_strides = zip(*rpn, strict=True) if rpn else ((), (), ())
    return Chain(
        style=_with_sizes_for(deltas, shapes, style),
        features=tuple(level.features[0] for level in maps),
        feature_strides=tuple(level.stride for level in maps),
        objectness=objectness,
        deltas=deltas,
        rpn_strides=rpn_strides,
        box_size=box_head.bins,
        mask_size=mask_head.bins if mask_head else None,
    )


def _strides(probe: Probe, maps: Sequence[tuple[int, ...]], style: Style) -> Sequence[float]:
    image = image_input(probe.model)
    assert image is not None
    ratios = [max(image.size) / max(shape[2:]) for shape in maps]
    if style.strides is None:
        return [2 ** round(math.log2(ratio)) for ratio in ratios]
    if len(style.strides) != len(maps):
        raise OnnxpostError(
            f"the style has {len(style.strides)} strides, but the backbone's maps have "
            f"{len(maps)} sizes: give a stride for each, from fine to coarse"
        )
    return style.strides


def _sort_out(
    names: Sequence[str], shapes: Shapes, box_head: Part, ordered: bool
) -> tuple[list[str], list[tuple[str, str]]]:
    """The feature maps and the RPN's pairs among maps of one size."""
    features = [name for name in names if shapes[name][1] == box_head.channels]
    rest = [name for name in names if name not in features]
    if len(rest) == 1 and features:  # its partner has as many channels as a feature map
        if len(features) > 1 and not ordered:
            raise OnnxpostError(
                f"any of {_listed(features, shapes)} could be the feature map. {_NAME_THEM}"
            )
        rest.append(features.pop())
    rest.sort(key=lambda name: shapes[name][1])
    pairs = list(zip(rest[: len(rest) // 2], rest[len(rest) // 2 :], strict=False))
    if len(rest) % 2 or any(shapes[b][1] / shapes[a][1] not in (2, 4) for a, b in pairs):
        raise OnnxpostError(
            f"{_listed(rest, shapes)} should be feature maps for the box head's {box_head.takes}, "
            f"or objectness [B, A or 2A, h, w] with deltas [B, 4A, h, w]. {_NAME_THEM}"
        )
    return features, pairs


def _with_sizes_for(deltas: Sequence[str], shapes: Shapes, style: Style) -> Style:
    """The style with anchor sizes for each level. A map may have all of them, as in C4."""
    anchors, found = style.anchors, [shapes[name][1] / 4 for name in deltas]
    every_size = [size for sizes in anchors.sizes for size in sizes]
    for sizes in (anchors.sizes, [every_size] * len(found)):
        if found == [len(each) * len(anchors.ratios) for each in sizes]:
            return style.replace(anchors=anchors.replace(sizes=sizes)) if found else style
    wanted = [f"[B, {4 * len(each) * len(anchors.ratios)}, h, w]" for each in anchors.sizes]
    raise OnnxpostError(
        f"the backbone's deltas are {_listed(deltas, shapes)}, but the anchors of the "
        f"{style.name} style call for {', '.join(wanted)}: give a TOML style with this "
        "detector's sizes and ratios in [anchors]"
    )


def _misfit(box_head: Part, shapes: Shapes) -> OnnxpostError:
    return OnnxpostError(
        f"the box head takes {box_head.takes}, but the backbone gives no feature map of "
        f"{box_head.channels} channels, only {_listed(list(shapes), shapes)}: give the parts of "
        "one detector"
    )


def _listed(names: Sequence[str], shapes: Shapes) -> str:
    return ", ".join(f"{name} {shape_text(shapes[name])}" for name in names)
