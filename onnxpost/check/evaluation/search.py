"""The settings that `tune` tries, and choosing among them on some images, for others to judge."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpost.check.evaluation.outcomes import Outcomes, Weights, rates
from onnxpost.check.evaluation.task import CHECK_PREPARATION
from onnxpost.check.evaluation.truth import Figures, Indices
from onnxpost.errors import OnnxpostError
from onnxpost.spec.nms_kinds import NMS_KINDS
from onnxpost.spec.options import Options

_DRAWS = 200
_STANDARD_ERRORS = 1.96  # either way, for 95%
# Resampling fewer images than this understates the noise.
FEWEST_TO_JUDGE = 10
_SCORE_STEPS = 1000
_FEWEST_FOR_CLASS_SCORE = 30  # objects of a class, in the images that choose
_PENALTIES = np.linspace(0.01, 0.99, 99)[:, None]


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


def hold_out(images: int, with_objects: Indices, seed: int) -> Weights:
    """The `bootstrap` of a random half of the images, and of those that have objects."""
    rng, labelled = np.random.default_rng(seed), np.isin(np.arange(images), with_objects)
    if labelled.sum() < 2:
        raise OnnxpostError(
            "only one image has objects, and one part of the images has to choose while another "
            "judges: label more"
        )
    order = rng.permutation(images)
    return bootstrap(order[np.argsort(~labelled[order], kind="stable")][1::2], images, rng)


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

    figure: str  # AP, F1, precision or recall
    constraint: str | None = None  # one of the last two
    required: float = 0.0

    def __str__(self) -> str:
        limit = f" at {self.constraint} {self.required:g} or more" if self.constraint else ""
        return f"the best {self.figure}{limit}"

    @classmethod
    def parse(cls, goal: str | None, precision: float | None, recall: float | None) -> "Goal":
        if sum(each is not None for each in (goal, precision, recall)) > 1:
            raise OnnxpostError("give only one of --goal, --precision and --recall")
        limits = ("recall", "precision", precision), ("precision", "recall", recall)
        for figure, name, required in limits:
            if required is not None:
                if not 0 < required <= 1:
                    raise OnnxpostError(f"{name} is {required:g} but should be a fraction, as 0.9")
                return cls(figure, name, required)
        if (figure := ("f1" if goal is None else goal).upper()) not in ("AP", "F1"):
            raise OnnxpostError(f"there is no goal {goal!r}: use f1 or ap, --precision or --recall")
        return cls(figure)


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
    settings: Sequence[Options], outcomes: Callable[[int], Outcomes], goal: Goal, draws: Weights
) -> Choice:
    """The best setting on the choosing images, if it also beats the first on the held-out ones.

    `draws` are of the held-out images. A score threshold for each class is then tried, and has to
    prove itself in the same way.
    """
    halves, judges = np.array([1 - draws[0], draws[0]]), int(draws[0].sum())

    def figures(setting: int, options: Options, weights: Weights) -> dict[str, Figures]:
        if goal.figure == "AP":
            return {"AP": outcomes(setting).average_precision(weights)}
        return outcomes(setting).rates(weights, options)

    def trial(setting: int, shared: float | None = None) -> Trial:
        options = best_scores(outcomes(setting), goal, settings[setting], halves[0], shared)
        if options is None:
            return Trial(settings[setting])
        both = figures(setting, options, halves).items()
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
    drawn = figures(best, trials[best].options, draws)
    chosen, gain, class_gain, doubt, class_doubt = best, None, None, "", ""
    if best and trials[0].choosing:
        default = figures(0, trials[0].options, draws)
        gain, doubt = _gain(drawn, default, goal, judges)
        chosen, drawn = (0, default) if doubt else (best, drawn)
    # Under agnostic NMS, one class's threshold changes what is suppressed in the others.
    free = not (goal.figure == "AP" or settings[0].agnostic or settings[0].class_score)
    setting, several = chosen, len(outcomes(chosen).truth.names) > 1
    if free and several and (by_class := trial(setting, trials[chosen].options.score)).choosing:
        trials.append(by_class)
        own = figures(setting, by_class.options, draws)
        class_gain, class_doubt = _gain(own, drawn, goal, judges)
        chosen, drawn = (chosen, drawn) if class_doubt else (len(trials) - 1, own)
    held_out = {name: Estimate.of(each) for name, each in drawn.items()}
    clear, everything = bool(gain and not doubt), np.ones_like(draws[:1])
    before = figures(0, trials[0].options, everything)[goal.figure]
    after = figures(setting, trials[chosen].options, everything)[goal.figure]
    overall = {"default": float(before[0]), "chosen": float(after[0])}
    return Choice(
        trials, best, chosen, held_out, gain, clear, class_gain, doubt, class_doubt, overall
    )


def best_scores(
    outcomes: Outcomes, goal: Goal, options: Options, weights: Figures, shared: float | None = None
) -> Options | None:
    """`options` with the score threshold, theirs or higher, that serves `goal` best, if any can.

    Given a `shared` threshold, each class with enough objects gets its own, and the rest keep that.
    """
    if goal.figure == "AP":
        return options
    steps = np.arange(_SCORE_STEPS) / _SCORE_STEPS
    thresholds = np.array([options.score, *steps[steps > options.score]])
    counts = outcomes.counts(weights, thresholds, options)
    wanted = outcomes.objects(weights)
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


def _middle(mask: np.ndarray) -> int:
    return int(np.flatnonzero(mask)[mask.sum() // 2])


def _gain(
    new: Mapping[str, Figures], old: Mapping[str, Figures], goal: Goal, judges: int
) -> tuple[Estimate, str]:
    """The gain on the held-out images, and any reason to doubt it. Shared draws cancel noise."""
    gain, name = Estimate.of(new[goal.figure] - old[goal.figure], least=-1), goal.constraint
    if gain.low <= 0:
        return gain, "a loss on the held-out images" if gain.high < 0 else "within noise"
    if name and new[name][0] < min(old[name][0], goal.required):
        return gain, f"held-out {name} falls to {new[name][0]:.3f}, below {goal.required:g}"
    if judges < FEWEST_TO_JUDGE:
        return gain, f"fewer than {FEWEST_TO_JUDGE} images are held out"
    return gain, ""
