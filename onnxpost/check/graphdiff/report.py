"""What a comparison of two models found, and how it reads."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Literal

from onnxpost.utils.text import capped, counted, some

Kind = Literal["added", "removed", "changed", "rewired", "moved"]
SIGNS = {"added": "+", "removed": "-", "changed": "~", "rewired": "~", "moved": "~"}
MOST_LINES = 40
_MOST_LISTED_WEIGHTS = 3
_LONGEST_VALUE = 90


@dataclass
class Change:
    """One thing that differs, however many nodes it involves."""

    kind: Kind
    subject: str  # such as "Conv strides", "soft_nms", "output boxes" or "recipe.options.sigma"
    before: str = ""
    after: str = ""
    note: str = ""
    places: list[str] = field(default_factory=list)  # its nodes, as the newer model names them
    inside: str = ""  # the Loop, If or function that holds them
    stage: str | None = None  # the step of onnxpost's that it belongs to
    in_detector: bool = False
    is_weight: bool = False  # a weight that has other values, and the same shape and type

    def __str__(self) -> str:
        before, after = _shortened(self.before, self.after)
        values = f"{before} → {after}" if before and after else before or after
        words = [SIGNS[self.kind], f"{self.subject}:" if values else self.subject, values]
        if self.note:
            words.append(f"({self.note})")
        is_port = self.subject.startswith(("input ", "output ", "function "))
        if self.places and not is_port and (self.subject != self.stage or len(self.places) == 1):
            words.append(f"at {some(self.places)}")
            words.append(f"in {self.inside}" if self.inside and self.kind != "moved" else "")
        return " ".join(filter(None, words))


@dataclass(frozen=True)
class Difference:
    """What `diff` returns. It is true if the models differ, and prints as the report."""

    changes: list[Change]
    nodes: tuple[int, int]  # the operators of each model, at every depth and without Constant
    detector_unchanged: bool | None = None  # None unless both hold a detector and one is spliced

    @property
    def equal(self) -> bool:
        return not self.changes

    def lines(self, most: int | None = MOST_LINES) -> Iterator[str]:
        """The report. Unless `most` is None, it is cut there, and weights are only counted."""
        if self.equal:
            yield f"Equal: {counted(self.nodes[0], 'node')}"
            return
        total = counted(len(self.changes), "change")
        if self.detector_unchanged is None:
            yield total
        elif self.detector_unchanged:
            yield f"Detector unchanged; {total} around it"
        else:
            inside = sum(change.in_detector for change in self.changes)
            yield f"Detector changed: {total}, {inside:,} in the detector"
        listed, weights = self.changes, sum(change.is_weight for change in self.changes)
        if most is not None and weights > _MOST_LISTED_WEIGHTS:
            yield f"~ weights: {weights:,} tensors have other values"
            listed = [change for change in listed if not change.is_weight]
        yield from capped(list(map(str, listed)), most)

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def __bool__(self) -> bool:
        return not self.equal


def _shortened(*values: str) -> Iterator[str]:
    """Long values, such as a list of class names, from just before they part."""
    long = max(map(len, values)) > _LONGEST_VALUE
    start = max(len(commonprefix(values)) - _LONGEST_VALUE // 3, 0) if long else 0  # noqa: RUF071
    for value in values:
        end = start + _LONGEST_VALUE
        yield ("..." if start else "") + value[start:end] + ("..." if len(value) > end else "")
