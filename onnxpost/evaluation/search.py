"""The settings to try, and choosing among them on some images to be judged on the others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from onnxpost.errors import OnnxpostError
from onnxpost.evaluation.outcomes import Figures, Objects, Outcomes, Weights
from onnxpost.evaluation.task import CHECK_PREPARATION
from onnxpost.spec.nms_kinds import NMS_KINDS
from onnxpost.spec.options import Options

_SCORE_STEPS = 1000
_DRAWS = 200
_STANDARD_ERRORS = 1.96  # either way, for 95%
# Resampling fewer images than this understates the noise.
FEWEST_TO_JUDGE = 10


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
                    settings.append(base.replace(nms=kind, **{name: value}))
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
        if (figure := (goal or "ap").upper()) not in ("AP", "F1"):
            raise OnnxpostError(f"there is no goal {goal!r}: use ap or f1, --precision or --recall")
        return cls("AP" if figure == "AP" else "F1")


@dataclass(frozen=True)
class Estimate:
    """A figure on the held-out images, with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, figures: Figures, least: float = 0.0) -> "Estimate":
        """From the figure itself, followed by its values on resampled images."""
        value, margin = float(figures[0]), float(_STANDARD_ERRORS * figures[1:].std(ddof=1))
        return cls(value, max(value - margin, least), min(value + margin, 1.0))


@dataclass(frozen=True)
class Split:
    """Weights [1, images] of 1 and 0, for the two parts."""

    choosing: Weights
    held_out: Weights
    draws: Weights  # the held-out images, then bootstrap samples of them

    @classmethod
    def of(cls, images: int, objects: Objects, seed: int) -> "Split":
        """Random halves, which share the images that have objects equally."""
        rng = np.random.default_rng(seed)
        labelled = np.isin(np.arange(images), objects.images)
        if labelled.sum() < 2:
            raise OnnxpostError(
                "only one image has objects, and one part of the images has to choose while "
                "another judges: label more"
            )
        order = rng.permutation(images)
        held = order[np.argsort(~labelled[order], kind="stable")][1::2]
        draws = resample(held, images, rng)
        return cls(1 - draws[:1], draws[:1], draws)


def resample(part: NDArray[np.int64], images: int, rng: np.random.Generator) -> Weights:
    """Some of the images once each, then bootstrap samples of those."""
    draws = np.zeros((1 + _DRAWS, images))
    draws[0, part] = 1
    draws[1:, part] = rng.multinomial(len(part), np.full(len(part), 1 / len(part)), _DRAWS)
    return draws


def best_score(outcomes: Outcomes, goal: Goal, floor: float, weights: Weights) -> float | None:
    """The score threshold, `floor` or more, that serves `goal` best; None if none meets it."""
    if goal.figure == "AP":
        return floor
    steps = np.arange(_SCORE_STEPS) / _SCORE_STEPS
    thresholds = np.array([floor, *steps[steps > floor]])
    figures = {name: each[0] for name, each in _at(outcomes, weights, thresholds).items()}
    merit = figures[goal.figure]
    if goal.constraint:
        merit = np.where(figures[goal.constraint] >= goal.required, merit, -1)
    if merit.max() < 0:
        return None
    # Of equally good thresholds take those that are best in the other respect, then the middle.
    best = np.flatnonzero(merit == merit.max())
    best = best[figures["F1"][best] == figures["F1"][best].max()]
    return float(thresholds[best[len(best) // 2]])


def figures_of(
    outcomes: Outcomes, goal: Goal, score: float, weights: Weights
) -> dict[str, Figures]:
    """For each draw: AP, or else F1, precision and recall at the threshold `score`."""
    if goal.figure == "AP":
        return {"AP": outcomes.average_precision(weights)}
    return {name: each[:, 0] for name, each in _at(outcomes, weights, np.array([score])).items()}


def _at(outcomes: Outcomes, weights: Weights, thresholds: Figures) -> dict[str, Figures]:
    precision, recall = outcomes.precision_and_recall(weights, thresholds)
    both = precision + recall
    f1 = np.divide(2 * precision * recall, both, out=np.zeros_like(both), where=both > 0)
    return {"F1": f1, "precision": precision, "recall": recall}


@dataclass(frozen=True)
class Trial:
    """One setting. Its figures are None if no score threshold meets the goal's constraint."""

    options: Options
    choosing: dict[str, float] | None
    held_out: dict[str, float] | None
    milliseconds: float | None = None  # the post-processing of an image, on one thread

    def merit(self, figure: str) -> float:
        """The figure on the choosing images, or -1."""
        return self.choosing[figure] if self.choosing else -1


@dataclass(frozen=True)
class Choice:
    trials: list[Trial]  # the default first
    chosen: int
    held_out: dict[str, Estimate]
    gain: Estimate | None  # in the goal's figure, over the default


def choose(
    settings: Sequence[Options], outcomes: Callable[[int], Outcomes], goal: Goal, split: Split
) -> Choice:
    """The best setting on the choosing images alone. The first wins a tie."""
    trials = [_try(options, outcomes(i), goal, split) for i, options in enumerate(settings)]
    merits = [trial.merit(goal.figure) for trial in trials]
    chosen = int(np.argmax(merits))
    if merits[chosen] < 0:
        raise OnnxpostError(
            f"no setting reaches {goal.constraint} {goal.required:g} at any score above "
            f"{settings[0].score:g}: ask for less, or use --goal f1"
        )
    if merits[chosen] == 0:
        raise OnnxpostError(f"no setting finds any labelled object. {CHECK_PREPARATION}")

    def resampled(index: int) -> dict[str, Figures]:
        return figures_of(outcomes(index), goal, trials[index].options.score, split.draws)

    figures, gain = resampled(chosen), None
    if chosen and trials[0].choosing:
        # Both see the same draws, so the noise that they share cancels.
        gain = Estimate.of(figures[goal.figure] - resampled(0)[goal.figure], least=-1)
    return Choice(trials, chosen, {k: Estimate.of(each) for k, each in figures.items()}, gain)


def _try(options: Options, outcomes: Outcomes, goal: Goal, split: Split) -> Trial:
    if (score := best_score(outcomes, goal, options.score, split.choosing)) is None:
        return Trial(options, None, None)
    figures = figures_of(outcomes, goal, score, np.vstack([split.choosing, split.held_out]))
    choosing, held_out = ({k: float(each[part]) for k, each in figures.items()} for part in (0, 1))
    return Trial(options.replace(score=score), choosing, held_out)
