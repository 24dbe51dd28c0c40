"""The checks of a two-stage model that `chain` built."""

from dataclasses import replace

import numpy as np

from onnxpost.check.verification.compare.stages import StageComparison
from onnxpost.check.verification.driver import Driver, Run
from onnxpost.check.verification.report import Fault
from onnxpost.check.verification.synthetic.two_stage import SyntheticNetworks
from onnxpost.check.verification.tolerances import network_slack
from onnxpost.inference.layouts import to_padded
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.tensors import Watcher
from onnxpost.reference.arrays import Array
from onnxpost.rewrite.two_stage.build import Stage
from onnxpost.rewrite.two_stage.fit import Parts

_SCORE_DRIFT = 0.01
_MASK_STAGES = (Stage.BOXES, Stage.MASK_FEATURES, Stage.MASK_LOGITS, Stage.MASK_BOXES)


def check_stages(driver: Driver) -> None:
    """Every stage agrees with the reference: with the real networks, then with synthetic ones."""
    recipe = driver.recipe
    assert recipe.chain is not None
    stages = [each.value for each in Stage if recipe.chain.mask_size or each not in _MASK_STAGES]
    watched = [*stages, *map(recipe.spliced_name, recipe.outputs)]
    driver.require_tensors(watched)
    outputs = [value.name for value in driver.model.graph.output]
    shipped, watcher = Session(driver.model), Watcher(driver.model, watched, outputs)
    seen: Tensors = {}

    def check_run(run: Run) -> None:
        seen.update(watcher(run.feeds))
        for name in recipe.outputs:
            _check_same(name, seen[recipe.spliced_name(name)], run.tensors[name])
        if driver.parts:
            _check_heads(driver.parts, seen)
        StageComparison(recipe, run, seen, driver.report).check(seen)
        batch = len(seen[Stage.PROPOSALS])
        _check_unwatched(*(to_padded(each, recipe, batch) for each in (shipped(run.feeds), seen)))

    driver.for_each_input(check_run)
    if not driver.report.faults:
        _check_synthetic(driver, SyntheticNetworks(driver, stages, seen))


def _check_unwatched(shipped: Tensors, watched: Tensors) -> None:
    """onnxruntime optimises the networks otherwise if no stage is watched, so they round otherwise.

    That can tip a proposal and some detections with it, but hardly moves the scores of each rank.
    """
    real = (shipped["scores"] > 0) | (watched["scores"] > 0)
    if real.any() and np.median(abs(shipped["scores"] - watched["scores"])[real]) > _SCORE_DRIFT:
        raise Fault("onnxruntime gives other scores once it may optimise the whole model")


def _check_synthetic(driver: Driver, networks: SyntheticNetworks) -> None:
    for options, thresholds in driver.settings():
        for run in driver.noise:
            with driver.case("synthetic objects"):
                networks.check(replace(run, feeds=run.feeds | thresholds), options)
    with driver.case("no proposals"):
        networks.check(driver.noise[-1], driver.recipe.options, empty=True)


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


CHECKS = [check_stages]
