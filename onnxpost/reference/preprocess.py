"""From a frame's pixels to a detector's input."""

import numpy as np

from onnxpost.options import Options
from onnxpost.reference.arrays import Array


def placement(
    frame: tuple[int, int], canvas: tuple[int, int], fit: str
) -> tuple[tuple[int, int], tuple[int, int]]:
    """The (height, width) that a frame is resized to, and its (top, left) on the canvas."""
    if fit == "stretch":
        return canvas, (0, 0)
    gain = min(canvas[0] / frame[0], canvas[1] / frame[1])
    height, width = (max(round(side * gain), 1) for side in frame)
    centred = (canvas[0] - height) // 2, (canvas[1] - width) // 2
    return (height, width), centred if fit == "letterbox" else (0, 0)


def resize(pixels: Array, size: tuple[int, int]) -> Array:
    """Bilinear between pixel centres, without antialiasing, as OpenCV does: [H, W, C] float32."""
    result = pixels.astype(np.float32)
    for axis, length in enumerate(size):
        old = result.shape[axis]
        source = ((np.arange(length) + 0.5) * old / length - 0.5).clip(0, old - 1)
        before = source.astype(int)
        share = np.expand_dims(source - before, (1 - axis, 2)).astype(np.float32)
        after = np.minimum(before + 1, old - 1)
        result = result.take(before, axis) * (1 - share) + result.take(after, axis) * share
    return result


def prepare(frame: Array, canvas: tuple[int, int], options: Options) -> Array:
    """RGB uint8 [H, W, 3] -> resized, padded and normalised float32 [*canvas, 3]."""
    (height, width), (top, left) = placement(frame.shape[:2], canvas, options.fit)
    pixels = np.full((*canvas, 3), options.fill, np.float32)
    pixels[top : top + height, left : left + width] = resize(frame, (height, width))
    if options.channels == "bgr":
        pixels = pixels[..., ::-1]
    return (pixels - np.array(options.mean, np.float32)) / np.array(options.std, np.float32)
