"""Random graphs, disguises that change nothing in them, and mutations that change one thing."""

import itertools
import re
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxpost.model.structure import all_graphs, copy_of

UNARY, BINARY = ["Relu", "Neg", "Abs", "LeakyRelu"], ["Add", "Sub", "Mul"]


def declare(name, element=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, [16])


def model_of(nodes, inputs=("x",), outputs=("y",), constants=(), functions=()):
    graph = helper.make_graph(
        nodes, "g", [*map(declare, inputs)], [*map(declare, outputs)], list(constants)
    )
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8, functions=functions)


def chain(operators):
    names = ["x", *(f"t{index}" for index in range(len(operators) - 1)), "y"]
    steps = zip(operators, names, names[1:], strict=False)
    return model_of([helper.make_node(op, [source], [target]) for op, source, target in steps])


def fan(operators, joined=True):
    """Branches of two nodes each, which only their place in a Sum tells apart, if anything."""
    nodes = [helper.make_node("Relu", ["x"], [f"r{i}"]) for i in range(len(operators))]
    nodes += [helper.make_node(op, [f"r{i}"], [f"t{i}"]) for i, op in enumerate(operators)]
    ends = [f"t{i}" for i in range(len(operators))] if joined else ["x"]
    return model_of([*nodes, helper.make_node("Sum", ends, ["y"])])


def random_model(rng, size=30):
    """Few operators, so that twins abound; with dead nodes, nested bodies and a function."""
    numbers = itertools.count()

    def body(size, visible, depth, calls=True):
        nodes, visible = [], list(visible)

        def pick():
            return visible[-min(int(rng.expovariate(0.4)) + 1, len(visible))]

        for _ in range(size):
            name, roll = f"n{next(numbers)}", rng.random()
            if roll < 0.08 and depth < 2:
                ports = [f"{name}_{each}" for each in ("trip", "going", "state")]
                inner = subgraph([*visible, ports[2]], depth, calls, ports, [ports[1]])
                node = helper.make_node("Loop", ["", "", pick()], [name], name, body=inner)
            elif roll < 0.12 and depth < 2:
                branches = {
                    k: subgraph(visible, depth, calls) for k in ("then_branch", "else_branch")
                }
                node = helper.make_node("If", [pick()], [name], name, **branches)
            elif roll < 0.3:
                values = np.float32([rng.randint(1, 3)] * rng.choice([1, 16]))
                tensor = numpy_helper.from_array(values)
                nodes.append(helper.make_node("Constant", [], [f"{name}_c"], value=tensor))
                node = helper.make_node(rng.choice(BINARY), [pick(), f"{name}_c"], [name], name)
            elif roll < 0.35 and calls:
                node = helper.make_node("F", [pick()], [name], name, domain="local")
            elif roll < 0.65:
                node = helper.make_node(rng.choice(BINARY), [pick(), pick()], [name], name)
            else:
                op = rng.choice(UNARY)
                attributes = {"alpha": 0.5} if op == "LeakyRelu" else {}
                node = helper.make_node(op, [pick()], [name], name, **attributes)
            nodes.append(node)
            visible.append(name)
        return nodes

    def subgraph(visible, depth, calls, inputs=(), outputs=()):
        nodes = body(rng.randint(2, 6), visible, depth + 1, calls)
        outputs = [*outputs, nodes[-1].output[0]]
        return helper.make_graph(nodes, "b", [*map(declare, inputs)], [*map(declare, outputs)])

    inner = body(4, ["p"], 1, calls=False)
    function = helper.make_function("local", "F", ["p"], inner[-1].output, inner, [])
    nodes = body(size, ["x", "z"], 0)
    nodes.append(helper.make_node("Identity", nodes[-1].output, ["y"], "last"))
    return model_of(nodes, ["x", "z"], functions=[function])


def bodies(model):
    """Every graph and function, at any depth."""
    found = all_graphs(model.graph)
    for function in model.functions:
        found += [function, *all_graphs(function)[1:]]
    return found


def _reorder(items, rng):
    shuffled = rng.sample(
        [type(item).FromString(item.SerializeToString()) for item in items], len(items)
    )
    del items[:]
    items.extend(shuffled)


def disguised(model, rng, keep_node_names=False):
    """Other inner names, any order of nodes and attributes, and constants stored the other way."""
    model = copy_of(model)
    names = {v.name: v.name for v in (*model.graph.input, *model.graph.output)} | {"": ""}

    def new(name):
        return names.setdefault(name, f"t{rng.getrandbits(60):x}")

    for body in reversed(bodies(model)):
        if isinstance(body, onnx.GraphProto):
            _restore_constants(body, rng)
            for item in (*body.input, *body.output, *body.initializer):
                item.name = new(item.name)
            body.ClearField("value_info")
        else:
            body.input[:], body.output[:] = map(new, list(body.input)), map(new, list(body.output))
        for node in body.node:
            node.input[:], node.output[:] = [*map(new, node.input)], [*map(new, node.output)]
            node.name = node.name if keep_node_names else rng.choice(["", new(node.name)])
            _reorder(node.attribute, rng)
        _reorder(body.node, rng)
    return model


def _restore_constants(graph, rng):
    inputs = {value.name for value in graph.input}
    nodes, tensors = [], []
    for tensor in graph.initializer:
        if tensor.name in inputs or rng.random() < 0.5:
            tensors.append(tensor)
        else:
            nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t") and rng.random() < 0.5:
            node.attribute[0].t.name = node.output[0]
            tensors.append(node.attribute[0].t)
        else:
            nodes.append(node)
    rebuilt = onnx.GraphProto(node=nodes, initializer=tensors)
    for name in ("node", "initializer"):
        graph.ClearField(name)
        getattr(graph, name).extend(getattr(rebuilt, name))


class Mutant(NamedTuple):
    model: onnx.ModelProto
    place: str  # the name of the node that changed


MUTATIONS = ["operator", "attribute", "constant", "swap", "rewire", "insert", "delete"]


def mutated(model, kind, rng):
    """The model with one change of this kind at a random node; None if it offers no such place."""
    model = copy_of(model)
    sites = [(b, i) for b in bodies(model) for i, n in enumerate(b.node) if n.op_type != "Constant"]
    for body, index in rng.sample(sites, len(sites)):
        if (place := _mutate(body, index, kind, rng)) is not None:
            return Mutant(model, place)
    return None


def _mutate(body, index, kind, rng):
    node = body.node[index]
    name, inputs = node.name, list(node.input)
    constants = {n.output[0]: n.attribute[0].t for n in body.node if n.op_type == "Constant"}
    constants |= {tensor.name: tensor for tensor in getattr(body, "initializer", ())}
    wires = [port for port, source in enumerate(inputs) if source and source not in constants]
    numeric = [a for a in node.attribute if a.type in (a.FLOAT, a.INT)]
    earlier = [n.output[0] for n in body.node[:index] if n.op_type != "Constant"]
    returned = [getattr(value, "name", value) for value in body.output]
    if kind == "operator":
        node.op_type = "Max" if node.op_type != "Max" else "Min"
    elif kind == "attribute" and numeric:
        attribute = rng.choice(numeric)
        field = "f" if attribute.type == attribute.FLOAT else "i"
        setattr(attribute, field, getattr(attribute, field) + 1)
    elif kind == "constant" and (stored := [constants[i] for i in inputs if i in constants]):
        tensor = rng.choice(stored)
        if not (values := numpy_helper.to_array(tensor).copy()).size:
            return None
        at = rng.randrange(values.size)
        values.flat[at] = 0 if values.flat[at] else 1
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    elif kind == "swap" and wires and len(inputs) > 1 and inputs[wires[0]] != inputs[wires[0] - 1]:
        port = wires[0]
        node.input[port], node.input[port - 1] = inputs[port - 1], inputs[port]
    elif kind == "rewire" and wires and (others := [n for n in earlier if n not in inputs]):
        node.input[rng.choice(wires)] = rng.choice(others)
    elif kind == "insert" and wires:
        port, name = rng.choice(wires), f"inserted{rng.getrandbits(32)}"
        node.input[port] = name
        body.node.insert(
            index, helper.make_node(rng.choice(UNARY[:3]), [inputs[port]], [name], name)
        )
    elif kind == "delete" and wires and len(node.output) == 1 and node.output[0] not in returned:
        for reader in (each for graph in all_graphs(body) for each in graph.node):
            reader.input[:] = [inputs[wires[0]] if i == node.output[0] else i for i in reader.input]
        del body.node[index]
    else:
        return None
    return name


def with_tensor(model, name, change):
    """A copy in which `change` has given the initializer or Constant `name` other values."""
    model = copy_of(model)
    constants = {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}
    tensor = (constants | {tensor.name: tensor for tensor in model.graph.initializer})[name]
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype), tensor.name))
    return model


def retrained(model, spread=0.001, names=r"weight|bias|onnx::Conv"):
    """A copy with noise on the tensors that the exporter named as parameters, but for a DFL's."""
    model, rng = copy_of(model), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if re.search(names, tensor.name) and not re.search("dfl|shape", tensor.name):
            values = numpy_helper.to_array(tensor)
            noisy = np.asarray(values * rng.normal(1, spread, values.shape), values.dtype)
            tensor.CopyFrom(numpy_helper.from_array(noisy, tensor.name))
    return model
