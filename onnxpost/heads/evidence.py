"""What is known of a detector's outputs when its head is to be recognised. Never its file name."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from onnxpost.errors import shape_text


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int | None, ...]  # None where the length follows the input
    values: NDArray[Any]  # from a run on noise
    computed: bool  # False where it only passes an input on, so that its values say nothing

    def __str__(self) -> str:
        return f"{self.name} {shape_text(self.shape)}"


@dataclass(frozen=True)
class Evidence:
    outputs: tuple[Output, ...]
    ordered: bool  # the user named the outputs, in the head's order
    metadata: dict[str, str]
    class_names: dict[int, str]
    image_size: tuple[int, int] | None  # height and width in that run
