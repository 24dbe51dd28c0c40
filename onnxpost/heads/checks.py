"""What must hold of any detector's outputs if they are read rightly, whatever the image shows."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from onnxpost.heads.facts import Output
from onnxpost.heads.families import HEADS
from onnxpost.heads.pictures import ImageSize
from onnxpost.heads.readings import Reading
from onnxpost.reference.arrays import Array, sigmoid
from onnxpost.reference.decode.coders import decode_boxes, decode_keypoints, decode_scores
from onnxpost.spec.head import ACTIVATED_COLUMNS, Column, Head, Tensor

Columns = dict[Column, Array]
_MANY = 50  # rows, enough that a pattern in them is no chance
_END_TO_END_ROWS = 300
_SHORT_DISTANCE = 10  # from a cell to the side of its box are typically 4 strides, or 40 pixels
_FEW_PIXELS = 4  # coordinates that never exceed this are not in pixels
# The share of boxes that may have a negative side. No size is trained on the background, so those
# that are predicted as they are may be negative there.
_MOST_INVERTED = {"xyxy": 0.3, "distances": 0.3, "custom": 0.8}
_LOOKALIKES = ("yolov8-corners", "yolov6", "yolox-decoded")  # have the shapes of commoner heads
_LAST_OPERATORS = {"yolox-decoded": "Exp", "detr": "MatMul", "rtdetr": "MatMul"}
_TASKS: dict[str, Column] = {"segment": "coefficients", "pose": "keypoints", "obb": "angle"}


class Weight(IntEnum):
    DOUBT = 0  # the reading is not chosen without an experiment, but may be named
    AGAINST = 1  # even if it is named, it gives way to one that has no objection
    FATAL = 2


class Objection(NamedTuple):
    text: str
    weight: Weight = Weight.AGAINST
    beside_boxes: bool = False  # it is about other columns, so that good boxes do not answer it

    @property
    def fatal(self) -> bool:
        return self.weight == Weight.FATAL


DOUBT, AGAINST, FATAL = Weight


def against_scores(reading: Reading, columns: Columns) -> Iterator[Objection]:
    """From a sample of rows, most of which show the background."""
    head = reading.head
    for name in filter(head.has, ACTIVATED_COLUMNS):
        values = columns[name]
        if head.activation == "none" and not _are_probabilities(values):
            weight = DOUBT if head.name == "boxes" else FATAL  # `boxes` takes scores as they are
            yield Objection("its scores are not probabilities", weight)
        elif head.activation != "none" and -100 * values.min() < values.max() <= 1.01:
            yield Objection("its scores are probabilities already")  # not merely logits near 0
    if head.has("label") and ((columns["label"] < 0) | (columns["label"] % 1 != 0)).any():
        yield Objection("its labels are not whole numbers", FATAL)
    if _is_yolov6(reading) and not (columns["unused"] == 1).all():
        yield Objection("its objectness is not always 1", FATAL)
    filled = columns["box" if head.has("box") else "size"].any(1)
    if filled.any() and not filled.all() and not columns[head.deciding_column].any():
        yield Objection("only some of its rows hold a box, and none of those a score", DOUBT)
    if len(columns[head.deciding_column]) < _MANY:
        return
    if np.median(best_scores(head, columns)) > 0.3:
        weight = DOUBT if head.activation == "none" else AGAINST  # stand-ins give any probabilities
        yield Objection("it would find objects everywhere", weight)
    if head.has("classes"):
        yield from _against_classes(head, columns)
    if head.has("coefficients") and _behave_like_classes(columns["coefficients"]):
        yield Objection("its mask coefficients behave like class scores", beside_boxes=True)


def _is_yolov6(reading: Reading) -> bool:
    return reading.family is HEADS["yolov6"]


def best_scores(head: Head, columns: Columns) -> Array:
    """The best score of each row."""
    if head.has("label"):
        head, columns = head.model_copy(update={"num_classes": 1}), columns | {"label": np.zeros(1)}
    return np.asarray(decode_scores(head, columns).max(1))


def _against_classes(head: Head, columns: Columns) -> Iterator[Objection]:
    classes = columns["classes"]
    shares = classes.shape[1] > 1 and abs(classes.sum(1) - 1).max() < 0.02
    if head.background != "none" and head.activation == "none" and not shares:
        yield Objection("its scores do not sum to 1", DOUBT)
    elif head.background != "none" and head.activation != "sigmoid":
        background = 0 if head.background == "first" else classes.shape[1] - 1
        if (classes.argmax(1) == background).mean() < 0.6:
            yield Objection(f"its {head.background} class is no background", DOUBT)
    elif not head.has("objectness"):
        if shares or head.activation == "softmax":
            yield Objection("its scores sum to 1, so one class may be a background", DOUBT)
    elif not shares and head.activation != "softmax":
        # Classes are trained only where there is an object, so elsewhere they are not held down.
        squash = np.asarray if head.activation == "none" else sigmoid
        if np.median(squash(columns["objectness"])) > 0.2 * np.median(squash(classes.max(1))):
            yield Objection("its objectness behaves like one more class", DOUBT)


def against_boxes(
    head: Head, columns: Columns, priors: Array | None, size: ImageSize
) -> Iterator[Objection]:
    """From a sample of rows from all over the image, and their priors."""
    codes = np.hstack([columns[name] for name in ("box", "position", "size") if name in columns])
    filled = codes.any(1)
    if not filled.any():
        return
    boxes = decode_boxes(head.model_copy(update={"clip": False}), columns, priors, size)[filled]
    centres = None if priors is None else priors[0][filled]
    if found := _against_decoded(head, boxes, size) or _against_codes(head, codes[filled], centres):
        yield found
    if head.keypoints:
        points = decode_keypoints(head, columns, priors, size)[filled]
        yield from _against_keypoints(head, columns["keypoints"][filled], points, boxes)


def _against_decoded(head: Head, boxes: Array, size: ImageSize) -> Objection | None:
    extent = np.array(size[::-1])
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    near_image = (abs(centres / extent - 0.5) < 1) & (sides < 4 * extent)
    if (sides < 0).any(1).mean() > _MOST_INVERTED.get(head.box, 0.1):
        return Objection("its boxes would have negative sizes")
    if (~near_image).any(1).mean() > 0.2:
        return Objection("its boxes would lie outside the image")
    if abs(boxes).max() <= _FEW_PIXELS:
        return Objection("its boxes are not in pixels", DOUBT if head.name == "boxes" else AGAINST)
    return None


def _against_codes(head: Head, codes: Array, prior_centres: Array | None) -> Objection | None:
    """From the box columns before any decoding."""
    if len(codes) > _MANY:
        if prior_centres is not None and _follow(codes[:, :2], prior_centres):
            return Objection("its boxes are decoded already")
        takes_sizes = head.box in ("cxcywh", "xywh") and not head.has("angle")
        takes_deltas = head.box == "deltas" and head.has("box") and abs(codes - 0.5).max() < 1
        if (takes_sizes or takes_deltas) and (codes[:, 2:4] > codes[:, :2]).all(1).mean() > 0.97:
            return Objection("its boxes are corners")
        if head.bins != 1 and (_are_scores(codes[:, :4]) or _are_scores(codes[:, -4:])):
            return Objection("its bins are not logits")
        if head.box == "distances" and head.bins == 1 and head.priors:
            in_pixels = head.priors.levels[0][1][0] == (1, 1)
            if in_pixels and np.median(codes) < _SHORT_DISTANCE:
                return Objection("its distances are too short to be pixels", DOUBT)
            if not in_pixels and np.median(codes) > 2 * _SHORT_DISTANCE:
                return Objection("its distances are too long to be strides", DOUBT)
    if head.coded and head.box != "distances" and head.box_coding.size != "linear":
        squashed = _are_probabilities(codes[:, :2])
        if squashed != head.box_sigmoid_applied:
            return Objection(f"its box offsets are {'never' if squashed else 'also'} negative")
    return None


def _against_keypoints(
    head: Head, codes: Array, points: Array, boxes: Array
) -> Iterator[Objection]:
    if head.coded:
        places = codes.reshape(points.shape)[..., :2]
        if _are_low_logits(places) or (_are_probabilities(places) and head.keypoint_unit != "box"):
            yield Objection("its keypoints behave like class scores", beside_boxes=True)
        return
    centres, side = (boxes[:, :2] + boxes[:, 2:]) / 2, np.median(abs(boxes[:, 2:] - boxes[:, :2]))
    away = np.median(abs(points[..., :2] - centres[:, None]), 0) / max(side, 1)
    in_pixels = abs(points[..., :2]).max(0).min() > _FEW_PIXELS
    if np.median(away) > 3 or away.max() > 12 or not in_pixels:
        yield Objection("its keypoints would lie far from their boxes", beside_boxes=True)
    elif points.shape[2] == 3 and not _are_probabilities(points[..., 2]):
        yield Objection("its keypoints have no scores")


def _follow(codes: Array, centres: Array) -> bool:
    """Whether two columns grow with the place in the image, as only decoded coordinates do."""
    return bool((np.corrcoef(codes.T, centres.T)[:2, 2:].max(1) > 0.8).all())


def _behave_like_classes(values: Array) -> bool:
    return _are_probabilities(values) or _are_low_logits(values)


def _are_low_logits(values: Array) -> bool:
    return bool(values.mean() < -2.5 and values.mean(0).max() < 0)


def _are_scores(values: Array) -> bool:
    return _are_probabilities(values) and bool(np.median(values) < 0.1)


def _are_probabilities(values: Array) -> bool:
    return bool(values.min() >= -1e-3 and values.max() <= 1.01)


def against_facts(reading: Reading) -> Iterator[Objection]:
    """From the shapes, the operators and the metadata."""
    head, facts = reading.head, reading.facts
    last = frozenset().union(*(output.last_operators for output in reading.outputs))
    if "grid" in reading.differences and head.priors is None:
        yield Objection("its anchors do not fill the grids of this head")
    if "number of rows" in reading.differences and reading.family:
        yield Objection("it has too many rows to do without NMS", DOUBT)
    if reading.is_blind and _only_values_could_show(reading):
        yield Objection(
            "no values show that it is read so", FATAL if _is_yolov6(reading) else DOUBT
        )
    operator = _LAST_OPERATORS.get(reading.nearest.name)
    if operator and operator not in last and not facts.is_network:
        yield Objection(f"it does not end in a {operator}", DOUBT)
    picks = last & {"TopK", "ArgMax"} or facts.end_to_end
    if head.has("label") and not (picks or _END_TO_END_ROWS in reading.outputs[0].shape):
        yield Objection("nothing shows that it picks a label for each row", DOUBT)
    yield from _against_task(head, facts.task, rotates={"Cos", "Sin"} <= last)
    for output in reading.unread if head.coded else ():
        if any(_has_anchors_of(output, *read) for read in next(head.by_level(reading.outputs))):
            yield Objection(f"it does not explain {output.name}", DOUBT)


def _only_values_could_show(reading: Reading) -> bool:
    """Whether a commoner head has the same shapes."""
    head = reading.head
    unstated_keypoints = head.keypoints is not None and not reading.facts.keypoints
    lookalike = reading.nearest.name in _LOOKALIKES or unstated_keypoints
    return head.coded or head.normalised or lookalike or reading.is_transposed


def _has_anchors_of(output: Output, tensor: Tensor, other: Output) -> bool:
    """Whether `output` differs only in its columns from the `other`, which is read as `tensor`."""
    lengths = zip(tensor.axes, output.shapes_seen[0], other.shapes_seen[0], strict=False)
    same_rank = len(output.shape) == len(other.shape)
    return same_rank and all(a == b or axis == "C" for axis, a, b in lengths)


def _against_task(head: Head, task: str | None, rotates: bool) -> Iterator[Objection]:
    column = _TASKS.get(task or "")
    if column and not head.has(column):
        weight = FATAL if column == "angle" and head.coded else AGAINST
        yield Objection(f"the metadata has the task {task}", weight)
    elif task == "detect" and (head.has("angle") or head.has("coefficients")):
        yield Objection("the metadata has the task detect")
    elif not column and head.has("angle") and not rotates:
        yield Objection("its boxes are not rotated", DOUBT)
    elif not task and rotates and head.priors and not (head.has("angle") or head.coded):
        yield Objection("its boxes are rotated")


def has_named_classes(reading: Reading) -> bool:
    """Whether the metadata names as many classes as the head has, with or without a background."""
    head = reading.head
    counts = head.num_classes, head.foreground.stop - head.foreground.start
    return reading.facts.named_classes in counts
