"""The check of a model's inputs and outputs. Apps read them by name or by position."""

from onnxpost.check.verification.driver import Driver
from onnxpost.check.verification.report import Fault
from onnxpost.model.structure import required_inputs
from onnxpost.spec.options import COMPLETE_OUTPUT, FRAME_INPUT, TUNABLE_INPUTS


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
