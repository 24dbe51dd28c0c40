"""Precision against recall, and accuracy against latency."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxpost.check.evaluation import require
from onnxpost.check.evaluation.metrics import Metrics
from onnxpost.check.evaluation.search import Choice, Goal
from onnxpost.errors import OnnxpostError
from onnxpost.utils.files import PathLike, replacing

_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_MOST_NAMED_CLASSES = 8
_LONGEST_NAME = 24
_INK = "#14213d"


def check_plot(path: PathLike | None) -> None:
    """Refuse, before any work is done, a plot that could not be drawn."""
    if path is not None and require("matplotlib") and Path(path).suffix.lower() not in _FORMATS:
        raise OnnxpostError(f"cannot tell what kind of picture {path} is: end it in .png or .svg")


def plot_precision_recall(path: PathLike, measured: Mapping[str, Metrics]) -> None:
    """A panel for each of boxes, masks and keypoints, with a line for each class and their mean."""
    figure = _figure(7.5 * len(measured))
    recall = np.linspace(0, 1, 101)
    panels = figure.subplots(1, len(measured), squeeze=False)[0]
    for axes, (kind, metrics) in zip(panels, measured.items(), strict=True):
        commonest = sorted(metrics.classes, key=lambda each: -each.objects)
        for each in commonest[_MOST_NAMED_CLASSES:]:
            axes.plot(recall, each.precision_curve, color="0.88", linewidth=0.6)
        for each in commonest[:_MOST_NAMED_CLASSES]:
            name = "".join(filter(str.isprintable, each.name[:_LONGEST_NAME]))
            label = f"{each.AP50:.3f}  {name}".replace("$", r"\$")  # which would start a formula
            axes.plot(recall, each.precision_curve, linewidth=1.2, label=label)
        if len(commonest) > 1:
            mean = np.mean([each.precision_curve for each in commonest], 0)
            label = f"{metrics.AP50:.3f}  mean of {len(commonest)}"
            axes.plot(recall, mean, color=_INK, linewidth=2.5, label=label)
        overlap = "OKS" if kind == "keypoints" else "IoU"
        axes.set(title=f"{kind.capitalize()} at {overlap} 0.5", xlim=(0, 1), ylim=(0, 1.02))
        axes.set(xlabel="Recall", ylabel="Precision")
        axes.legend(title="AP50", loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    _save(figure, path)


def plot_search(path: PathLike, choice: Choice, goal: Goal) -> None:
    """Each setting's held-out figure against its latency."""
    figure = _figure(8)
    axes = figure.subplots()
    points = {
        trial.options: (trial.milliseconds, trial.held_out[goal.figure])
        for trial in choice.trials
        if trial.held_out
    }
    for colour, kind in enumerate(dict.fromkeys(options.nms for options in points)):
        for multi_label, fill in ((False, "none"), (True, "full")):
            own = [p for o, p in points.items() if (o.nms, o.multi_label) == (kind, multi_label)]
            if own:
                label = f"{kind}, {'multi-label' if multi_label else 'best-class'}"
                axes.plot(*np.array(own).T, "o", color=f"C{colour}", fillstyle=fill, label=label)
    ring = {"color": _INK, "markersize": 13, "fillstyle": "none"}
    if default := points.get(choice.trials[0].options):
        axes.plot(*default, "s", label="default", **ring)
    axes.plot(*points[choice.trials[choice.chosen].options], "D", label="chosen", **ring)
    if gain := choice.gain:
        margins = [[gain.value - gain.low], [gain.high - gain.value]]
        best = points[choice.trials[choice.best].options]
        axes.errorbar(*best, margins, color=_INK, capsize=4, label="best, with 95% of its gain")
    axes.set(xlabel="Post-processing, ms an image", ylabel=f"{goal.figure} on held-out images")
    axes.set(title=f"Searching for {goal}", xlim=(0, None))
    figure.legend(loc="outside right upper", fontsize="small", labelspacing=1)
    _save(figure, path)


def _figure(width: float) -> Any:
    """Without pyplot, which would open a window and keep the figure alive."""
    return require("matplotlib.figure").Figure((width, 4.5), layout="constrained")


def _save(figure: Any, path: PathLike) -> None:
    with replacing(path) as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # one for each letter that the font lacks
        figure.savefig(stream, format=Path(path).suffix[1:], dpi=110)
