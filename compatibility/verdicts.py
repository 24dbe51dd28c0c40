"""Whether a runtime's answer is right."""

from typing import Any, NamedTuple

import numpy as np

from compatibility.cases import Case
from compatibility.worker import Tensors, decode
from onnxpost.inference.layouts import to_padded
from onnxpost.reference import iou

RIGHT, BUILDS = "yes", "builds"
# Each runtime rounds the detector's convolutions in its own way.
_SLACK = 2e-4  # of 1 plus the largest value in a column
_MOST_WRONG_PIXELS = 1e-3  # as a share of the pixels that are set
_SCORE_SLACK = 0.04  # in float16


class Verdict(NamedTuple):
    word: str
    detail: str = ""


def judge(case: Case, answer: dict[str, Any], float16: bool = False) -> Verdict:
    if not answer:
        return Verdict(BUILDS)
    if "failure" in answer:
        return Verdict(answer["failure"], " ".join(answer["detail"].split())[-400:])
    for index, (frame, expected) in enumerate(zip(answer["frames"], case.expected, strict=True)):
        actual = decode(frame)
        if float16:
            found, wanted = (to_padded(each, case.recipe) for each in (actual, expected))
            if difference := _difference_in_float16(found, wanted, case):
                return Verdict("wrong", f"frame {index}: {difference}")
            continue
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


def _difference_in_float16(found: Tensors, right: Tensors, case: Case) -> str | None:
    """The detections pair up, but for those near the threshold or near the last that has room."""
    options = case.recipe.options
    for image in range(len(right["count"])):
        got, wanted = (
            {name: x[image, : each["count"][image]] for name, x in each.items() if x.ndim > 1}
            for each in (found, right)
        )
        fits = iou(wanted["boxes"], got["boxes"]) > 0.7
        fits &= wanted["labels"][:, None] == got["labels"]
        fits &= abs(wanted["scores"][:, None] - got["scores"]) < _SCORE_SLACK
        if "keypoints" in got:
            fits &= abs(wanted["keypoints"][:, None] - got["keypoints"]).max((2, 3)) < 8
        if "masks" in got:
            areas = wanted["masks"].sum((1, 2))[:, None]
            fits &= abs(areas - got["masks"].sum((1, 2))) <= 0.2 * areas + 20
        alone, extra = [], np.ones(fits.shape[1], bool)
        for row, partners in enumerate(fits):
            if (free := np.flatnonzero(partners & extra)).size:
                extra[free[0]] = False
            else:
                alone.append(row)
        floor = max([options.score, *dict(options.class_score).values()])
        floor = max(floor, right["scores"][image, -1], 0.6 * options.require_thresholds)
        unpaired = np.r_[wanted["scores"][alone], got["scores"][extra]]
        if (unpaired > floor + _SCORE_SLACK).any():
            return f"{fits.shape[1]} detections for {len(fits)}; unpaired: {unpaired.round(2)}"
    return None
