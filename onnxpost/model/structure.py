"""Walking and editing graphs, subgraphs included, on the protos themselves so no byte shifts."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner

from onnxpost.errors import OnnxpostError

STANDARD_DOMAINS = ("", "ai.onnx")
# Before it, every weight is listed as an input, and none can be fed.
FIRST_IR_WITH_OPTIONAL_INPUTS = 4
LARGEST_SHAPE_CONSTANT = 64  # values; shape inference needs the contents of no larger one


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without local functions; the model itself if it has none."""
    return inliner.inline_local_functions(model) if model.functions else model


def in_order(model: onnx.ModelProto) -> onnx.ModelProto:
    """With each node after those that it reads; the model itself if it is so already.

    Converters to float16 leave their nodes out of order, which onnxruntime tolerates.
    """
    nodes = model.graph.node
    place = {name: at for at, node in enumerate(nodes) for name in node.output}
    needs = {at: [place[n] for n in reads(node) if n in place] for at, node in enumerate(nodes)}
    if all(earlier < at for at in needs for earlier in needs[at]):
        return model
    sorter, ready, result = TopologicalSorter(needs), list[int](), copy_of(model)
    try:
        sorter.prepare()
    except CycleError as cycle:
        name = nodes[cycle.args[1][0]].output[0]
        raise OnnxpostError(f"{name!r} depends on its own output. Export the model again") from None
    for node in result.graph.node:
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        sorter.done(first := heapq.heappop(ready))
        node.CopyFrom(nodes[first])
    return result


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators; 0 if the model imports none."""
    return max((o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), default=0)


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Every graph inside a node, at any depth."""
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield graph
            for inner in graph.node:
                yield from subgraphs(inner)


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(inner for node in graph.node for inner in subgraphs(node))]


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of the main graph, of local functions, and of the subgraphs of both."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for node in (node for body in bodies for node in body.node):
        yield node
        for graph in subgraphs(node):
            yield from graph.node


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for attribute in (attribute for node in all_nodes(model) for attribute in node.attribute):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        yield from attribute.g.initializer


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that have no default."""
    defaults = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in defaults]


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str | None, ...]:
    """Lengths, the names of dynamic axes, and None for those with no name."""
    dims = value.type.tensor_type.shape.dim
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in dims
    )


def agree(first: Sequence[object], second: Sequence[object]) -> bool:
    """Whether two shapes have equal lengths wherever both state one."""
    pairs = zip(first, second, strict=False)
    return all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output if name}


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def reads(node: onnx.NodeProto) -> list[str]:
    """The tensors that a node reads: its inputs, and what its subgraphs take from outside."""
    names = [*filter(None, node.input)]
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        inner = [name for each in graph.node for name in reads(each)]
        names += sorted({*inner, *(value.name for value in graph.output)} - tensor_names(graph))
    return names


def upstream(graph: onnx.GraphProto, names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
    """The tensors that `names` depend on, themselves included, looking no further than `stop`."""
    made_by, pending, seen = producers(graph), list(names), set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            if name in made_by and name not in stop:
                pending += reads(made_by[name])
    return seen


def nodes_for(
    graph: onnx.GraphProto, names: Iterable[str], stop: Collection[str] = ()
) -> list[onnx.NodeProto]:
    """In the graph's order, the nodes that make the tensors `upstream` of `names`."""
    needed = upstream(graph, names, stop)
    return [node for node in graph.node if needed.intersection(node.output)]


def downstream(
    graph: onnx.GraphProto, names: Iterable[str], not_through: Collection[str] = ()
) -> set[str]:
    """`names` and the tensors that depend on them, other than by the operators `not_through`."""
    found = set(names)
    for node in graph.node:
        if node.op_type not in not_through and not found.isdisjoint(reads(node)):
            found.update(filter(None, node.output))
    return found


def tensor_names(graph: onnx.GraphProto) -> set[str]:
    """Those defined in this graph itself."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {each.name for each in (*graph.input, *graph.initializer, *sparse)} | {*producers(graph)}


def all_names(graph: onnx.GraphProto) -> set[str]:
    """Every name of a tensor or a node, at any depth."""
    graphs = all_graphs(graph)
    listed = {item.name for each in graphs for item in (*each.node, *each.value_info)}
    return listed.union(*map(tensor_names, graphs))


def rename(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    """Rename tensors in place, at any depth."""
    for each in all_graphs(graph):
        sparse = (tensor.values for tensor in each.sparse_initializer)
        for item in (*each.input, *each.output, *each.value_info, *each.initializer, *sparse):
            item.name = new_names.get(item.name, item.name)
        for names in (names for node in each.node for names in (node.input, node.output)):
            names[:] = [new_names.get(name, name) for name in names]


def set_outputs(graph: onnx.GraphProto, outputs: Iterable[str | onnx.ValueInfoProto]) -> None:
    """Make these the only outputs. The type of a bare name is left for the runtime to find."""
    values = [helper.make_empty_tensor_value_info(v) if isinstance(v, str) else v for v in outputs]
    del graph.output[:]
    graph.output.extend(values)


def extract(
    model: onnx.ModelProto, outputs: Sequence[str], inputs: Sequence[onnx.ValueInfoProto] = ()
) -> onnx.ModelProto:
    """The part of a model that computes `outputs`; `inputs` replace what computed them."""
    source, cuts = model.graph, {value.name for value in inputs}
    needed = upstream(source, outputs, cuts) - cuts
    part = onnx.ModelProto(opset_import=model.opset_import, functions=model.functions)
    graph = part.graph
    part.ir_version, graph.name = model.ir_version, source.name
    graph.node.extend(node for node in source.node if needed.intersection(node.output))
    graph.input.extend([*inputs, *(value for value in source.input if value.name in needed)])
    graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in needed)
    graph.sparse_initializer.extend(t for t in source.sparse_initializer if t.values.name in needed)
    set_outputs(graph, outputs)
    return part


def part_after(
    model: onnx.ModelProto, cuts: Mapping[str, np.dtype[Any]], also: Sequence[str] = ()
) -> onnx.ModelProto:
    """The model with the tensors `cuts` as inputs of any shape, and `also` as further outputs."""
    kinds = {name: helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in cuts.items()}
    inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
    return extract(model, [*(value.name for value in model.graph.output), *also], inputs)
