"""Checking that a rewritten model suits the wanted shape, and agrees with its original."""

import math
from collections.abc import Mapping

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.model.runtime import RuntimeRefusal, Session, Tensors, same_but_for_rounding
from onnxpost.rewrite.axes import BATCH, CannotRewrite, Side, length
from onnxpost.rewrite.resizing.tracer import Tracer

_OTHER_SIZE = {"H": 256, "W": 384}  # multiples of every usual stride


def prove(
    original: onnx.ModelProto, dynamic: onnx.ModelProto, tracer: Tracer, wanted: Mapping[str, int]
) -> None:
    """Raise CannotRewrite unless all of these hold.

    At the exported size, `dynamic` gives the original's outputs. At the `wanted` size, or at
    another one if it is to take any, they have the shapes that the rewrite derived. Each image of a
    batch gets what it gets alone.
    """
    image, feeds, exported = tracer.image, tracer.feeds, tracer.exported
    other = exported | {dim: wanted.get(dim, side) for dim, side in _OTHER_SIZE.items()}

    def feeds_for(dims: Mapping[str, int], seed: int = 0) -> Tensors:
        shapes = {name: [length(axis, dims) for axis in tracer.traced[name]] for name in feeds}
        pixels = np.random.default_rng(seed).permutation(feeds[image.name].ravel())
        given = feeds | {image.name: pixels}
        return {name: np.resize(given[name], shape) for name, shape in shapes.items()}

    try:
        run, expected = Session(dynamic), Session(original)
        _compare(run(feeds), expected(feeds), "at the exported size")
        if other != exported:
            found = run(feeds_for(other))
            for name in found.keys() & tracer.traced.keys():
                if [*found[name].shape] != [length(axis, other) for axis in tracer.traced[name]]:
                    raise CannotRewrite(f"The shape of {name} does not follow the input's")
            if not image.fixed_size:
                _compare(found, expected(feeds_for(other)), "at another size")
        if tracer.traced[image.name][0] == (BATCH,):
            for node in (n for n in dynamic.graph.node if n.op_type == "DynamicQuantizeLinear"):
                raise CannotRewrite(
                    f"{node.op_type} {node.name}: it takes one scale for the whole batch, so each "
                    "image would change the detections of the others"
                )
            singles = [feeds_for(other | {"B": 1}, seed) for seed in range(exported["B"] + 1)]
            together = feeds_for(other | {"B": len(singles)})
            together[image.name] = np.concatenate([each[image.name] for each in singles])
            alone = [run(each) for each in singles]
            names = [name for name in alone[0] if name in tracer.traced]
            stacked = {name: np.concatenate([each[name] for each in alone]) for name in names}
            _compare(run(together), stacked, "in a batch")
    except RuntimeRefusal as refusal:
        raise CannotRewrite(f"Once rewritten, {refusal}") from None


def refuse_clipping(tracer: Tracer) -> None:
    """A node that keeps coordinates inside the exported size would cut those of a larger one."""
    edges = [1, *(tracer.exported[dim] - inclusive for dim in "HW" for inclusive in (0, 1))]
    coordinates, constants = set(tracer.grids), tracer.tensors.keys() - tracer.traced.keys()
    for node in (node for node in tracer.graph.node if coordinates.intersection(node.input)):
        coordinates.update(node.output)
        bounds = {"Clip": node.input[2:], "Min": node.input}.get(node.op_type, ())
        if any(np.isin(tracer.tensors[name], edges).all() for name in constants & {*bounds}):
            cause = "it cuts boxes off at the exported size"
            raise CannotRewrite(f"{node.op_type} {node.name}: {cause}")


def refuse_indivisible(tracer: Tracer, before: dict[str, int], after: dict[str, int]) -> None:
    """Each stride that divides the export's side must divide the new one."""
    sides = {f for axes in tracer.traced.values() for a in axes for f in a if isinstance(f, Side)}
    fixed = [dim for dim in "HW" if dim in before and dim in after]
    dividing = [side for side in sides if side.dim in fixed and before[side.dim] % side.stride == 0]
    steps = {dim: math.lcm(*(side.stride for side in dividing if side.dim == dim)) for dim in fixed}
    if any(after[dim] % step for dim, step in steps.items()):
        ways = math.floor, math.ceil
        sizes = ([max(rounded(after[d] / s), 1) * s for d, s in steps.items()] for rounded in ways)
        nearest = dict.fromkeys(",".join(map(str, size)) for size in sizes)
        raise OnnxpostError(
            f"this detector's strides need sides that are multiples of {max(steps.values())}: "
            f"use --size {' or --size '.join(nearest)}"
        )


def _compare(found: Tensors, expected: Tensors, where: str) -> None:
    for name, values in expected.items():
        gained_batch_axis = found[name].shape == (1, *values.shape)
        if not same_but_for_rounding(found[name][0] if gained_batch_axis else found[name], values):
            raise CannotRewrite(f"Once rewritten, its output {name} is wrong {where}")
