"""Making a model's feeds from an image."""

import numpy as np
import onnx
from PIL import Image

from onnxpost.errors import OnnxpostError
from onnxpost.inference.frames import checked_frame, frame_size, from_rgb
from onnxpost.inference.framing import Framing
from onnxpost.model.interface import image_input, why_no_image
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import declared_shape, required_inputs
from onnxpost.rewrite.splicing.frames import preprocessing_model
from onnxpost.spec.options import FRAME_INPUT, TUNABLE_INPUTS, Options
from onnxpost.spec.pixels import Camera
from onnxpost.spec.recipe import find_recipe
from onnxpost.spec.tiles import refuse_too_many_tiles
from onnxpost.utils.images import ImageSource, Pixels, read_image


class Preparer:
    """Makes the input of a detector, bare or spliced, from an image, as `options` say."""

    def __init__(self, model: onnx.ModelProto, options: Options, threads: int = 0) -> None:
        self._options = options
        self.camera = Camera()
        self._session, known = None, {*TUNABLE_INPUTS.values()}
        if options.preprocess and find_recipe(model) is not None:
            (frames,) = (value for value in model.graph.input if value.name == FRAME_INPUT)
            self.camera, batch = options.camera, declared_shape(frames)[0]
            known.add(FRAME_INPUT)
        elif (image := image_input(model, options.size)) is not None:
            self._image, batch = image, image.batch
            self._session = Session(preprocessing_model(image, options.for_photos), threads)
            known |= {image.name, *(extra.name for extra in image.extras)}
        else:
            raise OnnxpostError(f"{why_no_image(model)}: feed it yourself with onnxruntime")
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
        if isinstance(image, np.ndarray):
            frame = checked_frame(image, self.camera)
            size = shown = frame_size(frame, self.camera)
        else:
            rgb = read_image(image)
            size, (rgb, shown) = (rgb.shape[0], rgb.shape[1]), self._in_frame(rgb)
            frame = from_rgb(rgb, self.camera)
        refuse_too_many_tiles(shown, self._options)
        frames = np.ascontiguousarray(np.broadcast_to(frame, (self.fixed_batch or 1, *frame.shape)))
        if self._session is None:
            canvas = frame_size(frame, self.camera)
            return {FRAME_INPUT: frames}, Framing(size, canvas, (0, 0), shown)
        feeds = self._session({FRAME_INPUT: frames})
        top, left, height, width = feeds.pop("placement").tolist()
        feeds[self._image.name] = feeds.pop("pixels")
        return feeds, Framing(size, self._image.size_in(feeds), (top, left), (height, width))

    def _in_frame(self, rgb: Pixels) -> tuple[Pixels, tuple[int, int]]:
        """A photo scaled into the top left of a fixed frame, and the size that it has there."""
        size = rgb.shape[0], rgb.shape[1]
        frame = self.camera.turned(self.camera.size) if self.camera.size else size
        if frame == size:
            return rgb, size
        gain = min(np.divide(frame, size))
        height, width = (max(round(side * gain), 1) for side in size)
        fill = self._options.fill_colour[:: -1 if self._options.channels == "bgr" else 1]
        canvas = Image.new("RGB", frame[::-1], tuple(map(round, fill)))
        canvas.paste(Image.fromarray(rgb).resize((width, height), Image.Resampling.BILINEAR))
        return np.asarray(canvas), (height, width)
