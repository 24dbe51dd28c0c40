"""From the box head's outputs to detections."""

from typing import Unpack

import numpy as np

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import ops
from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Size, Value, remainder
from onnxpost.graphs.detections import Detections, pad, suppress
from onnxpost.graphs.geometry import extents
from onnxpost.graphs.suppression.candidates import Candidates, NmsParams, large_enough, narrow
from onnxpost.graphs.suppression.hard import BLANK, native_nms
from onnxpost.graphs.two_stage.proposals import refine, whole_input
from onnxpost.spec.keywords import NmsKeywords, nms_choices
from onnxpost.spec.style import STYLES, BoxStyle, Style


def box_detections(
    regions: Value,
    logits: Value,
    deltas: Value,
    size: tuple[Size, Size],
    style: Style = STYLES["torchvision"],
    images: Value | None = None,
    batch: Size = 1,
    **options: Unpack[NmsKeywords[float]],
) -> Detections:
    """Padded detections from regions [R, 4], their logits [R, K] and deltas [R, 4 a class, or 4].

    `images` [R] says which of `batch` images of (height, width) each region is in. `options` are
    those of `Options`, over the style's. The result's `anchors` [B, max_det] index the regions.

    >>> graph = Graph()
    >>> regions, logits = graph.input("regions", ["r", 4]), graph.input("logits", ["r", 91])
    >>> deltas = graph.input("deltas", ["r", 364])
    >>> graphs.box_detections(regions, logits, deltas, (800, 1088))["boxes"].shape
    (1, 100, 4)
    """
    params = NmsParams.of(regions.graph, style.options(nms_choices(options)))
    if images is None:
        images = ops.full(regions.graph, [regions.size()], 0, np.int64)
    bounds = whole_input(regions.graph, size)
    return detect_in_regions(regions, images, batch, logits, deltas, bounds, style.boxes, params)


def detect_in_regions(
    regions: Value,
    images: Value,
    batch: Size,
    logits: Value,
    deltas: Value,
    bounds: Value,
    style: BoxStyle,
    params: NmsParams,
) -> Detections:
    classes, columns = logits.shape[-1], deltas.shape[-1]
    if classes is None or classes < 2 or columns not in (4, 4 * style.channels(classes)):
        raise OnnxpostError(f"{logits} and {deltas} do not fit a background {style.background}")

    def one_image(image: Size) -> Detections:
        own = ops.nonzero(images.astype(np.int64).equals(image))
        pairs = _passing(logits[own], regions[own], style, params)
        owners = own[pairs.rows]
        per_region = columns // 4
        moves = deltas.reshape(-1, 4)[owners * per_region + remainder(pairs.labels, per_region)]
        boxes, usable = refine(regions[owners], moves, style.weights, bounds, style.min_side)
        if params.options.min_size:
            usable = usable & large_enough(boxes, params)
        # Each pair has a box of its own, and so becomes a row.
        ids = ops.arange(boxes.graph, owners.size()) * classes + pairs.labels
        found = narrow(Candidates(boxes, ids, pairs.scores, classes).where(usable), params)
        if params.options.nms_kind.is_hard and not params.options.agnostic:
            kept = found.if_more_than(0, lambda: _hard_nms(found, pairs.rows, own.size(), params))
        else:
            kept = suppress(found, params)
        return pad(kept, params.options.max_det, owners)

    with regions.graph.scope("detections"):
        return ops.for_each_image(regions.graph, batch, one_image)


@scoped("passing")
def _passing(logits: Value, regions: Value, style: BoxStyle, params: NmsParams) -> Candidates:
    """The (region, class) pairs above their score threshold."""
    graph, classes = logits.graph, logits.shape[1]
    assert classes is not None
    is_background = np.arange(classes) == (0 if style.background == "first" else classes - 1)
    zero_or_nan = (logits * 0) @ np.ones((classes, 1))  # WebGPU cannot reduce no rows
    scores = ops.softmax(logits) * (zero_or_nan + ~is_background)
    if not params.options.multi_label:
        # Logits decide, as rounding can make the probabilities of different ones equal.
        best = ops.argmax(logits + np.where(is_background, -np.inf, 0), 1, keepdims=True)
        scores = scores * ops.arange(graph, classes).equals(best).astype(np.float32)
    ids = ops.nonzero(scores > params.threshold(classes))
    return Candidates(regions, ids, ops.take_along(scores.reshape(-1), ids), classes)


@scoped("hard_nms")
def _hard_nms(
    found: Candidates, region_of_row: Value, regions: Size, params: NmsParams
) -> Candidates:
    """Each class is a batch entry of the operator, so memory is K × R and not K × pairs."""
    graph, classes = found.graph, found.num_classes
    slots = found.labels * regions + region_of_row[found.rows]

    def table(values: Value) -> Value:
        blank = ops.full(graph, [classes * regions], BLANK, values.dtype)
        return ops.put_along(blank, slots, values)

    positions = table(ops.arange(graph, slots.size()))
    corners = extents(found.boxes, params.options.plus_one)[found.rows]
    blank = ops.full(graph, [classes * regions, 4], 0)
    boxes = ops.put_along(blank, ops.broadcast_to(slots[:, None], slots.size(), 4), corners)
    scores, most = table(found.scores).reshape(classes, 1, -1), params.options.max_det
    kept = native_nms(boxes.reshape(classes, -1, 4), scores, most, params.iou)
    return found[positions[kept[:, 0] * regions + kept[:, 2]]].ranked(most)
