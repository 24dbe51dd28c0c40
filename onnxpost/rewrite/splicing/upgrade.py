"""Converting a detector from an old opset to the oldest that we emit, and checking the result."""

import onnx
from onnx import helper, version_converter

from onnxpost.errors import OnnxpostError
from onnxpost.graphs.core.builder import OLDEST_OPSET
from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.prune import freeze
from onnxpost.model.runtime import Session, same_but_for_rounding
from onnxpost.model.structure import all_graphs, all_names, inlined, opset_of


def upgrade(model: onnx.ModelProto, opset: int = OLDEST_OPSET) -> onnx.ModelProto:
    """The model itself from `opset` up; else a converted copy that gives the same outputs."""
    if (old := opset_of(model)) >= opset:
        return model
    advice = f"Export it again at opset {opset} or later"
    try:
        # The converter drops local functions.
        converted = version_converter.convert_version(inlined(model), opset)
    except (RuntimeError, version_converter.ConvertError, onnx.checker.ValidationError) as error:
        cause = f"cannot convert the model from opset {old}: {error}"
        raise OnnxpostError(f"{cause}\n{advice}") from None
    # Weights listed as inputs would be overridable, which stops onnxruntime from folding them.
    converted = freeze(converted)
    least_ir = helper.find_min_ir_version_for(converted.opset_import, ignore_unknown=True)
    converted.ir_version = max(model.ir_version, least_ir)
    # The converter leaves its nodes unnamed, which some onnxruntime versions refuse.
    taken = all_names(converted.graph)
    nodes = [node for graph in all_graphs(converted.graph) for node in graph.node]
    for index, node in enumerate(nodes):
        if not node.name and (name := f"{node.op_type}_{index}") not in taken:
            node.name = name
    feeds = made_up_feeds(model)
    before, after = Session(freeze(model))(feeds), Session(converted)(feeds)
    for name, values in before.items():
        if not same_but_for_rounding(after[name], values):
            cause = f"converting the model from opset {old} changes its output {name!r}"
            raise OnnxpostError(f"{cause}. {advice}")
    return converted
