"""How the selection of cells passes each operator.

A rule is given a node whose inputs are known cell by cell, and says the same of its outputs. Where
that does not hold it raises UnprovenError, and the node stays as it is.
"""

from onnxpost.fusing.node_view import Rule
from onnxpost.fusing.rules import (
    concat,
    convolution,
    linear,
    pointwise,
    reshape,
    slicing,
    softmax,
    transpose,
)

RULES: dict[str, Rule] = {
    op_type: rule
    for module in (concat, convolution, linear, pointwise, reshape, slicing, softmax, transpose)
    for op_type, rule in module.RULES.items()
}
