"""What must hold of any detector's outputs if they are read rightly, whatever the image shows."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxpost.heads.facts import Output
from onnxpost.heads.pictures import ImageSize
from onnxpost.heads.readings import Reading
from onnxpost.heads.tuning import CONFIDENT, EXACT, FAR, MANY_ROWS, MOST, MOST_QUERIES, RARE, SEVERE
from onnxpost.model.values import (
    are_corners,
    are_fractions,
    are_probabilities,
    follow,
    may_be_corners,
)
from onnxpost.reference.arrays import Array, sigmoid
from onnxpost.reference.decode.coders import decode_boxes, decode_keypoints, decode_scores
from onnxpost.spec.head import ACTIVATED_COLUMNS, Column, Head, Tensor

Columns = dict[Column, Array]
# A reading with a doubt is not chosen without an experiment, but may be named.
DOUBT, FATAL = 1, math.inf
_END_TO_END_ROWS = 300
_TASKS: dict[str, Column] = {"segment": "coefficients", "pose": "keypoints", "obb": "angle"}


class Objection(NamedTuple):
    text: str
    cost: float = SEVERE
    beside_boxes: bool = False  # it is about other columns, so that good boxes do not answer it


def against_scores(reading: Reading, columns: Columns) -> Iterator[Objection]:
    """From a sample of rows, most of which show the background."""
    head, traits = reading.head, reading.traits if reading.family else None
    for name in filter(head.has, ACTIVATED_COLUMNS):
        values = columns[name]
        if head.activation == "none" and not are_probabilities(values):
            cost = DOUBT if traits and traits.takes_any_values else FATAL
            yield Objection("its scores are not probabilities", cost)
        elif head.activation != "none" and -values.min() / EXACT < values.max() <= 1 + EXACT:
            yield Objection("its scores are probabilities already")  # not merely logits near 0
    if head.has("label") and ((columns["label"] < 0) | (columns["label"] % 1 != 0)).any():
        yield Objection("its labels are not whole numbers", FATAL)
    if traits and traits.has_objectness_of_1 and not np.all(columns.get("unused", 1) == 1):
        yield Objection("its objectness is not always 1", FATAL)
    filled = _box_codes(columns).any(1)
    if filled.any() and not filled.all() and not columns[head.deciding_column].any():
        yield Objection("only some of its rows hold a box, and none of those a score", DOUBT)
    if filled.size < MANY_ROWS:
        return
    if np.median(best_scores(head, columns)) > CONFIDENT:
        cost = DOUBT if head.activation == "none" else SEVERE  # stand-ins give any probabilities
        yield Objection("it would find objects everywhere", cost)
    if head.has("classes"):
        yield from _against_classes(head, columns)
    if "coefficients" in columns and _behave_like_classes(columns["coefficients"]):
        yield Objection("its mask coefficients behave like class scores", beside_boxes=True)


def best_scores(head: Head, columns: Columns) -> Array:
    """The best score of each row."""
    return np.asarray(class_scores(head, columns).max(1))


def class_scores(head: Head, columns: Columns) -> Array:
    """[n, C], or [n, 1] for rows that hold a label."""
    if head.has("label"):
        head, columns = head.model_copy(update={"num_classes": 1}), columns | {"label": np.zeros(1)}
    return decode_scores(head, columns)


def _box_codes(columns: Columns) -> Array:
    codes = [columns[name] for name in ("box", "position", "size") if name in columns]
    return np.hstack(codes or [columns["keypoints"]])


def _against_classes(head: Head, columns: Columns) -> Iterator[Objection]:
    classes = columns["classes"]
    shares = classes.shape[1] > 1 and abs(classes.sum(1) - 1).max() < 2 * EXACT
    if head.background != "none" and head.activation == "none" and not shares:
        yield Objection("its scores do not sum to 1", DOUBT)
    elif head.background != "none" and head.activation != "sigmoid":
        background = 0 if head.background == "first" else classes.shape[1] - 1
        if not np.median(classes.argmax(1) == background):
            yield Objection(f"its {head.background} class is no background", DOUBT)
    elif not head.has("objectness"):
        if shares or head.activation == "softmax":
            yield Objection("its scores sum to 1, so one class may be a background", DOUBT)
    elif not shares and head.activation != "softmax":
        # Classes are trained only where there is an object, so elsewhere they are not held down.
        squash = np.asarray if head.activation == "none" else sigmoid
        if np.median(squash(columns["objectness"])) > CONFIDENT * np.median(squash(classes.max(1))):
            yield Objection("its objectness behaves like one more class", DOUBT)


def against_boxes(
    reading: Reading, columns: Columns, priors: list[Array], size: ImageSize
) -> Iterator[Objection]:
    """From a sample of rows from all over the image.

    `priors` are those of the rows, in the head's order of anchors and then in the other one.
    """
    head, codes = reading.head, _box_codes(columns)
    if not (filled := codes.any(1)).any():
        return
    own, cells = next(iter(priors), None), [each[0][filled] for each in priors]
    boxes = decode_boxes(head.model_copy(update={"clip": False}), columns, own, size)[filled]
    found = _against_decoded(reading, boxes, cells, size)
    if not (found or head.box == "keypoints"):
        found = _against_codes(head, codes[filled], cells)
    if found:
        yield found
    if head.keypoints and (reading.family or not found):
        points = decode_keypoints(head, columns, own, size)[filled]
        yield from _against_keypoints(reading, columns["keypoints"][filled], points, boxes)


def _against_decoded(
    reading: Reading, boxes: Array, cells: list[Array], size: ImageSize
) -> Objection | None:
    head, extent = reading.head, np.array(size[::-1])
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    # By the longer side, so that exchanging x and y cannot pass for the better reading.
    near_image = (abs(centres / max(size) - 0.5) < 1) & (sides < FAR * max(size))
    # No size is trained on the background, so one that is predicted as it is may be negative there.
    if not (may_be_corners(boxes) or (head.coding and head.coding.size == "linear")):
        return Objection("its boxes would have negative sizes")
    if near_image.all(1).mean() < MOST:
        return Objection("its boxes would lie outside the image")
    if are_fractions(boxes):
        lenient = reading.family and reading.traits.takes_any_values
        return Objection("its boxes are not in pixels", DOUBT if lenient else SEVERE)
    if cells and not head.coded and reading.facts.is_network:
        if follow(sides, centres):
            return Objection("its boxes would grow with their place in the image")
        if all(np.median(abs(centres - each) / extent) > RARE for each in cells):
            return Objection("its boxes would not lie at their anchors", DOUBT)
    return None


def _against_codes(head: Head, codes: Array, cells: list[Array]) -> Objection | None:
    """From the box columns before any decoding."""
    if len(codes) > MANY_ROWS:
        if head.coded and any(follow(codes[:, :2], each) for each in cells):
            return Objection("its boxes are decoded already")
        takes_sizes = head.box in ("cxcywh", "xywh") and not head.has("angle")
        takes_deltas = head.box == "deltas" and head.has("box") and abs(codes - 0.5).max() < 1
        if (takes_sizes or takes_deltas) and are_corners(codes):
            return Objection("its boxes are corners")
        if head.bins != 1 and (_are_scores(codes[:, :4]) or _are_scores(codes[:, -4:])):
            return Objection("its bins are not logits")
        if head.box == "distances" and head.bins == 1 and head.priors:
            stride, (unit, *_) = head.priors.levels[0]
            if (np.median(codes) > FAR * stride / 2) != (unit == (1, 1)):
                wanted = "pixels" if unit == (1, 1) else "strides"
                return Objection(f"its distances are not in {wanted}", DOUBT)
    if head.coded and head.box != "distances" and head.box_coding.size != "linear":
        squashed = are_probabilities(codes[:, :2])
        if squashed != head.box_sigmoid_applied:
            return Objection(f"its box offsets are {'never' if squashed else 'also'} negative")
    return None


def _against_keypoints(
    reading: Reading, codes: Array, points: Array, boxes: Array
) -> Iterator[Objection]:
    head = reading.head
    if head.coded:
        places = codes.reshape(points.shape)[..., :2]
        if _behave_like_classes(places) and head.keypoint_unit != "box":
            yield Objection("its keypoints behave like class scores", beside_boxes=True)
        return
    centres, side = (boxes[:, :2] + boxes[:, 2:]) / 2, np.median(abs(boxes[:, 2:] - boxes[:, :2]))
    away = np.median(abs(points[..., :2] - centres[:, None]), 0) / max(side, 1)
    places = abs(points[..., :2]).reshape(len(points), -1)
    stays = reading.facts.is_network and head.priors and not follow(points.mean(1)[:, :2], centres)
    if stays or away.max() > 2 * FAR or are_fractions(places[:, places.mean(0).argmin()]):
        yield Objection("its keypoints would lie far from their boxes", beside_boxes=True)
    elif points.shape[2] == 3 and not are_probabilities(points[..., 2]):
        yield Objection("its keypoints have no scores")


def _behave_like_classes(values: Array) -> bool:
    are_low_logits = sigmoid(values.mean()) < RARE and values.mean(0).max() < 0
    return are_probabilities(values) or bool(are_low_logits)


def _are_scores(values: Array) -> bool:
    return are_probabilities(values) and bool(np.median(values) < RARE)


def against_facts(reading: Reading) -> Iterator[Objection]:
    """From the shapes, the operators and the metadata."""
    head, facts, traits = reading.head, reading.facts, reading.traits
    last = frozenset().union(*(output.last_operators for output in reading.outputs))
    if "grid" in reading.differences and head.priors is None:
        yield Objection("its anchors do not fill the grids of this head")
    if "number of rows" in reading.differences and reading.family:
        yield Objection("it has too many rows to do without NMS", DOUBT)
    has_lookalike = traits.is_lookalike or (head.keypoints and not facts.keypoints)
    if reading.is_blind and (
        head.coded or head.normalised or has_lookalike or reading.is_transposed
    ):
        # A few columns may fill a small grid by chance.
        by_chance = reading.is_transposed and reading.rows < MOST_QUERIES
        cost = FATAL if traits.has_objectness_of_1 else 2 * SEVERE if by_chance else DOUBT
        yield Objection("no values show that it is read so", cost)
    if traits.is_lookalike and traits.marks and not traits.marks <= facts.marks:
        yield Objection(f"it has no {min(traits.marks)} node", DOUBT)
    picks = last & {"TopK", "ArgMax"} or facts.end_to_end
    if head.has("label") and not (picks or reading.rows == _END_TO_END_ROWS):
        yield Objection("nothing shows that it picks a label for each row", DOUBT)
    yield from _against_task(head, facts.task, rotates={"Cos", "Sin"} <= last)
    first_level = next(head.by_level(reading.outputs))
    for output in reading.unread if head.coded else ():
        if any(_has_anchors_of(output, *read) for read in first_level):
            yield Objection(f"it does not explain {output.name}", DOUBT)
    # Where nothing else tells two outputs of one shape apart, their names may.
    for tensor, output in first_level if reading.named and not facts.ordered else ():
        if tensor.columns == ("box",) and re.search("(?i)score|conf|prob|class|cls", output.name):
            yield Objection(f"it takes {output.name} for boxes", EXACT)


def _has_anchors_of(output: Output, tensor: Tensor, other: Output) -> bool:
    """Whether `output` differs only in its columns from the `other`, which is read as `tensor`."""
    lengths = zip(tensor.axes, output.shapes_seen[0], other.shapes_seen[0], strict=False)
    same_rank = len(output.shape) == len(other.shape)
    return same_rank and all(a == b or axis == "C" for axis, a, b in lengths)


def _against_task(head: Head, task: str | None, rotates: bool) -> Iterator[Objection]:
    column = _TASKS.get(task or "")
    if column and not head.has(column):
        cost = FATAL if column == "angle" and head.coded else SEVERE
        yield Objection(f"the metadata has the task {task}", cost)
    elif task == "detect" and (head.has("angle") or head.has("coefficients")):
        yield Objection("the metadata has the task detect")
    elif not column and head.has("angle") and not rotates:
        yield Objection("its boxes are not rotated", DOUBT)
    elif not task and rotates and head.priors and not (head.has("angle") or head.coded):
        yield Objection("its boxes are rotated")
