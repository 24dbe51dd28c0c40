"""What is known of a head and of its image preparation, and how it is known."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxpost.errors import OnnxpostError
from onnxpost.heads.facts import MOST_LISTED
from onnxpost.heads.readings import Reading
from onnxpost.heads.reproduction import Reproduction
from onnxpost.spec.head import Head
from onnxpost.utils.text import some

_WORDS = {"convention": "its makers' convention", "guess": "not known"}


class UndecidedHead(OnnxpostError):
    """The head or its preparation could not be established. The owner's photos may settle it."""


@dataclass(frozen=True)
class Basis:
    """What one part rests on. Only a measurement confirms.

    >>> print(Basis("convention", "stretch, as picodet has it"))
    its makers' convention: stretch, as picodet has it
    """

    kind: Literal["given", "stated", "confirmed", "convention", "guess"]
    text: str

    def __str__(self) -> str:
        return f"{_WORDS.get(self.kind, self.kind)}: {self.text}"


@dataclass(frozen=True)
class Confirmation:
    """Why the head and the preparation are taken to suit the detector.

    That the graph computes what the head says is another matter, which verification proves.
    """

    decoding: Basis
    pixels: Basis | None = None  # these three are None for a model that takes no image
    fit: Basis | None = None
    size: Basis | None = None
    doubts: tuple[str, ...] = ()
    expected: Reproduction | None = None

    @property
    def guesses(self) -> list[str]:
        """The parts that nothing shows."""
        return [name for name, each in vars(self).items() if getattr(each, "kind", "") == "guess"]

    def fields(self) -> list[tuple[str, object]]:
        """Labels and texts, as the commands print them."""
        return [(name.title(), each) for name, each in vars(self).items() if each is not None]


@dataclass(frozen=True)
class Recognition:
    head: Head  # with its counts and priors, and the chosen preparation among its defaults
    outputs: tuple[str, ...]  # in the head's order
    reasons: tuple[str, ...]  # what the shapes and the file say
    confirmation: Confirmation
    question: str | None = None  # what only the user can tell, before this head can be used
    plausible: bool = True  # false where it is only the least bad of the readings
    preparation: dict[str, Any] = field(default_factory=dict)  # all options for pixels and fit
    guessed: Mapping[str, Any] = field(default_factory=dict)  # the options that nothing shows
    shown: Mapping[str, Any] = field(default_factory=dict)  # options that expected detections show


def roles(head: Head) -> str:
    """What each of a head's tensors holds."""
    return ", ".join(" + ".join(tensor.columns) for tensor in head.tensors)


def reasons(reading: Reading) -> tuple[str, ...]:
    """What a reading takes the outputs for."""
    head, facts = reading.head, reading.facts
    units = " from 0 to 1" if head.normalised else "" if head.coded else " in pixels"
    order = ", y first" if head.y_first else ""
    scores = "probabilities" if head.activation == "none" else f"logits for a {head.activation}"
    lines = [f"{some(reading.outputs, MOST_LISTED)}: {roles(head)}"]
    lines.append(f"boxes are {head.box}{units}{order}, and scores are {scores}")
    if head.priors:
        strides = ", ".join(str(stride) for stride, _ in head.priors.levels)
        lines.append(f"the anchors fill grids at strides {strides}")
    if unusual := [part for part in reading.differences if part not in ("levels", "bins")]:
        listed = ", ".join(unusual)
        lines.append(f"it differs from the usual {reading.nearest.name} in its {listed}")
    if head.input_size and not facts.image_sizes and head.input_size != facts.stated_size:
        height, width = head.input_size
        lines.append(f"no image can be fed to the model, so {width}×{height} is assumed")
    if reading.unread:
        lines.append(f"not read: {some((output.name for output in reading.unread), MOST_LISTED)}")
    return tuple(lines)
