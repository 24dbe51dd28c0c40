"""Putting the preprocessing in front of a detector."""

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.graphs import Graph, Value
from onnxpost.graphs.frames.preprocess import Placement, place, prepare
from onnxpost.model.interface import ImageInput, image_input
from onnxpost.spec.options import FRAME_INPUT, Options


def canvas_input(model: onnx.ModelProto, options: Options) -> ImageInput:
    """A detector's image input, with the size that images are fitted to."""
    if (image := image_input(model, options.size)) is None:
        raise OnnxpostError(
            "this model takes no image (an input [B, 3, H, W] or [B, H, W, 3]): leave out the "
            "images, --preprocess and --size"
        )
    if options.size not in (None, image.size):
        height, width = image.size
        raise OnnxpostError(f"this detector takes only {height},{width}: leave out --size")
    return image


def declare_frames(graph: Graph, image: ImageInput, options: Options) -> tuple[Value, Placement]:
    """Declare the uint8 input. Returns the tensor for the detector, and where the frames lie."""
    pixels, placement = _prepared(graph, image, options)
    planes = [1 if image.grey else 3, *image.size]
    with graph.scope("preprocess"):
        # OpenVINO loses the shape in an If, and then gets some convolutions wrong.
        sizes = [*planes[1:], planes[0]] if image.channels_last else planes
        return pixels.reshape(
            image.shape[0] if isinstance(image.shape[0], int) else -1, *sizes
        ), placement


def _prepared(graph: Graph, image: ImageInput, options: Options) -> tuple[Value, Placement]:
    shape = [image.shape[0] or "batch", "frame_height", "frame_width", len(options.pixels)]
    frames = graph.input(FRAME_INPUT, shape, np.uint8)
    with graph.scope("preprocess"):
        placement = place(frames, image.size, options.fit)
        pixels = prepare(frames, placement, options, image.grey)
        if image.channels_last:
            pixels = pixels.transpose(0, 2, 3, 1)
        if image.dtype.kind != "f":
            pixels = graph.op("Round", pixels)
        return pixels.astype(image.dtype), placement


def preprocessing_model(image: ImageInput, options: Options) -> onnx.ModelProto:
    """The preprocessing alone: from the input `image` to the output `pixels`."""
    graph = Graph()
    graph.output("pixels", _prepared(graph, image, options)[0])
    return graph.to_model()
