"""What a model asks of a runtime."""

import operator
import re
from collections import Counter

import onnx

from onnxpost.model.structure import STANDARD_DOMAINS, all_nodes, opset_of

# Not the nodes of a box or mask head, which `chain` numbers and brings in under this prefix too.
_OURS = re.compile(r"onnxpost/(?!.*_head/.*/\d+_)")
_CLASSICAL = "ai.onnx.ml"
# The highest IR version, opset and classical opset that each release was seen to load. Those that
# changed nothing are left out.
_RELEASES = {
    "1.15": (9, 19, 3),
    "1.17": (9, 20, 4),
    "1.18": (10, 21, 5),
    "1.20": (10, 21, 5),
    "1.21": (10, 22, 5),
    "1.23": (11, 23, 5),
    "1.24": (13, 25, 5),
    "1.25": (13, 26, 5),
    "1.32": (14, 28, 5),
}
# CPU kernels that came later than their opset: from which opset on, and the release, if any.
_LATE_KERNELS = {
    "QLinearMatMul": (21, "1.20"),
    "QuantizeLinear": (23, "1.24"),
    "DeformConv": (19, "1.25"),
    "LpNormalization": (22, "1.25"),
    "RoiAlign": (22, None),
    "MaxRoiPool": (22, None),
}


def is_ours(node_name: str) -> bool:
    return _OURS.match(node_name) is not None


def added_operators(model: onnx.ModelProto) -> dict[str, int]:
    """How many nodes of each operator onnxpost wrote, those inside Loop and If included."""
    ours = (node.op_type for node in all_nodes(model) if is_ours(node.name))
    return dict(sorted(Counter(ours).items()))


def oldest_onnxruntime(model: onnx.ModelProto) -> str | None:
    """The first release from 1.15 on that loads a model on the CPU.

    None where that is not known: it has custom operators, or is too new for every release tried.
    """
    opset, local = opset_of(model), {(each.domain, each.name) for each in model.functions}
    operators = {(node.domain, node.op_type) for node in all_nodes(model)} - local
    if any(domain not in (*STANDARD_DOMAINS, _CLASSICAL) for domain, _ in operators):
        return None
    classical = max((o.version for o in model.opset_import if o.domain == _CLASSICAL), default=0)
    used = {name for _, name in operators}
    awaited = {v for name, (since, v) in _LATE_KERNELS.items() if name in used and opset >= since}
    for release, highest in _RELEASES.items():
        awaited.discard(release)
        if not awaited and all(map(operator.le, (model.ir_version, opset, classical), highest)):
            return release
    return None
