"""Choose the suppression and its thresholds from labelled images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Unpack

import numpy as np

from onnxpost.check.evaluation import search
from onnxpost.check.evaluation.labels import LabelFiles
from onnxpost.check.evaluation.outcomes import Outcomes
from onnxpost.check.evaluation.plots import check_plot, plot_search
from onnxpost.check.evaluation.sweep import Sweep
from onnxpost.check.evaluation.task import FAIR_SCORE, Task
from onnxpost.check.evaluation.truth import Overlaps
from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.model.interface import class_names
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.rewrite.splicing.classes import without_class_options
from onnxpost.rewrite.splicing.recipe import checked_choices
from onnxpost.spec.keywords import OptionKeywords
from onnxpost.spec.names import Names
from onnxpost.spec.options import Options
from onnxpost.spec.schema import given
from onnxpost.utils.files import PathLike, check_destinations
from onnxpost.utils.progress import tracked
from onnxpost.utils.text import some
from onnxpost.workflows.attach import attach
from onnxpost.workflows.evaluate import FAIR_OPTIONS, with_photos_if_needed
from onnxpost.workflows.option_files import write_options
from onnxpost.workflows.prepare import prepare

_SEARCHED = ("nms", "score", "iou", "sigma", "multi_label")
_TIMED_IMAGES, _IMAGES_JOINED = 9, 32
_NO_TILES = (
    "tune runs the detector once for all settings, which --tile does not allow: tune without it, "
    "then add it to the printed line and measure that model with eval"
)


@dataclass(frozen=True)
class Tuning(search.Choice):
    """What `tune` returns: every setting that it tried, and the one that it chose."""

    options: dict[str, Any]  # the keywords with which `attach` builds the chosen model
    goal: search.Goal
    choosing_images: int
    held_out_images: int
    notes: list[str]


def tune(
    model: ModelSource,
    images: PathLike | None = None,
    labels: PathLike | None = None,
    output: PathLike | None = None,
    *,
    split: str | None = None,
    goal: str | None = None,
    precision: float | None = None,
    recall: float | None = None,
    save_options: PathLike | None = None,
    seed: int = 0,
    names: Names | None = None,
    skip_missing: bool = False,
    plot: PathLike | None = None,
    progress: bool = False,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    **options: Unpack[OptionKeywords],
) -> Tuning:
    """Search the kind of NMS, its thresholds and multi-label for a detector.

    Half of the images choose the best setting. It replaces the default only if the other half
    confirms its gain. Arguments that are not listed here are those of `evaluate`.

    Args:
        output: Where to write the chosen model, after verifying it.
        goal: "f1", the default, which also chooses the score thresholds; or "ap", for a benchmark.
        precision: Instead of `goal`: find the best recall at this precision or more.
        recall: Instead of `goal`: find the best precision at this recall or more.
        save_options: Where to write the chosen options, as a file for `attach(options=...)`.
        seed: Decides which images are held out.
        options: Those of `attach`. One that is given is not searched.

    >>> tuning = onnxpost.tune("yolov8n.onnx", "photos", nms="hard")
    >>> model = onnxpost.attach("yolov8n.onnx", **tuning.options)
    """
    aim, fixed = search.Goal.parse(goal, precision, recall), checked_choices(options)
    if seed < 0:
        raise OnnxpostError(f"the seed is {seed} but should be 0 or more")
    typed = Options.parse(plain := without_class_options(fixed))  # a flag's value is still text
    fixed |= {name: getattr(typed, name) for name in plain}
    if typed.tile:
        raise OnnxpostError(_NO_TILES)
    check_plot(plot)
    files = LabelFiles(images, labels, split, skip_missing)
    check_destinations([output, plot, save_options], files_of(model), head, names, files.inputs)
    loaded = load_model(model)
    fair = FAIR_OPTIONS if aim.figure == "AP" else {"score": FAIR_SCORE}  # AP is that of eval
    step = partial(prepare, loaded, fair | fixed, head, outputs, names)
    prepared, photos = with_photos_if_needed(step, files.root)
    recipe = prepared.recipe
    if recipe.options.tile:  # from a head file
        raise OnnxpostError(_NO_TILES)
    task = Task(recipe, class_names(loaded), files, names)
    truth, paths = task.truth, [image.path for image in task.dataset.images]
    draws = search.hold_out(len(paths), truth.images[~truth.crowd], seed)

    settings = search.settings_to_try(recipe.options, fixed, recipe.head.width("classes"))
    sweep, by_default = Sweep(prepared.detector, recipe, settings), []
    overlaps: list[list[Overlaps]] = [[] for _ in settings]
    for image, found in enumerate(sweep(tracked(paths, "Searching", progress))):
        by_default.append(found[0])
        for own, each in zip(overlaps, found, strict=True):
            own.append(truth.overlaps(image, each))
            if (image + 1) % _IMAGES_JOINED == 0:  # small arrays take more memory than their values
                own[-_IMAGES_JOINED:] = [Overlaps.joined(own[-_IMAGES_JOINED:])]
    task.check_classes(by_default)
    outcomes = lru_cache(1)(lambda setting: Outcomes(overlaps[setting], truth))
    choice = search.choose(settings, outcomes, aim, draws)
    timed = paths[:: len(paths) // _TIMED_IMAGES or 1][:_TIMED_IMAGES]
    times = sweep.milliseconds(timed, [trial.options for trial in choice.trials])
    trials = [replace(t, milliseconds=ms) for t, ms in zip(choice.trials, times, strict=True)]

    best, judges = trials[choice.chosen].options, int(draws[0].sum())
    keywords: dict[str, Any] = {"nms": best.nms, **best.thresholds, "multi_label": best.multi_label}
    photos = files.root if recipe.options.int8 else photos  # to calibrate on
    by_class = dict(best.class_score) or None
    keywords |= given({"class_score": by_class, "names": names, "images": photos})
    keywords |= {name: value for name, value in (fair | fixed).items() if name not in _SEARCHED}
    notes = prepared.notes(files.root) + task.notes
    result = Tuning(
        **vars(replace(choice, trials=trials)),
        options=keywords,
        goal=aim,
        choosing_images=len(paths) - judges,
        held_out_images=judges,
        notes=[*notes, *_cautions(task, choice, aim, judges)],
    )
    if output is not None:
        attach(loaded, output, head=head, outputs=outputs, **keywords)
    if save_options is not None:
        saved = keywords | {"head": head, "outputs": outputs, "images": None}
        write_options(save_options, saved, recipe.names or class_names(loaded))
    if plot is not None:
        plot_search(plot, result, aim)
    return result


def _cautions(task: Task, choice: search.Choice, goal: search.Goal, judges: int) -> Iterator[str]:
    model, truth = task.model, task.truth
    is_labelled = np.isin(truth.indices, truth.classes[~truth.crowd])
    if untested := [model.names.get(k, k) for k in model.reported if not is_labelled[k]]:
        yield (
            f"The chosen setting also applies to classes without labelled objects, on which it is "
            f"untested: {some(untested)}. Leave them out with --classes, or give --class-score."
        )
    if judges < search.FEWEST_TO_JUDGE:
        yield f"{judges} held-out images are too few to trust an interval: label more."
    if goal.constraint and (reached := choice.held_out[goal.constraint]).low < goal.required:
        yield (
            f"On new images {goal.constraint} may be as low as {reached.low:.3f}. To be sure of "
            f"{goal.required:g}, require more."
        )
    if goal.figure == "AP":
        score = choice.trials[choice.chosen].options.score
        yield f"The choice keeps score {score:g}, to suit a benchmark. For an app, drop --goal."
