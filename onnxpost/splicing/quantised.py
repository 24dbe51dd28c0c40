"""Finding the tensor to read in an int8 host.

Exporters often quantise boxes and scores with one scale. Sized for pixels, it rounds every score
to 0, while the tensor just before it is sound.
"""

from collections.abc import Sequence

import onnx

from onnxpost.model.structure import constant_value, producers

# Scores in steps wider than this are of no use.
COARSEST_SCORE_STEP = 0.05
_DEEPEST_JOIN = 3
_RESHAPING = {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}


def readable_outputs(
    graph: onnx.GraphProto, names: Sequence[str], logits: bool = False
) -> list[str]:
    """`names`, each replaced by the tensor before its last quantisation where that spoils it.

    Coarse steps do not spoil `logits`.
    """
    made_by = producers(graph)

    def source(name: str, op_type: str) -> str | None:
        node = made_by.get(name)
        return node.input[0] if node and node.op_type == op_type else None

    readable = []
    for name in names:
        before = source(name, "QuantizeLinear")  # an integer output
        if not logits and quantisation_step(graph, name) > COARSEST_SCORE_STEP:
            joined = source(source(name, "DequantizeLinear") or "", "QuantizeLinear")
            before = joined if joined and source(joined, "Concat") else before
        readable.append(before or name)
    return readable


def quantisation_step(graph: onnx.GraphProto, name: str) -> float:
    """The distance between the values that a tensor can take; 0 if it is not quantised."""
    return _step(graph, producers(graph), name, _DEEPEST_JOIN)


def _step(
    graph: onnx.GraphProto, made_by: dict[str, onnx.NodeProto], name: str, depth: int
) -> float:
    while name in made_by and made_by[name].op_type in _RESHAPING:
        name = made_by[name].input[0]
    if depth and name in made_by and made_by[name].op_type == "Concat":
        # Scores are the finest part. Where even that is coarse, they were joined to boxes earlier.
        return min(_step(graph, made_by, part, depth - 1) for part in {*made_by[name].input})
    if name not in made_by or made_by[name].op_type != "DequantizeLinear":
        return 0
    scale = constant_value(graph, made_by[name].input[1])
    return 0 if scale is None else float(scale.min())
