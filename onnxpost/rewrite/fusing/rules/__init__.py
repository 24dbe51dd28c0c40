"""One rule for each operator that can be computed for single cells.

A rule takes a node whose inputs have index maps, and returns those of its outputs. If it cannot, it
raises NotFusableError, and the node stays as it is.
"""

from onnxpost.rewrite.fusing.node_view import Rule
from onnxpost.rewrite.fusing.rules import convolution, linear, moving, pointwise, quantised

RULES: dict[str, Rule] = {
    op_type: rule
    for module in (convolution, linear, moving, pointwise, quantised)
    for op_type, rule in module.RULES.items()
}
