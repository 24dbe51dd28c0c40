"""Proving a chained model, on noise, on planted answers of its networks, and on images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnxpost.images import ImageSource
from onnxpost.model.probe import Probe, Watcher
from onnxpost.model.runtime import Session, Tensors
from onnxpost.recipe import Recipe
from onnxpost.splice.chain.build import Stage
from onnxpost.splice.chain.fit import Parts
from onnxpost.verification.chain_planting import Planter, with_proposals
from onnxpost.verification.chain_stages import Judge
from onnxpost.verification.checks import case, check_images, require_tensors, settings
from onnxpost.verification.drive import Driver, Run
from onnxpost.verification.replay import Fault
from onnxpost.verification.report import Verification

_MASK_STAGES = (Stage.BOXES, Stage.MASK_FEATURES, Stage.MASK_LOGITS, Stage.MASK_BOXES)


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
        require_tensors(model, [*stages, *maps])
        driver = Driver(backbone, model, recipe)
        shipped, watcher = Session(model), Watcher(model, [*stages, *maps])

        def check_whole(run: Run) -> Tensors:
            seen = watcher(run.feeds)
            for name, spliced_name in zip(recipe.outputs, maps, strict=True):
                _check_same(name, seen[spliced_name], run.tensors[name])
            if parts:
                _check_heads(parts, seen)
            Judge(recipe, run, seen, report).check(shipped(run.feeds))
            return seen

        noise = [with_proposals(run, recipe) for run in driver.on_noise()]
        for run in noise:
            seen = check_whole(run)
        planter = Planter(driver, model, stages, seen)
        for options, overrides in settings(recipe.options):
            for run in noise:
                with case(report, "planted objects"):
                    planter.check(replace(run, feeds=run.feeds | overrides), options, report)
        with case(report, "no proposals"):
            planter.check(noise[-1], recipe.options, report, empty=True)
        check_images(driver, images, lambda run: check_whole(with_proposals(run, recipe)), report)
    return report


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


def _check_same(name: str, actual: np.ndarray, original: np.ndarray) -> None:
    share = 1e-2 if original.dtype == np.float16 else 1e-4
    slack = share * float(abs(original[np.isfinite(original)]).max(initial=0))
    if actual.shape != original.shape or not np.allclose(actual, original, 0, slack, True):
        raise Fault(f"{name} differs from the original's; is that the right original?")
