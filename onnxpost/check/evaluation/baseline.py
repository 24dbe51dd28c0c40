"""The box AP of a model against that of a baseline, on the same images."""

from dataclasses import dataclass

import numpy as np

from onnxpost.check.evaluation.outcomes import Figures, Outcomes, class_mean
from onnxpost.check.evaluation.search import Estimate, bootstrap
from onnxpost.check.evaluation.task import Task


@dataclass(frozen=True)
class Baseline:
    """The baseline's AP, and the model's minus that, over the classes that the baseline has."""

    AP: float
    difference: Estimate
    classes: dict[str, Estimate]  # the difference in each, the largest either way first

    @classmethod
    def of(cls, model: tuple[Task, Outcomes], baseline: tuple[Task, Outcomes]) -> "Baseline":
        """Both are measured on the same samples of the images, which cancels their shared noise."""
        images = len(model[0].dataset.images)
        draws = bootstrap(np.arange(images), images, np.random.default_rng(0))

        def by_name(task: Task, outcomes: Outcomes) -> dict[str, Figures]:
            return {task.classes.names[i]: ap for i, ap in outcomes.class_precisions(draws).items()}

        new, old = by_name(*model), by_name(*baseline)
        gains = {name: new.get(name, 0) - old[name] for name in old}  # a lost class has AP 0
        ranked = sorted(gains, key=lambda name: -abs(gains[name][0]))
        return cls(
            float(np.mean([each[0] for each in old.values()])),
            Estimate.of(class_mean(np.array([*gains.values()])), least=-1),
            {name: Estimate.of(gains[name], least=-1) for name in ranked},
        )

    def moved(self, most: int = 5) -> list[str]:
        """The classes that moved most, a line each."""
        return [f"{name} {gain:+}" for name, gain in self.classes.items() if gain.value][:most]
