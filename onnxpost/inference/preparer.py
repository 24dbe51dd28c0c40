"""Making a model's feeds from an image, and mapping its detections back to that image."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image

from onnxpost.errors import OnnxpostError
from onnxpost.inference.frames import checked_frame, frame_size, from_rgb
from onnxpost.inference.result import Floats, Result
from onnxpost.model.interface import image_input, why_no_image
from onnxpost.model.runtime import Session, Tensors
from onnxpost.model.structure import declared_shape, required_inputs
from onnxpost.rewrite.splicing.frames import preprocessing_model
from onnxpost.spec.options import FRAME_INPUT, TUNABLE_INPUTS, Options
from onnxpost.spec.pixels import Camera
from onnxpost.spec.recipe import find_recipe
from onnxpost.spec.tiles import refuse_too_many_tiles
from onnxpost.utils.images import ImageSource, Pixels, read_image

Masks = NDArray[np.bool_]


class Framing(NamedTuple):
    """Where an image lies in the coordinates of a model's outputs. Every pair is (y, x)."""

    image: tuple[int, int]  # its own size
    canvas: tuple[int, int]  # the size of the detector's input
    corner: tuple[int, int]  # of the image on the canvas
    size: tuple[int, int]  # of the image on the canvas

    def result(self, padded: Tensors, index: int = 0, added: Tensors | None = None) -> Result:
        """One image of a batch in the padded layout, in that image's own pixels.

        `added` has that image's part of any further outputs.
        """
        boxes = self._points(padded["boxes"][index].reshape(-1, 2)).reshape(-1, 4)
        clipped = boxes.clip(0, np.array(self.image[::-1] * 2, np.float32))
        # A box wholly in the padding is no detection.
        count = padded["count"][index]
        shown = np.flatnonzero((clipped[:count, 2:] > clipped[:count, :2]).all(1))
        rows = shown if len(shown) < count else slice(count)
        found = Result.of(padded, index, rows)
        boxes = (boxes if "angles" in padded else clipped)[rows]
        keypoints = None if found.keypoints is None else self._points(found.keypoints)
        masks = None if found.masks is None else self._resized(found.masks)
        if masks is None and "prototypes" in padded:
            coefficients = padded["coefficients"][index, rows]
            masks = self._cropped(np.tensordot(coefficients, padded["prototypes"][index], 1), boxes)
        lengths, added = padded["scores"].shape[1:], added or {}
        extras = {name: x[rows] if x.shape[:1] == lengths else x for name, x in added.items()}
        return replace(found, boxes=boxes, keypoints=keypoints, masks=masks, extras=extras)

    def _points(self, points: Floats) -> Floats:
        mapped = points.copy()
        gain = np.divide(self.image, self.size)
        mapped[..., :2] = (points[..., :2] - self.corner[::-1]) * gain[::-1]
        return mapped

    def _cropped(self, logits: Floats, boxes: Floats) -> Masks:
        """Masks from logits [n, h, w] that cover the canvas: positive, and inside their boxes."""
        masks = np.zeros((len(boxes), *self.image), bool)
        for mask, plane, box in zip(masks, logits, boxes, strict=True):
            self._paint(mask, plane, np.ceil(box.reshape(2, 2)[:, ::-1]))
        return masks

    def _resized(self, masks: Masks) -> Masks:
        """Only the surroundings of each object are resized: most of a large mask is empty."""
        if self.size == self.image:
            (top, left), (height, width) = self.corner, self.size
            return masks[:, top : top + height, left : left + width]
        result = np.zeros((len(masks), *self.image), bool)
        for mask, target in zip(masks, result, strict=True):
            ys, xs = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
            if len(ys):
                extent = np.array([[xs[0] - 1, ys[0] - 1], [xs[-1] + 3, ys[-1] + 3]], np.float32)
                self._paint(target, mask - np.float32(0.5), self._points(extent)[:, ::-1])
        return result

    def _paint(self, mask: Masks, plane: Floats, corners: NDArray[Any]) -> None:
        """Between two corners of `mask`, set the pixels at which `plane` is positive."""
        start, stop = window = corners.astype(int).clip(0, self.image)
        if (stop > start).all():
            on_canvas = window * np.divide(self.size, self.image) + self.corner
            on_plane = np.minimum(on_canvas * np.divide(plane.shape, self.canvas), plane.shape)
            size, box = tuple(stop - start)[::-1], tuple(on_plane[:, ::-1].flat)
            part = Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR, box)
            mask[start[0] : stop[0], start[1] : stop[1]] = np.asarray(part) > 0


class Preparer:
    """Makes the input of a detector, bare or spliced, from an image, as `options` say."""

    def __init__(self, model: onnx.ModelProto, options: Options, threads: int = 0) -> None:
        self._options, self.camera = options, Camera()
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
