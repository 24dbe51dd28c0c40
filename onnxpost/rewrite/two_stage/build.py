"""Building a chained model: backbone, proposals, box head, detections, mask head, masks."""

from enum import StrEnum

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Value, ops
from onnxpost.graphs.core.value import Size
from onnxpost.graphs.detections import Detections
from onnxpost.graphs.frames.preprocess import Placement, to_frames
from onnxpost.graphs.masks import class_masks, paste_masks
from onnxpost.graphs.two_stage.box_head import detect_in_regions
from onnxpost.graphs.two_stage.proposals import has_sides, rpn_proposals
from onnxpost.graphs.two_stage.roi import roi_align, roi_levels, roi_pool
from onnxpost.model.structure import STANDARD_DOMAINS
from onnxpost.rewrite.splicing.append import append, stamp
from onnxpost.rewrite.splicing.build import declare_params
from onnxpost.rewrite.splicing.frames import canvas_input, declare_frames
from onnxpost.rewrite.splicing.outputs import publish
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.rewrite.two_stage.fit import Parts
from onnxpost.rewrite.two_stage.part import ChainGraph, Part
from onnxpost.spec.recipe import Recipe
from onnxpost.spec.style import PROPOSALS_INPUT


class Stage(StrEnum):
    """Tensors between the networks, under names that the verification can find."""

    PROPOSALS = "onnxpost/stage/proposals"
    BOX_FEATURES = "onnxpost/stage/box_features"
    LOGITS = "onnxpost/stage/logits"
    DELTAS = "onnxpost/stage/deltas"
    BOXES = "onnxpost/stage/boxes"
    MASK_FEATURES = "onnxpost/stage/mask_features"
    MASK_LOGITS = "onnxpost/stage/mask_logits"
    MASK_BOXES = "onnxpost/stage/mask_boxes"


def build(parts: Parts, recipe: Recipe) -> onnx.ModelProto:
    """The finished model, at the highest opset among the parts."""
    backbone = parts.backbone.model
    stages = _Stages(parts, recipe)
    detections = stages.detect(stages.propose())
    if parts.mask_head:
        detections["masks"] = stages.segment(detections, parts.mask_head)
    if recipe.options.preprocess:
        detections = to_frames(detections, stages.placement)
    publish(stages.graph, detections, recipe.options, stages.batch_axis)
    model = append(upgrade(backbone, parts.opset), stages.graph, recipe.renamed)
    for part in filter(None, (parts.box_head, parts.mask_head)):
        _import_domains(model, part)
    stamp(model, backbone, recipe)
    return model


class _Stages:
    def __init__(self, parts: Parts, recipe: Recipe) -> None:
        assert recipe.chain is not None
        self.parts, self.chain, self.options = parts, recipe.chain, recipe.options
        self.graph = graph = ChainGraph(parts.opset)
        image = canvas_input(parts.backbone.model, recipe.options)
        self.batch_axis = image.batch or "batch"
        if recipe.options.preprocess:
            pixels, self.placement = declare_frames(graph, image, recipe.options)
            graph.output(recipe.spliced_name(image.name), pixels)
        else:
            pixels = graph.existing(recipe.spliced_name(image.name), image.shape, image.dtype)
            height, width = map(pixels.size, image.spatial_axes)
            self.placement = Placement.filling(graph, (height, width))
        self.maps = {
            name: graph.existing(
                recipe.spliced_name(name),
                (self.batch_axis, parts.backbone.shape(name)[1], None, None),
                parts.backbone.dtype(name),
            )
            for name in recipe.outputs
        }
        self.bounds = self.placement.region  # of the image, without its padding
        self.batch: Size = self.maps[recipe.outputs[0]].size(0)

    def propose(self) -> Value:
        """[B, P, 4] on the canvas; rows without area stand for nothing."""
        chain, placement = self.chain, self.placement
        if chain.deltas:
            objectness = [self.maps[name] for name in chain.objectness]
            deltas = [self.maps[name] for name in chain.deltas]
            boxes = rpn_proposals(
                objectness, deltas, chain.rpn_strides, placement.canvas, chain.style, self.bounds
            )["boxes"]
        else:
            boxes = self.graph.input(PROPOSALS_INPUT, [self.batch_axis, "proposals", 4])
            if self.options.preprocess:
                corners = ops.split(boxes, [2, 2])
                boxes = ops.concat([at / placement.scale + placement.start for at in corners], -1)
        return _staged(Stage.PROPOSALS, boxes)

    def detect(self, proposed: Value) -> Detections:
        with self.graph.scope("regions"):
            places = _places(has_sides(proposed))
            regions, images = _at(proposed, places), places[:, 0]
            pooled = self._pool(regions, images, self.chain.box_size)
        outputs = self.graph.call(self.parts.box_head, _staged(Stage.BOX_FEATURES, pooled))
        flat = [
            output if output.rank == 2 else output.reshape(-1, sample[0].size)
            for output, sample in zip(outputs, self.parts.box_head.samples, strict=True)
        ]
        logits, deltas = flat if self.parts.logits_first else flat[::-1]
        return detect_in_regions(
            regions,
            images,
            self.batch,
            _staged(Stage.LOGITS, logits),
            _staged(Stage.DELTAS, deltas),
            self.bounds,
            self.chain.style.boxes,
            declare_params(self.graph, self.options, self.placement),
        )

    def segment(self, detections: Detections, head: Part) -> Value:
        graph, placement, style = self.graph, self.placement, self.chain.style.masks
        boxes, found = _staged(Stage.BOXES, detections["boxes"]), detections["scores"] > 0
        with graph.scope("mask_regions"):
            places = _places(found)
            pooled = self._pool(_at(boxes, places), places[:, 0], head.bins)
        (logits,) = graph.call(head, _staged(Stage.MASK_FEATURES, pooled))
        with graph.scope("masks"):
            labels = _one_at_least(_at(detections["labels"], places))
            masks = class_masks(_staged(Stage.MASK_LOGITS, logits), labels)
            # Padding repeats the mask before it, and is not pasted.
            counted = found.reshape(-1).astype(np.int64)
            slots = graph.op("CumSum", counted, graph.constant(0, np.int64))
            slots = ops.maximum(slots - 1, 0).reshape(-1, self.options.max_det)
            if self.options.preprocess:
                boxes = ops.concat([*map(placement.to_frame, ops.split(boxes, [2, 2]))], -1)
            return paste_masks(
                masks[slots],
                _staged(Stage.MASK_BOXES, boxes),
                detections["count"],
                (placement.y.frame, placement.x.frame),
                style.paste,
                style.threshold,
            )

    def _pool(self, regions: Value, images: Value, bins: tuple[int, int]) -> Value:
        """One region at least: many networks cannot run on none."""
        style, strides = self.chain.style.regions, self.chain.feature_strides
        regions, images = _one_at_least(regions), _one_at_least(images)
        maps = [self.maps[name] for name in self.chain.features]
        levels = roi_levels(regions, strides, style.canonical_size, style.canonical_stride)
        if style.pool == "max":
            return roi_pool(maps, regions, strides, bins, images, levels)
        return roi_align(
            maps, regions, strides, bins, style.samples, style.aligned, images, levels, style.kernel
        )


def _staged(stage: Stage, value: Value) -> Value:
    with value.graph.scope(stage.name.lower()):
        staged = value.graph.op("Identity", value)
    staged.edge.name = stage.value
    return staged


def _places(chosen: Value) -> Value:
    """[B, N] -> the (image, row) [R, 2] of what is true."""
    return chosen.graph.op("NonZero", chosen, shape=(2, None)).transpose()


def _at(padded: Value, places: Value) -> Value:
    """[B, N] or [B, N, 4] at each (image, row) of `places`."""
    rows = padded.graph.op("Flatten", padded, axis=2) if padded.rank > 2 else padded.reshape(-1)
    return rows[places[:, 0] * padded.size(1) + places[:, 1]]


def _one_at_least(rows: Value) -> Value:
    """`rows`, or a row of zeros if there are none."""
    filler = ops.full(rows.graph, [1, *map(rows.size, range(1, rows.rank))], 0, rows.dtype)
    return ops.concat([rows, filler])[: ops.maximum(rows.graph.pack([rows.size()]), 1)]


def _import_domains(model: onnx.ModelProto, part: Part) -> None:
    versions, used = {e.domain: e.version for e in model.opset_import}, part.model.graph.node
    for each in (each for each in part.model.opset_import if each.domain not in STANDARD_DOMAINS):
        if each.domain not in versions:
            model.opset_import.append(each)
        elif versions[each.domain] != each.version and any(n.domain == each.domain for n in used):
            raise OnnxpostError(
                f"the {part.role} needs version {each.version} of {each.domain}, and another "
                f"part version {versions[each.domain]}: export them alike"
            )
    model.ir_version = max(model.ir_version, part.model.ir_version)
