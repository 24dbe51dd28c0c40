"""Proving that a model computes what its recipe says, by comparison with the NumPy reference."""

from collections.abc import Sequence

import onnx

from onnxpost.model.probe import Probe
from onnxpost.spec.recipe import read_recipe
from onnxpost.two_stage.fit import Parts
from onnxpost.utils.images import ImageSource
from onnxpost.verification.checks import chained, fused, plain
from onnxpost.verification.checks.interface import check_interface
from onnxpost.verification.driver import Driver
from onnxpost.verification.report import Verification


def verify_model(
    original: Probe,
    model: onnx.ModelProto,
    images: Sequence[ImageSource] = (),
    parts: Parts | None = None,
) -> Verification:
    """Run the checks that suit a plain, fused or chained model.

    `original` watches the tensors that the recipe reads, in the detector before splicing. `parts`
    are a chained model's networks, if they are at hand.
    """
    driver = Driver(original, model, read_recipe(model), images, parts)
    if driver.recipe.chain:
        checks = chained.CHECKS
    else:
        checks = fused.CHECKS if fused.row_tensors(driver) else plain.CHECKS
    with driver.case("the model"):
        for check in (check_interface, *checks):
            check(driver)
    return driver.report
