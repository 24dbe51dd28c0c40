"""Finding, by their shapes, how the parts of a two-stage detector fit together."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs.core.builder import OLDEST_OPSET
from onnxpost.heads import HEADS
from onnxpost.model.interface import class_names, image_input
from onnxpost.model.probe import Probe
from onnxpost.model.structure import opset_of
from onnxpost.rewrite.splicing.append import make_room
from onnxpost.rewrite.splicing.classes import check_classes, names_by_label, with_class_numbers
from onnxpost.rewrite.splicing.frames import with_settled_fit
from onnxpost.rewrite.two_stage.backbone import read_backbone
from onnxpost.rewrite.two_stage.part import Part
from onnxpost.spec.names import Names
from onnxpost.spec.recipe import Recipe, find_recipe
from onnxpost.spec.style import PROPOSALS_INPUT, STYLES, Style


@dataclass(frozen=True)
class Parts:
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
    chain = read_backbone(probe, box_head, mask_head, style, ordered=bool(named))
    ours = options.reserved_names + ([] if chain.deltas else [PROPOSALS_INPUT])
    recipe = Recipe(
        head=head,
        outputs=(*chain.features, *chain.objectness, *chain.deltas),
        options=options,
        renamed=make_room(backbone.graph, ours),
        chain=chain,
        names=stored,
    )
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
