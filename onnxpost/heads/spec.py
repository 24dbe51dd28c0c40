"""A head as data: what a detector's output tensors mean."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

from pydantic import Field, PositiveInt

from onnxpost.schema import Schema

T = TypeVar("T")
# B is the batch and C the columns; the other letters, in their order, count the anchors.
Axes = Literal["BNC", "BCN", "NC", "BCHW", "BHWC", "BAHWC"]
Column = Literal["box", "objectness", "classes"]


class Tensor(Schema):
    """One output of the detector: a table with a row for each anchor."""

    axes: Axes
    columns: tuple[Column, ...] = Field(min_length=1)


class Head(Schema):
    """`tensors` describes one level. A detector with several gives them level by level."""

    name: str
    tensors: tuple[Tensor, ...] = Field(min_length=1)
    box: Literal["xyxy", "cxcywh"] = "xyxy"
    num_classes: PositiveInt | None = None  # read from the model where None
    defaults: dict[str, Any] = Field(default_factory=dict)  # the family's own options

    def width(self, column: Column) -> int:
        if column == "classes":
            assert self.num_classes is not None, "the head is not fitted to a model yet"
            return self.num_classes
        return {"box": 4, "objectness": 1}[column]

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
        """The detector's outputs with their descriptions, one level at a time."""
        for start in range(0, len(outputs), len(self.tensors)):
            yield list(zip(self.tensors, outputs[start:], strict=False))
