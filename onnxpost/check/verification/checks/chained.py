"""The checks of a two-stage model that `chain` built."""

from dataclasses import replace

import numpy as np

from onnxpost.check.verification.compare.outputs import padded
from onnxpost.check.verification.compare.stages import compare_stages
from onnxpost.check.verification.driver import GIVEN_PROPOSALS, Driver, Run
from onnxpost.check.verification.report import Fault
from onnxpost.check.verification.synthetic.post_processor import PostProcessor
from onnxpost.check.verification.tolerances import network_slack
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.tensors import Watcher
from onnxpost.reference.arrays import Array
from onnxpost.reference.suppression import thresholds
from onnxpost.rewrite.two_stage.build import Stage
from onnxpost.rewrite.two_stage.fit import Parts
from onnxpost.spec.options import Options
from onnxpost.spec.style import PROPOSALS_INPUT, Chain

_SCORE_DRIFT = 0.01
_MASK_STAGES = (Stage.BOXES, Stage.MASK_FEATURES, Stage.MASK_LOGITS, Stage.MASK_BOXES)
_ANSWERS = (Stage.LOGITS, Stage.DELTAS, Stage.MASK_LOGITS)  # of the heads
# In an image. The other regions are background, so that the cap does not hide the threshold.
_OBJECTS = 60


def check(driver: Driver, parts: Parts | None) -> None:
    """Every stage agrees with the reference: with the real networks, then with synthetic ones."""
    recipe = driver.recipe
    assert recipe.chain is not None
    stages = [each.value for each in Stage if recipe.chain.mask_size or each not in _MASK_STAGES]
    driver.require_tensors(watched := [*stages, *map(recipe.spliced_name, recipe.outputs)])
    outputs = [value.name for value in driver.model.graph.output]
    shipped, watcher = Session(driver.model), Watcher(driver.model, watched, outputs)
    seen: Tensors = {}

    def check_run(run: Run) -> None:
        seen.update(watcher(run.feeds))
        for name in recipe.outputs:
            _check_same(name, seen[recipe.spliced_name(name)], run.tensors[name])
        if parts:
            _check_heads(parts, seen)
        compare_stages(seen, run, recipe, driver.report)
        # onnxruntime optimises the networks otherwise if no stage is watched. Their rounding can
        # then tip a proposal and some detections with it, but hardly moves the scores of each rank.
        batch = len(seen[Stage.PROPOSALS])
        a, b = (padded(each, recipe, batch)["scores"] for each in (shipped(run.feeds), seen))
        if (real := (a > 0) | (b > 0)).any() and np.median(abs(a - b)[real]) > _SCORE_DRIFT:
            raise Fault("onnxruntime gives other scores once it may optimise the whole model")

    driver.for_each_input(check_run)
    if not driver.report.faults:
        _check_synthetic(driver, recipe.chain, {stage: seen[stage] for stage in stages})


def _check_heads(parts: Parts, seen: Tensors) -> None:
    """The heads answer as they do alone, on all regions: a quantiser's scale may span them."""
    answers = [Stage.LOGITS, Stage.DELTAS] if parts.logits_first else [Stage.DELTAS, Stage.LOGITS]
    for head, source, targets in (
        (parts.box_head, Stage.BOX_FEATURES, answers),
        (parts.mask_head, Stage.MASK_FEATURES, [Stage.MASK_LOGITS]),
    ):
        if head:
            for target, alone in zip(targets, head(seen[source]), strict=True):
                _check_same(target, seen[target].ravel(), alone.ravel())


def _check_same(name: str, actual: Array, original: Array) -> None:
    slack = network_slack(original)
    if actual.shape != original.shape or not np.allclose(actual, original, 0, slack, True):
        raise Fault(f"{name} differs from the original's; is that the right original?")


def _check_synthetic(driver: Driver, chain: Chain, like: Tensors) -> None:
    """The networks find nothing in noise, so they are cut out. `like` has a real run's stages."""
    maps, rng = driver.renamed(driver.stored(driver.noise[0].tensors)), np.random.default_rng(0)
    cuts = maps | {stage: array for stage, array in like.items() if stage in _ANSWERS}
    outputs = [*(value.name for value in driver.model.graph.output), *sorted(like.keys() - cuts)]
    session = PostProcessor(driver.model, {name: x.dtype for name, x in cuts.items()}, outputs)
    settings = driver.settings()
    trials = [("synthetic objects", run, *each) for each in settings for run in driver.noise]
    for title, run, recipe, fed in [*trials, ("no proposals", driver.noise[-1], driver.recipe, {})]:
        maps = {name: rng.standard_normal(x.shape, np.float32) for name, x in run.tensors.items()}
        for name in chain.deltas:
            maps[name] *= 0.3 * np.resize(chain.style.proposals.weights, (len(maps[name][0]), 1, 1))
        feeds = run.feeds | fed | driver.renamed(driver.stored(maps))
        feeds |= _answers(chain, like, recipe.options, len(maps[chain.features[0]]), rng)
        if title == "no proposals":  # in the first image
            for name in [*map(recipe.spliced_name, chain.objectness)] or [PROPOSALS_INPUT]:
                feeds[name] = feeds[name].copy()
                feeds[name][0] = np.nan if chain.objectness else 0
        with driver.case(title):
            seen = {name: feeds[name].astype(np.float32) for name in cuts} | session(feeds)
            compare_stages(seen, replace(run, feeds=feeds), recipe, driver.report)


def _answers(
    chain: Chain, like: Tensors, options: Options, batch: int, rng: np.random.Generator
) -> Tensors:
    """The heads' outputs, with rows enough for any number of regions and detections.

    They have a few crowded classes, second labels, and many scores near the threshold.
    """
    regions = chain.style.proposals.count if chain.deltas else GIVEN_PROPOSALS
    rows, classes = batch * regions, like[Stage.LOGITS].shape[1]
    foreground = chain.style.boxes.foreground(classes)
    reported = options.classes or foreground
    few = [reported[0], reported[-1], foreground[0], *dict(options.class_score)]
    threshold = thresholds(options, (labels := rng.choice(few, (2, rows)))[0])
    is_object = (rng.random(rows) < _OBJECTS / regions) | (np.arange(rows) < 5)
    passing = threshold + (1 - threshold) * rng.random(rows) ** 3 * 0.99
    best = np.where(is_object, passing, threshold * rng.uniform(0.5, 1, rows))
    second = (1 - best) * rng.random(rows) * is_object * (rng.random(rows) < 0.3)
    scores = np.full((rows, classes), 1e-12)
    np.add.at(scores, (np.arange(rows), labels), [best, second])
    scores[:, -1 if 0 in foreground else 0] += 1 - best - second  # the background
    weights = np.resize(chain.style.boxes.weights, like[Stage.DELTAS].shape[1])
    answers = {
        Stage.LOGITS: np.log(scores) + rng.normal(size=(rows, 1)),
        Stage.DELTAS: rng.normal(0, 0.1, (rows, len(weights))) * weights,
    }
    if (masks := like.get(Stage.MASK_LOGITS)) is not None:
        may_pass = int((scores > thresholds(options, np.arange(classes)) / 2).sum())
        shape = min(batch * options.max_det, may_pass), *masks.shape[1:]
        answers[Stage.MASK_LOGITS] = 3 * rng.standard_normal(shape, np.float32)
    return {stage.value: np.asarray(array, np.float32) for stage, array in answers.items()}
