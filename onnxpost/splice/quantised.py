"""Finding the tensor to read in an int8 host.

Exporters often quantise boxes and scores with one scale. Sized for pixels, it rounds every score
to 0, while the tensor just before it is sound.
"""

from collections.abc import Sequence

import onnx
from onnx import numpy_helper

from onnxpost.model.structure import producers

# Scores in steps wider than this are of no use.
COARSEST_SCORE_STEP = 0.05
_RESHAPING = {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}


def readable_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> list[str]:
    """`names`, each replaced by the tensor before its last quantisation where that spoils it."""
    made_by = producers(graph)

    def source(name: str, op_type: str) -> str | None:
        return (
            made_by[name].input[0] if name in made_by and made_by[name].op_type == op_type else None
        )

    readable = []
    for name in names:
        before = source(name, "QuantizeLinear")  # an integer output
        if quantisation_step(graph, name) > COARSEST_SCORE_STEP:
            joined = source(source(name, "DequantizeLinear") or "", "QuantizeLinear")
            before = joined if joined and source(joined, "Concat") else before
        readable.append(before or name)
    return readable


def quantisation_step(graph: onnx.GraphProto, name: str) -> float:
    """The distance between the values that a tensor can take; 0 if it is not quantised."""
    made_by = producers(graph)
    while name in made_by and made_by[name].op_type in _RESHAPING:
        name = made_by[name].input[0]
    if name not in made_by or made_by[name].op_type != "DequantizeLinear":
        return 0
    scale = made_by[name].input[1]
    stored = [tensor for tensor in graph.initializer if tensor.name == scale]
    if scale in made_by and made_by[scale].op_type == "Constant":
        stored = [attribute.t for attribute in made_by[scale].attribute if attribute.HasField("t")]
    return float(numpy_helper.to_array(stored[0]).min()) if stored else 0
