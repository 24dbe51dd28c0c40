"""Reading pictures as a viewer shows them."""

import warnings
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from onnxpost.errors import OnnxpostError, shape_text
from onnxpost.files import PathLike

Pixels: TypeAlias = NDArray[np.uint8]
ImageSource: TypeAlias = PathLike | Pixels | Image.Image


def read_image(source: ImageSource) -> Pixels:
    """RGB [H, W, 3], upright, with whatever is transparent on white."""
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _from_array(_from_pillow(source))
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(source) as image:
            return _from_pillow(image)
    except UnidentifiedImageError:
        problem = "it is empty, damaged or in an unknown format. Save it as JPEG or PNG"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise OnnxpostError(f"cannot read the image {source}: {problem}")


def _from_pillow(image: Image.Image) -> Pixels:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _from_array(pixels: NDArray[np.generic]) -> Pixels:
    shaped = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    if pixels.dtype != np.uint8 or not shaped or not pixels.size:
        raise OnnxpostError(
            f"the image is {pixels.dtype} {shape_text(pixels.shape)}: give one RGB image as uint8 "
            "[height, width, 3], with values from 0 to 255"
        )
    if pixels.shape[2:] == (3,):
        return np.asarray(pixels, np.uint8)
    return _from_pillow(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))
