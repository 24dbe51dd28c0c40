"""Checking that a detector, with hard NMS at its old thresholds, finds what it found before."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxpost.check.verification.report import Verification
from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import (
    all_graphs,
    copy_of,
    required_inputs,
    set_outputs,
    stored_tensors,
)
from onnxpost.model.view import GraphView
from onnxpost.reference.arrays import Array
from onnxpost.reference.decode.coders import decode, decode_extras, levels_of, read_columns
from onnxpost.reference.detections import suppress
from onnxpost.reference.frames.preprocess import prepare
from onnxpost.reference.geometry.boxes import convert_boxes
from onnxpost.reference.suppression.candidates import Pairs, ranks, select
from onnxpost.reference.suppression.pairwise import overlaps_with
from onnxpost.rewrite.restoring import Restored
from onnxpost.rewrite.restoring.nms import Swap
from onnxpost.rewrite.restoring.selection import is_nms
from onnxpost.rewrite.restoring.settings import Settings
from onnxpost.scenes import generate_scene
from onnxpost.spec.options import MOST_DETECTIONS, Options
from onnxpost.utils.images import ImageSource, named_images, read_image

_CEILING = "onnxpost/ceiling"  # an input that no score threshold of the old graph may exceed
_CANDIDATES = 300
_PRECISION = 1e-4
# Class offsets cost an old graph's boxes some precision, which tips a few overlaps.
_MOST_TIPPED = 0.03
_MOST_TIPPED_BY_CLIPPING = 0.15  # where it suppressed before clipping, and we do after


def check_swap(
    restored: Restored, report: Verification, images: Sequence[ImageSource] = ()
) -> None:
    """Compare the original's detections with the reference's on the detector that is left.

    A generated scene holds little that a detector knows, so on that scene the old score threshold
    is also lowered until boxes compete. The other checks tie the reference to the new model.
    """
    if not (swap := restored.swap) or not swap.results:
        return
    probe = Probe(_in_float32(swap.model), restored.outputs or ())
    options = Options.choose(swap.settings.options, {"max_det": MOST_DETECTIONS})
    original, image = _in_float32(swap.original), probe.image
    others = made_up_feeds(original)
    _add_ceiling(original.graph, swap.settings, options)
    old = Session(original)
    margin = _MOST_TIPPED_BY_CLIPPING if swap.settings.clipped else _MOST_TIPPED
    pictures: list[tuple[str, ImageSource]] = [("a generated image", generate_scene(0, 320).image)]
    pictures += [(each.title, each.source) for each in named_images(images)]
    for index, (title, picture) in enumerate(pictures):
        feeds, size = probe.samples[0].feeds, image.size if image else (1, 1)
        if image:
            feeds = probe.feeds(prepare(read_image(picture), size, options))
        tensors, tries = [*probe(feeds).values()], [(1.0, options)]
        best = np.unique(np.nan_to_num(decode(swap.head, tensors, size)[1][0]).max(1))
        low = float(np.nextafter(best[-_CANDIDATES:][0], np.float32(0)))
        if index == 0 and swap.settings.score_readers and low < options.score:
            tries.append((low, options.replace(score=low)))
        for ceiling, tried in tries:
            outputs = old(others | feeds | {_CEILING: np.array([ceiling], np.float32)})
            agreeing, differing = _compare(swap, outputs, tensors, size, tried)
            report.compared_with_old += agreeing
            if differing > np.ceil(margin * agreeing):
                report.faults.append(
                    f"{title}: {differing} of {agreeing + differing} detections differ between the "
                    "model's own NMS and ours at the same thresholds, so it was not understood. "
                    "Name the boxes and scores before it with --outputs"
                )


def _in_float32(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without float16, in which an old graph's class offsets would round its boxes away."""
    model, half = copy_of(model), onnx.TensorProto.FLOAT16
    for tensor in (tensor for tensor in stored_tensors(model) if tensor.data_type == half):
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for graph in all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == half:
                value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        for target in (each for node in graph.node for each in node.attribute if each.name == "to"):
            target.i = onnx.TensorProto.FLOAT if target.i == half else target.i
    return model


def _add_ceiling(graph: onnx.GraphProto, settings: Settings, options: Options) -> None:
    """Add an input that lowers the old score thresholds, and fix those thresholds that were fed."""
    readers = dict(settings.score_readers)
    fed = {value.name for value in required_inputs(graph)}
    values = [np.array([options.max_det]), *np.array([[options.iou], [options.score]], np.float32)]
    graph.input.append(helper.make_tensor_value_info(_CEILING, onnx.TensorProto.FLOAT, [1]))
    if settings.indices:
        set_outputs(graph, [settings.indices])

    for depth, body in enumerate(all_graphs(graph)):
        view = GraphView(body, f"onnxpost/{depth}")
        for node in [n for n in body.node if n.output[0] in readers or is_nms(n)]:
            with view.before(node):
                for at, (name, value) in enumerate(zip(node.input[2:], values, strict=False), 2):
                    node.input[at] = view.constant(value) if name in fed else name
                if at := readers.get(node.output[0], 0):
                    node.input[at] = view.add("Min", node.input[at], _CEILING)


def _compare(
    swap: Swap, outputs: Tensors, tensors: list[Array], size: tuple[int, int], options: Options
) -> tuple[int, int]:
    """How many detections both sides have, and how many only one has."""
    ours = _reference_picks(swap, tensors, size, options)
    if swap.settings.indices:
        anchors = outputs[swap.settings.indices][:, 2]
        return len(np.intersect1d(anchors, ours.anchors)), len(np.setxor1d(anchors, ours.anchors))
    # The old outputs may have any layout, so take the columns that agree best, in any order.
    boxes = np.sort(read_columns(swap.head, tensors)["box"][0, ours.anchors])
    results = [np.atleast_1d(outputs[name]).astype(np.float32) for name in swap.results]
    tables = [each.reshape(-1, each.shape[-1]) for each in results if each.size]
    spans = [np.sort(t[:, at : at + 4]) for t in tables for at in range(min(t.shape[1] - 3, 5))]
    if not spans or not len(boxes):  # then any score of the detector's in them is a detection
        scores = decode(swap.head, tensors, size)[1]
        found = sum(np.isin(each[(each > 0) & (each < 1)], scores).sum() for each in results)
        return 0, len(boxes) + int(found)
    slack = _PRECISION * abs(boxes).max()
    matches = [(span, (abs(span[:, None] - boxes) <= slack).all(2)) for span in spans]
    theirs, same = max(matches, key=lambda match: match[1].sum())  # same is [old rows, our rows]
    rows = [each.reshape(len(theirs), -1) for each in results if each.size % len(theirs) == 0]
    columns = np.hstack(rows).T
    old_real, our_real = np.ptp(theirs, axis=1) > 0, np.ptp(boxes, axis=1) > 0  # no padding

    scored = [same & np.isclose(each[:, None], ours.scores, _PRECISION, 0) for each in columns]
    best = int(np.argmax([each.sum() for each in scored]))
    if scored[best].sum() > same.any(0).sum() / 2:  # some exports give no scores
        same, scores = scored[best], columns[best]
        # Where the cap cuts between equal scores, either may stay.
        last = ours.scores[-1] if len(boxes) == options.max_det else 0
        old_real &= (scores > 0) & (scores != last)
        our_real &= ours.scores != last

    labels = [each for each in columns if (each == each.round()).all() and each[old_real].any()]
    # Some exports number the classes without the background.
    shifts = (0, 1) if swap.head.background == "first" else (0,)
    labelled = [same & (each[:, None] + n == ours.labels) for each in labels for n in shifts]
    same = max(labelled, key=np.sum, default=same)
    alone = (old_real & ~same.any(1)).sum() + (our_real & ~same.any(0)).sum()
    return int(same.any(0).sum()), int(alone)


def _reference_picks(
    swap: Swap, tensors: list[Array], size: tuple[int, int], options: Options
) -> Pairs:
    """The reference's detections in the first image, with the old graph's known departures."""
    head, settings = swap.head, swap.settings
    boxes, scores = (each[0] for each in decode(head, tensors, size))
    if settings.best_anchors:
        scores[np.argsort(-scores.max(1), kind="stable")[settings.best_anchors :]] = 0
    if settings.misread:
        boxes = convert_boxes(boxes, "cxcywh", "xyxy")
    boxes = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)  # ONNX's NMS takes any two corners
    if settings.rotated:
        boxes = np.column_stack([boxes, decode_extras(head, tensors, size)["angles"][0]])
    found = select(boxes, scores, options, levels_of(head, tensors, size))
    if settings.rotated:  # Fast NMS: every better box suppresses, whether it stays or not
        found = found.at(np.argsort(-found.scores, kind="stable"))
        places, stays = np.arange(len(found.scores)), np.ones(len(found.scores), bool)
        for pick in range(len(places)):
            stays &= (places <= pick) | (overlaps_with(pick, boxes, found, options) <= options.iou)
    elif settings.per_class:
        found = suppress(boxes, found, options.replace(max_det=MOST_DETECTIONS))
        stays = ranks(found.scores, found.labels) < settings.per_class
    else:
        return suppress(boxes, found, options)
    return found.at(np.flatnonzero(stays)[: options.max_det])
