"""A head as data: what a detector's output tensors mean."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

from pydantic import Field, PositiveInt

from onnxpost.schema import Schema

T = TypeVar("T")
# B is the batch and C the columns; the other letters, in their order, count the anchors.
Axes = Literal["BNC", "BCN", "NC", "BCHW", "BHWC", "BAHWC"]
Column = Literal["box", "objectness", "classes", "keypoints", "coefficients", "angle"]


class Tensor(Schema):
    """One output of the detector: a table with a row for each anchor."""

    axes: Axes
    columns: tuple[Column, ...] = Field(min_length=1)


class Head(Schema):
    """`tensors` describes one level. A detector with several gives them level by level.

    A head with mask coefficients has one more output, the last: prototypes [B, C, H, W].
    """

    name: str
    tensors: tuple[Tensor, ...] = Field(min_length=1)
    box: Literal["xyxy", "cxcywh"] = "xyxy"
    num_classes: PositiveInt | None = None  # read from the model where None
    keypoints: tuple[PositiveInt, Literal[2, 3]] | None = None  # how many, and x, y or x, y, score
    coefficients: PositiveInt = 32
    defaults: dict[str, Any] = Field(default_factory=dict)  # the family's own options

    def width(self, column: Column) -> int:
        if column == "classes":
            assert self.num_classes is not None, "the head is not fitted to a model yet"
            return self.num_classes
        if column == "keypoints":
            return math.prod(self.keypoints or [0])
        return {"box": 4, "coefficients": self.coefficients}.get(column, 1)

    @property
    def needs_size(self) -> bool:
        """Whether decoding depends on the size of the detector's input."""
        return self.has("coefficients")

    @property
    def exact_scores(self) -> bool:
        """Whether every runtime computes the same scores, to the last bit, from these tensors."""
        return True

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
