"""Choose the suppression and its thresholds from labelled images."""

import os
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from onnxpost.check.evaluation.labels import LabelFiles
from onnxpost.check.evaluation.outcomes import Outcomes
from onnxpost.check.evaluation.plots import check_plot, plot_search
from onnxpost.check.evaluation.postprocessors import PostProcessors
from onnxpost.check.evaluation.search import FEWEST_TO_JUDGE, Choice, Halves, choose
from onnxpost.check.evaluation.settings import Goal, settings_to_try
from onnxpost.check.evaluation.task import FAIR_SCORE, Task
from onnxpost.errors import OnnxpostError
from onnxpost.heads import HeadSource
from onnxpost.model.interface import class_names
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.model.runtime import Tensors
from onnxpost.rewrite.splicing.recipe import checked_choices
from onnxpost.spec.keywords import OptionKeywords
from onnxpost.spec.names import Names
from onnxpost.spec.options import Options
from onnxpost.spec.schema import given
from onnxpost.utils.files import PathLike, check_destinations, files_among
from onnxpost.utils.progress import tracked
from onnxpost.utils.text import some
from onnxpost.workflows.attach import attach
from onnxpost.workflows.evaluate import FAIR_OPTIONS, with_photos_if_needed
from onnxpost.workflows.option_files import write_options
from onnxpost.workflows.prepare import prepare

_SEARCHED = ("nms", "score", "iou", "sigma", "multi_label")
_TIMED_IMAGES = 9
_NO_TILES = (
    "tune runs the detector once for all settings, which --tile does not allow: tune without it, "
    "then add it to the printed line and measure that model with eval"
)


@dataclass(frozen=True)
class Tuning(Choice):
    """What `tune` returns: every setting that it tried, and the one that it chose."""

    options: dict[str, Any]  # the keywords with which `attach` builds the chosen model
    goal: Goal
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
        goal: "ap", the default, or "f1", which also chooses the score thresholds.
        precision: Instead of `goal`: find the best recall at this precision or more.
        recall: Instead of `goal`: find the best precision at this recall or more.
        save_options: Where to write the chosen options, as a file for `attach(options=...)`.
        seed: Decides which images are held out.
        options: Those of `attach`. One that is given is not searched.

    >>> tuning = onnxpost.tune("yolov8n.onnx", "photos", goal="f1", nms="hard")
    >>> model = onnxpost.attach("yolov8n.onnx", **tuning.options)
    """
    aim = Goal.parse(goal, precision, recall)
    if seed < 0:
        raise OnnxpostError(f"the seed is {seed} but should be 0 or more")
    if plot is not None:
        check_plot(plot)
    fixed = checked_choices(options)
    if fixed.get("tile"):
        raise OnnxpostError(_NO_TILES)
    files = LabelFiles(images, labels, split, skip_missing)
    inputs = files_of(model) + files_among(head, names) + files.inputs()
    check_destinations([output, plot, save_options], inputs)
    loaded = load_model(model)
    fair = FAIR_OPTIONS if aim.figure == "AP" else {"score": FAIR_SCORE}  # AP is that of eval
    prepared, photos = with_photos_if_needed(
        partial(prepare, loaded, fair | fixed, head, outputs, names), files.folder.root
    )
    recipe = prepared.recipe
    if recipe.options.tile:  # from a head file
        raise OnnxpostError(_NO_TILES)
    task = Task(recipe, class_names(loaded), files, names)
    halves = Halves.of(len(task.dataset.images), task.objects, seed)

    settings = settings_to_try(recipe.options, fixed, recipe.head.width("classes"))
    postprocessors = PostProcessors(prepared.detector, recipe, settings)
    records, samples = _sweep(task, postprocessors, settings, progress)
    notes = [*prepared.notes(shlex.quote(str(files.folder.root))), *task.notes()]
    choice = choose(
        settings, lru_cache(1)(lambda i: Outcomes(records[i], task.objects)), aim, halves
    )
    times = postprocessors.milliseconds(samples, [trial.options for trial in choice.trials])
    trials = [replace(t, milliseconds=ms) for t, ms in zip(choice.trials, times, strict=True)]

    best, judges = trials[choice.chosen].options, int(halves.held_out.sum())
    keywords: dict[str, Any] = {"nms": best.nms, **best.thresholds, "multi_label": best.multi_label}
    photos = files.folder.root if recipe.options.int8 else photos  # to calibrate on
    keywords |= given(
        {"class_score": dict(best.class_score) or None, "names": names, "images": photos}
    )
    keywords |= {name: value for name, value in (fair | fixed).items() if name not in _SEARCHED}
    result = Tuning(
        **vars(replace(choice, trials=trials)),
        options=keywords,
        goal=aim,
        choosing_images=len(task.dataset.images) - judges,
        held_out_images=judges,
        notes=notes + _cautions(choice, aim, judges, task.unlabelled_classes()),
    )
    if output is not None:
        attach(loaded, output, head=head, outputs=outputs, **keywords)
    if save_options is not None:
        known = recipe.names or class_names(loaded)
        write_options(save_options, keywords | {"head": head, "outputs": outputs}, known)
    if plot is not None:
        plot_search(plot, result, aim)
    return result


def _sweep(
    task: Task, postprocessors: PostProcessors, settings: Sequence[Options], progress: bool
) -> tuple[list[list[NDArray[np.void]]], list[Tensors]]:
    """Each setting's records of each image, and the detector's outputs for a few images.

    An image's candidates are kept until every setting has seen them; only the records stay.
    """
    images = task.dataset.images
    timed = np.linspace(0, len(images) - 1, _TIMED_IMAGES).astype(int)
    records: list[list[NDArray[np.void]]] = [[] for _ in settings]
    samples = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for index, image in enumerate(tracked(images, "Searching", progress)):
            feeds, framing = postprocessors.prepare(image.path)
            inputs = postprocessors.inputs(feeds)
            found = list(map(framing.result, pool.map(partial(postprocessors, inputs), settings)))
            for own, each in zip(records, task.judge(index, found), strict=True):
                own.append(each)
            if index in timed:
                samples.append(inputs)
    return records, samples


def _cautions(choice: Choice, goal: Goal, judges: int, unlabelled: list[str]) -> list[str]:
    notes = []
    if unlabelled:
        notes.append(
            f"The chosen setting also applies to classes without labelled objects, on which it is "
            f"untested: {some(unlabelled)}. Leave them out with --classes, or give --class-score."
        )
    if judges < FEWEST_TO_JUDGE:
        notes.append(f"{judges} held-out images are too few to trust an interval: label more.")
    if goal.constraint and (reached := choice.held_out[goal.constraint]).low < goal.required:
        notes.append(
            f"On new images {goal.constraint} may be as low as {reached.low:.3f}. To be sure of "
            f"{goal.required:g}, require more."
        )
    if goal.figure == "AP":
        score = choice.trials[choice.chosen].options.score
        notes.append(
            f"AP counts every box above score {score:g}. --goal f1 chooses one for an app."
        )
    return notes
