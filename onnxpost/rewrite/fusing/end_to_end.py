"""End-to-end heads (YOLOv10, YOLO26) finish with a TopK over all anchors, which blocks fusing.

That TopK is what the options `top_k` and `multi_label` do. So a fused model reads the boxes and
class scores before it, and selects among the candidates itself.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxpost.model.probe import Probe
from onnxpost.model.runtime import Tensors
from onnxpost.model.structure import downstream, nodes_for, producers
from onnxpost.model.tensors import input_dependent
from onnxpost.rewrite.splicing.bare_detector import BareDetector
from onnxpost.spec.head import Column, Tensor
from onnxpost.spec.recipe import Recipe


def before_top_k(detector: BareDetector, recipe: Recipe) -> tuple[BareDetector, Recipe]:
    """A detector and a recipe that read the tensors before an end-to-end head's TopK.

    They are returned as they are unless a run shows that the head's rows are exactly the best k of
    those tensors.
    """
    head, options = recipe.head, recipe.options
    rows, extra = recipe.outputs[: len(head.tensors)], recipe.outputs[len(head.tensors) :]
    if not head.has("label") or len(extra) != head.has("coefficients"):
        return detector, recipe
    names = _inputs_of_selection(detector.model.graph, rows)
    if not names or (options.top_k and options.top_k_per != "image"):
        return detector, recipe
    tensors = Probe(detector.model, [*names, *rows], options.size).samples[0].tensors
    columns = dict[Column, NDArray[Any]]()  # of the first image
    for tensor, name in zip(head.tensors, rows, strict=True):
        first = tensors[name][0] if "B" in tensor.axes else tensors[name]
        table = first.T if tensor.axes.endswith("CN") else first.reshape(len(first), -1)
        columns |= {column: table[:, span] for column, span in head.spans(tensor).items()}
    tables = {name: tensors[name][0] for name in names if tensors[name].ndim == 3}
    k = len(columns["score"])
    # A run may not tell the two apart, if no anchor has two of the best scores.
    multi_label = all(node.op_type != "ArgMax" for node in detector.model.graph.node)
    for name in tables:
        if sources := _sources(columns, tables, name, multi_label):
            parts = [Tensor(axes="BNC", columns=(column,)) for column in sources]
            head = head.replace(tensors=parts, num_classes=tables[name].shape[1])
            most, outputs = min(options.top_k or k, k), (*sources.values(), *extra)
            options = options.replace(multi_label=multi_label, top_k=most, top_k_per="image")
            opened = replace(detector, probe=Probe(detector.model, outputs, options.size))
            return opened, recipe.replace(head=head, outputs=outputs, options=options)
    return detector, recipe


def _inputs_of_selection(graph: onnx.GraphProto, rows: tuple[str, ...]) -> list[str]:
    """The tensors that are read by a TopK before `rows`, or by a node after one."""
    made_by, nodes = producers(graph), nodes_for(graph, rows)
    after = downstream(graph, (name for n in nodes if n.op_type == "TopK" for name in n.output))
    read = {name for node in nodes if node.output[0] in after for name in node.input}
    names = [*read & made_by.keys() - after]
    # Some heads gather each anchor's best class, and not its scores.
    names += [made_by[name].input[0] for name in names if made_by[name].op_type == "ReduceMax"]
    return sorted(input_dependent(graph, through_shapes=False).intersection(names))


def _sources(
    columns: dict[Column, NDArray[Any]], tables: Tensors, scores_name: str, multi_label: bool
) -> dict[Column, str]:
    """The table [N, width] from which each of `columns` [k, width] was gathered.

    The result is empty if the rows are not the best k of these scores.
    """
    scores, found = tables[scores_name], columns["score"][:, 0]
    labels = columns["label"][:, 0].astype(int)
    best = np.sort(scores if multi_label else scores.max(1), axis=None)[::-1][: len(found)]
    if labels.max() >= scores.shape[1] or not np.array_equal(best, np.sort(found)[::-1]):
        return {}
    sources: dict[Column, str] = {"classes": scores_name}
    possible = scores[:, labels] == found  # [N, k]: the anchors that each row may be
    for column in (column for column in columns if column not in ("score", "label")):
        anchors, rows = possible.nonzero()
        for name, table in tables.items():
            if table.shape == (len(scores), columns[column].shape[1]):
                equal = (table[anchors] == columns[column][rows]).all(1)
                if len(np.unique(rows[equal])) == len(found):
                    sources[column] = name
        if column not in sources:
            return {}
    return sources
