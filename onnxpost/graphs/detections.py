"""The whole post-processing: prefilter, decode, select, suppress, pad."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar, Unpack, cast

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value
from onnxpost.graphs.decode.rows import HeadOutputs, InputSize
from onnxpost.graphs.decode.tables import DenseTable, Table
from onnxpost.graphs.frames.preprocess import Placement, to_frames
from onnxpost.graphs.suppression import hard, soft
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams, select
from onnxpost.graphs.suppression.portable import detect_portable
from onnxpost.graphs.suppression.static import detect_static
from onnxpost.model.structure import agree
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
    fits = boxes.rank == scores.rank == 3 and agree(boxes.shape[:2], scores.shape[:2])
    if not fits or boxes.shape[2] not in (4, 5, None) or scores.shape[2] is None:
        raise OnnxpostError(
            f"expected boxes [B, N, 4] and scores [B, N, C] with C fixed, not {boxes} and {scores}"
        )
    choices = nms_choices(options)
    fed = [name for name in TUNABLE_INPUTS if isinstance(choices.get(name), Value)]
    inputs = {name: choices.pop(name) for name in fed}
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
    tables = HeadOutputs(outputs[0].graph, head, dense_tables(head, outputs), size)
    boxes, scores = (rows := tables.gather_all()).decode()
    return {
        name: x.reshape(tables.batch, sum(tables.counts), *map(x.size, range(1, x.rank)))
        for name, x in ({"boxes": boxes[:, :4], "scores": scores} | rows.extras()).items()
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
    graph, options = params.score.graph, params.options
    outputs = HeadOutputs(graph, head, tables, size)
    if options.fixed_shapes:
        found = (detect_portable if options.portable else detect_static)(outputs, params)
        return to_frames(found, placement) if placement else found
    prefiltered = outputs.prefilter(params.lowest(head.width("classes")))
    one_class = head.foreground.stop - head.foreground.start == 1
    plain = options.nms_kind.is_hard and not head.has("angle") and options.top_k is None
    plain = plain and (one_class or not options.agnostic)
    if one_class:  # then neither option changes the result, and each saves nodes
        params = replace(params, options=options.replace(multi_label=True, agnostic=True))

    def one_image(image: Size) -> Detections:
        boxes, scores = (rows := outputs.gather(prefiltered, image)).decode()
        levels = outputs.levels_of(rows) if options.top_k_per == "level" else ()
        if plain:
            kept = hard.select_and_suppress(boxes, scores, params).ranked(options.max_det)
        else:
            kept = suppress(select(boxes, scores, params, levels), params)
        found = _listed(kept, rows.anchors)
        if options.tile:  # tiles are merged by the scores that they had before any decay
            found["raw_scores"] = ops.take_along(scores.reshape(-1), kept.ids)
        with graph.scope("extras"):
            found |= rows[kept.rows].extras()
        found = placement.detections_to_frame(found) if placement else found
        with graph.scope("pad"):
            found = _padded(found, options.max_det)
            return found | {"count": (found["scores"] > 0).astype(np.int32)}

    found = ops.for_each_image(graph, outputs.batch, one_image)
    # A count from a Shape would have a fixed shape, and an accelerator would be called just for it.
    with graph.scope("pad"):
        return found | {"count": ops.reduce_sum(found["count"], 1)}


def suppress(found: Candidates, params: NmsParams) -> Candidates:
    """The detections of one image, best first."""
    kind, most = params.options.nms_kind, params.options.max_det
    if kind.is_hard and found.boxes.shape[1] == 4:  # the native operator takes no rotated boxes
        return found.if_more_than(0, lambda: hard.hard_nms(found, params)).ranked(most)
    if kind.algorithm == "none":
        return found.capped(most).ranked(most)
    return soft.soft_nms(found, params).ranked(most)


def pad(kept: Candidates, rows: int, anchors: Value) -> Detections:
    """One image's detections in tensors of `rows` rows. `anchors` numbers the rows of its boxes."""
    found = _listed(kept, anchors)
    with kept.graph.scope("pad"):
        count = kept.graph.pack([kept.ids.size()]).astype(np.int32).squeeze(0)
        return _padded(found, rows) | {"count": count}


@scoped("pad")
def _listed(kept: Candidates, anchors: Value) -> Detections:
    boxes, labels = kept.boxes[:, :4][kept.rows], kept.labels.astype(np.int32)
    return {"boxes": boxes, "scores": kept.scores, "labels": labels, "anchors": anchors[kept.rows]}


def _padded(found: Detections, rows: int) -> Detections:
    return {name: ops.pad_rows(x, rows, -(x.dtype.kind == "i")) for name, x in found.items()}
