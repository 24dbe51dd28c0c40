"""A head as data: what a detector's output tensors mean.

Recipes store a head whole, so a new field needs a default that changes nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import floordiv
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, PositiveFloat, field_validator, model_validator

from onnxpost.spec.options import Options
from onnxpost.spec.schema import Schema

T = TypeVar("T")
Count = Annotated[int, Field(ge=1, le=1_000_000)]
# B is the batch and C the columns; the other letters, in their order, count the anchors.
Axes = Literal["BNC", "BCN", "NC", "BCHW", "BHWC", "BAHWC"]
Column = Literal[
    "box",
    "classes",
    "objectness",  # a factor of the score, low wherever there is nothing
    "centreness",  # a factor that may be high anywhere
    "score",  # with "label", in place of "classes"
    "label",
    "keypoints",
    "coefficients",
    "angle",
    "unused",
]
FACTORS: tuple[Column, ...] = ("objectness", "centreness")
SCORE_COLUMNS: tuple[Column, ...] = ("classes", "score", *FACTORS)
MOST_LEVELS = 16


class Tensor(Schema):
    """One output of the detector: a table with a row for each anchor."""

    axes: Axes
    columns: tuple[Column, ...] = Field(min_length=1)

    @property
    def is_map(self) -> bool:
        return "H" in self.axes


class Priors(Schema):
    """The boxes that predictions start from: a few in each cell of each level, fine to coarse."""

    # Read from the model where None.
    strides: tuple[Count, ...] | None = Field(default=None, min_length=1, max_length=MOST_LEVELS)
    # For each level, a (width, height) for each prior of a cell. None: squares of one stride.
    sizes: tuple[tuple[tuple[PositiveFloat, PositiveFloat], ...], ...] | None = Field(
        default=None, min_length=1, max_length=MOST_LEVELS
    )
    per_cell: int = Field(default=1, ge=1, le=64)  # where there are no sizes
    offset: float = 0.0  # a centre lies at (cell + offset) · step
    # The step is the stride, the image's side over the map's, or that rounded down.
    step: Literal["stride", "spread", "spread-floor"] = "stride"
    # A map's side is ceil(size / stride), or what a halving convolution and then pooling leave.
    sides: Literal["ceil", "pooled"] = "ceil"
    # Whether a flat tensor runs through the priors of a cell, or through the cells for a prior.
    order: Literal["cell", "prior"] = "cell"
    relative: bool = False  # sizes are fractions of the image
    clamp: bool = False  # no centre or size exceeds the image's side

    @field_validator("sizes", mode="before")
    @classmethod
    def _refuse_flat_lists(cls, sizes: Any) -> Any:
        match sizes:
            case [int() | float(), *_] | [[int() | float(), *_], *_]:
                raise ValueError(
                    "give each level a list of [width, height], as [[10, 13], [16, 30]]"
                )
        return sizes

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sizes and not all(self.sizes):
            raise ValueError("each level of sizes needs a [width, height]")
        if self.sizes and self.strides and len(self.sizes) != len(self.strides):
            raise ValueError(f"sizes has {len(self.sizes)} levels and strides {len(self.strides)}")
        if self.relative and not self.sizes:
            raise ValueError("relative needs sizes")
        return self

    @property
    def levels(self) -> list[tuple[int, tuple[tuple[float, float], ...]]]:
        """The stride of each level, and the sizes of the priors in one of its cells."""
        assert self.strides is not None, "the head is not fitted to a model yet"
        squares = [((stride, stride),) * self.per_cell for stride in self.strides]
        return list(zip(self.strides, self.sizes or squares, strict=True))

    def side(self, length: Any, stride: Any, divide: Callable[..., Any] = floordiv) -> Any:
        """The cells along an image's side: an int, an array or a graph's Value."""
        return divide(length + (stride - 1 if self.sides == "ceil" else 1), stride)


class Head(Schema):
    """`tensors` describes one level, or all levels joined. Several levels come one by one.

    A head with mask coefficients has one more output, the last: prototypes [B, C, H, W].
    """

    name: str = Field(min_length=1, max_length=100)
    tensors: tuple[Tensor, ...] = Field(min_length=1, max_length=6)
    extends: str | None = None  # the built-in head that this one was made from

    box: Literal["xyxy", "xywh", "cxcywh", "deltas", "distances", "yolov3", "yolov5"] = "xyxy"
    normalised: bool = False  # plain boxes and keypoints are fractions of the image
    priors: Priors | None = None  # beside plain boxes, they only tell the levels apart
    weights: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1, 1)
    max_growth: PositiveFloat | None = None  # deltas grow a prior by at most this factor
    bins: Count | None = 1  # logits for each distance; read from the model where None
    clip: bool = False  # to the image, before suppression
    input_size: tuple[Count, Count] | None = None  # height and width, if the model takes no image

    num_classes: Count | None = None  # with any background; read from the model where None
    activation: Literal["none", "sigmoid", "softmax"] = "none"  # still to be applied to scores
    background: Literal["none", "first", "last"] = "none"
    square_root: bool = False  # of the product of class score and objectness or centreness

    keypoints: tuple[Count, Literal[2, 3]] | None = None  # how many, and x, y or x, y, score
    # Beside coded boxes, a keypoint is the prior's centre + (value · gain + shift) · its size.
    keypoint_gain: float = 1.0
    keypoint_shift: float = 0.0
    coefficients: Count = 32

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
        if "box" not in columns:
            yield "tensors: one must have the column 'box'"
        if scoring not in ({"classes"}, {"score", "label"}):
            yield "tensors: give the column 'classes', or else 'score' and 'label'"
        if len({"B" in tensor.axes for tensor in self.tensors}) > 1:
            yield "tensors: give all of them the batch axis, or none"
        if (self.activation == "softmax" or self.background != "none") and "classes" not in columns:
            yield "activation = 'softmax' and background need the column 'classes'"
        if self.keypoints and "keypoints" not in columns:
            yield "keypoints needs the column 'keypoints'"

    def _coding_problems(self) -> Iterator[str]:
        if self.coded and not self.priors:
            yield f"priors is missing, and box = {self.box!r} needs it"
        if self.coded and self.normalised:
            yield "normalised is for plain boxes: leave it out"
        if self.bins != 1 and self.box != "distances":
            yield "bins needs box = 'distances'"
        if (self.weights != (1, 1, 1, 1) or self.max_growth) and self.box != "deltas":
            yield "weights and max_growth need box = 'deltas'"

    def width(self, column: Column) -> int:
        if column == "classes":
            assert self.num_classes is not None, "the head is not fitted to a model yet"
            return self.num_classes
        if column == "keypoints":
            return math.prod(self.keypoints or [0])
        return {"box": 4 * (self.bins or 1), "coefficients": self.coefficients}.get(column, 1)

    @property
    def kind(self) -> str:
        """The name by which clues to this head are known."""
        return self.extends or self.name

    @property
    def coded(self) -> bool:
        """Whether boxes are given relative to priors."""
        return self.box not in ("xyxy", "xywh", "cxcywh")

    @property
    def needs_size(self) -> bool:
        """Whether decoding must be told the size of the detector's input."""
        scaled = self.coded or self.normalised or self.clip
        return self.has("coefficients") or (scaled and self.input_size is None)

    @property
    def exact_scores(self) -> bool:
        """Whether every runtime computes the same scores, to the last bit, from these tensors."""
        return self.activation == "none" and not self.square_root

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
        if (first := self.tensors[0]).is_map:
            return first.axes != "BHWC"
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

    def has(self, column: Column) -> bool:
        return any(column in tensor.columns for tensor in self.tensors)

    def by_level(self, outputs: Sequence[T]) -> Iterator[list[tuple[Tensor, T]]]:
        """The detector's outputs with their descriptions, one level at a time; no prototypes."""
        for start in range(0, len(outputs) - self.has("coefficients"), len(self.tensors)):
            yield list(zip(self.tensors, outputs[start:], strict=False))
