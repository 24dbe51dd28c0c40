"""Proving a chained model, on noise, on planted answers of its networks, and on images."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from onnxpost.images import ImageSource, read_image
from onnxpost.model.probe import Probe, Watcher
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import extract, tensor_names
from onnxpost.options import Options
from onnxpost.recipe import Recipe
from onnxpost.splice.chain.build import Stage
from onnxpost.splice.chain.fit import Parts
from onnxpost.style import PROPOSALS_INPUT
from onnxpost.verification.chain_stages import Judge
from onnxpost.verification.checks import case, settings
from onnxpost.verification.drive import Driver, Run
from onnxpost.verification.replay import Fault
from onnxpost.verification.report import Verification

_MASK_STAGES = (Stage.BOXES, Stage.MASK_FEATURES, Stage.MASK_LOGITS, Stage.MASK_BOXES)
_GIVEN_PROPOSALS = 60
_REGIONS_RERUN = 8


def check_chain(
    backbone: Probe,
    model: onnx.ModelProto,
    recipe: Recipe,
    images: Sequence[ImageSource] = (),
    parts: Parts | None = None,
) -> Verification:
    """`backbone` watches the original's maps. With `parts`, the heads are compared as well."""
    assert recipe.chain is not None
    report, masked = Verification(), recipe.chain.mask_size is not None
    stages = [stage.value for stage in Stage if masked or stage not in _MASK_STAGES]
    maps = [recipe.spliced_name(name) for name in recipe.outputs]
    with case(report, "the model"):
        if missing := {*stages, *maps} - tensor_names(model.graph):
            raise Fault(f"it has no tensor {', '.join(sorted(missing))}")
        driver = Driver(backbone, model, recipe)
        shipped, watcher = Session(model), Watcher(model, [*stages, *maps])

        def check_whole(run: Run) -> Tensors:
            seen = watcher(run.feeds)
            for name, original in driver.renamed(run.tensors).items():
                _check_same(name, seen[name], original)
            if parts:
                _check_heads(parts, seen)
            Judge(recipe, run, seen, report).check(shipped(run.feeds))
            return seen

        noise = [_with_proposals(run, recipe) for run in driver.on_noise()]
        for run in noise:
            seen = check_whole(run)
        planter = _Planter(driver, model, stages, seen)
        for options, overrides in settings(recipe.options):
            for run in noise:
                with case(report, "planted objects"):
                    planter.check(replace(run, feeds=run.feeds | overrides), options, report)
        with case(report, "no proposals"):
            planter.check(noise[-1], recipe.options, report, empty=True)
        before = report.compared
        for index, source in enumerate(images):
            name = str(source) if isinstance(source, str | os.PathLike) else f"image {index}"
            with case(report, name):
                check_whole(_with_proposals(driver.on_image(read_image(source)), recipe))
        report.compared_in_images = report.compared - before
    return report


def _check_heads(parts: Parts, seen: Tensors) -> None:
    """The heads inside the model answer as they do alone."""
    answers = [Stage.LOGITS, Stage.DELTAS][:: 1 if parts.logits_first else -1]
    for head, source, targets in (
        (parts.box_head, Stage.BOX_FEATURES, answers),
        (parts.mask_head, Stage.MASK_FEATURES, [Stage.MASK_LOGITS]),
    ):
        if head:
            rows = np.linspace(0, len(seen[source]) - 1, _REGIONS_RERUN).astype(int)
            for target, alone in zip(targets, head(seen[source][rows]), strict=True):
                _check_same(target, seen[target][rows].ravel(), alone.ravel())


def _check_same(name: str, actual: np.ndarray, original: np.ndarray) -> None:
    share = 1e-2 if original.dtype == np.float16 else 1e-4
    slack = share * float(abs(original[np.isfinite(original)]).max(initial=0))
    if actual.shape != original.shape or not np.allclose(actual, original, 0, slack, True):
        raise Fault(f"{name} differs from the original's; is that the right original?")


def _with_proposals(run: Run, recipe: Recipe) -> Run:
    """For a Fast R-CNN, overlapping proposals of all sizes, with padding between them."""
    assert recipe.chain is not None
    if recipe.chain.deltas:
        return run
    rng, shape = np.random.default_rng(0), (len(run.tensors[recipe.outputs[0]]), _GIVEN_PROPOSALS)
    centres, halves = rng.uniform(0.4, 0.6, (*shape, 2)), rng.uniform(0.02, 0.4, (*shape, 2))
    boxes = np.dstack([centres - halves, centres + halves]) * ((run.frame or run.size)[::-1] * 2)
    boxes[:, 3::7] = 0
    return replace(run, feeds=run.feeds | {PROPOSALS_INPUT: boxes.astype(np.float32)})


class _Planter:
    """Runs the model with its networks cut out. Untrained ones, or any on noise, find nothing."""

    def __init__(
        self, driver: Driver, model: onnx.ModelProto, stages: Sequence[str], like: Tensors
    ) -> None:
        self._driver, self._rng = driver, np.random.default_rng(0)
        answers = [Stage.LOGITS, Stage.DELTAS, Stage.MASK_LOGITS]
        self._like = {stage.value: like[stage] for stage in answers if stage in like}
        maps = driver.renamed(driver.stored(driver.original.samples[0].tensors))
        cuts = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in (maps | self._like).items()
        ]
        computed = [stage for stage in stages if stage not in self._like]
        outputs = [value.name for value in model.graph.output]
        self._session = Session(extract(model, [*outputs, *computed], cuts), threads=1)

    def check(self, run: Run, options: Options, report: Verification, empty: bool = False) -> None:
        """With `empty`, the first image has no proposals."""
        recipe = self._driver.recipe.replace(options=options)
        assert recipe.chain is not None
        maps = {name: self._noise(tensor.shape) for name, tensor in run.tensors.items()}
        for name in recipe.chain.deltas:
            maps[name] *= (
                0.3
                * np.resize(recipe.chain.style.proposals.weights, (1, maps[name].shape[1]))[
                    ..., None, None
                ]
            )
        feeds = dict(run.feeds)
        if empty:
            for name in recipe.chain.objectness:
                maps[name][0] = np.nan
            if PROPOSALS_INPUT in feeds:
                feeds[PROPOSALS_INPUT] = feeds[PROPOSALS_INPUT].copy()
                feeds[PROPOSALS_INPUT][0] = 0
        batch = len(maps[recipe.outputs[0]])
        planted = self._driver.renamed(self._driver.stored(maps)) | self._answers(recipe, batch)
        outputs = self._session(feeds | planted)
        seen = {name: array.astype(np.float32) for name, array in planted.items()} | outputs
        Judge(recipe, replace(run, feeds=feeds), seen, report).check(outputs)

    def _answers(self, recipe: Recipe, batch: int) -> Tensors:
        """Rows enough for any number of regions: a few crowded classes, around the threshold."""
        assert recipe.chain is not None
        style, options, rng = recipe.chain.style, recipe.options, self._rng
        classes, first = recipe.head.width("classes"), int(style.boxes.background == "first")
        rows = batch * (style.proposals.count if recipe.chain.deltas else _GIVEN_PROPOSALS)
        reported = options.classes or range(first, first + classes - 1)
        few = [reported[0], reported[-1], first]
        # Most regions are background, so that the cap does not hide the threshold.
        is_object = rng.random(rows) < 60 * batch / rows
        is_object[:5] = True
        passing = options.score + (1 - options.score) * rng.random(rows) ** 3 * 0.99
        best = np.where(is_object, passing, options.score * rng.uniform(0.5, 1, rows))
        scores = np.full((rows, classes), 1e-12)
        scores[np.arange(rows), rng.choice(few, rows)] += best
        second = (1 - best) * rng.random(rows) * is_object * (rng.random(rows) < 0.3)
        scores[np.arange(rows), rng.choice(few, rows)] += second
        scores[:, 0 if first else -1] += 1 - best - second
        columns = self._like[Stage.DELTAS].shape[1]
        answers = {
            Stage.LOGITS.value: np.log(scores) + self._noise((rows, 1)),
            Stage.DELTAS.value: self._noise((rows, columns))
            * np.resize(style.boxes.weights, columns)
            * 0.1,
        }
        if (masks := self._like.get(Stage.MASK_LOGITS)) is not None:
            shape = (min(batch * options.max_det, rows * classes), *masks.shape[1:])
            answers[Stage.MASK_LOGITS.value] = 3 * self._noise(shape)
        return {name: array.astype(np.float32) for name, array in answers.items()}

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._rng.standard_normal(shape, np.float32)
