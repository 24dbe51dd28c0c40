"""A head as data: what a detector's output tensors mean.

Recipes store a head whole, so a new field needs a default that changes nothing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, PositiveFloat, field_validator, model_validator

from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import Options
from onnxpost.spec.priors import Coding, Count, Priors
from onnxpost.spec.schema import Schema

T = TypeVar("T")
# B is the batch and C the columns; the other letters, in their order, count the anchors.
Axes = Literal[
    "BNC", "BCN", "BN", "BNAC", "BANC", "NC", "CN", "N", "BCHW", "BHWC", "BAHWC", "BHWAC"
]
Column = Literal[
    "box",
    "position",  # with "size": the two halves of "box", where they lie apart
    "size",
    "classes",
    "objectness",  # a factor of the score, low wherever there is nothing
    "centreness",  # a factor that may be high anywhere
    "iou",  # a factor that is clipped to the range from 0 to 1, and never activated
    "score",  # with "label", in place of "classes"
    "label",
    "keypoints",
    "coefficients",
    "angle",
    "unused",
]
BoxKind = Literal[
    "xyxy", "xywh", "cxcywh", "deltas", "distances", "yolov3", "yolov5", "keypoints", "custom"
]
FACTORS: tuple[Column, ...] = ("objectness", "centreness", "iou")
ACTIVATED_COLUMNS: tuple[Column, ...] = ("classes", "score", "objectness", "centreness")
ROOM_FOR_LABELS = 2048  # stands for a number of classes that is not known
SHARING_AXES = ("BCHW", "BHWC", "BNC", "NC")
_CODINGS = {
    "deltas": Coding(),
    "yolov3": Coding(centre="sigmoid", unit="step"),
    "yolov5": Coding(centre="wide-sigmoid", unit="step", size="squared-sigmoid"),
}


class Tensor(Schema):
    """One output of the detector: a table with a row for each anchor.

    >>> Tensor(axes="BCHW", columns=("box", "classes")).is_map
    True
    """

    axes: Axes
    columns: tuple[Column, ...] = Field(min_length=1)

    @property
    def is_map(self) -> bool:
        return "H" in self.axes


class Head(Schema):
    """`tensors` describes one level, or all levels joined. Several levels come one by one.

    A head with mask coefficients has one more output, the last: prototypes [B, C, H, W].

    >>> head = Head(name="own", tensors=[{"axes": "BNC", "columns": ["box", "classes"]}])
    >>> head.replace(num_classes=3).spans(head.tensors[0])
    {'box': slice(0, 4, None), 'classes': slice(4, 7, None)}
    """

    name: str = Field(min_length=1, max_length=100)
    tensors: tuple[Tensor, ...] = Field(min_length=1, max_length=6)
    extends: str | None = None  # the built-in head that this one was made from

    box: BoxKind = "xyxy"
    coding: Coding | None = None  # of box = "custom"
    y_first: bool = False  # y comes before x and height before width, in keypoints too
    normalised: bool = False  # plain boxes and keypoints are fractions of the image
    priors: Priors | None = None  # beside plain boxes, they only tell the levels apart
    weights: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1, 1)
    max_growth: PositiveFloat | None = None  # deltas grow a prior by at most this factor
    bins: Count | None = 1  # logits for each distance; read from the model where None
    clip: bool = False  # to the image, before suppression
    input_size: tuple[Count, Count] | None = None  # height and width, if the model takes no image
    # The height and width that fractions of the image refer to, in a detector that was resized.
    export_size: tuple[Count, Count] | None = None

    num_classes: Count | None = None  # with any background; read from the model where None
    activation: Literal["none", "sigmoid", "softmax"] = "none"  # still to be applied to scores
    background: Literal["none", "first", "last"] = "none"
    square_root: bool = False  # of the product of the class score and its factor
    powers: tuple[PositiveFloat, PositiveFloat] = (1, 1)  # of that factor, and of the class score
    # A row is a cell: each group of columns holds its priors in turn, and they share the classes.
    shared_classes: bool = False

    keypoints: tuple[Count, Literal[2, 3]] | None = None  # how many, and x, y or x, y, score
    # Beside coded boxes, a keypoint is origin + (value · gain + shift) · unit.
    # The origin is the prior's centre, or the top left corner of its cell or of the box.
    keypoint_origin: Literal["centre", "cell", "box"] = "centre"
    keypoint_unit: Literal["prior", "step", "box"] = "prior"
    keypoint_gain: float = 1.0
    keypoint_shift: float = 0.0
    coefficients: Count = 32
    query_masks: bool = False  # each row has a prototype of its own, and no coefficients

    defaults: dict[str, Any] = Field(default_factory=dict)  # the family's own options

    @field_validator("defaults")
    @classmethod
    def _check_defaults(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        return Options.parse(defaults).model_dump(mode="json", include=set(defaults))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if problems := [*self._column_problems(), *self._coding_problems()]:
            raise ValueError("; ".join(problems))
        return self

    def _column_problems(self) -> Iterator[str]:
        columns = [c for tensor in self.tensors for c in tensor.columns if c != "unused"]
        scoring = {"classes", "score", "label"}.intersection(columns)
        if len(set(columns)) < len(columns):
            yield "tensors: only 'unused' may stand twice in columns"
        boxes = {"box", "position", "size"}.intersection(columns)
        if self.box == "keypoints":
            refers_to_box = "box" in (self.keypoint_origin, self.keypoint_unit)
            if boxes or refers_to_box or "keypoints" not in columns:
                yield "box = 'keypoints' needs the column 'keypoints', and no other box"
        elif boxes not in ({"box"}, {"position", "size"}):
            yield "tensors: one must have the column 'box', or else give 'position' and 'size'"
        if scoring not in ({"classes"}, {"score", "label"}):
            yield "tensors: give the column 'classes', or else 'score' and 'label'"
        if len({"B" in tensor.axes for tensor in self.tensors}) > 1:
            yield "tensors: give all of them the batch axis, or none"
        if (self.activation == "softmax" or self.background != "none") and "classes" not in columns:
            yield "activation = 'softmax' and background need the column 'classes'"
        if self.shared_classes and not (self.priors and "classes" in columns):
            yield "shared_classes needs priors and the column 'classes'"
        if self.shared_classes and any(t.axes not in SHARING_AXES for t in self.tensors):
            yield f"shared_classes needs the axes {', '.join(SHARING_AXES)}"
        if self.powers != (1, 1) and "objectness" not in columns:
            yield "powers needs the column 'objectness'"
        if self.keypoints and "keypoints" not in columns:
            yield "keypoints needs the column 'keypoints'"

    def _coding_problems(self) -> Iterator[str]:
        if self.coded and not self.priors:
            yield f"priors is missing, and box = {self.box!r} needs it"
        if self.coded and self.normalised:
            yield "normalised is for plain boxes: leave it out"
        if (self.box == "custom") != (self.coding is not None):
            yield "box = 'custom' and coding go together"
        if self.bins != 1 and not (self.box == "distances" and self.has("box")):
            yield "bins needs box = 'distances', in the column 'box'"
        if (self.weights != (1, 1, 1, 1) or self.max_growth) and self.box != "deltas":
            yield "weights and max_growth need box = 'deltas'"

    def width(self, column: Column) -> int:
        if column == "classes":
            assert self.num_classes is not None, "the head is not fitted to a model yet"
            return self.num_classes
        if column == "keypoints":
            return math.prod(self.keypoints or [0])
        if column in ("position", "size"):
            return 2
        return {"box": 4 * (self.bins or 1), "coefficients": self.coefficients}.get(column, 1)

    @property
    def known_classes(self) -> int | None:
        """The number of classes; None where rows hold labels and nothing tells how many exist."""
        unknown = self.has("label") and self.num_classes == ROOM_FOR_LABELS
        return None if unknown else self.num_classes

    @property
    def box_coding(self) -> Coding:
        """How the centre and the size are coded, for any coded box but distances."""
        return self.coding or _CODINGS[self.box]

    @property
    def box_sigmoid_applied(self) -> bool:
        """YOLO's exports apply the sigmoid to scores and boxes alike, or to neither."""
        return self.box in ("yolov3", "yolov5") and self.activation == "none"

    def fraction_size(self, size: tuple[T, T]) -> tuple[T | int, T | int]:
        """The height and width that fractions of the image refer to, for an input of `size`."""
        return self.export_size or self.input_size or size

    @property
    def coded(self) -> bool:
        """Whether boxes are given relative to priors."""
        if self.box == "keypoints":
            return self.priors is not None
        return self.box not in ("xyxy", "xywh", "cxcywh")

    @property
    def needs_size(self) -> bool:
        """Whether decoding must be told the size of the detector's input."""
        scaled = self.coded or self.normalised or self.clip
        return self.has("coefficients") or (scaled and self.input_size is None)

    @property
    def exact_scores(self) -> bool:
        """Whether every runtime computes the same scores, to the last bit, from these tensors."""
        return self.activation == "none" and not self.square_root and self.powers == (1, 1)

    @property
    def foreground(self) -> slice:
        """The classes that can be reported."""
        last = self.width("classes") - (self.background == "last")
        return slice(int(self.background == "first"), last)

    @property
    def deciding_column(self) -> Column:
        """The column that alone rules out most anchors."""
        return next(column for column in ("objectness", "score", "classes") if self.has(column))

    @property
    def prior_by_prior(self) -> bool:
        """Whether a level's rows go through all its cells for one prior, then for the next."""
        if (first := self.tensors[0]).is_map or self.shared_classes:
            return first.axes in ("BCHW", "BAHWC")
        return self.priors is not None and self.priors.order == "prior"

    def spans(self, tensor: Tensor) -> dict[Column, slice]:
        """Where each group of columns lies in a row of `tensor`."""
        spans, start = {}, 0
        for column in tensor.columns:
            spans[column] = slice(start, start + self.width(column))
            start += self.width(column)
        return spans

    def row_width(self, tensor: Tensor) -> int:
        return sum(map(self.width, tensor.columns))

    def unshared(self, tensor: Tensor) -> list[int]:
        """With `shared_classes`: the channels that make a row for each prior of a cell in turn."""
        assert self.priors is not None
        start, rows = 0, [list[int]() for _ in range(self.priors.in_first_cell)]
        for column in tensor.columns:
            width = self.width(column)
            for prior, row in enumerate(rows):
                first = start + (0 if column == "classes" else prior * width)
                row += range(first, first + width)
            start = rows[-1][-1] + 1
        return [channel for row in rows for channel in row]

    def has(self, column: Column) -> bool:
        implied = column == "coefficients" and self.query_masks
        return implied or any(column in tensor.columns for tensor in self.tensors)

    def by_level(self, outputs: Sequence[T]) -> Iterator[list[tuple[Tensor, T]]]:
        """The detector's outputs with their descriptions, one level at a time; no prototypes."""
        for start in range(0, len(outputs) - self.has("coefficients"), len(self.tensors)):
            yield list(zip(self.tensors, outputs[start:], strict=False))


def check_decodable(head: Head, outputs: int, size: object) -> None:
    """Refuse what a user hands to `decode_head` by mistake."""
    if not isinstance(head, Head) or head.num_classes is None:
        example = "onnxpost.inspect(model).fitted_head"
        raise OnnxpostError(f"give a Head that suits the detector, as {example}")
    tables, subject = outputs - head.has("coefficients"), f"a {head.name} head"
    if tables < 1 or tables % len(head.tensors):
        raise OnnxpostError(f"{subject} does not have {outputs} outputs: give all, in order")
    if size is None and head.input_size is None and (head.coded or head.normalised or head.clip):
        raise OnnxpostError(f"{subject} is decoded by the input's size: give (height, width)")
