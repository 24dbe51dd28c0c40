"""Synthetic outputs for a chained model's networks, which find nothing in noise."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxpost.check.verification.compare.stages import StageComparison
from onnxpost.check.verification.driver import GIVEN_PROPOSALS, Driver, Run
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import part_after
from onnxpost.reference.arrays import Array
from onnxpost.reference.suppression.candidates import thresholds
from onnxpost.rewrite.two_stage.build import Stage
from onnxpost.spec.options import Options
from onnxpost.spec.style import PROPOSALS_INPUT

# In an image. The other regions are background, so that the cap does not hide the threshold.
_OBJECTS = 60


class SyntheticNetworks:
    """Runs a model with its networks cut out. `like` has the stages of a real run."""

    def __init__(self, driver: Driver, stages: Sequence[str], like: Tensors) -> None:
        assert driver.recipe.chain is not None
        self._driver, self._chain = driver, driver.recipe.chain
        self._rng = np.random.default_rng(0)
        answers = [Stage.LOGITS, Stage.DELTAS, Stage.MASK_LOGITS]
        self._like = {stage.value: like[stage] for stage in answers if stage in like}
        maps = driver.renamed(driver.stored(driver.original.samples[0].tensors))
        cuts = {name: array.dtype for name, array in (maps | self._like).items()}
        computed = [stage for stage in stages if stage not in self._like]
        self._session = Session(part_after(driver.model, cuts, computed), threads=1)

    def check(self, run: Run, options: Options, empty: bool = False) -> None:
        """With `empty`, the first image has no proposals."""
        driver, chain, feeds = self._driver, self._chain, dict(run.feeds)
        maps = {name: self._noise(*tensor.shape) for name, tensor in run.tensors.items()}
        for name in chain.deltas:
            maps[name] *= 0.3 * np.resize(chain.style.proposals.weights, (len(maps[name][0]), 1, 1))
        if empty and chain.objectness:
            for name in chain.objectness:
                maps[name][0] = np.nan
        elif empty:
            feeds[PROPOSALS_INPUT] = feeds[PROPOSALS_INPUT].copy()
            feeds[PROPOSALS_INPUT][0] = 0
        answers = self._answers(options, len(maps[chain.features[0]]))
        synthetic = driver.renamed(driver.stored(maps)) | answers
        outputs = self._session(feeds | synthetic)
        seen = {name: array.astype(np.float32) for name, array in synthetic.items()} | outputs
        recipe = driver.recipe.replace(options=options)
        StageComparison(recipe, replace(run, feeds=feeds), seen, driver.report).check(outputs)

    def _answers(self, options: Options, batch: int) -> Tensors:
        """With rows enough for any number of regions and detections."""
        style = self._chain.style
        regions = style.proposals.count if self._chain.deltas else GIVEN_PROPOSALS
        scores = self._scores(options, batch * regions, _OBJECTS / regions)
        weights = np.resize(style.boxes.weights, self._like[Stage.DELTAS].shape[1])
        answers = {
            Stage.LOGITS: np.log(scores) + self._noise(len(scores), 1),
            Stage.DELTAS: self._noise(len(scores), len(weights)) * weights * 0.1,
        }
        if (masks := self._like.get(Stage.MASK_LOGITS)) is not None:
            passing = scores > thresholds(options, np.arange(scores.shape[1])) / 2
            most = min(batch * options.max_det, int(passing.sum()))
            answers[Stage.MASK_LOGITS] = 3 * self._noise(most, *masks.shape[1:])
        return {stage.value: np.asarray(array, np.float32) for stage, array in answers.items()}

    def _scores(self, options: Options, rows: int, share_of_objects: float) -> Array:
        """[rows, K]: a few crowded classes, second labels, and many scores near the threshold."""
        rng, classes = self._rng, self._like[Stage.LOGITS].shape[1]
        foreground = self._chain.style.boxes.foreground(classes)
        reported = options.classes or foreground
        few = [reported[0], reported[-1], foreground[0], *dict(options.class_score)]
        labels = rng.choice(few, (2, rows))
        threshold = thresholds(options, labels[0])
        is_object = (rng.random(rows) < share_of_objects) | (np.arange(rows) < 5)
        passing = threshold + (1 - threshold) * rng.random(rows) ** 3 * 0.99
        best = np.where(is_object, passing, threshold * rng.uniform(0.5, 1, rows))
        second = (1 - best) * rng.random(rows) * is_object * (rng.random(rows) < 0.3)
        scores = np.full((rows, classes), 1e-12)
        for share, own in zip((best, second), labels, strict=True):
            scores[np.arange(rows), own] += share
        background = -1 if 0 in foreground else 0
        scores[:, background] += 1 - best - second
        return scores

    def _noise(self, *shape: int) -> Array:
        return self._rng.standard_normal(shape, np.float32)
