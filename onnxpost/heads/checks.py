"""What must hold of any detector's outputs if they are read rightly, whatever the image shows."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, product

import numpy as np

from onnxpost.heads.experiment import Columns, DetectorRun, class_scores, priors_of
from onnxpost.heads.facts import ImageSize, Output
from onnxpost.heads.readings import DOUBT, FATAL, Objection, Reading
from onnxpost.heads.tuning import CONFIDENT, EXACT, FAR, MANY_ROWS, MOST, MOST_QUERIES, RARE, SEVERE
from onnxpost.model import values
from onnxpost.model.values import are_fractions, are_probabilities, follow
from onnxpost.reference.arrays import Array, sigmoid
from onnxpost.reference.decode import decode_boxes, decode_keypoints
from onnxpost.spec.head import ACTIVATED_COLUMNS, Column, Head, Tensor

_END_TO_END_ROWS = 300
_TASKS: dict[str, Column] = {"segment": "coefficients", "pose": "keypoints", "obb": "angle"}


class Checks:
    """Finds the objections to readings, in the file and in one run of the detector."""

    def __init__(self, run: DetectorRun) -> None:
        self._run = run
        self._samples: dict[Hashable, tuple[Array, Columns, list[Objection]]] = {}

    def allowed(self, readings: Iterable[Reading]) -> list[Reading]:
        return [each for each in map(self.checked, readings) if each.cost < FATAL]

    def checked(self, reading: Reading) -> Reading:
        found = [*self.on_values(reading, boxes=True), *_against_facts(reading)]
        return replace(reading, objections=tuple(dict.fromkeys(found)))

    @np.errstate(all="ignore")
    def on_values(self, reading: Reading, boxes: bool) -> list[Objection]:
        """Without those to its `boxes`, they hold for every box coding."""
        if reading.score_key not in self._samples:
            self._samples[reading.score_key] = self._sample(reading)
        anchors, columns, found = self._samples[reading.score_key]
        if not (boxes and columns):
            return found
        size = reading.head.input_size or self._run.placement.canvas
        return [*found, *_against_boxes(reading, anchors, columns, size)]

    def _sample(self, reading: Reading) -> tuple[Array, Columns, list[Objection]]:
        """Finite rows from all over, and the first, where a list of detections has its best."""
        table = self._run.columns(reading, slice(0 if reading.is_blind else None))
        count = len(table[reading.head.deciding_column])
        spread = np.random.default_rng(0).permutation(count)[: 2 * MANY_ROWS]
        anchors = np.union1d(spread, np.arange(min(count, MANY_ROWS // 4)))
        anchors = anchors[np.isfinite(np.hstack([each[anchors] for each in table.values()])).all(1)]
        columns = self._run.columns(reading, anchors)
        on_scores = _against_scores(reading, columns) if len(anchors) else ()
        found = [*_against_levels(reading), *on_scores]
        is_open = len(anchors) and all(each.cost < FATAL for each in found)
        return anchors, columns if is_open else {}, found


def _against_scores(reading: Reading, columns: Columns) -> Iterator[Objection]:
    """From a sample of rows, most of which show the background."""
    head, traits = reading.head, reading.traits if reading.family else None
    for scores in map(columns.__getitem__, filter(head.has, ACTIVATED_COLUMNS)):
        if head.activation == "none" and not are_probabilities(scores):
            cost = DOUBT if traits and traits.takes_any_values else FATAL
            yield Objection("its scores are not probabilities", cost)
        elif head.activation != "none" and -scores.min() / EXACT < scores.max() <= 1 + EXACT:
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
    if np.median(class_scores(head, columns).max(1)) > CONFIDENT:
        cost = DOUBT if head.activation == "none" else SEVERE  # stand-ins give any probabilities
        yield Objection("it would find objects everywhere", cost)
    if head.has("classes"):
        yield from _against_classes(head, columns)
    if "coefficients" in columns and _behave_like_classes(columns["coefficients"]):
        yield Objection("its mask coefficients behave like class scores", beside_boxes=True)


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


def _against_boxes(
    reading: Reading, anchors: Array, columns: Columns, size: ImageSize
) -> Iterator[Objection]:
    head, codes = reading.head, _box_codes(columns)
    if not (filled := codes.any(1)).any():
        return
    # Beside decoded boxes, the priors of a cell may come in either order.
    orders = (False, True)[: head.priors.in_first_cell] if head.priors else ()
    priors = [priors_of(head, size, anchors, other)[:3] for other in orders]
    own, cells = next(iter(priors), None), [each[0][filled] for each in priors]
    boxes = decode_boxes(head.model_copy(update={"clip": False}), columns, own, size)[filled]
    found = _against_decoded(reading, boxes, cells, size)
    if not (found or head.box == "keypoints"):
        found = _against_codes(head, codes[filled], cells)
    if found:
        yield found
    if head.keypoints and (reading.family or not found):
        points = decode_keypoints(head, columns, own, size)[filled]
        if fault := _against_keypoints(reading, columns["keypoints"][filled], points, boxes):
            yield Objection(f"its keypoints {fault}", beside_boxes=True)


def _against_decoded(
    reading: Reading, boxes: Array, cells: list[Array], size: ImageSize
) -> Objection | None:
    head, extent = reading.head, np.array(size[::-1])
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    # By the longer side, so that exchanging x and y cannot pass for the better reading.
    near_image = (abs(centres / max(size) - 0.5) < 1) & (sides < FAR * max(size))
    # No size is trained on the background, so one that is predicted as it is may be negative there.
    if not (values.may_be_corners(boxes) or (head.coding and head.coding.size == "linear")):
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
        if (takes_sizes or takes_deltas) and values.are_corners(codes):
            return Objection("its boxes are corners")
    if head.coded and head.box != "distances" and head.box_coding.size != "linear":
        squashed = are_probabilities(codes[:, :2])
        if squashed != head.box_sigmoid_applied:
            return Objection(f"its box offsets are {'never' if squashed else 'also'} negative")
    return None


def _against_keypoints(reading: Reading, codes: Array, points: Array, boxes: Array) -> str | None:
    head, places = reading.head, points[..., :2]
    if head.coded:
        like_classes = _behave_like_classes(codes.reshape(points.shape)[..., :2])
        return "behave like class scores" if like_classes and head.keypoint_unit != "box" else None
    centres, side = (boxes[:, :2] + boxes[:, 2:]) / 2, np.median(abs(boxes[:, 2:] - boxes[:, :2]))
    away = np.median(abs(places - centres[:, None]), 0).max() / max(side, 1)
    flat = abs(places).reshape(len(points), -1)
    stays = reading.facts.is_network and head.priors and not follow(places.mean(1), centres)
    is_far = stays or away > 2 * FAR or are_fractions(flat[:, flat.mean(0).argmin()])
    return "would lie far from their boxes" if is_far else None


def _behave_like_classes(codes: Array) -> bool:
    are_low_logits = sigmoid(codes.mean()) < RARE and codes.mean(0).max() < 0
    return are_probabilities(codes) or bool(are_low_logits)


def _against_facts(reading: Reading) -> Iterator[Objection]:
    """From the shapes, the operators and the metadata."""
    head, facts, traits = reading.head, reading.facts, reading.traits
    last = frozenset().union(*(output.last_operators for output in reading.outputs))
    if "grid" in reading.differences and head.priors is None:
        yield Objection("its anchors do not fill the grids of this head")
    has_lookalike = traits.is_lookalike or (head.keypoints and not facts.keypoints)
    axes = {each.tensors[0].axes for each in (head, reading.nearest)}
    is_transposed = len(head.tensors) == 1 and axes == {"BNC", "BCN"}
    if reading.is_blind and (head.coded or head.normalised or has_lookalike or is_transposed):
        by_chance = is_transposed and reading.rows < MOST_QUERIES  # few columns may fill a grid
        cost = FATAL if traits.has_objectness_of_1 else 2 * SEVERE if by_chance else DOUBT
        yield Objection("no values show that it is read so", cost)
    if traits.is_lookalike and traits.marks and not traits.marks <= facts.marks:
        yield Objection(f"it has no {min(traits.marks)} node", DOUBT)
    if head.has("label") and not (last & {"TopK", "ArgMax"} or reading.rows == _END_TO_END_ROWS):
        yield Objection("nothing shows that it picks a label for each row", DOUBT)
    stated = _TASKS.get(facts.task or "")
    has_more = facts.task == "detect" and (head.has("angle") or head.has("coefficients"))
    if has_more or (stated and not head.has(stated)):
        cost = FATAL if stated == "angle" and head.coded else SEVERE
        yield Objection(f"the metadata has the task {facts.task}", cost)
    elif not stated and head.has("angle") and not {"Cos", "Sin"} <= last:
        yield Objection("its boxes are not rotated", DOUBT)
    first_level = next(head.by_level(reading.outputs))
    for output in reading.unread if head.coded else ():
        if any(_unlike(output, *read) <= {"C"} for read in first_level):
            yield Objection(f"it does not explain {output.name}", DOUBT)
    # Where nothing else tells two outputs of one shape apart, their names may.
    for tensor, output in first_level if reading.named and not facts.ordered else ():
        if tensor.columns == ("box",) and re.search("(?i)score|conf|prob|class|cls", output.name):
            yield Objection(f"it takes {output.name} for boxes", EXACT)


def _against_levels(reading: Reading) -> Iterator[Objection]:
    """The next level has the same columns, and about 4 times or a quarter of the anchors."""
    pairs = chain(*reading.head.by_level(reading.outputs))
    for output, (tensor, read) in product(reading.unread, pairs):
        small, large = sorted(math.prod(each.shapes_seen[0]) for each in (output, read))
        if "C" not in _unlike(output, tensor, read) and small < large < 5 * small:
            yield Objection(f"{output.name} looks like another level", FATAL)


def _unlike(output: Output, tensor: Tensor, other: Output) -> set[str]:
    """The axes in which `output` differs from the `other`, which is read as `tensor`."""
    lengths = zip(tensor.axes, output.shapes_seen[0], other.shapes_seen[0], strict=False)
    same_rank = len(output.shape) == len(other.shape)
    return {axis for axis, a, b in lengths if a != b} if same_rank else {"N", "C"}
