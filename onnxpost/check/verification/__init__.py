"""Proving that a model computes what its recipe says, by comparison with the NumPy reference."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from onnxpost.check.verification.checks import chained, fused, plain, tiled
from onnxpost.check.verification.checks.interface import check_interface
from onnxpost.check.verification.checks.provider import check_provider
from onnxpost.check.verification.driver import Driver
from onnxpost.check.verification.report import Verification
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Provider
from onnxpost.model.tiled import per_tile_model
from onnxpost.rewrite.splicing.original import unrounded
from onnxpost.rewrite.two_stage.fit import Parts
from onnxpost.spec.recipe import read_recipe
from onnxpost.utils.images import ImageSource


def verify_model(
    original: Probe,
    model: onnx.ModelProto,
    images: Sequence[ImageSource] = (),
    parts: Parts | None = None,
    provider: Provider | None = None,
) -> Verification:
    """Run the checks that suit a plain, fused or chained model.

    `original` watches the tensors that the recipe reads, in the detector before splicing. `parts`
    are a chained model's networks, if they are at hand. A `provider` is compared with the CPU.
    """
    model = unrounded(model, read_recipe(model))
    whole = driver = Driver(original, model, read_recipe(model), images, parts)
    if (recipe := whole.recipe).options.tile:
        padded = recipe.replace(options=recipe.options.of_a_tile)
        driver = replace(whole, model=per_tile_model(model), recipe=padded)
    if driver.recipe.chain:
        checks = chained.CHECKS
    else:
        checks = fused.CHECKS if fused.row_tensors(driver) else plain.CHECKS
    with driver.case("the model"):
        check_interface(whole)
        for check in checks:
            check(driver)
        for check in tiled.CHECKS if recipe.options.tile else ():
            check(whole)
        if provider is not None:
            check_provider(whole, provider)
    return driver.report
