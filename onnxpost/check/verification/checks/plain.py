"""The checks of a model in which our nodes follow an unchanged detector."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from onnxpost.check.verification.compare.outputs import compare_outputs
from onnxpost.check.verification.driver import Driver, Run
from onnxpost.check.verification.report import Fault
from onnxpost.check.verification.synthetic.cases import Objects, synthetic_cases
from onnxpost.check.verification.synthetic.encode import encode_objects
from onnxpost.check.verification.synthetic.post_processor import PostProcessor
from onnxpost.model.runtime import Session, same_but_for_rounding
from onnxpost.model.structure import required_inputs
from onnxpost.model.tensors import Watcher
from onnxpost.spec.options import COMPLETE_OUTPUT, FRAME_INPUT, TUNABLE_INPUTS

_ANCHORS_IF_NONE = 100  # room to write objects into, if the detector gave no anchors on noise


def check(driver: Driver) -> None:
    _check_detector(driver)
    _check_synthetic_outputs(driver)
    check_whole_model(driver)


def check_interface(driver: Driver) -> None:
    """The outputs are those of the layout, in its order, and the inputs those of the options."""
    options, graph = driver.recipe.options, driver.model.graph
    layout, outputs = options.output_layout, [value.name for value in graph.output]
    expected = [*driver.recipe.layout_outputs, *(n for n in layout.optional if n in outputs)]
    expected += [COMPLETE_OUTPUT] * options.portable
    if outputs[: len(expected)] != expected:
        raise Fault(f"its outputs are {', '.join(outputs)}, and should be {', '.join(expected)}")
    if options.preprocess and graph.input[0].name != FRAME_INPUT:
        raise Fault(f"its first input is {graph.input[0].name}, and should be {FRAME_INPUT}")
    inputs = {value.name: "optional" for value in graph.input}
    inputs |= {value.name: "required" for value in required_inputs(graph)}
    wanted = "required" if options.require_thresholds else "optional"
    for name in (TUNABLE_INPUTS[each] for each in options.thresholds if options.tunable):
        if inputs.get(name) != wanted:
            raise Fault(f"it should have the {wanted} input {name}")


def check_whole_model(driver: Driver) -> None:
    """The model as it will be shipped agrees with the original followed by the reference."""
    session, exact = Session(driver.model), driver.recipe.options.standalone
    compare = partial(compare_outputs, recipe=driver.recipe, report=driver.report, exact=exact)
    driver.for_each_input(lambda run: compare(session(run.feeds), run))


def with_objects(driver: Driver, run: Run, images: Sequence[Objects]) -> Run:
    """The run with these objects in place of the detector's answer, repeated to fill the batch."""
    like = [run.tensors[name] for name in driver.recipe.outputs]
    like = [x if x.size else np.zeros([n or _ANCHORS_IF_NONE for n in x.shape]) for x in like]
    images = [images[index % len(images)] for index in range(_batch(driver, run))]
    encoded = encode_objects(driver.recipe.head, like, images, run.size)
    tensors = driver.stored(dict(zip(driver.recipe.outputs, encoded, strict=True)))
    return replace(run, feeds=run.feeds | driver.renamed(tensors), tensors=tensors)


def _batch(driver: Driver, run: Run) -> int:
    recipe = driver.recipe
    return len(run.tensors[recipe.outputs[0]]) if "B" in recipe.head.tensors[0].axes else 1


def _check_detector(driver: Driver) -> None:
    """The model holds the same detector as the original."""
    recipe, run = driver.recipe, driver.noise[0]
    driver.require_tensors(names := [*map(recipe.spliced_name, recipe.outputs)])
    if recipe.options.standalone or _holds(driver.model, driver.original.model):
        return
    seen = Watcher(driver.model, names)(run.feeds)
    for name in recipe.outputs:
        if not same_but_for_rounding(seen[recipe.spliced_name(name)], run.tensors[name]):
            raise Fault(f"{name} differs from the original's; is that the right original?")


def _holds(model: onnx.ModelProto, detector: onnx.ModelProto) -> bool:
    """Whether the detector is there to the byte, which spares loading and running it once more."""
    made = {name for node in detector.graph.node for name in node.output}
    parts = [([n for n in model.graph.node if made.intersection(n.output)], detector.graph.node)]
    for name in ("initializer", "sparse_initializer"):
        parts.append((getattr(model.graph, name), getattr(detector.graph, name)))
    parts += [(model.functions, detector.functions), (model.opset_import, detector.opset_import)]
    return all(whole[: len(start)] == start[:] for whole, start in parts)


def _check_synthetic_outputs(driver: Driver) -> None:
    """Our nodes, cut from the detector, find the objects that we write into its outputs."""
    head, cuts = driver.recipe.head, driver.renamed(driver.stored(driver.noise[0].tensors))
    session = PostProcessor(driver.model, {name: x.dtype for name, x in cuts.items()})
    for recipe, thresholds in driver.settings():
        for run in driver.noise:
            scene = head.width("classes"), run.size, head.exact_scores, run.placement
            cases, batch = synthetic_cases(recipe.options, *scene), _batch(driver, run)
            for start in range(0, len(cases), batch):
                names = [*cases][start : start + batch]
                fed = with_objects(driver, run, [cases[name] for name in names])
                with driver.case(" / ".join(names)):
                    outputs = session(fed.feeds | thresholds)
                    compare_outputs(outputs, fed, recipe, driver.report, exact=True)
