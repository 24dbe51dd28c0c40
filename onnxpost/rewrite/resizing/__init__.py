"""Rewriting an export of fixed shape for another size or batch, from its graph alone.

1. The model runs once, which gives the shape of every tensor.
2. The `rules` go through its nodes and describe each axis by a formula in the input's batch,
   height and width (`axes`). Every constant that depends on such an axis is replaced by nodes that
   compute it: the targets of Reshape and Resize, the bounds of Slice, TopK's k, and `grids`.
3. The `proof` compares that dynamic model with the original.
4. For a fixed size, the new constants are computed once and stored.
"""

import math
import operator

import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.model.feeds import made_up_feeds
from onnxpost.model.interface import image_input
from onnxpost.model.structure import inlined
from onnxpost.rewrite.axes import CannotRewrite, Side
from onnxpost.rewrite.resizing.proof import prove
from onnxpost.rewrite.resizing.rewrite import clips, make_dynamic, with_lengths
from onnxpost.rewrite.resizing.tracer import Tracer
from onnxpost.spec.options import Options


def resize(model: onnx.ModelProto, options: Options) -> onnx.ModelProto:
    """The detector rewritten for the options' size and batch, or for any size if the fit is tight.

    It is the model itself if that takes them already.
    `model` must declare its true input shape, as `Probe.model` does, and have opset 11 or later.
    Tensors keep their names and units; for another batch, an output without a batch axis gets one.
    Raises OnnxpostError, naming the node or the nearest sizes, if it cannot be done.

    >>> import onnx
    >>> from onnxpost.spec.options import Options
    >>> resized = resize(onnx.load("yolov8n.onnx"), Options(batch=4))
    >>> resized.graph.output[0].type.tensor_type.shape.dim[0].dim_value
    4
    """
    if (image := image_input(model)) is None:
        if options.batch:
            raise OnnxpostError("--batch rewrites a detector that takes images: leave it out")
        return model
    if options.batch not in (None, 1) and not image.batched:
        raise OnnxpostError("this detector's input has no batch axis: leave out --batch")
    before = {dim: n for dim, axis in image.axes.items() if isinstance(n := image.shape[axis], int)}
    after = {dim: side for dim, side in _wanted(before, options).items() if dim in image.axes}
    if after == before:
        return model

    tracer = Tracer(inlined(model), image, made_up_feeds(model))
    try:
        dynamic = make_dynamic(tracer, image.axes.keys() - dict(before.items() & after.items()))
        _refuse_indivisible(tracer, before, after)
        grows = any(map(operator.gt, options.size or (), image.size))
        if grows and (clip := next(clips(tracer), None)):
            raise CannotRewrite(
                f"{clip.op_type} {clip.name}: it cuts boxes off at the exported size"
            )
        prove(model, dynamic, tracer, after)
    except CannotRewrite as error:
        flag = "--fit tight" if options.fit == "tight" else "--size"
        flag = flag if before.get("B") == after.get("B") else "--batch"
        raise OnnxpostError(
            f"cannot rewrite this detector for {flag}. {error}\n"
            f"Leave out {flag}, or export the detector again with the shape that you need"
        ) from None
    resized = with_lengths(tracer, dynamic, after)
    # Ultralytics' predictor feeds the size and the batch that the metadata states.
    stated = {"batch": after.get("B"), "imgsz": "H" in after and [after["H"], after.get("W")]}
    for entry in resized.metadata_props:
        entry.value = str(stated.get(entry.key) or entry.value)
    return resized


def _wanted(before: dict[str, int], options: Options) -> dict[str, int]:
    """The dims that are to be fixed, with their lengths."""
    after = dict(before)
    if options.fit == "tight":
        after = {dim: side for dim, side in after.items() if dim == "B"}
    elif options.size:
        after |= {dim: side for dim, side in zip("HW", options.size, strict=True) if dim in before}
    if options.batch == "any":
        after.pop("B", None)
    elif options.batch:
        after["B"] = options.batch
    return after


def _refuse_indivisible(tracer: Tracer, before: dict[str, int], after: dict[str, int]) -> None:
    """Each stride that divides the export's side must divide the new one."""
    sides = {f for axes in tracer.traced.values() for a in axes for f in a if isinstance(f, Side)}
    steps = {
        dim: math.lcm(*(s.stride for s in sides if s.dim == dim and before[dim] % s.stride == 0))
        for dim in "HW"
        if dim in before and dim in after
    }
    if any(after[dim] % step for dim, step in steps.items()):
        nearest = {
            ",".join(str(max(rounded(after[d] / s), 1) * s) for d, s in steps.items()): None
            for rounded in (math.floor, math.ceil)
        }
        raise OnnxpostError(
            f"this detector's strides need sides that are multiples of {max(steps.values())}: "
            f"use --size {' or --size '.join(nearest)}"
        )
