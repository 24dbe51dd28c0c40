"""The checks of a model in which our nodes follow an unchanged detector."""

from dataclasses import replace

import numpy as np
import onnx

from onnxpost.check.verification.compare.outputs import compare_outputs
from onnxpost.check.verification.driver import Driver
from onnxpost.check.verification.report import Fault
from onnxpost.check.verification.synthetic.cases import synthetic_cases
from onnxpost.check.verification.synthetic.encode import encode_objects
from onnxpost.check.verification.synthetic.post_processor import PostProcessor
from onnxpost.model.runtime import Session, same_but_for_rounding
from onnxpost.model.tensors import Watcher
from onnxpost.reference.arrays import Array

_ANCHORS_IF_NONE = 100


def check_detector(driver: Driver) -> None:
    """The model holds the same detector as the original."""
    recipe = driver.recipe
    names = [*map(recipe.spliced_name, recipe.outputs)]
    driver.require_tensors(names)
    if recipe.options.standalone or _begins_with(driver.model, driver.original.model):
        return
    run = driver.noise[0]
    seen = Watcher(driver.model, names)(run.feeds)
    for name in recipe.outputs:
        if not same_but_for_rounding(seen[recipe.spliced_name(name)], run.tensors[name]):
            raise Fault(f"{name} differs from the original's; is that the right original?")


def check_synthetic_outputs(driver: Driver) -> None:
    """Our nodes, cut from the detector, find the objects that we write into its outputs."""
    recipe, head, classes = driver.recipe, driver.recipe.head, driver.recipe.head.width("classes")
    cuts = {recipe.spliced_name(name): driver.original.dtype(name) for name in recipe.outputs}
    session = PostProcessor(driver.model, cuts)
    for options, thresholds in driver.settings():
        for run in driver.noise[:2]:
            like = [_with_anchors(run.tensors[name]) for name in recipe.outputs]
            batch = len(like[0]) if "B" in head.tensors[0].axes else 1
            named = synthetic_cases(options, classes, run.size, head.exact_scores, run.placement)
            cases = list(named.items())
            for start in range(0, len(cases), batch):
                group = [cases[(start + index) % len(cases)] for index in range(batch)]
                encoded = encode_objects(head, like, [objects for _, objects in group], run.size)
                tensors = driver.stored(dict(zip(recipe.outputs, encoded, strict=True)))
                with driver.case(" / ".join(dict(group))):
                    outputs = session(run.feeds | driver.renamed(tensors) | thresholds)
                    tried, fed = recipe.replace(options=options), replace(run, tensors=tensors)
                    compare_outputs(outputs, fed, tried, driver.report, exact=True)


def check_whole_model(driver: Driver) -> None:
    """The model as it will be shipped agrees with the original followed by the reference."""
    session, recipe = Session(driver.model), driver.recipe
    exact = recipe.options.standalone
    driver.for_each_input(
        lambda run: compare_outputs(session(run.feeds), run, recipe, driver.report, exact)
    )


def _begins_with(model: onnx.ModelProto, detector: onnx.ModelProto) -> bool:
    """Whether the detector is there to the byte, which spares loading a large model once more."""
    fields = ("node", "initializer", "sparse_initializer")
    parts = [(getattr(model.graph, name), getattr(detector.graph, name)) for name in fields]
    parts += [(model.functions, detector.functions), (model.opset_import, detector.opset_import)]
    return all(whole[: len(start)] == start[:] for whole, start in parts)


def _with_anchors(tensor: Array) -> Array:
    """If the detector gave no anchors on noise, there is still room to write objects into."""
    shape = [length or _ANCHORS_IF_NONE for length in tensor.shape]
    return tensor if tensor.size else np.zeros(shape, tensor.dtype)


CHECKS = [check_detector, check_synthetic_outputs, check_whole_model]
