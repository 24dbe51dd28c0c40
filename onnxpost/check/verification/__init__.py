"""Proving that a model computes what its recipe says, by comparison with the NumPy reference."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from onnxpost.check.verification.checks import chained, fused, plain, tiled
from onnxpost.check.verification.checks.provider import check_provider, precision_of
from onnxpost.check.verification.driver import Driver
from onnxpost.check.verification.report import Verification
from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Provider
from onnxpost.model.tiled import per_tile_model
from onnxpost.rewrite.splicing.outputs import unrounded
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
    """Run the checks that suit a plain, fused, tiled or chained model.

    `original` watches the tensors that the recipe reads, in the detector before splicing. `parts`
    are a chained model's networks, if they are at hand. A `provider` is compared with the CPU.
    """
    recipe = read_recipe(model)
    slack = None if provider is None else precision_of(provider)  # a misspelt one ends here
    whole = driver = Driver(original, unrounded(model, recipe), recipe, images)
    if recipe.options.tile:
        padded = recipe.replace(options=recipe.options.of_a_tile)
        driver = replace(whole, model=per_tile_model(model), recipe=padded)
    with driver.case("the model"):
        plain.check_interface(whole)
        if recipe.chain:
            chained.check(driver, parts)
        else:
            (fused if fused.row_tensors(driver) else plain).check(driver)
        if recipe.options.tile:
            tiled.check(whole)
        if provider and slack:
            check_provider(whole, provider, slack)
    return driver.report
