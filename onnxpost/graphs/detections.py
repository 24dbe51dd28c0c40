"""The whole post-processing: prefilter, decode, select, suppress, pad."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, Unpack, cast

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.batch import for_each_image
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.decode.rows import (
    InputSize,
    decode,
    decode_extras,
    gather,
    gather_all,
    levels_of,
    prefilter,
)
from onnxpost.graphs.decode.tables import DenseTable, Table
from onnxpost.graphs.frames.preprocess import Placement, to_frames
from onnxpost.graphs.geometry.rotated import with_angles
from onnxpost.graphs.suppression import hard, matrix, soft
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams, select
from onnxpost.graphs.suppression.portable import detect_portable
from onnxpost.graphs.suppression.static import detect_static
from onnxpost.spec.conventions import Decay
from onnxpost.spec.head import Head, Tensor, check_decodable
from onnxpost.spec.keywords import NmsKeywords, SelectionKeywords, nms_choices
from onnxpost.spec.nms_kinds import NmsName
from onnxpost.spec.options import TUNABLE_INPUTS, Options

T = TypeVar("T")
# boxes [B, K, 4], scores [B, K], labels [B, K], count [B], the anchors [B, K] that they came from,
# and whatever else the head has for each.
Detections = dict[str, Value]


def nms(boxes: Value, scores: Value, **options: Unpack[NmsKeywords[float | Value]]) -> Detections:
    """Suppress among corner `boxes` [B, N, 4] with class `scores` [B, N, C].

    `options` are those of `Options`; `score`, `iou` and `sigma` may be float32 scalar Values.
    Boxes [B, N, 5] are rotated by their last column, in radians, and overlap by `rotated_iou`.

    The result has `boxes` [B, K, 4], `scores`, `labels` and `anchors` [B, K], best first, and
    `count` [B]. K is `max_det`. Rows past `count` are 0, with label and anchor -1. With `portable`
    it also has `complete` [B].

    >>> graph = Graph()
    >>> boxes, scores = graph.input("boxes", [1, 100, 4]), graph.input("scores", [1, 100, 3])
    >>> graphs.nms(boxes, scores, iou=0.5, max_det=10)["boxes"].shape
    (1, 10, 4)
    """
    if boxes.rank != 3 or scores.rank != 3 or scores.shape[2] is None:
        raise OnnxpostError(
            f"expected boxes [B, N, 4] and scores [B, N, C] with C fixed, not {boxes} and {scores}"
        )
    choices = nms_choices(options)
    inputs = {
        name: choices.pop(name) for name in TUNABLE_INPUTS if isinstance(choices.get(name), Value)
    }
    box_columns = ("box", "angle") if boxes.shape[2] == 5 else ("box",)
    tensors = [{"axes": "BNC", "columns": columns} for columns in (box_columns, ("classes",))]
    head = Head.parse({"name": "boxes", "num_classes": scores.shape[2], "tensors": tensors})
    params = NmsParams.of(boxes.graph, Options.choose(choices), **inputs)
    return detect(head, dense_tables(head, [boxes, scores]), params)


def soft_nms(
    boxes: Value,
    scores: Value,
    decay: Decay = "gaussian",
    **options: Unpack[SelectionKeywords[float | Value]],
) -> Detections:
    """`nms` in which an overlap lowers a score instead of removing the box.

    The "linear" `decay` multiplies by 1 - IoU above `iou`, the "gaussian" by exp(-IoU² / sigma).

    >>> graph = Graph()
    >>> boxes, scores = graph.input("boxes", [1, 100, 4]), graph.input("scores", [1, 100, 3])
    >>> graphs.soft_nms(boxes, scores, "linear", iou=0.3)["scores"].shape
    (1, 300)
    """
    return nms(boxes, scores, nms=cast(NmsName, f"soft-{decay}"), **options)


def matrix_nms(
    boxes: Value, scores: Value, **options: Unpack[SelectionKeywords[float | Value]]
) -> Detections:
    """`nms` in which all scores decay at once, by the Gaussian weights of Matrix NMS.

    >>> graph = Graph()
    >>> boxes, scores = graph.input("boxes", [1, 100, 4]), graph.input("scores", [1, 100, 3])
    >>> graphs.matrix_nms(boxes, scores, sigma=0.5)["scores"].shape
    (1, 300)
    """
    return nms(boxes, scores, nms="matrix", **options)


def decode_head(
    head: Head, outputs: Sequence[Value], size: tuple[int, int] | None = None
) -> Detections:
    """Decode every anchor in a detector's `outputs`, for an input of the (height, width) `size`.

    `head` is the `fitted_head` of `onnxpost.inspect`. The result has corner `boxes` [B, N, 4]
    and class `scores` [B, N, C], and any `keypoints`, `angles` and mask `coefficients` [B, N, ...].

    >>> head = onnxpost.inspect("yolov8n.onnx").fitted_head
    >>> output = Graph().input("output0", [1, 4 + head.num_classes, 525])
    >>> graphs.decode_head(head, [output])["boxes"].shape
    (1, 525, 4)
    """
    check_decodable(head, len(outputs), size)
    tables = dense_tables(head, outputs)
    rows = gather_all(head, tables)
    decoded = dict(zip(("boxes", "scores"), decode(head, rows, size), strict=True))
    shape = tables[0].batch, sum(level[0][1].anchors for level in head.by_level(tables))
    return {
        name: x.reshape(*shape, *map(x.size, range(1, x.rank)))
        for name, x in (decoded | decode_extras(head, rows, size)).items()
    }


def described(head: Head, outputs: Sequence[T]) -> list[tuple[Tensor, T]]:
    """Each of a detector's outputs with its description, mask prototypes included."""
    pairs = [pair for level in head.by_level(outputs) for pair in level]
    prototypes = Tensor(axes="BCHW", columns=("coefficients",))
    return pairs + [(prototypes, output) for output in outputs[len(pairs) :]]


def dense_tables(head: Head, tensors: Sequence[Value]) -> list[Table]:
    """A table for each of a detector's outputs."""
    return [DenseTable.of(head, tensor, value) for tensor, value in described(head, tensors)]


def detect(
    head: Head,
    tables: Sequence[Table],
    params: NmsParams,
    size: InputSize = None,
    placement: Placement | None = None,
) -> Detections:
    """The detections of each image of a batch, from the tables of a head.

    With a `placement`, they are in the frames' pixels.
    """
    if params.options.fixed_shapes:
        in_slots = detect_portable if params.options.portable else detect_static
        found = in_slots(head, tables, params, size)
        return to_frames(found, placement) if placement else found
    prefiltered = prefilter(head, tables, params.lowest(head.width("classes")))
    options, one_class = params.options, head.foreground.stop - head.foreground.start == 1
    plain = options.nms_kind.is_hard and not head.has("angle") and options.top_k is None
    plain = plain and (one_class or not options.agnostic)
    if one_class:  # then neither option changes the result, and each saves nodes
        params = replace(params, options=options.replace(multi_label=True, agnostic=True))

    def one_image(image: Size) -> Detections:
        rows, most = gather(head, tables, prefiltered, image), params.options.max_det
        boxes, scores = decode(head, rows, size)
        boxes = with_angles(boxes, decode_extras(head, rows, size))
        levels = levels_of(head, tables, rows, size) if params.options.top_k_per == "level" else ()
        if plain:
            kept = _rank(hard.select_and_suppress(boxes, scores, params), most)
        else:
            kept = suppress(select(boxes, scores, params, levels), params)
        found = _listed(kept, rows.anchors)
        if params.options.tile:  # tiles are merged by the scores that they had before any decay
            found["raw_scores"] = ops.take_along(scores.reshape(-1), kept.ids)
        with kept.graph.scope("extras"):
            found |= decode_extras(head, rows[kept.rows], size)
        found = _padded(placement.detections_to_frame(found) if placement else found, most)
        with kept.graph.scope("pad"):
            return found | {"count": (found["scores"] > 0).astype(np.int32)}

    found = for_each_image(params.score.graph, tables[0].batch, one_image)
    # A count from a Shape would have a fixed shape, and an accelerator would be called just for it.
    with params.score.graph.scope("pad"):
        return found | {"count": ops.reduce_sum(found["count"], 1)}


def suppress(found: Candidates, params: NmsParams) -> Candidates:
    """The detections of one image, best first."""
    kind, most = params.options.nms_kind, params.options.max_det

    if kind.is_hard and found.boxes.shape[1] == 4:  # the native operator takes no rotated boxes
        kept = found.if_more_than(0, lambda _: hard.hard_nms(found, params))
    elif kind.algorithm == "greedy":
        kept = soft.soft_nms(found, params)
    elif kind.algorithm == "matrix":
        kept = matrix.matrix_nms(found, params)
    else:
        kept = found.capped(most)
    return _rank(kept, most)


@scoped("rank")
def _rank(kept: Candidates, most: int) -> Candidates:
    return kept.ranked(most)


def pad(kept: Candidates, rows: int, anchors: Value) -> Detections:
    """One image's detections in tensors of `rows` rows. `anchors` numbers the rows of its boxes."""
    with kept.graph.scope("pad"):
        count = kept.graph.pack([kept.ids.size()]).astype(np.int32).squeeze(0)
    return _padded(_listed(kept, anchors), rows) | {"count": count}


@scoped("pad")
def _listed(kept: Candidates, anchors: Value) -> Detections:
    return {
        "boxes": kept.boxes[:, :4][kept.rows],
        "scores": kept.scores,
        "labels": kept.labels.astype(np.int32),
        "anchors": anchors[kept.rows],
    }


def _padded(found: Detections, rows: int) -> Detections:
    with found["scores"].graph.scope("pad"):
        return {
            name: ops.pad_rows(values, rows, -1 if values.dtype.kind == "i" else 0)
            for name, values in found.items()
        }
