"""Images as the frames that a model takes, and back."""

import numpy as np
from PIL import Image

from onnxpost.errors import OnnxpostError, shape_text
from onnxpost.spec.pixels import YUV_MATRICES, Camera, Plane
from onnxpost.utils.images import Pixels, read_image

_UNUSED_BYTE = 255  # in alpha, and in the padding of rows


def checked_frame(array: Pixels, camera: Camera) -> Pixels:
    """An array that the user gives as one of the camera's frames."""
    if camera.pixels in ("rgb", "bgr", "rgba") and not camera.pitch:
        if camera.pixels != "rgba" or array.shape[2:] != (4,):
            # Reading checks the array, and keeps the order of its channels.
            array = read_image(array)
            array = from_rgb(array, Camera("rgba")) if camera.pixels == "rgba" else array
    elif array.shape[2:] == (1,):
        array = array[..., 0]
    if array.dtype == np.uint8 and array.ndim > 1 and array.size:
        height, width = camera.turned(frame_size(array, camera))
        is_even = height % camera.planes[-1].down == width % camera.planes[-1].across == 0
        if is_even and array.shape == camera.shape(height, width):
            return array
    wanted = shape_text(camera.shape(*camera.size or (0, 0)))
    if camera.size is None:
        sides = ["height * 3 / 2" if camera.is_stacked else "height", "width"]
        wanted = f"[{', '.join([*sides, *map(str, camera.shape(0, 0)[2:])])}]"
        wanted += ", with an even height and an even width" * camera.is_yuv
    raise OnnxpostError(
        f"the frame is {array.dtype} {shape_text(array.shape)}, and this model takes "
        f"{camera.pixels}: give uint8 {wanted}, or a file or a Pillow image"
    )


def frame_size(frame: Pixels, camera: Camera) -> tuple[int, int]:
    """The height and width of the picture in a frame, once it is upright."""
    height = len(frame) * 2 // 3 if camera.is_stacked else len(frame)
    return camera.turned(camera.size or (height, frame.shape[1]))


def from_rgb(rgb: Pixels, camera: Camera) -> Pixels:
    """An upright picture [H, W, 3] as the camera would give it.

    A side grows by one pixel where it is odd and the format needs an even one.
    """
    if camera == Camera(size=camera.size):
        return rgb
    last = camera.planes[-1]
    rgb = np.rot90(rgb, camera.rotate // 90)
    margins = [(0, rgb.shape[0] % last.down), (0, rgb.shape[1] % last.across), (0, 0)]
    picture = Image.fromarray(np.pad(rgb, margins, "edge"))
    if camera.is_yuv:
        rows, black = YUV_MATRICES[camera.yuv]
        picture = picture.convert("RGB", tuple(np.c_[np.linalg.inv(rows), black].flat))
    channels = picture.convert("L").split() if camera.pixels == "grey" else picture.split()
    by_letter = dict(zip(_letters(camera), channels, strict=False))
    frame = np.full(camera.shape(picture.height, picture.width), _UNUSED_BYTE, np.uint8)
    for plane in camera.planes:
        samples = _samples(frame, plane, (picture.height, picture.width), camera)
        for at, letter in enumerate(plane.sample):
            if letter in by_letter:
                samples[..., at] = np.asarray(by_letter[letter].reduce((plane.across, plane.down)))
    return frame


def to_rgb(frame: Pixels, camera: Camera) -> Pixels:
    """A frame as an upright picture [H, W, 3], to be drawn on."""
    size, by_letter = camera.turned(frame_size(frame, camera)), dict[str, Pixels]()
    for plane in camera.planes:
        pixels = _samples(frame, plane, size, camera).repeat(plane.down, 0).repeat(plane.across, 1)
        by_letter |= zip(plane.sample, np.moveaxis(pixels, 2, 0), strict=True)
    picture = Image.fromarray(np.dstack([by_letter[letter] for letter in _letters(camera)]))
    if camera.is_yuv:
        rows, black = YUV_MATRICES[camera.yuv]
        picture = picture.convert("RGB", tuple(np.c_[rows, -np.dot(rows, black)].flat))
    return np.rot90(np.asarray(picture), -camera.rotate // 90)


def _letters(camera: Camera) -> str:
    return "yuv" if camera.is_yuv else "yyy" if camera.pixels == "grey" else "rgb"


def _samples(frame: Pixels, plane: Plane, size: tuple[int, int], camera: Camera) -> Pixels:
    """A view [rows, columns, bytes] of one plane of a frame."""
    rows, columns, step = size[0] // plane.down, size[1] // plane.across, len(plane.sample)
    shorter = len(camera.planes[0].sample) * plane.across // step
    first = size[0] * plane.start * shorter // 4
    lines = frame.reshape(len(frame) * shorter, -1)
    return lines[first : first + rows, : columns * step].reshape(rows, columns, step)
