"""Removing the NMS that an export ends in, and everything that only served it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxpost.model.interface import image_input
from onnxpost.model.operators import COMPARISONS, GATHERS, MOVING, RESHAPING
from onnxpost.model.prune import cut_at
from onnxpost.model.structure import downstream, upstream
from onnxpost.model.view import GraphView
from onnxpost.rewrite.restoring.selection import Selection, Unreadable, holds_nms, is_nms
from onnxpost.rewrite.restoring.settings import Settings, complete, graph_settings, plugin_settings
from onnxpost.rewrite.restoring.tables import Tables
from onnxpost.spec.head import Head

_NOT_ARITHMETIC = MOVING | GATHERS | {"Pad", "ScatterND", "TopK"}


@dataclass(frozen=True)
class Swap:
    """A detector whose NMS was removed, and what is needed to compare it with the original."""

    original: onnx.ModelProto
    model: onnx.ModelProto
    head: Head
    settings: Settings
    results: tuple[str, ...]  # the original's outputs that hold its picks; none if it cannot run


def final_nms(graph: onnx.GraphProto, named: Sequence[str] = ()) -> list[onnx.NodeProto]:
    """The nodes that suppress the detections. The NMS among a first stage's proposals is none."""
    edit, ends = GraphView(graph), {*named, *(value.name for value in graph.output)}
    found = []
    for node in [*filter(holds_nms, graph.node)] or _rotated_nms(edit):
        after = downstream(graph, node.output)
        layers = [n.output[0] for n in graph.node if n.output[0] in after and edit.is_layer(n)]
        if ends & after - downstream(graph, layers):
            found.append(node)
    return found


def remove_nms(original: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> Swap:
    """Cut a model before its `final_nms` nodes. Raises Unreadable if that is not safe."""
    old = Selection(original, [name for node in nodes for name in node.output])
    nms = next((node for node in old.nodes if is_nms(node)), nodes[0])
    if any(old.is_layer(node) for node in old.nodes if node.output[0] in old.picks):
        raise Unreadable("further layers, such as a mask head, run on the boxes that it keeps")
    if nms.op_type in ("Loop", "Scan", "If"):
        raise Unreadable(f"it runs inside a {nms.op_type} node")
    is_plugin = is_nms(nms) and nms.op_type != "NonMaxSuppression"
    if is_nms(nms):
        scores = nms.input[1]
    else:  # rotated NMS begins by sorting the scores
        scores = next(node for node in old.nodes if node.op_type == "TopK").input[0]
    parts = range(old.levels(scores))
    if is_plugin:
        settings, labels = plugin_settings(nms), None
        reported = [[_decoded(old, nms, settings.centred)]]
    else:
        settings, labels, reported = _around(old, nms, scores, parts)
    image = image_input(original)
    batch = image.batch if image else 1
    ends = [value.name for value in original.graph.output]
    tables = Tables(
        old,
        [(old.all_rows(scores, part), tuple(reported[part % len(reported)])) for part in parts],
        labels,
        [name for name in ends if name not in old.picks and name not in old.selected],
    )
    head, outputs = tables.describe(settings, batch, fixed_size=bool(image and image.fixed_size))
    complete(settings, head, tables.one_score, len(parts), len(tables.levels))
    # SSD and PaddleDetection's models are trained on stretched images.
    stretched = (head.normalised and head.background != "none") or (image and image.extras)
    head = head.replace(defaults=settings.options | ({"fit": "stretch"} if stretched else {}))
    del old.graph.output[:]
    old.graph.output.extend(outputs)
    cut_at(old.model, [value.name for value in outputs])
    results = () if is_plugin else tuple(name for name in ends if name in old.picks)
    return Swap(original, old.model, head, settings, results)


def _around(
    old: Selection, nms: onnx.NodeProto, scores: str, parts: range
) -> tuple[Settings, str | None, list[list[str]]]:
    """The settings, any tensor of labels, and for each part the other tensors that are reported.

    Boxes are taken from where the outputs take them: those that NMS sees may have class offsets.
    """
    own = downstream(old.graph, nms.output)  # an export may have one NMS for each image
    labels, of_scores, of_boxes = _gathered(old, own, scores)
    sources = [node.input[0] for node in of_boxes] or [nms.input[0]]
    settings = graph_settings(old, nms, sources)
    # Weighted NMS compares its picks with all boxes again, and sums those that overlap.
    boxes = _carrying(old, of_boxes)
    compares = any(n.op_type in COMPARISONS and n.input[0] in boxes for n in old.nodes)
    if compares and {"ReduceSum", "MatMul"} & {old.source(name).op_type for name in own}:
        settings.weighted, boxes, of_scores = True, set(), []
        sources = [old.origin(old.all_rows(nms.input[0], 0), RESHAPING | {"Slice"})]
    settings.indices = None if boxes else nms.output[0]
    if _has_arithmetic(old, _carrying(old, of_scores) - boxes):
        raise Unreadable("it changes the scores of the boxes that it keeps")
    if _has_arithmetic(old, boxes):  # most often, to the size of the image before its resizing
        settings.clipped = any(old.source(name).op_type in ("Clip", "Min") for name in boxes)
        ends = [value.name for value in old.graph.output if value.name in boxes]
        reported = [[old.all_rows_of_output(name, part, boxes) for name in ends] for part in parts]
    else:
        reported = [[old.all_rows(name, part) for name in sources] for part in parts]
    return settings, labels, reported


def _gathered(
    old: Selection, picks: set[str], scores: str
) -> tuple[str | None, list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Any tensor of labels, the nodes that gather scores at `picks`, and the other gathers."""

    def origin(name: str) -> str:
        return old.origin(old.all_rows(name, 0), RESHAPING)

    gathers = [node for node in old.nodes if old.is_selecting(node) and node.input[1] in picks]
    gathers = [node for node in gathers if node.input[0] not in old.picks]
    labels = [node.output[0] for node in old.nodes if node.op_type == "ArgMax"]
    labels += [node.input[0] for node in gathers if old.is_label(node.input[0])]
    gathers, wanted = [node for node in gathers if node.input[0] not in labels], origin(scores)
    of_scores = [node for node in gathers if origin(node.input[0]) == wanted]
    return next(iter(labels), None), of_scores, [n for n in gathers if n not in of_scores]


def _carrying(old: Selection, gathers: list[onnx.NodeProto]) -> set[str]:
    """The tensors that the values of these gathers flow into."""
    found = {node.output[0] for node in gathers}
    for node in old.nodes:
        if not found.isdisjoint(old.data_inputs(node)):
            found.update(node.output[:1] if node.op_type == "TopK" else node.output)
    return found


def _has_arithmetic(old: Selection, names: set[str]) -> bool:
    nodes = map(old.source, names)
    return any(node.op_type not in _NOT_ARITHMETIC and not old.masks(node) for node in nodes)


def _decoded(old: Selection, plugin: onnx.NodeProto, centred: bool) -> str:
    """The boxes of a plugin. Given anchors too, EfficientNMS_TRT takes them for deltas."""
    if len(plugin.input) < 3:
        return old.all_rows(plugin.input[0], 0)
    deltas, anchors = old.add("Reshape", plugin.input[0], np.array([0, -1, 4])), plugin.input[2]
    if not centred:
        return old.add("Add", deltas, anchors)
    shift, growth, centres, sizes = (
        old.add("Gather", table, np.array(columns), axis=2)
        for table in (deltas, anchors)
        for columns in ([0, 1], [2, 3])
    )
    centres = old.add("Add", centres, old.add("Mul", shift, sizes))
    return old.add("Concat", centres, old.add("Mul", old.add("Exp", growth), sizes), axis=2)


def _rotated_nms(edit: GraphView) -> list[onnx.NodeProto]:
    """ONNX has no NMS for rotated boxes, so Ultralytics thresholds a matrix of ProbIoU."""
    comparisons = [
        node
        for node in edit.graph.node
        if node.op_type in ("Greater", "GreaterOrEqual") and edit.value(node.input[1]) is not None
    ]
    network = edit.network(node.output[0] for node in comparisons)
    return [
        node
        for node in comparisons
        if {"TopK", "Cos", "Log"}
        <= {edit.source(name).op_type for name in upstream(edit.graph, node.input, network)}
    ]
