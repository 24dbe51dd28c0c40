"""How each operator passes on the axes of its inputs, and which of its constants must follow.

A rule takes a node, changes it in place where it has a length baked in, and returns the axes of
its outputs.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
import onnx
from onnx import numpy_helper

from onnxpost.graphs import ops
from onnxpost.graphs.core.emit import tensor_type
from onnxpost.graphs.core.value import Size
from onnxpost.model.operators import QUANTISED_OPERANDS
from onnxpost.model.structure import LARGEST_SHAPE_CONSTANT, attributes_of
from onnxpost.rewrite import axes as formulas
from onnxpost.rewrite.axes import BATCH, AtMost, Axis, CannotRewrite, Concatenated, length, varies
from onnxpost.rewrite.resizing.grids import continue_grid
from onnxpost.rewrite.resizing.tracer import Tracer

Outputs = list[list[Axis]]


def inferred(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    """Any operator with no length baked in: ONNX's shape inference shows where the axes go."""
    inputs = list(filter(None, node.input))
    symbols = {repr(axis): axis for name in inputs for axis in tracer.axes(name) if varies(axis)}
    types, constants, found = {}, {}, {}
    for name in inputs:
        axes = tracer.axes(name)
        shape = [repr(axis) if varies(axis) else length(axis, tracer.exported) for axis in axes]
        types[name] = tensor_type(tracer.tensors[name].dtype, shape)
        if name not in tracer.traced and tracer.tensors[name].size <= LARGEST_SHAPE_CONSTANT:
            constants[name] = numpy_helper.from_array(tracer.tensors[name], name)
    with suppress(onnx.defs.SchemaError, onnx.shape_inference.InferenceError):
        schema = onnx.defs.get_schema(node.op_type, tracer.builder.opset, node.domain)
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, constants)
    results = []
    for name in filter(None, node.output):
        axes = _aligned(tracer, node, name)
        for at, dim in enumerate(found[name].tensor_type.shape.dim if name in found else ()):
            axes[at] = (dim.dim_value,) if dim.dim_value else symbols.get(dim.dim_param, axes[at])
        results.append(axes)
    return results


def _aligned(tracer: Tracer, node: onnx.NodeProto, output: str) -> list[Axis]:
    """Each axis of an output is that of an input with the same length, counted from the last."""
    shape = tracer.shape(output)
    axes: list[Axis] = [(side,) for side in shape]
    for name in reversed([name for name in node.input if name in tracer.traced]):
        for at in range(-min(len(axes), len(tracer.shape(name))), 0):
            if varies(own := tracer.axes(name)[at]) and tracer.shape(name)[at] == shape[at]:
                axes[at] = own
    return axes


def broadcasting(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    axes = _aligned(tracer, node, node.output[0])
    # A constant of length 1 broadcasts to any length.
    wide = [axis if length(axis, tracer.exported) != 1 else (1,) for axis in axes]
    for index in (index for index, name in enumerate(node.input) if name):
        continue_grid(tracer, node, index, wide)
    return [axes]


def concat(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    operands = range(len(node.input))[QUANTISED_OPERANDS.get(node.op_type, slice(None))]
    axes, at = _aligned(tracer, node, node.output[0]), attributes_of(node)["axis"]
    parts = [tracer.axes(node.input[index])[at] for index in operands]
    axes[at] = (tracer.shape(node.output[0])[at],)
    for index in operands:
        continue_grid(tracer, node, index, axes)
    if any(map(varies, parts)):
        axes[at] = (Concatenated(tuple(parts)),)
    return [axes]


def sliding(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    """Convolutions, pooling, padding and rearranged blocks: sides change by a known factor."""
    axes, shape = tracer.axes(node.input[0]), tracer.shape(node.output[0])
    spatial = tracer.shape(node.input[0])[2:]
    kernel = tuple(attributes_of(node).get("kernel_shape", ()))
    if node.op_type in ("AveragePool", "MaxPool") and kernel == spatial and {*shape[2:]} == {1}:
        # Adaptive pooling, exported for one size.
        tracer.become(node, f"Global{node.op_type}", node.input[0])
        return [[*axes[:2], *((side,) for side in shape[2:])]]
    block = attributes_of(node).get("blocksize", 1)
    strides = [1, 1, *attributes_of(node).get("strides", [block] * len(spatial))]
    power = 1 if node.op_type in ("ConvTranspose", "DepthToSpace") else -1
    return [_scaled(tracer, axes, [Fraction(stride) ** power for stride in strides], shape)]


def resize(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    before, after = tracer.shape(node.input[0]), tracer.shape(node.output[0])
    ratios = [(round(new / old), round(old / new)) for old, new in zip(before, after, strict=True)]
    scales = [Fraction(max(up, 1), max(down, 1)) for up, down in ratios]
    axes = _scaled(tracer, tracer.axes(node.input[0]), scales, after)
    if any(node.input[3:]):
        named = attributes_of(node).get("axes", range(len(axes)))
        node.input[3] = tracer.lengths([axes[at] for at in named])
    return [axes]


def _scaled(
    tracer: Tracer, axes: Sequence[Axis], scales: Sequence[Fraction], shape: Sequence[int]
) -> list[Axis]:
    return [
        formulas.rescaled(axis, scale, side, tracer.exported) if varies(axis) else (side,)
        for axis, scale, side in zip(axes, scales, shape, strict=False)
    ]


def reshape(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    shape = tracer.shape(node.output[0])
    axes = formulas.reshaped(tracer.axes(node.input[0]), shape, tracer.exported)
    tracer.become(node, "Reshape", node.input[0], tracer.lengths(axes))
    return [axes]


def slice_(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    (source, bounds, *_), axes = node.input, tracer.axes(node.input[0])
    given = {at: tracer.tensors[name].tolist() for at, name in enumerate(node.input) if at and name}
    starts, ends, count = given[1], given[2], len(given[1])
    sliced, steps = given.get(3, range(count)), given.get(4, [1] * count)
    for index, (at, step) in enumerate(zip(sliced, steps, strict=True)):
        if varies(axes[at]):
            taken = range(tracer.shape(source)[at])[starts[index] : ends[index] : step]
            starts[index], ends[index], axes[at] = _cut(tracer, axes[at], taken)
            dtype = tracer.tensors[bounds].dtype  # TensorFlow's are int32, like its axes
            packed = (tracer.builder.pack(each).astype(dtype) for each in (starts, ends))
            node.input[1:3] = map(tracer.name_of, packed)
        else:
            axes[at] = (tracer.shape(node.output[0])[at],)
    return [axes]


def split(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    source, at = node.input[0], attributes_of(node).get("axis", 0)
    if not varies(tracer.axes(source)[at]):
        return [_aligned(tracer, node, name) for name in node.output]
    # Slices, since old opsets hold the lengths of a Split in an attribute.
    results, slices = [], []
    with tracer.before(node):
        for span in pairwise([0, *accumulate(tracer.shape(name)[at] for name in node.output)]):
            results.append(axes := tracer.axes(source))
            start, end, axes[at] = _cut(tracer, axes[at], range(*span))
            bounds = (tracer.name_of([bound]) for bound in (start, end, at))
            slices.append(tracer.add("Slice", source, *bounds))
    tracer.replace(node, slices)
    return results


def _cut(tracer: Tracer, axis: Axis, taken: range) -> tuple[Size, Size, Axis]:
    """The start, end and axis of what is `taken`: some levels, or a side without its margin."""
    whole = length(axis, tracer.exported)
    match axis:
        case (Concatenated(levels),) if taken.step == 1:
            old, new = formulas.spans(levels, tracer.exported), formulas.spans(levels, tracer.dims)
            kept = [at for at, span in enumerate(old) if span.start in taken]
            if kept and (old[kept[0]].start, old[kept[-1]].stop) == (taken.start, taken.stop):
                part = levels[kept[0] : kept[-1] + 1]
                own = part[0] if len(part) == 1 else (Concatenated(part),)
                return new[kept[0]].start, new[kept[-1]].stop, own
    if taken.step < 0 or 2 * len(taken) * taken.step <= whole:
        raise CannotRewrite("it takes a fixed range of cells")
    end = length(axis, tracer.dims) - (whole - taken.stop)
    inner = formulas.rescaled(axis, Fraction(1, taken.step), len(taken), tracer.exported)
    return taken.start, end, inner


def top_k(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    axes, at = tracer.axes(node.input[0]), attributes_of(node).get("axis", -1)
    k = tracer.shape(node.output[0])[at]
    # The best k pairs of k anchors and all classes: exporters lower both counts together.
    earlier = [each for each in axes[at] if isinstance(each, AtMost) and each.k == k]
    axes[at] = (next(iter(earlier), AtMost(k, axes[at])) if varies(axes[at]) else k,)
    node.input[1] = tracer.lengths([axes[at]])
    return [axes, axes]


def gather(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    (source, indices), at = node.input, attributes_of(node).get("axis", 0)
    if source not in tracer.traced:
        return _look_up(tracer, node, at)
    axis = tracer.axes(source)[at]
    if varies(axis) and indices not in tracer.traced:
        if tracer.shape(source)[at] > 1:
            raise CannotRewrite("it takes cells by their numbers")
        return reshape(tracer, node)  # it drops a batch axis
    result = inferred(tracer, node)
    per_image = node.op_type == "Gather" and tracer.axes(indices)[:1] == [(BATCH,)]
    if per_image and axis[:1] == (BATCH,) and tracer.exported["B"] == 1:
        # The rows of all images lie on one axis, and the exporter dropped the offset of 0.
        offsets = ops.arange(tracer.builder, tracer.dims["B"]) * length(axis[1:], tracer.dims)
        offsets = offsets.reshape(-1, *[1] * (len(tracer.shape(indices)) - 1))
        with tracer.before(node):
            shifts = tracer.name_of(offsets.astype(tracer.tensors[indices].dtype))
            node.input[1] = tracer.add("Add", indices, shifts)
    return result


def _look_up(tracer: Tracer, node: onnx.NodeProto, at: int) -> Outputs:
    """A constant that is read at computed indices, as anchors are after TopK, is a grid too."""
    known = [axis for axes in tracer.traced.values() for axis in axes if varies(axis)]
    by_length = {length(axis, tracer.exported): axis for axis in known}
    axes = tracer.axes(node.input[1 if node.op_type == "GatherElements" else 0])
    rows = tracer.shape(node.input[0])[at]
    axes[at] = by_length.get(rows, (rows,))
    continue_grid(tracer, node, 0, axes)
    if node.op_type == "GatherElements":
        return [tracer.axes(node.input[1])]
    return inferred(tracer, node)


def expand(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    axes = _aligned(tracer, node, node.output[0])
    node.input[1] = tracer.lengths(axes)
    return [axes]


def scatter(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    """`x[..., a:b] = y`, which PyTorch exports with the coordinates of every value of `y`."""
    axes, indices = tracer.axes(node.input[2]), tracer.tensors[node.input[1]]
    coordinates, counts = np.indices(indices.shape[:-1]), axes[: indices.ndim - 1]
    varying = [at for at, axis in enumerate(counts) if varies(axis)]
    moves = any((indices[..., at] != coordinates[at]).any() for at in varying)
    if moves or node.input[1] in tracer.traced:
        raise CannotRewrite("it writes to cells by their numbers")
    first = indices[tuple(slice(1 if varies(axis) else None) for axis in counts)]
    rebuilt = tracer.builder.constant(first, np.int64)
    for at in varying:
        steps = ops.arange(tracer.builder, length(counts[at], tracer.dims))
        steps = steps.reshape(-1, *[1] * (len(counts) - at))
        rebuilt = rebuilt + steps * np.eye(indices.shape[-1], dtype=np.int64)[at]
    node.input[1] = tracer.name_of(rebuilt)
    continue_grid(tracer, node, 0, axes)
    return [_aligned(tracer, node, node.output[0])]


def matrix_product(tracer: Tracer, node: onnx.NodeProto) -> Outputs:
    left, right = (tracer.axes(name) for name in node.input[:2])
    rows = 0 if node.op_type == "Gemm" and attributes_of(node).get("transA") else -1
    columns = -1 if attributes_of(node).get("transB") or len(right) == 1 else -2
    if varies(left[rows]) != varies(right[columns]):
        raise CannotRewrite("it is a dense layer, with a weight for each cell")
    return inferred(tracer, node)


_OPERATORS = {
    broadcasting: "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul "
    "Or Pow PRelu QLinearAdd QLinearMul Sub Sum Where",
    concat: "Concat QLinearConcat",
    sliding: "AveragePool Conv ConvInteger ConvTranspose DepthToSpace FusedConv LpPool MaxPool Pad "
    "QLinearAveragePool QLinearConv SpaceToDepth",
    resize: "Resize",
    reshape: "Flatten Reshape Squeeze",
    slice_: "Slice",
    split: "Split",
    top_k: "TopK",
    gather: "Gather GatherElements",
    expand: "Expand",
    scatter: "ScatterND",
    matrix_product: "Gemm MatMul MatMulInteger",
}
RULES: dict[str, Callable[[Tracer, onnx.NodeProto], Outputs]] = {
    op_type: rule for rule, names in _OPERATORS.items() for op_type in names.split()
}
