"""What is known of a detector's outputs when its head is to be recognised. Never its file name."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from onnxpost.errors import shape_text

ImageSize = tuple[int, int]  # height and width


class Misfit(Exception):
    """Why a head cannot be this model's."""


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    shape: tuple[int | None, ...]  # None where the length follows the input
    values: NDArray[Any]  # from a run on noise
    shapes_seen: tuple[tuple[int, ...], ...]  # in each run
    computed: bool  # False where it only passes an input on, so that its values say nothing
    operators: frozenset[str]  # all those that it depends on
    last_operators: frozenset[str]  # those after the last layers with weights

    def __str__(self) -> str:
        return f"{self.name} {shape_text(self.shape)}"


@dataclass(frozen=True)
class Evidence:
    outputs: tuple[Output, ...]
    ordered: bool  # the user named the outputs, in the head's order
    image_sizes: tuple[ImageSize, ...]  # in each run; empty if the model takes no image
    # From the metadata, where it has them:
    task: str | None = None
    end_to_end: bool = False
    keypoints: tuple[int, int] | None = None
    stated_size: ImageSize | None = None
    named_classes: int | None = None
    # The number by which the graph turns a place among all scores into a label.
    modulus: int | None = None
