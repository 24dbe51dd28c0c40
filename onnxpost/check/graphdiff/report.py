"""What a comparison of two models found, and how it reads."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from os.path import commonprefix
from typing import Literal

from onnxpost.utils.text import counted, some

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
    summary: str = ""  # what it shares with others that are listed in one line, if not its values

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
        """The report. Unless `most` is None, equal changes share a line, and it is cut there."""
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
        if most is None:
            yield from map(str, self.changes)
            return
        listed, weights = self.changes, sum(change.is_weight for change in self.changes)
        if weights > _MOST_LISTED_WEIGHTS:
            yield f"~ weights: {weights:,} tensors have other values"
            listed = [change for change in listed if not change.is_weight]
        yield from _rare_first(listed, most)

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def __bool__(self) -> bool:
        return not self.equal


def _rare_first(changes: list[Change], most: int) -> Iterator[str]:
    """A line for each group of equal changes. Every kind gets one before any gets a second."""
    groups: dict[Hashable, list[Change]] = {}
    for each in changes:
        key = each.summary or (each.kind, each.subject, each.before, each.after)
        groups.setdefault(key, []).append(each)
    sizes, turns = Counter(map(_kind, changes)), defaultdict[Hashable, Iterator[int]](count)
    ordered = sorted(groups.values(), key=lambda g: (not g[0].in_detector, sizes[_kind(g[0])]))
    turn_of = [next(turns[_kind(group[0])]) for group in ordered]
    by_turn = sorted(range(len(ordered)), key=turn_of.__getitem__)
    shown = sorted(by_turn[: max(most, len(sizes))])
    for first, *others in (ordered[index] for index in shown):
        if others:
            line = first.summary or replace(first, note="", places=[])
            places = some(each.places[0] for each in (first, *others) if each.places)
            yield f"{line} ({len(others) + 1:,} times) at {places}"
        else:
            yield str(first)
    if left := len(changes) - sum(len(ordered[index]) for index in shown):
        yield f"... and {left:,} more"


def _kind(change: Change) -> Hashable:
    """Such as a new Cast or another stride, whatever the values."""
    return change.summary or (change.kind, re.sub(r"\(.*|\d+", "", change.subject))


def _shortened(*values: str) -> Iterator[str]:
    """Long values, such as a list of class names, from just before they part."""
    long = max(map(len, values)) > _LONGEST_VALUE
    start = max(len(commonprefix(values)) - _LONGEST_VALUE // 3, 0) if long else 0  # noqa: RUF071
    for value in values:
        end = start + _LONGEST_VALUE
        yield ("..." if start else "") + value[start:end] + ("..." if len(value) > end else "")
