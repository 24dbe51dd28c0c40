"""COCO's AP and AR, and how they compare with those of a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxpost.check.evaluation.outcomes import Outcomes, class_mean, rates
from onnxpost.check.evaluation.search import Estimate, bootstrap
from onnxpost.check.evaluation.truth import Figures, Truth
from onnxpost.inference.result import Result
from onnxpost.spec.options import Options

_IOU_OF = {"AP": slice(10), "AP50": slice(0, 1), "AP75": slice(5, 6)}  # among the ten thresholds


@dataclass(frozen=True)
class ClassMetrics:
    """The figures of one class that has labelled objects, from 0 to 1."""

    name: str
    objects: int
    AP: float
    AP50: float
    AP75: float
    AR: float
    precision_curve: list[float] = field(repr=False)  # at IoU 0.5, for recall 0, 0.01, ... 1
    # Of boxes only, at IoU 0.5 and the model's own score threshold.
    precision: float | None = None
    recall: float | None = None
    F1: float | None = None


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """From 0 to 1. None where no object counts, such as AP_small without small objects.

    ARn allows n detections of each class in an image. COCO has only AR20 for keypoints.
    """

    AP: float | None
    AP50: float | None
    AP75: float | None
    AP_small: float | None = None
    AP_medium: float | None
    AP_large: float | None
    AR1: float | None = None
    AR10: float | None = None
    AR20: float | None = None
    AR100: float | None = None
    AR_small: float | None = None
    AR_medium: float | None
    AR_large: float | None
    classes: list[ClassMetrics] = field(repr=False)


def measure(truth: Truth, found: Sequence[Result], app: Options | None = None) -> dict[str, Any]:
    """The fields of `Metrics`, from the detections in each image.

    With the options of an `app`, also precision, recall and F1 at its score thresholds.
    """
    overlaps, once = [truth.overlaps(*each) for each in enumerate(found)], np.ones((1, len(found)))
    outcomes, most = Outcomes(overlaps, truth), truth.limits[-1]
    curves = {index: draws[0] for index, draws in outcomes.curves(once)}
    figures = {name: _mean([each[at] for each in curves.values()]) for name, at in _IOU_OF.items()}
    figures |= {f"AR{limit}": _mean(outcomes.recalls(limit)) for limit in truth.limits}
    for size in truth.sizes:
        of_size = Outcomes(overlaps, truth, size)
        figures[f"AP_{size}"] = _mean([each for _, each in of_size.curves(once)])
        figures[f"AR_{size}"] = _mean(of_size.recalls(most))

    wanted, by_class = outcomes.objects(once[0]), {}
    if app:
        right, given = outcomes.counts(once[0], np.array([app.score]), app)[..., 0]
        overall = rates(right.sum(), given.sum(), wanted.sum())
        figures |= {name: float(value) for name, value in overall.items()}
        by_class = rates(right, given, wanted)
    classes = []
    for (index, curve), recall in zip(curves.items(), outcomes.recalls(most), strict=True):
        own = {name: float(curve[at].mean()) for name, at in _IOU_OF.items()}
        own |= {name: float(values[index]) for name, values in by_class.items()}
        name, objects, points = truth.names[index], int(wanted[index]), curve[0].tolist()
        classes.append(ClassMetrics(name, objects, AR=float(recall), precision_curve=points, **own))
    return {**figures, "classes": classes}


def _mean(values: Sequence[Figures] | Figures) -> float | None:
    return float(np.mean(values)) if len(values) else None


@dataclass(frozen=True)
class Baseline:
    """The baseline's AP, and the model's minus that, over the classes that the baseline has."""

    AP: float
    difference: Estimate
    classes: dict[str, Estimate]  # the difference in each, the largest either way first

    @classmethod
    def of(cls, *model_and_baseline: tuple[Truth, Sequence[Result]]) -> "Baseline":
        """Both are measured on the same samples of the images, which cancels their shared noise."""
        images = len(model_and_baseline[0][1])
        draws = bootstrap(np.arange(images), images, np.random.default_rng(0))

        def by_name(truth: Truth, found: Sequence[Result]) -> dict[str, Figures]:
            outcomes = Outcomes([truth.overlaps(*each) for each in enumerate(found)], truth)
            return {truth.names[i]: each.mean((1, 2)) for i, each in outcomes.curves(draws)}

        new, old = (by_name(*each) for each in model_and_baseline)
        gains = {name: new.get(name, 0) - old[name] for name in old}  # a lost class has AP 0
        ranked = sorted(gains, key=lambda name: -abs(gains[name][0]))
        classes = {name: Estimate.of(gains[name], least=-1) for name in ranked}
        difference = Estimate.of(class_mean([*gains.values()]), least=-1)
        return cls(float(np.mean([each[0] for each in old.values()])), difference, classes)

    def moved(self, most: int = 5) -> list[str]:
        """The classes that moved most, a line each."""
        return [f"{name} {gain:+}" for name, gain in self.classes.items() if gain.value][:most]
