"""What values, operators and metadata say for and against a head whose shapes fit."""

import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxpost.heads.evidence import Evidence, Output
from onnxpost.reference.decode.tables import as_table
from onnxpost.spec.head import SCORE_COLUMNS, Column, Head, Tensor

Array = NDArray[Any]


class Weight(IntEnum):
    FOR = 0
    HINT = 1  # settles a tie
    UNSURE = 2  # the head is taken only if it is named
    AGAINST = 3  # and even then refused, if another head fits without doubt
    IMPOSSIBLE = 4


class Clue(NamedTuple):
    weight: Weight
    text: str


FOR, HINT, UNSURE, AGAINST, IMPOSSIBLE = Weight
_LARGEST_CODE = 100  # no delta, distance in strides or logit comes near; pixels do
_MANY = 64  # rows, enough that a pattern in them is no chance
_EXTRAS: dict[str, Column] = {"segment": "coefficients", "pose": "keypoints", "obb": "angle"}
_USUAL_LEVELS = {"picodet": 4, "nanodet": 3, "nanodet-plus": 4}
_END_TO_END_ROWS = 300
_SCORE_NAME = re.compile("score|conf|prob|class|cls", re.IGNORECASE)


def in_values(head: Head, tensor: Tensor, output: Output) -> Iterator[Clue]:
    """From what one output held in a run on noise."""
    if not output.computed:
        return
    table = as_table(output.values, tensor.axes, head.row_width(tensor))[0]
    spans = head.spans(tensor)
    for column, span in spans.items():
        values = table[:, span]
        if not np.isfinite(values).all():
            values = values[np.isfinite(values).all(1)]
        if not values.any():
            continue
        if column == "box":
            yield from (_in_codes if head.coded else _in_boxes)(head, values)
        elif column in SCORE_COLUMNS:
            yield from _in_scores(head, column, values)
        elif column == "label" and ((values < 0) | (values % 1 != 0)).any():
            yield Clue(IMPOSSIBLE, "its labels are not whole numbers")
        elif column == "coefficients" and len(values) > _MANY and _are_probabilities(values):
            yield Clue(AGAINST, "its mask coefficients look like scores")
    if {"box", head.deciding_column} <= spans.keys():
        filled = table[:, spans["box"]].any(1)
        if filled.any() and not filled.all() and not table[:, spans[head.deciding_column]].any():
            yield Clue(UNSURE, "only some of its rows hold a box, and none of those a score")
    if head.kind == "yolov6" and not (table[:, 4] == 1).all():
        yield Clue(IMPOSSIBLE, "its objectness is not always 1")


def _are_probabilities(values: Array) -> bool:
    return bool(values.min() >= -1e-3 and values.max() <= 1.01)


def _are_corners(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:4] > boxes[:, :2]).all(1))


def _in_boxes(head: Head, boxes: Array) -> Iterator[Clue]:
    boxes = boxes[boxes.any(1)]
    corners, small = _are_corners(boxes).mean(), abs(boxes).max() <= 4
    if head.box == "xyxy" and corners < 0.7:
        yield Clue(AGAINST, "its boxes are not corners")
    elif head.box != "xyxy" and (boxes[:, 2:] < 0).any(1).mean() > 0.05:
        yield Clue(AGAINST, "its boxes have negative sizes, so they are not decoded")
    elif head.box != "xyxy" and corners > 0.97 and len(boxes) > _MANY and head.priors:
        yield Clue(AGAINST, "its boxes are corners")
    elif small != head.normalised:
        weight = UNSURE if head.kind == "boxes" else AGAINST
        yield Clue(weight, f"its boxes are {'not in' if small else 'in'} pixels")
    else:
        form = {"xyxy": "corners", "xywh": "a corner and a size"}.get(head.box, "centres and sizes")
        yield Clue(FOR, f"boxes are {form}, {'from 0 to 1' if small else 'in pixels'}")


def _in_codes(head: Head, codes: Array) -> Iterator[Clue]:
    if abs(codes).max() > _LARGEST_CODE:
        yield Clue(AGAINST, "its boxes are in pixels already")
    elif head.box == "deltas" and _are_corners(codes).mean() > 0.97 and codes.min() > -1:
        yield Clue(AGAINST, "its boxes are corners already")
    elif head.box == "deltas" and codes.min() >= 0:
        yield Clue(UNSURE, "no delta is negative")
    elif head.box == "distances" and head.bins == 1 and (codes < -0.1).mean() > 0.2:
        yield Clue(AGAINST, "its distances are negative")
    elif head.box == "distances" and head.bins != 1 and _are_probabilities(codes[:, 4:]):
        yield Clue(AGAINST, "its bins are not logits")
    elif head.box.startswith("yolo") and abs(codes[:, :2]).mean() > 2:
        yield Clue(AGAINST, "its centres are far from their cells")
    else:
        yield Clue(FOR, "boxes are small numbers, still to be decoded")


def _in_scores(head: Head, column: Column, scores: Array) -> Iterator[Clue]:
    probabilities, deciding = _are_probabilities(scores), column == head.deciding_column
    if head.activation != "none":
        if probabilities and -scores.min() < 0.01 * scores.max():  # not merely logits near 0
            yield Clue(AGAINST, "its scores are probabilities already")
        elif head.activation == "sigmoid" and deciding and scores.mean(0).max() > -1:
            yield Clue(HINT if head.normalised else AGAINST, "it would find objects all over noise")
        else:
            yield Clue(FOR, "scores are logits")
        if head.background == "last" and _background_wins(scores):
            yield Clue(FOR, "the last class wins on noise, as a background does")
        return
    if not probabilities:
        # `boxes` takes scores as they are.
        weight = UNSURE if head.kind == "boxes" else IMPOSSIBLE
        yield Clue(weight, "its scores are not probabilities")
        return
    shares = column == "classes" and scores.shape[1] > 1 and abs(scores.sum(1) - 1).max() < 0.02
    if shares and head.background == "none":
        yield Clue(UNSURE, "its scores sum to 1, so one class may be a background")
    elif not shares and head.background != "none":
        yield Clue(UNSURE, "its scores do not sum to 1")
    elif deciding and not shares and head.kind != "boxes" and scores.mean(0).max() > 0.4:
        yield Clue(HINT, "it would find objects all over noise")
    else:
        yield Clue(FOR, f"scores are probabilities{' that sum to 1' if shares else ''}")


def _background_wins(logits: Array) -> bool:
    return bool((logits.argmax(1) == logits.shape[1] - 1).mean() > 0.5)


def in_model(head: Head, used: Sequence[Output], evidence: Evidence) -> Iterator[Clue]:
    """From the metadata, the operators, and the outputs that the head would leave unread."""
    operators = frozenset().union(*(output.operators for output in used))
    last = frozenset().union(*(output.last_operators for output in used))
    seen = all(output.computed for output in used) and any(output.values.any() for output in used)
    if (head.coded or head.normalised) and not seen:
        yield Clue(UNSURE, "no values show how its boxes are coded")
    yield from _in_metadata(head, evidence)
    yield from _in_unread(head, used, evidence)
    for tensor, output in zip(head.tensors, used, strict=False):
        if tensor.columns == ("box",) and _SCORE_NAME.search(output.name) and not evidence.ordered:
            yield Clue(HINT, f"its boxes would be the output called {output.name}")
    stem = head.kind.partition("-")[0]
    if stem in ("yolov8", "yolov10") and not head.coded:
        turned = evidence.task == "obb" if evidence.task else {"Cos", "Sin"} <= last
        if turned and head.has("angle"):
            yield Clue(FOR, "its boxes are turned by an angle")
        elif turned:
            yield Clue(AGAINST, "its boxes are rotated")
        elif head.has("angle"):
            yield Clue(UNSURE, "its boxes are not rotated")
        if head.has("keypoints") and not (seen or evidence.keypoints):
            yield Clue(UNSURE, "nothing shows keypoints")
    if head.coded and head.keypoints and not (evidence.keypoints or head.width("keypoints") % 6):
        yield Clue(UNSURE, "its keypoints may have 2 columns each or 3")
    if head.has("label"):
        if "TopK" in last or evidence.end_to_end:
            yield Clue(FOR, "it picks its own best rows, each with a score and a label")
        elif used[0].values.shape[1] != _END_TO_END_ROWS:
            yield Clue(UNSURE, "nothing shows that it picks its own best rows")
    if stem in ("detr", "rtdetr") and not {"Softmax", "MatMul"} <= operators:
        yield Clue(UNSURE, "it has no attention")
    elif stem in ("detr", "rtdetr") and len(head.tensors) == 2 and seen:
        yield from _in_transformer(head, used[0].values[0], operators)
    yield from _in_lookalikes(head, used[0], evidence, operators, seen)


def has_named_classes(head: Head, evidence: Evidence) -> bool:
    """Whether the metadata names as many classes as the head has, with or without a background."""
    return evidence.named_classes in (
        head.num_classes,
        head.foreground.stop - head.foreground.start,
    )


def _in_metadata(head: Head, evidence: Evidence) -> Iterator[Clue]:
    if column := _EXTRAS.get(evidence.task or ""):
        weight = FOR if head.has(column) else AGAINST
        if weight == AGAINST and column == "angle" and head.coded:
            weight = IMPOSSIBLE
        yield Clue(weight, f"the metadata has the task {evidence.task}")
    has_extras = head.kind.startswith("yolo") and any(map(head.has, _EXTRAS.values()))
    if has_extras and evidence.task == "detect":
        yield Clue(AGAINST, "the metadata has the task detect")
    if evidence.named_classes:
        agrees = has_named_classes(head, evidence)
        yield Clue(FOR if agrees else HINT, f"the metadata names {evidence.named_classes} classes")


def _in_unread(head: Head, used: Sequence[Output], evidence: Evidence) -> Iterator[Clue]:
    axes = head.tensors[0].axes

    def lengths(output: Output, letters: str) -> tuple[int, ...]:
        shape = output.values.shape
        return len(shape), *(n for each, n in zip(axes, shape, strict=False) if each in letters)

    widths, grids = ({lengths(each, letters) for each in used} for letters in ("C", "NAHW"))
    for output in evidence.outputs:
        if output in used:
            continue
        if "ReduceSum" in output.last_operators and 1 in output.shape[1:]:
            yield Clue(FOR, f"{output.name} only sums the scores, and is not read")
            continue
        yield Clue(HINT if head.coded else FOR, f"{output.name} is not read")
        if head.coded and lengths(output, "C") in widths:
            yield Clue(IMPOSSIBLE, f"{output.name} looks like another level")
        elif lengths(output, "NAHW") in grids:
            yield Clue(UNSURE, f"it does not explain {output.name}")


def _in_transformer(head: Head, logits: Array, operators: frozenset[str]) -> Iterator[Clue]:
    """DETR's classes compete with a background; its heirs score each class alone."""
    alone = "GridSample" in operators or (logits.mean() < -2 and not _background_wins(logits))
    if alone != (head.activation == "sigmoid"):
        yield Clue(AGAINST, f"it has {'no' if alone else 'a'} background class")


def _in_lookalikes(
    head: Head, first: Output, evidence: Evidence, operators: frozenset[str], seen: bool
) -> Iterator[Clue]:
    """Heads that share a layout with a commoner one need a sign of their own."""
    name, axes = head.kind, head.tensors[0].axes
    shows_no_objectness = "Softmax" in operators or has_named_classes(head, evidence)
    if name.startswith("yolov8") and not head.coded and axes == "BNC" and not shows_no_objectness:
        few = first.values.shape[1] < 1000
        yield Clue(IMPOSSIBLE if few else UNSURE, "nothing shows that it is transposed")
    if name == "boxes" and head.tensors[-1].axes == "BCN" and first.shape[1] == head.num_classes:
        yield Clue(UNSURE, "its scores are square, and nothing shows that they are transposed")
    if name == "yolov8-corners" and not (seen and "Conv" in operators):
        yield Clue(UNSURE, "nothing shows that its boxes are corners")
    if name == "yolov6" and not seen:
        yield Clue(IMPOSSIBLE, "nothing shows that its objectness is always 1")
    if name == "yolov6" and seen:
        yield Clue(FOR, "its objectness is always 1")
    if name == "yolox-decoded":
        weight = FOR if "Exp" in first.last_operators else UNSURE
        yield Clue(weight, f"its sizes {'come' if weight == FOR else 'do not come'} from an Exp")
        # Classes are trained only where there is an object, so on noise they are not held down.
        rows = first.values[0]
        if not np.median(rows[:, 4]) < 0.1 * np.median(rows[:, 5:].max(1)):
            yield Clue(UNSURE, "its fifth column may be a class and not an objectness")
    if name.startswith("yolov8-cut") and head.bins not in (1, 16):
        yield Clue(UNSURE, f"it has {head.bins} bins a side")
    if name in _USUAL_LEVELS and head.priors:
        if head.bins == 1:
            yield Clue(AGAINST, "its distances have no bins")
        if len(head.priors.levels) != _USUAL_LEVELS[name]:
            yield Clue(HINT, f"{name} usually has {_USUAL_LEVELS[name]} levels")
    if name in ("scrfd", "yunet") and head.num_classes != 1:
        yield Clue(HINT, "it has more classes than faces")
