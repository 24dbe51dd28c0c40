"""Priors, and the ways in which a box can be given relative to one."""

from collections.abc import Callable
from operator import floordiv
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from onnxpost.spec.schema import Schema

Count = Annotated[int, Field(ge=1, le=1_000_000)]
MOST_LEVELS = 16
_Sizes = tuple[tuple[PositiveFloat, PositiveFloat], ...]


class Coding(Schema):
    """A box's centre is the prior's + centre(t) · unit, and its size is size(t) · the prior's.

    >>> Coding(centre="tanh", unit="step", size="sigmoid").size
    'sigmoid'
    """

    # With the sigmoid σ: t, tanh(t), σ(t) - 0.5 and 2σ(t) - 1.
    centre: Literal["linear", "tanh", "sigmoid", "wide-sigmoid"] = "linear"
    unit: Literal["prior", "step"] = "prior"  # the prior's size, or the step between two cells
    # exp(t), t, σ(t) and (2σ(t))².
    size: Literal["exp", "linear", "sigmoid", "squared-sigmoid"] = "exp"


class Priors(Schema):
    """The boxes that predictions start from: a few in each cell of each level, fine to coarse.

    >>> Priors(strides=(8, 16), per_cell=2).levels
    [(8, ((8, 8), (8, 8))), (16, ((16, 16), (16, 16)))]
    """

    # Read from the model where None.
    strides: tuple[Count, ...] | None = Field(default=None, min_length=1, max_length=MOST_LEVELS)
    # For each level, a (width, height) for each prior of a cell. None: squares of one stride.
    sizes: tuple[_Sizes, ...] | None = Field(default=None, min_length=1, max_length=MOST_LEVELS)
    per_cell: int = Field(default=1, ge=1, le=64)  # where there are no sizes
    offset: float = 0.0  # a centre lies at (cell + offset) · step
    # In place of `offset`, an (x, y) for each prior of `sizes`.
    offsets: tuple[tuple[tuple[float, float], ...], ...] | None = None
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
                example = [[10, 13], [16, 30]]
                raise ValueError(f"give each level a list of [width, height], as {example}")
        return sizes

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sizes and not all(self.sizes):
            raise ValueError("each level of sizes needs a [width, height]")
        if self.sizes and self.strides and len(self.sizes) != len(self.strides):
            raise ValueError(f"sizes has {len(self.sizes)} levels and strides {len(self.strides)}")
        if self.relative and not self.sizes:
            raise ValueError("relative needs sizes")
        if self.offsets and [*map(len, self.offsets)] != [*map(len, self.sizes or ())]:
            raise ValueError("offsets needs an [x, y] for each [width, height] of sizes")
        return self

    @property
    def levels(self) -> list[tuple[int, tuple[tuple[float, float], ...]]]:
        """The stride of each level, and the sizes of the priors in one of its cells."""
        assert self.strides is not None, "the head is not fitted to a model yet"
        squares = [((stride, stride),) * self.per_cell for stride in self.strides]
        return list(zip(self.strides, self.sizes or squares, strict=True))

    @property
    def in_first_cell(self) -> int:
        """How many priors a cell of the finest level has."""
        return len(self.sizes[0]) if self.sizes else self.per_cell

    def side(self, length: Any, stride: Any, divide: Callable[..., Any] = floordiv) -> Any:
        """The cells along an image's side: an int, an array or a graph's Value."""
        return divide(length + (stride - 1 if self.sides == "ceil" else 1), stride)
