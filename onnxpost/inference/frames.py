"""Images as frames in the format that a model's `--pixels` names, and back."""

import numpy as np
from PIL import Image

from onnxpost.errors import OnnxpostError, shape_text
from onnxpost.spec.options import YUV_FORMATS, PixelFormat
from onnxpost.utils.images import ImageSource, Pixels, read_image

# Pillow's YCbCr spans 0 to 255. Cameras give Y from 16 to 235, and U and V from 16 to 240.
_YUV_GAINS = np.array([219, 224, 224], np.float32) / 255
_YUV_OFFSETS = np.array([16, 128, 128], np.float32) - _YUV_GAINS * (0, 128, 128)


def read_frame(image: ImageSource, pixels: PixelFormat) -> tuple[Pixels, tuple[int, int]]:
    """An image as a frame, and its height and width. An array is in that format already."""
    if not isinstance(image, np.ndarray):
        rgb = read_image(image)
        return from_rgb(rgb, pixels), (rgb.shape[0], rgb.shape[1])
    if pixels not in ("grey", *YUV_FORMATS):
        frame = read_image(image)  # which checks the array, and keeps the order of its channels
        if pixels == "rgba":
            frame = image if image.shape[2:] == (4,) else from_rgb(frame, pixels)
        return frame, frame_size(frame, pixels)
    frame = image[..., 0] if image.shape[2:] == (1,) else image
    flat = frame.dtype == np.uint8 and frame.ndim == 2 and frame.size
    if not flat or (pixels != "grey" and (frame.shape[0] % 3 or frame.shape[1] % 2)):
        wanted = "[height, width]"
        if pixels != "grey":
            wanted = "[height * 3 / 2, width], with an even height and an even width"
        raise OnnxpostError(
            f"the frame is {image.dtype} {shape_text(image.shape)}, and this model takes {pixels}: "
            f"give uint8 {wanted}, or a file or a Pillow image"
        )
    return frame, frame_size(frame, pixels)


def frame_size(frame: Pixels, pixels: PixelFormat) -> tuple[int, int]:
    """The height and width of the picture in a frame."""
    return (len(frame) * 2 // 3 if pixels in YUV_FORMATS else len(frame)), frame.shape[1]


def from_rgb(rgb: Pixels, pixels: PixelFormat) -> Pixels:
    """RGB [H, W, 3] in another format. For NV12 and NV21, an odd side grows by one pixel."""
    if pixels == "grey":
        return np.asarray(Image.fromarray(rgb).convert("L"))
    if pixels in YUV_FORMATS:
        even = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
        picture = Image.fromarray(even).convert("YCbCr")
        luma = np.asarray(picture.getchannel(0)) * _YUV_GAINS[0] + _YUV_OFFSETS[0]
        pairs = np.asarray(picture.reduce(2))[..., 1:] * _YUV_GAINS[1] + _YUV_OFFSETS[1]
        chroma = pairs[..., :: 1 if pixels == "nv12" else -1].reshape(len(pairs), -1)
        return np.vstack([luma, chroma]).round().astype(np.uint8)
    # A model ignores alpha, so any channel will do for that.
    return rgb if pixels == "rgb" else rgb.take(["rgb".find(channel) for channel in pixels], 2)


def to_rgb(frame: Pixels, pixels: PixelFormat) -> Pixels:
    """A frame as RGB [H, W, 3], to be drawn on."""
    if pixels not in YUV_FORMATS:
        return read_image(frame)[..., :: -1 if pixels == "bgr" else 1]
    height, width = frame_size(frame, pixels)
    pairs = frame[height:].reshape(height // 2, -1, 2)[..., :: 1 if pixels == "nv12" else -1]
    yuv = np.dstack([frame[:height], pairs.repeat(2, 0).repeat(2, 1)])
    full = ((yuv - _YUV_OFFSETS) / _YUV_GAINS).round().clip(0, 255).astype(np.uint8)
    return np.asarray(Image.frombytes("YCbCr", (width, height), full.tobytes()).convert("RGB"))
