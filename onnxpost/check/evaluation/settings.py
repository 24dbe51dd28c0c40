"""The settings that `tune` tries, and the score thresholds that serve its goal best."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation.outcomes import Outcomes, Weights, rates
from onnxpost.errors import OnnxpostError
from onnxpost.spec.nms_kinds import NMS_KINDS
from onnxpost.spec.options import Options

_SCORE_STEPS = 1000
_FEWEST_FOR_CLASS_SCORE = 30  # objects of a class, in the images that choose
_PENALTIES = np.linspace(0.01, 0.99, 99)[:, None]


def settings_to_try(default: Options, fixed: Mapping[str, Any], classes: int) -> list[Options]:
    """`default` first, then the grid, but for the options that the user has `fixed`."""
    kinds = [default.nms] if "nms" in fixed else list(NMS_KINDS)
    settled = "multi_label" in fixed or classes == 1
    settings = [default]
    for multi_label in [default.multi_label] if settled else [False, True]:
        base = default.replace(multi_label=multi_label)
        settings.append(base)
        for kind in kinds:
            if name := NMS_KINDS[kind].parameter:
                for value in [getattr(default, name)] if name in fixed else NMS_KINDS[kind].search:
                    with suppress(OnnxpostError):  # a kind that conflicts with a fixed option
                        settings.append(Options.choose({"nms": kind, name: value}, dict(base)))
    return list(dict.fromkeys(settings))


@dataclass(frozen=True)
class Goal:
    """The figure to make highest, perhaps while another stays at least `required`."""

    figure: Literal["AP", "F1", "precision", "recall"]
    constraint: Literal["precision", "recall"] | None = None
    required: float = 0.0

    def __str__(self) -> str:
        limit = f" at {self.constraint} {self.required:g} or more" if self.constraint else ""
        return f"the best {self.figure}{limit}"

    @classmethod
    def parse(cls, goal: str | None, precision: float | None, recall: float | None) -> "Goal":
        if sum(each is not None for each in (goal, precision, recall)) > 1:
            raise OnnxpostError("give only one of --goal, --precision and --recall")
        for name, required in (("precision", precision), ("recall", recall)):
            if required is not None and not 0 < required <= 1:
                raise OnnxpostError(f"{name} is {required:g} but should be a fraction, as 0.9")
        if precision is not None:
            return cls("recall", "precision", precision)
        if recall is not None:
            return cls("precision", "recall", recall)
        if (figure := ("ap" if goal is None else goal).upper()) not in ("AP", "F1"):
            raise OnnxpostError(f"there is no goal {goal!r}: use ap or f1, --precision or --recall")
        return cls("AP" if figure == "AP" else "F1")


def best_scores(
    outcomes: Outcomes, goal: Goal, options: Options, weights: Weights, shared: float | None = None
) -> Options | None:
    """`options` with the score threshold, theirs or higher, that serves `goal` best, if any can.

    Given a `shared` threshold, each class with enough objects gets its own, and the rest keep that.
    """
    if goal.figure == "AP":
        return options
    steps = np.arange(_SCORE_STEPS) / _SCORE_STEPS
    thresholds = np.array([options.score, *steps[steps > options.score]])
    counts = outcomes.counts(weights[0], thresholds, options)
    wanted = outcomes.objects(weights[0])
    if shared is not None:
        own = np.flatnonzero(wanted >= _FEWEST_FOR_CLASS_SCORE)
        picks = np.full((len(wanted), len(_PENALTIES)), np.searchsorted(thresholds, shared))
        # The thresholds that are best together all maximise right detections minus one penalty for
        # every detection. So only that penalty has to be searched.
        for index in own:
            profit = counts[0, index] - _PENALTIES * counts[1, index]
            picks[index] = [_middle(row == row.max()) for row in profit]
        counts = np.take_along_axis(counts, picks[None], 2)
    figures = rates(counts[0].sum(0), counts[1].sum(0), wanted.sum())
    merit = figures[goal.figure]
    if goal.constraint:
        merit = np.where(figures[goal.constraint] >= goal.required, merit, -1)
    if merit.max() < 0:
        return None
    # Of equally good thresholds, take those that are best in the other respect.
    f1 = np.where(merit == merit.max(), figures["F1"], -1)
    best = _middle(f1 == f1.max())
    if shared is None:
        return options.replace(score=float(thresholds[best]))
    indices = enumerate(outcomes.truth.indices.tolist())
    scores = {label: float(thresholds[picks[i, best]]) for label, i in indices if i in own}
    return options.replace(score=shared, class_score=scores) if scores else None


def _middle(mask: NDArray[np.bool_]) -> int:
    return int(np.flatnonzero(mask)[mask.sum() // 2])
