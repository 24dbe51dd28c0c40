"""What is known of a head and of its image preparation, and how it is known."""

from dataclasses import dataclass

from onnxpost.errors import OnnxpostError
from onnxpost.heads.facts import MOST_LISTED
from onnxpost.heads.measurement import Measurement
from onnxpost.heads.readings import Reading
from onnxpost.spec.head import Head
from onnxpost.utils.text import counted, some


class UndecidedHead(OnnxpostError):
    """The head could not be established. Photos of the detector's own objects may settle it."""


@dataclass(frozen=True)
class Confirmation:
    """Whether experiments showed that the head and the preparation suit the detector.

    That the graph computes what the head says is another matter, which verification proves.

    >>> Confirmation(True, "its boxes lie on 9 drawn objects", False, "RGB / 255").fields()[1]
    ('Pixels', 'not confirmed: RGB / 255')
    """

    head_confirmed: bool
    head: str  # how, or else why not and what would confirm it
    preparation_confirmed: bool
    preparation: str | None  # likewise; None for a model that takes no image
    doubts: tuple[str, ...] = ()

    def fields(self) -> list[tuple[str, object]]:
        """Labels and texts, as the commands print them."""
        head = f"{'' if self.head_confirmed else 'not '}confirmed: {self.head}"
        pixels = f"{'' if self.preparation_confirmed else 'not '}confirmed: {self.preparation}"
        return [
            ("Decoding", head),
            ("Pixels", pixels if self.preparation else []),
            ("Doubts", self.doubts),
        ]


@dataclass(frozen=True)
class Recognition:
    head: Head  # with its counts and priors, and the chosen preparation among its defaults
    outputs: tuple[str, ...]  # in the head's order
    reasons: tuple[str, ...]  # what the shapes and the file say
    confirmation: Confirmation
    question: str | None = None  # what only the user can tell, before this head can be used
    plausible: bool = True  # false where it is only the least bad of the readings


def measured(found: Measurement) -> str:
    """A measurement as part of a sentence."""
    follow = f"follow moved, scaled and mirrored pictures at IoU {found.agreement:.2f}"
    if found.on_objects:
        return (
            f"its boxes lie on {found.hits} drawn objects at IoU {found.accuracy:.2f}, and {follow}"
        )
    if found.confirmed:
        return f"{found.followed} of its boxes {follow}"
    if not found.confident:
        return "it finds nothing in the test pictures"
    hits = counted(found.hits, "drawn object")
    return f"its confident boxes ({found.confident}) lie on {hits}, and {follow}"


def roles(head: Head) -> str:
    """What each of a head's tensors holds."""
    return ", ".join(" + ".join(tensor.columns) for tensor in head.tensors)


def reasons(reading: Reading) -> tuple[str, ...]:
    """What a reading takes the outputs for."""
    head, facts = reading.head, reading.facts
    units = " from 0 to 1" if head.normalised else "" if head.coded else " in pixels"
    order = ", y first" if head.y_first else ""
    scores = "probabilities" if head.activation == "none" else f"logits for a {head.activation}"
    lines = [
        f"{some(reading.outputs, MOST_LISTED)}: {roles(head)}",
        f"boxes are {head.box}{units}{order}, and scores are {scores}",
    ]
    if head.priors:
        strides = ", ".join(str(stride) for stride, _ in head.priors.levels)
        lines.append(f"the anchors fill grids at strides {strides}")
    if unusual := [part for part in reading.differences if part not in ("levels", "bins")]:
        lines.append(
            f"it differs from the usual {reading.nearest.name} in its {', '.join(unusual)}"
        )
    if head.input_size and not facts.image_sizes and head.input_size != facts.stated_size:
        lines.append("the model takes no image, so {1}×{0} is assumed".format(*head.input_size))
    if reading.unread:
        lines.append(f"not read: {some((output.name for output in reading.unread), MOST_LISTED)}")
    return tuple(lines)
