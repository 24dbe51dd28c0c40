"""Removing the NMS that an export ends in, and everything that only served it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxpost.model.interface import image_input
from onnxpost.model.operators import COMPARISONS, GATHERS, MOVING, RESHAPING
from onnxpost.model.probe import with_image_shape
from onnxpost.model.prune import cut_at
from onnxpost.model.structure import STANDARD_DOMAINS, copy_of, downstream, opset_of, upstream
from onnxpost.model.view import GraphView
from onnxpost.rewrite.restoring.outputs import Swap
from onnxpost.rewrite.restoring.plugins import expand_plugin
from onnxpost.rewrite.restoring.selection import Selection, Unreadable, holds_nms, is_nms
from onnxpost.rewrite.restoring.settings import Settings, complete, graph_settings
from onnxpost.rewrite.restoring.tables import Tables
from onnxpost.spec.head import Head
from onnxpost.spec.layouts import OldOutput

_NOT_ARITHMETIC = MOVING | GATHERS | {"Pad", "ScatterND", "TopK"}


def final_nms(graph: onnx.GraphProto, named: Sequence[str] = ()) -> list[onnx.NodeProto]:
    """The nodes that suppress the detections. The NMS among a first stage's proposals is none."""
    view, ends = GraphView(graph), {*named, *(value.name for value in graph.output)}
    if not (nodes := [*filter(holds_nms, graph.node)] or _rotated_nms(view)):
        return []
    last = set[str]().union(*(upstream(graph, [end]) - view.network([end]) for end in ends))
    return [node for node in nodes if last.intersection(node.output)]


def remove_nms(original: onnx.ModelProto, named: Sequence[str] = ()) -> Swap:
    """Cut a model before its `final_nms` nodes. Raises Unreadable if that is not safe."""
    original = copy_of(original)
    plugins = filter(_is_plugin, final_nms(original.graph, named))
    stated = {node.op_type: expand_plugin(original, node) for node in plugins}
    plain = _without_loops(original, named)
    nodes = final_nms(plain.graph, named)
    old = Selection(plain, [name for node in nodes for name in node.output])
    nms = next((node for node in old.nodes if is_nms(node)), nodes[0])
    ends = [value.name for value in original.graph.output]
    others = [name for name in ends if name not in old.picks and name not in old.selected]
    head, settings, outputs = _read(old, nms, others, stated)
    settings.one_image = image_input(plain) != image_input(original)

    names = tuple(value.name for value in outputs)
    read = {name for node in old.last_nodes([*names, *nms.input]) for name in node.output}
    unread = [n for n in others if n not in names and old.origin(n, RESHAPING) not in read]
    outputs += [v for v in plain.graph.output if v.name in others and v.name not in names]
    cut_at(old.model, outputs)

    # The mean boxes of weighted NMS are no candidate's, so its picks are compared instead.
    watched = nms.output[:1] if settings.weighted else [n for n in ends if n not in others]
    swap = Swap(original, watched, old.model, names, head, settings)
    found = {name: OldOutput(name=name) for name in others} | {r.name: r for r in swap.results}
    swap.interface = tuple(found[name] for name in ends if name in found)
    # An output is no loss if the NMS only chose from it, if it is the same for every image, or if
    # the user has named other tensors.
    swap.unrelated = [name for name in unread if name in swap.telling and not named]
    return swap


def _read(
    old: Selection, nms: onnx.NodeProto, others: list[str], plugins: dict[str, dict[str, Any]]
) -> tuple[Head, Settings, list[onnx.ValueInfoProto]]:
    """The head, the settings, and the tensors for all anchors that the head reads."""
    after = [node for node in old.nodes if node.output[0] in old.picks]
    _refuse_further_layers(old, [*filter(old.is_layer, after)])
    if nms.op_type in ("Loop", "Scan", "If") or _is_plugin(nms):
        raise Unreadable("it runs inside a Loop, a Scan or an If that cannot be followed")
    if is_nms(nms):
        scores = nms.input[1]
    else:  # rotated NMS begins by sorting the scores
        scores = next(node for node in old.nodes if node.op_type == "TopK").input[0]
    parts = range(old.levels(scores))
    settings, labels, reported = _around(old, nms, scores, parts)
    for kind, stated in plugins.items():
        settings.kind, settings.stated = kind, stated
        settings.rotated = settings.polygons = "Rotated" in kind
    levels = [[old.all_rows(scores, part), *reported[part % len(reported)]] for part in parts]
    tables = Tables(old, levels, labels, others)
    head, outputs = tables.describe(settings)
    complete(settings, head, tables.one_score, len(parts), len(tables.levels))
    return head.replace(defaults=settings.defaults | head.defaults), settings, outputs


def _is_plugin(node: onnx.NodeProto) -> bool:
    is_standard = node.op_type == "NonMaxSuppression" and node.domain in STANDARD_DOMAINS
    return is_nms(node) and not is_standard


def _without_loops(model: onnx.ModelProto, named: Sequence[str]) -> onnx.ModelProto:
    """TensorFlow suppresses in a Loop over the images. The result takes one image."""
    if all(node.op_type != "Loop" for node in final_nms(model.graph, named)):
        return model
    image = image_input(model)
    if image is None or image.least_batch > 1:
        raise Unreadable("it runs inside a Loop over several images")
    model = copy_of(model) if image.batch == 1 else with_image_shape(model, 1, None)
    for node in final_nms(model.graph, named):
        if node.op_type == "Loop":
            _unroll(model, node)
    return model


def _unroll(model: onnx.ModelProto, loop: onnx.NodeProto) -> None:
    """Replace a Loop by its first trip, which is all that a Loop over the images has for one."""
    view, stacked = GraphView(model.graph, "loop"), loop.output[len(loop.input) - 2 :]
    with view.before(loop):
        *first, axes = (view.constant(np.array(value)) for value in (0, True, [0]))
    view.inline(loop, loop.attribute[0].g, [*first, *loop.input[2:]])
    for node in map(view.source, stacked):
        if opset_of(model) >= 13:
            view.become(node, "Unsqueeze", node.input[0], axes)
        else:
            view.become(node, "Unsqueeze", node.input[0], axes=[0])


def _refuse_further_layers(old: Selection, layers: list[onnx.NodeProto]) -> None:
    after = downstream(old.graph, [node.output[0] for node in layers])
    if outputs := ", ".join(repr(value.name) for value in old.graph.output if value.name in after):
        pools = any(node.op_type == "RoiAlign" for node in layers)
        raise Unreadable(
            f"further layers compute {outputs} for the boxes that it keeps, which would be lost"
            + (". For a Mask R-CNN, export its parts and join them with `onnxpost chain`" * pools)
        )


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
    sums = [old.source(name) for name in own - boxes if old.source(name).op_type == "Add"]
    settings.labels_from_one = any(old.scalar(node.input, 1) == 1 for node in sums)
    products = (old.source(name) for name in boxes if old.source(name).op_type == "MatMul")
    _refuse_further_layers(old, [node for node in products if old.value(node.input[1]) is None])
    if _has_arithmetic(old, _carrying(old, of_scores) - boxes):
        raise Unreadable("it changes the scores of the boxes that it keeps")
    if _has_arithmetic(old, boxes):  # most often, to the size of the image before its resizing
        ends = [value.name for value in old.graph.output if value.name in boxes]
        reported = [[old.all_rows_of_output(name, part, boxes) for name in ends] for part in parts]
        for twin, name in old.twins.items():
            places = [at for at, each in enumerate(old.source(name).input) if each in boxes]
            if old.source(name).op_type in ("Clip", "Min", "Max", "Relu") and len(places) == 1:
                settings.clips |= dict.fromkeys([name, twin], places[0])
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
    # Some only lead from the picks back to the anchors, through an earlier selection.
    indices = upstream(old.graph, [node.input[1] for node in gathers])
    gathers = [node for node in gathers if node.input[0] not in old.picks]
    gathers = [n for n in gathers if not (n.output[0] in indices and old.is_label(n.input[0]))]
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


def _rotated_nms(view: GraphView) -> list[onnx.NodeProto]:
    """ONNX has no NMS for rotated boxes, so Ultralytics thresholds a matrix of ProbIoU."""
    tests = [node for node in view.graph.node if node.op_type in ("Greater", "GreaterOrEqual")]
    tests = [node for node in tests if view.value(node.input[1]) is not None]
    network = view.network(node.output[0] for node in tests)

    def operators(node: onnx.NodeProto) -> set[str]:
        return {view.source(name).op_type for name in upstream(view.graph, node.input, network)}

    return [node for node in tests if {"TopK", "Cos", "Log"} <= operators(node)]
