"""Choosing among settings on some images, to be judged on the others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxpost.check.evaluation.outcomes import Outcomes, Weights
from onnxpost.check.evaluation.settings import Goal, best_scores
from onnxpost.check.evaluation.task import CHECK_PREPARATION
from onnxpost.check.evaluation.truth import Figures, Indices
from onnxpost.errors import OnnxpostError
from onnxpost.spec.options import Options

_DRAWS = 200
_STANDARD_ERRORS = 1.96  # either way, for 95%
# Resampling fewer images than this understates the noise.
FEWEST_TO_JUDGE = 10


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, figures: Figures, least: float = 0.0) -> "Estimate":
        """From the figure itself, followed by its values on resampled images."""
        value, margin = float(figures[0]), float(_STANDARD_ERRORS * np.nanstd(figures[1:], ddof=1))
        return cls(value, max(value - margin, least), min(value + margin, 1.0))

    def __format__(self, sign: str) -> str:
        value, low, high = (f"{each:{sign}.3f}" for each in (self.value, self.low, self.high))
        return f"{value} (95% interval {low} to {high})"


def bootstrap(chosen: Indices, images: int, rng: np.random.Generator) -> Weights:
    """The `chosen` among so many images, and then samples of them."""
    draws = np.zeros((1 + _DRAWS, images))
    draws[0, chosen] = 1
    draws[1:, chosen] = rng.multinomial(len(chosen), np.full(len(chosen), 1 / len(chosen)), _DRAWS)
    return draws


@dataclass(frozen=True)
class Halves:
    """Weights [1, images] of 1 and 0, for the images that choose and those that are held out."""

    choosing: Weights
    held_out: Weights
    draws: Weights  # the held-out images, then bootstrap samples of them

    @classmethod
    def of(cls, images: int, with_objects: Indices, seed: int) -> "Halves":
        """Random halves, which share the images that have objects equally."""
        rng = np.random.default_rng(seed)
        labelled = np.isin(np.arange(images), with_objects)
        if labelled.sum() < 2:
            raise OnnxpostError(
                "only one image has objects, and one part of the images has to choose while "
                "another judges: label more"
            )
        order = rng.permutation(images)
        held = order[np.argsort(~labelled[order], kind="stable")][1::2]
        draws = bootstrap(held, images, rng)
        return cls(1 - draws[:1], draws[:1], draws)


@dataclass(frozen=True)
class Trial:
    """One setting. Its figures are None if no score threshold meets the goal's constraint."""

    options: Options
    choosing: dict[str, float] | None = None
    held_out: dict[str, float] | None = None
    milliseconds: float | None = None  # the post-processing of an image, on one thread

    def merit(self, figure: str) -> float:
        """The figure on the choosing images, or -1."""
        return self.choosing[figure] if self.choosing else -1


@dataclass(frozen=True)
class Choice:
    trials: list[Trial]  # the default first; last, if it was tried, one with class thresholds
    best: int  # on the choosing images, with one threshold for all classes
    chosen: int
    held_out: dict[str, Estimate]  # the figures of the chosen trial
    gain: Estimate | None  # of the best over the default, in the goal's figure
    clear_gain: bool  # whether the held-out images confirm that gain
    class_gain: Estimate | None  # of a threshold for each class, over one for all
    doubt: str  # why `gain` is not confirmed; empty if it is, or if there is none
    class_doubt: str
    on_all_images: dict[str, float]  # the goal's figure of the default and the chosen trial


def choose(
    settings: Sequence[Options], outcomes: Callable[[int], Outcomes], goal: Goal, halves: Halves
) -> Choice:
    """The best setting on the choosing images, if it also beats the first on the held-out ones.

    A score threshold for each class is then tried, and has to prove itself in the same way.
    """

    def figures(setting: int, options: Options, weights: Weights) -> dict[str, Figures]:
        if goal.figure == "AP":
            return {"AP": outcomes(setting).average_precision(weights)}
        return outcomes(setting).rates(weights, options)

    def trial(setting: int, shared: float | None = None) -> Trial:
        options = best_scores(outcomes(setting), goal, settings[setting], halves.choosing, shared)
        if options is None:
            return Trial(settings[setting])
        both = figures(setting, options, np.vstack([halves.choosing, halves.held_out])).items()
        choosing, held_out = ({name: float(each[part]) for name, each in both} for part in (0, 1))
        return Trial(options, choosing, held_out)

    trials = list(map(trial, range(len(settings))))
    best = int(np.argmax([each.merit(goal.figure) for each in trials]))
    if trials[best].merit(goal.figure) < 0:
        raise OnnxpostError(
            f"no setting reaches {goal.constraint} {goal.required:g} at any score above "
            f"{settings[0].score:g}: ask for less, or use --goal f1"
        )
    if trials[best].merit(goal.figure) == 0:
        raise OnnxpostError(f"no setting finds any labelled object. {CHECK_PREPARATION}")
    drawn = figures(best, trials[best].options, halves.draws)
    chosen, gain, class_gain, doubt, class_doubt = best, None, None, "", ""
    if best and trials[0].choosing:
        default = figures(0, trials[0].options, halves.draws)
        gain, doubt = _gain(drawn, default, goal, halves)
        chosen, drawn = (0, default) if doubt else (best, drawn)
    # Under agnostic NMS, one class's threshold changes what is suppressed in the others.
    free = not (goal.figure == "AP" or settings[0].agnostic or settings[0].class_score)
    setting, several = chosen, len(outcomes(chosen).truth.names) > 1
    if free and several and (by_class := trial(setting, trials[chosen].options.score)).choosing:
        trials.append(by_class)
        own = figures(setting, by_class.options, halves.draws)
        class_gain, class_doubt = _gain(own, drawn, goal, halves)
        chosen, drawn = (chosen, drawn) if class_doubt else (len(trials) - 1, own)
    held_out = {name: Estimate.of(each) for name, each in drawn.items()}
    clear, everything = bool(gain and not doubt), halves.choosing + halves.held_out
    overall = {
        role: float(figures(index, trials[at].options, everything)[goal.figure][0])
        for role, index, at in (("default", 0, 0), ("chosen", setting, chosen))
    }
    return Choice(
        trials, best, chosen, held_out, gain, clear, class_gain, doubt, class_doubt, overall
    )


def _gain(
    new: Mapping[str, Figures], old: Mapping[str, Figures], goal: Goal, halves: Halves
) -> tuple[Estimate, str]:
    """The gain on the held-out images, and any reason to doubt it. Shared draws cancel noise."""
    gain, name = Estimate.of(new[goal.figure] - old[goal.figure], least=-1), goal.constraint
    if gain.low <= 0:
        return gain, "a loss on the held-out images" if gain.high < 0 else "within noise"
    if name and new[name][0] < min(old[name][0], goal.required):
        return gain, f"held-out {name} falls to {new[name][0]:.3f}, below {goal.required:g}"
    if halves.held_out.sum() < FEWEST_TO_JUDGE:
        return gain, f"fewer than {FEWEST_TO_JUDGE} images are held out"
    return gain, ""
