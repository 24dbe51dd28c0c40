"""Choose the suppression and its thresholds from labelled images."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from onnxpost.errors import OnnxpostError
from onnxpost.evaluation.classes import Names
from onnxpost.evaluation.matching import Truth
from onnxpost.evaluation.outcomes import Objects, Outcomes, judge
from onnxpost.evaluation.plots import check_plot, plot_search
from onnxpost.evaluation.postprocessors import PostProcessors
from onnxpost.evaluation.search import FEWEST_TO_JUDGE, Choice, Goal, Split, choose, settings_to_try
from onnxpost.evaluation.task import COCO_DETECTIONS, FAIR_SCORE, Task
from onnxpost.heads import HeadSource
from onnxpost.inference.detector import Preparer
from onnxpost.model.interface import class_names
from onnxpost.model.load import ModelSource, files_of, load_model
from onnxpost.model.runtime import Tensors
from onnxpost.spec.keywords import OptionKeywords
from onnxpost.spec.options import Options
from onnxpost.spec.recipe import find_recipe
from onnxpost.spec.schema import given
from onnxpost.splicing.bare_detector import examine
from onnxpost.splicing.recipe import write_recipe
from onnxpost.utils.files import PathLike, check_destinations, files_among
from onnxpost.utils.progress import tracked
from onnxpost.workflows.attach import attach

_SEARCHED = ("nms", "score", "iou", "sigma", "multi_label")
# These shape the written model, and change no detection.
_PACKAGING = ("layout", "tunable", "standalone", "fuse", "preprocess", "pixels")
_TIMED_IMAGES = 9


@dataclass(frozen=True)
class Tuning(Choice):
    options: dict[str, Any]  # the keywords with which `attach` builds the chosen model
    clear_gain: bool  # whether the held-out images show that it beats the default
    goal: Goal
    choosing_images: int
    held_out_images: int
    notes: list[str]


def tune(
    model: ModelSource,
    images: PathLike,
    labels: PathLike,
    output: PathLike | None = None,
    *,
    goal: str | None = None,
    precision: float | None = None,
    recall: float | None = None,
    seed: int = 0,
    names: Names | None = None,
    skip_missing: bool = False,
    plot: PathLike | None = None,
    progress: bool = False,
    head: HeadSource = "auto",
    outputs: Sequence[str] | None = None,
    **options: Unpack[OptionKeywords],
) -> Tuning:
    """Search the kind of NMS, IoU, sigma and multi-label for a bare detector.

    `goal` is "ap", the default, or "f1". That, a required `precision` and a required `recall` also
    choose the score threshold. Half of the images, drawn by `seed`, choose, and the other half
    judge the choice. `options` are those of `attach`: one that is given is not searched. The
    chosen model is verified and written to `output`.
    """
    aim = Goal.parse(goal, precision, recall)
    if seed < 0:
        raise OnnxpostError(f"the seed is {seed} but should be 0 or more")
    if plot is not None:
        check_plot(plot)
    fixed = given(options)
    Options.parse(fixed)
    loaded = load_model(model)
    if find_recipe(loaded) is not None:
        raise OnnxpostError(
            "this model is spliced already, so its suppression is settled: tune the bare detector, "
            "or measure this one with `onnxpost eval`"
        )
    bare = examine(loaded, head, outputs)
    fair = {"score": FAIR_SCORE} | ({"max_det": COCO_DETECTIONS} if aim.figure == "AP" else {})
    write_recipe(bare, fair | fixed)  # a choice that cannot be built should not wait for the search
    unpackaged = {name: Options.model_fields[name].default for name in _PACKAGING}
    recipe = write_recipe(bare, fair | fixed | unpackaged)
    prepare = Preparer(loaded, recipe.options)
    task = Task(recipe, class_names(loaded), images, labels, names, skip_missing)
    check_destinations([output, plot], files_of(model) + files_among(head, names) + task.files)
    truths = [Truth.of(image, task.classes) for image in task.dataset.images]
    objects = Objects.of(truths)
    split = Split.of(len(truths), objects, seed)

    settings = settings_to_try(recipe.options, fixed, recipe.head.width("classes"))
    postprocessors = PostProcessors(bare, recipe, settings)
    records, samples = _sweep(task, truths, prepare, postprocessors, settings, progress)
    notes = task.notes()
    choice = choose(settings, lambda index: Outcomes(records[index], objects), aim, split)
    times = postprocessors.milliseconds(samples, [trial.options for trial in choice.trials])
    trials = [replace(t, milliseconds=ms) for t, ms in zip(choice.trials, times, strict=True)]

    best, judges = trials[choice.chosen].options, int(split.held_out.sum())
    keywords: dict[str, Any] = {"nms": best.nms, **best.thresholds, "multi_label": best.multi_label}
    keywords |= {name: value for name, value in (fair | fixed).items() if name not in _SEARCHED}
    result = Tuning(
        **vars(replace(choice, trials=trials)),
        options=keywords,
        clear_gain=judges >= FEWEST_TO_JUDGE and choice.gain is not None and choice.gain.low > 0,
        goal=aim,
        choosing_images=len(truths) - judges,
        held_out_images=judges,
        notes=notes + _cautions(choice, aim, judges),
    )
    if output is not None:
        attach(loaded, output, head=head, outputs=outputs, **keywords)
    if plot is not None:
        plot_search(plot, result, aim)
    return result


def _sweep(
    task: Task,
    truths: Sequence[Truth],
    prepare: Preparer,
    postprocessors: PostProcessors,
    settings: Sequence[Options],
    progress: bool,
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
            feeds, framing = prepare(image.path)
            inputs = postprocessors.inputs(feeds)
            found = [
                framing.result(each) for each in pool.map(partial(postprocessors, inputs), settings)
            ]
            task.witness(image, found[0])
            judged = judge(truths[index], found, task.classes.indices)
            for own, each in zip(records, judged, strict=True):
                own.append(each)
            if index in timed:
                samples.append(inputs)
    return records, samples


def _cautions(choice: Choice, goal: Goal, judges: int) -> list[str]:
    notes = []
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
