"""Whether a runtime's answer is right."""

from typing import Any, NamedTuple

import numpy as np

from compatibility.cases import Case
from compatibility.worker import decode

RIGHT = "yes"
# Each runtime rounds the detector's convolutions in its own way.
_SLACK = 2e-4  # of 1 plus the largest value in a column
_MOST_WRONG_PIXELS = 1e-3  # as a share of the pixels that are set


class Verdict(NamedTuple):
    word: str
    detail: str = ""


def judge(case: Case, answer: dict[str, Any]) -> Verdict:
    if "failure" in answer:
        return Verdict(answer["failure"], " ".join(answer["detail"].split())[-400:])
    for index, (frame, expected) in enumerate(zip(answer["frames"], case.expected, strict=True)):
        actual = decode(frame)
        for name, right in expected.items():
            if difference := _difference(actual[name], right):
                return Verdict("wrong", f"frame {index}, {name}: {difference}")
    return Verdict(RIGHT)


def _difference(actual: np.ndarray, right: np.ndarray) -> str | None:
    if actual.shape != right.shape:
        return f"the shape is {actual.shape}, not {right.shape}"
    scale = 1 + abs(np.atleast_2d(right).astype(float)).max(-2, keepdims=True, initial=0)
    differs = ~(abs(actual.astype(float) - right) <= _SLACK * scale).reshape(right.shape)
    if differs.sum() <= (_MOST_WRONG_PIXELS * right.sum() if right.dtype == bool else 0):
        return None
    first = tuple(np.argwhere(differs)[0].tolist())
    return f"{differs.sum()} values differ; at {first}, {actual[first]} should be {right[first]}"
