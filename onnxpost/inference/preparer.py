"""Making a model's feeds from an image."""

import numpy as np
import onnx

from onnxpost.errors import OnnxpostError
from onnxpost.inference.frames import frame_size, read_frame
from onnxpost.inference.framing import Framing
from onnxpost.model.interface import image_input
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import declared_shape, required_inputs
from onnxpost.rewrite.splicing.frames import preprocessing_model
from onnxpost.spec.options import FRAME_INPUT, TUNABLE_INPUTS, Options, PixelFormat
from onnxpost.spec.recipe import find_recipe
from onnxpost.spec.tiles import refuse_too_many_tiles
from onnxpost.utils.images import ImageSource


class Preparer:
    """Makes the input of a detector, bare or spliced, from an image, as `options` say."""

    def __init__(self, model: onnx.ModelProto, options: Options, threads: int = 0) -> None:
        self._options = options
        self.pixels: PixelFormat = "rgb"
        self._session, known = None, {*TUNABLE_INPUTS.values()}
        if options.preprocess and find_recipe(model) is not None:
            (frames,) = (value for value in model.graph.input if value.name == FRAME_INPUT)
            self.pixels, batch = options.pixels, declared_shape(frames)[0]
            known.add(FRAME_INPUT)
        elif (image := image_input(model, options.size)) is not None:
            self._image, batch = image, image.batch
            own = options.replace(pixels="rgb", static=False)
            self._session = Session(preprocessing_model(image, own), threads)
            known |= {image.name, *(extra.name for extra in image.extras)}
        else:
            raise OnnxpostError(
                "this model takes no image, so feed it yourself with onnxruntime, or attach to a "
                "detector whose input is [B, 3, H, W] or [B, H, W, 3]"
            )
        if others := [each.name for each in required_inputs(model.graph) if each.name not in known]:
            raise OnnxpostError(
                f"beside an image this model takes {', '.join(others)}, which only you can give: "
                "feed it yourself with onnxruntime"
            )
        self.fixed_batch = batch if isinstance(batch, int) else None

    def __call__(self, image: ImageSource) -> tuple[Tensors, Framing]:
        """The feeds, and the framing whose `result` maps padded outputs back to the image.

        A fixed batch is filled with copies.
        """
        frame, size = read_frame(image, self.pixels)
        refuse_too_many_tiles(size, self._options)
        frames = np.ascontiguousarray(np.broadcast_to(frame, (self.fixed_batch or 1, *frame.shape)))
        if self._session is None:
            return {FRAME_INPUT: frames}, Framing(
                size, frame_size(frame, self.pixels), (0, 0), size
            )
        feeds = self._session({FRAME_INPUT: frames})
        top, left, height, width = feeds.pop("placement").tolist()
        feeds[self._image.name] = feeds.pop("pixels")
        return feeds, Framing(size, self._image.size_in(feeds), (top, left), (height, width))
