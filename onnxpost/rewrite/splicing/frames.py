"""Putting the preprocessing in front of a detector."""

import numpy as np
import onnx
from onnx import helper

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph, Value, ops
from onnxpost.graphs.core.fence import first_entry
from onnxpost.graphs.core.value import Size
from onnxpost.graphs.frames.formats import Frames, frame_input
from onnxpost.graphs.frames.preprocess import Placement, place, prepare
from onnxpost.model.interface import ExtraInput, ImageInput, image_input, why_no_image
from onnxpost.model.probe import Probe
from onnxpost.model.prune import without_inner_shapes
from onnxpost.model.structure import declared_shape, required_inputs
from onnxpost.spec.head import Head
from onnxpost.spec.options import Options


def canvas_input(model: onnx.ModelProto, options: Options) -> ImageInput:
    """A detector's image input, with the size that images are fitted to."""
    if (image := image_input(model, options.size)) is None:
        raise OnnxpostError(f"{why_no_image(model)}: leave out the images, --preprocess and --size")
    if options.size not in (None, image.size):
        height, width = image.size
        raise OnnxpostError(f"this detector takes only {height},{width}: leave out --size")
    if options.follows_frame and image.fixed_size:
        raise OnnxpostError(f"--fit {options.fit} needs a detector of any size: choose another fit")
    if options.follows_frame and not options.stride:
        raise OnnxpostError(
            f"--fit {options.fit} found no stride at whose multiples this detector runs: give it "
            "with --stride, or choose another fit"
        )
    return image


def with_settled_fit(options: Options, probe: Probe, head: Head) -> Options:
    """The options with the stride that their fit needs, and with no padding that does harm."""
    if probe.image and probe.image.ignores_padding and options.fit in ("letterbox", "tight"):
        # DETR was trained with padding on the right and below, and misplaces its boxes otherwise.
        unpadded = options.fit == "tight" and probe.least_stride == 1
        return options.replace(stride=1) if unpadded else options.replace(fit="corner")
    if not options.follows_frame:
        return options
    if stride := options.stride:
        needed = probe.stride or 1
        if stride % needed and not probe.runs_at((7 * stride, 5 * stride)):
            raise OnnxpostError(
                f"this detector does not run at every multiple of {stride}: leave out --stride, or "
                f"give a multiple of {needed}"
            )
        return options
    if options.fit == "native":
        return options.replace(stride=probe.least_stride)
    strides = head.priors.strides if head.priors else None
    return options.replace(stride=max([probe.stride or 0, *(strides or ())]) or None)


def with_fixed_shapes(probe: Probe, options: Options) -> Probe:
    """For `--portable`, the detector with a length for each dynamic axis: one image at its size."""
    graph, sample = probe.model.graph, probe.samples[0]
    shapes = [declared_shape(value) for value in (*required_inputs(graph), *graph.output)]
    is_fixed = all(isinstance(length, int) for shape in shapes for length in shape)
    if not options.portable or probe.image is None or is_fixed:
        return probe
    model, seen = without_inner_shapes(probe.model), sample.feeds | sample.tensors
    for value in (*required_inputs(model.graph), *model.graph.output):
        if value.name in seen:
            kind = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(kind, seen[value.name].shape))
    return Probe(model, probe.names)


def declare_frames(graph: Graph, image: ImageInput, options: Options) -> tuple[Value, Placement]:
    """Declare the uint8 input, and compute the detector's extra inputs from it.

    Returns the tensor for the detector's image input, and the placement that maps the detector's
    boxes back to the frames.
    """
    data = frame_input(graph, options.camera, image.batch)
    with graph.scope("preprocess"):
        if options.fixed_shapes:  # TensorRT takes uint8 only as the input of a Cast
            data = data.astype(np.float32)
        elif not options.frame:
            data = _of_unknown_size(data)
        frames = Frames(data, options.camera, options.channels)
        with graph.scope("place"):
            placement = place(graph, options.camera.turned(frames.size), image.size, options)
        pixels = _as_input(prepare(frames, placement, options, image.grey), image, placement)
        for extra in image.extras:
            graph.output(extra.name, _extra_input(extra, placement, data.size(0)))
        return pixels, placement.stretched() if image.ignores_padding else placement


def _of_unknown_size(frames: Value) -> Value:
    """The frames, behind a Reshape that changes nothing but whose lengths depend on a pixel.

    If an app fixes the frames' size, onnxruntime would otherwise infer shapes for every way of
    resizing, and refuse the model over those that do not suit that size.
    """
    zeros = first_entry(frames).reshape(1).astype(np.int64) * ([0] * frames.rank)
    return frames.graph.op("Reshape", frames, zeros, shape=frames.shape)


def _as_input(planes: Value, image: ImageInput, placement: Placement) -> Value:
    sizes = [1 if image.grey else 3, *placement.canvas]
    if image.channels_last:
        planes, sizes = planes.transpose(0, 2, 3, 1), [*sizes[1:], sizes[0]]
    if image.dtype.kind != "f":
        limits = np.iinfo(image.dtype)
        planes = ops.clip(planes.graph.op("Round", planes), limits.min, limits.max)
    batch = [image.batch if isinstance(image.batch, int) else -1] if image.batched else []
    if None in planes.shape:  # else onnxruntime would merge the Reshape below with a fence's
        planes = planes.graph.op("Flatten", planes)
    # OpenVINO loses the shape in an If, and then gets some convolutions wrong.
    return planes.astype(image.dtype).reshape(*batch, *sizes)


def _extra_input(extra: ExtraInput, placement: Placement, batch: Size) -> Value:
    if extra.role == "mask":
        values = placement.mask([n if isinstance(n, int) else None for n in extra.shape[-2:]])
    else:
        values = placement.graph.pack(extra.row(*placement.canvas))
    leading = [n if isinstance(n, int) else batch for n in extra.shape[: -values.rank]]
    sizes = [*leading, *map(values.size, range(values.rank))]
    return ops.broadcast_to(values, *sizes).astype(extra.dtype)


def preprocessing_model(image: ImageInput, options: Options) -> onnx.ModelProto:
    """The preprocessing alone, from the input `image` to the output `pixels`.

    It also gives the detector's extra inputs, and `placement`: the top, left, height and width of
    the part of the detector's coordinates that shows the frame.
    """
    graph = Graph()
    pixels, placement = declare_frames(graph, image, options)
    y, x = placement.y, placement.x
    graph.output("pixels", pixels)
    graph.output("placement", graph.pack([y.start, x.start, y.length, x.length]))
    return graph.to_model()
