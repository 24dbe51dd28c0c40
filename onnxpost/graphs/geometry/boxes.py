"""Box formats, and the R-CNN deltas between a box and its anchor. Boxes are [..., 4]."""

from collections.abc import Sequence

from onnxpost.graphs.core.builder import scoped
from onnxpost.graphs.core.value import Value
from onnxpost.graphs.ops import concat, exp, log, minimum, split
from onnxpost.spec.conventions import DELTA_CLAMP, BoxFormat, check_box_formats


@scoped("convert_boxes")
def convert_boxes(
    boxes: Value, source: BoxFormat, target: BoxFormat, plus_one: bool = False
) -> Value:
    """Convert `boxes` [..., 4] from the format `source` to the format `target`.

    The formats are "xyxy" (corners), "xywh" (top left and size) and "cxcywh" (centre and size).
    With `plus_one`, width = x2 - x1 + 1.

    >>> graphs.convert_boxes(Graph().input("boxes", [8, 4]), "cxcywh", "xyxy").shape
    (8, 4)
    """
    check_box_formats(source, target)
    if source == target:
        return boxes
    first, second = split(boxes, [2, 2])
    extra = int(plus_one)
    size = second - first + extra if source == "xyxy" else second
    half = (size - extra) * 0.5
    start = {"xyxy": first, "xywh": first, "cxcywh": first - half}[source]
    end = first + half if source == "cxcywh" else first + (size - extra)
    pair = {"xyxy": (start, end), "xywh": (start, size), "cxcywh": (start + half, size)}[target]
    return concat(pair, -1)


@scoped("encode_boxes")
def encode_boxes(
    boxes: Value, anchors: Value, weights: Sequence[float] = (1, 1, 1, 1), plus_one: bool = False
) -> Value:
    """The R-CNN deltas (dx, dy, dw, dh) that take `anchors` to `boxes`, times `weights`.

    Both are corners [..., 4], and broadcast. With `plus_one`, width = x2 - x1 + 1.

    >>> graph = Graph()
    >>> graphs.encode_boxes(graph.input("boxes", [8, 4]), graph.input("anchors", [8, 4])).shape
    (8, 4)
    """
    centre, size = _centre_and_size(boxes, plus_one)
    anchor_centre, anchor_size = _centre_and_size(anchors, plus_one)
    deltas = concat([(centre - anchor_centre) / anchor_size, log(size / anchor_size)], -1)
    return deltas * weights


@scoped("decode_boxes")
def decode_boxes(
    deltas: Value,
    anchors: Value,
    weights: Sequence[float] = (1, 1, 1, 1),
    clamp: float | None = DELTA_CLAMP,
    plus_one: bool = False,
) -> Value:
    """Apply R-CNN `deltas` [..., 4] to corner `anchors`, which broadcast, and give corners.

    The deltas are first divided by `weights`, and dw and dh are limited to `clamp`. With
    `plus_one`, width = x2 - x1 + 1.

    >>> graph = Graph()
    >>> graphs.decode_boxes(graph.input("deltas", [2, 8, 4]), graph.input("anchors", [8, 4])).shape
    (2, 8, 4)
    """
    shift, growth = split(deltas / weights, [2, 2])
    if clamp is not None:
        growth = minimum(growth, clamp)
    anchor_centre, anchor_size = _centre_and_size(anchors, plus_one)
    centre = anchor_centre + shift * anchor_size
    half = exp(growth) * anchor_size * 0.5
    return concat([centre - half, centre + half - int(plus_one)], -1)


def _centre_and_size(corners: Value, plus_one: bool) -> tuple[Value, Value]:
    start, end = split(corners, [2, 2])
    size = end - start + int(plus_one)
    return start + size * 0.5, size
