"""Finding, by their shapes, how the parts of a two-stage detector fit together."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import onnx

from onnxpost.errors import OnnxpostError, shape_text
from onnxpost.graphs.core.builder import OLDEST_OPSET
from onnxpost.heads import HEADS
from onnxpost.model.interface import class_names, image_input
from onnxpost.model.probe import Probe
from onnxpost.model.structure import opset_of
from onnxpost.rewrite.splicing.append import make_room
from onnxpost.rewrite.splicing.classes import check_classes, names_by_label, with_class_numbers
from onnxpost.rewrite.splicing.frames import with_settled_fit
from onnxpost.rewrite.two_stage.part import Part
from onnxpost.spec.names import Names
from onnxpost.spec.recipe import Recipe, find_recipe
from onnxpost.spec.style import PROPOSALS_INPUT, STYLES, Chain, Style
from onnxpost.utils.text import counted

Shapes = Mapping[str, tuple[int, ...]]
_NAME_THEM = "Name them with --outputs, level by level: feature map, objectness, deltas"


class Parts(NamedTuple):
    backbone: Probe
    box_head: Part
    mask_head: Part | None
    opset: int
    logits_first: bool  # among the box head's outputs


def fit(
    models: Sequence[onnx.ModelProto],
    style: Style,
    choices: dict[str, Any],
    named: Sequence[str] = (),
    names: Names | None = None,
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
    box_head = Part("box head", models[1], opset, "Softmax")
    mask_head = Part("mask head", models[2], opset, "Sigmoid") if len(models) > 2 else None
    classes, logits_first = _read_box_head(box_head, style)
    if mask_head:
        _check_mask_head(mask_head, box_head, classes, style)
    foreground = style.boxes.foreground(classes)
    stored = None if names is None else names_by_label(names, classes, foreground)
    options = style.options(with_class_numbers(choices, stored or class_names(backbone)))
    check_classes(options, foreground)
    probe = Probe(backbone, named or [value.name for value in backbone.graph.output], options.size)
    head = HEADS["boxes"].replace(name=style.name, num_classes=classes)
    options = with_settled_fit(options, probe, head)
    chain = _read_backbone(probe, box_head, mask_head, style, ordered=bool(named))
    ours = options.reserved_names + ([] if chain.deltas else [PROPOSALS_INPUT])
    outputs = *chain.features, *chain.objectness, *chain.deltas
    recipe = Recipe(head=head, outputs=outputs, options=options, chain=chain, names=stored)
    recipe = recipe.replace(renamed=make_room(backbone.graph, ours))
    return Parts(probe, box_head, mask_head, opset, logits_first), recipe


def _read_box_head(head: Part, style: Style) -> tuple[int, bool]:
    """K, and whether the logits come first."""
    widths = [sample[0].size for sample in head.samples]

    def readings(candidate: Style) -> list[tuple[int, bool]]:
        orders = [(*widths, True), (*widths[::-1], False)] if len(widths) == 2 else []
        return [
            (classes, bool(logits_first))
            for classes, columns, logits_first in orders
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
    features, rpn = dict[float, str](), list[tuple[str, str, float]]()  # levels may share a stride
    for stride, names in zip(_strides(probe, groups, style), groups, strict=True):
        maps, pairs = _sort_out(names, shapes, box_head, ordered)
        rpn += [(*pair, stride) for pair in pairs]
        if maps and (stride <= style.regions.coarsest_stride or not features):
            features.setdefault(stride, maps[0])
    if not features:
        raise _misfit(box_head, shapes)
    objectness, deltas, rpn_strides = zip(*rpn, strict=True) if rpn else ((), (), ())
    return Chain(
        style=_with_sizes_for(deltas, shapes, style),
        features=tuple(features.values()),
        feature_strides=tuple(features),
        objectness=objectness,
        deltas=deltas,
        rpn_strides=rpn_strides,
        box_size=box_head.bins,
        mask_size=mask_head.bins if mask_head else None,
        clips_to_image=True,
    )


def _strides(probe: Probe, groups: Sequence[list[str]], style: Style) -> Sequence[float]:
    assert probe.image is not None
    sample = probe.samples[-1]  # if the backbone takes any size, every stride divides this one's
    longest = max(probe.image.size_in(sample.feeds))
    ratios = [longest / max(sample.tensors[names[0]].shape[2:]) for names in groups]
    if style.strides is None:
        return [2 ** round(math.log2(ratio)) for ratio in ratios]
    if len(style.strides) != len(groups):
        raise OnnxpostError(
            f"the style has {len(style.strides)} strides, but the backbone's maps have "
            f"{len(groups)} sizes: give a stride for each, from fine to coarse"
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
            cause = f"any of {_listed(features, shapes)} could be the feature map"
            raise OnnxpostError(f"{cause}. {_NAME_THEM}")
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
    if len(found) != len(anchors.sizes):
        raise OnnxpostError(
            f"the backbone's RPN has {counted(len(found), 'level')}, with the deltas "
            f"{_listed(deltas, shapes)}, but the {style.name} style has anchors for "
            f"{len(anchors.sizes)}: give a TOML style with each level's sizes in [anchors]"
        )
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
