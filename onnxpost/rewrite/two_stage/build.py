"""Building a chained model: backbone, proposals, box head, detections, mask head, masks."""

from collections.abc import Iterable
from enum import StrEnum

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph, Value, ops
from onnxpost.graphs.core.emit import Call
from onnxpost.graphs.core.value import Size, quotient
from onnxpost.graphs.detections import Detections
from onnxpost.graphs.frames.preprocess import Placement, to_frames
from onnxpost.graphs.masks import class_masks, paste_masks
from onnxpost.graphs.two_stage.box_head import detect_in_regions
from onnxpost.graphs.two_stage.proposals import has_sides, rpn_proposals
from onnxpost.graphs.two_stage.roi import roi_align, roi_levels, roi_pool
from onnxpost.model.structure import STANDARD_DOMAINS, all_graphs, all_names, copy_of, rename
from onnxpost.model.view import GraphView
from onnxpost.rewrite.splicing.append import append
from onnxpost.rewrite.splicing.build import declare_params
from onnxpost.rewrite.splicing.frames import canvas_input, declare_frames
from onnxpost.rewrite.splicing.outputs import publish, stamp
from onnxpost.rewrite.splicing.upgrade import upgrade
from onnxpost.rewrite.two_stage.fit import Parts
from onnxpost.rewrite.two_stage.part import Part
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
        self.graph = graph = _ChainGraph(parts.opset)
        image = canvas_input(parts.backbone.model, recipe.options)
        self.batch_axis = image.batch
        if recipe.options.preprocess:
            pixels, self.placement = declare_frames(graph, image, recipe.options)
            graph.output(recipe.spliced_name(image.name), pixels)
        else:
            pixels = graph.existing(recipe.spliced_name(image.name), image.shape, image.dtype)
            height, width = map(pixels.size, image.spatial_axes)
            self.placement = Placement.filling(graph, (height, width))
        self.maps, backbone = dict[str, Value](), parts.backbone
        for name in recipe.outputs:
            shape = image.batch, backbone.shape(name)[1], None, None
            self.maps[name] = graph.existing(recipe.spliced_name(name), shape, backbone.dtype(name))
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
        pairs = zip(outputs, self.parts.box_head.samples, strict=True)
        flat = [x if x.rank == 2 else x.reshape(-1, sample[0].size) for x, sample in pairs]
        logits, deltas = flat if self.parts.logits_first else flat[::-1]
        staged = _staged(Stage.LOGITS, logits), _staged(Stage.DELTAS, deltas)
        style = self.chain.style.boxes
        params = declare_params(self.graph, self.options, self.placement)
        return detect_in_regions(regions, images, self.batch, *staged, self.bounds, style, params)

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
            masks, boxes = masks[slots], _staged(Stage.MASK_BOXES, boxes)
            count, frame = detections["count"], (placement.y.frame, placement.x.frame)
            return paste_masks(masks, boxes, count, frame, style.paste, style.threshold)

    def _pool(self, regions: Value, images: Value, bins: tuple[int, int]) -> Value:
        """One region at least: many networks cannot run on none."""
        style, strides = self.chain.style.regions, self.chain.feature_strides
        regions, images = _one_at_least(regions), _one_at_least(images)
        maps = [self.maps[name] for name in self.chain.features]
        levels = roi_levels(regions, strides, style.canonical_size, style.canonical_stride)
        if style.pool == "max":
            return roi_pool(maps, regions, strides, bins, images, levels)
        sampling = style.samples, style.aligned
        return roi_align(maps, regions, strides, bins, *sampling, images, levels, style.kernel)


class _ChainGraph(Graph):
    """A Graph in which parts can be called. Their nodes and weights are copied in unchanged."""

    def __init__(self, opset: int) -> None:
        super().__init__(opset)
        self._parts: dict[str, Part] = {}

    def call(self, part: Part, regions: Value) -> list[Value]:
        """The part's outputs as float32, for one region or more."""
        with self.scope(part.role.replace(" ", "_")):
            regions, rows = regions.astype(part.dtype), part.rows
            if rows is None:
                return self._placeholder(part, regions)
            count = self.pack([regions.size()])

            def trip(chunk: Value) -> list[Value]:
                places = (ops.arange(self, rows) + chunk * rows) % count
                return self._placeholder(part, regions[places])

            stacks = self.loop(trip, [], quotient(count + rows - 1, rows))
            pairs = zip(stacks, part.samples, strict=True)
            return [stack.reshape(-1, *sample.shape[1:])[:count] for stack, sample in pairs]

    def _placeholder(self, part: Part, regions: Value) -> list[Value]:
        """One node, named for the part's role, which `to_graph` replaces by the part."""
        self._parts[part.role] = part
        outputs = [self._value("output", s.dtype, (None, *s.shape[1:])) for s in part.samples]
        self._bodies[-1].nodes.append(Call(part.role, [regions], outputs, {}))
        return [output.astype(np.float32) for output in outputs]

    def to_graph(self, taken: Iterable[str] = ()) -> onnx.GraphProto:
        graph = super().to_graph(taken)
        for body in all_graphs(graph):
            for call in [node for node in body.node if node.op_type in self._parts]:
                inner, prefix = copy_of(self._parts[call.op_type].model).graph, f"{call.output[0]}/"
                rename(inner, {name: prefix + name for name in all_names(inner) if name})
                for index, node in enumerate(n for each in all_graphs(inner) for n in each.node):
                    node.name = f"{prefix}{index}_{node.name or node.op_type}"
                GraphView(body).inline(call, inner, call.input)
        return graph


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
